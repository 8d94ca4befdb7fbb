"""One workload of each kind that `Shed` must not harm, and of each kind of overload that it must hold."""

from __future__ import annotations

from collections.abc import Iterable

from . import stats
from .workloads import Batcher, Job, Pool, Workload, flow, mix, of

SIZE = 4  # of a pool
HANDLER_TIME = {0.3: 0.04, 2: 0.2, 10: 0.5}  # under overload, for each deadline


def _burst(calls: int, at: float, lasts: float, job: Job) -> Iterable[Job]:
    return (job._replace(at=at + lasts * number / calls) for number in range(calls))


def healthy(seed: int) -> dict[str, Workload]:
    """Plain grpcio answers nearly all of these, but for the gateway, where no limit would help."""

    def quick(end: float, timeout: float | None) -> Iterable[Job]:
        return flow(seed, 0, end, 30, Job(0, "Get", 0.005, timeout))

    get, pool = Job(0, "Get", 0.15, 2), {"pool": Pool(SIZE)}
    replicas = [get._replace(seconds=0.2 if name == "c" else 0.02, resource=name) for name in "abc"]
    return {
        "5 ms, then 2 s for good": Workload(
            of(quick(2, 10), flow(seed, 2, 10, 30, Job(0, "Get", 2, 10))), threads=128
        ),
        "5 ms, then 200 calls of 500 ms at once": Workload(
            of(quick(2, 30), _burst(200, 2, 0, Job(0, "Get", 0.5, 30)))
        ),
        "150 ms, answers NOT_FOUND": Workload(of(flow(seed, 0, 5, 100, get._replace(code="NOT_FOUND")))),
        "70% take 2 ms and 30% 400 ms": Workload(
            of(flow(seed, 0, 5, 100, get, mix(seed, (7, 0.002), (3, 0.4))))
        ),
        "40 quiet streams beside quick calls": Workload(
            of(quick(5, 2), _burst(40, 1, 0, Job(0, "Watch", 10, None, stream=True)))
        ),
        "a gateway; one replica of three 10x slower": Workload(
            of(*(flow(f"{seed} {job.resource}", 0, 8, 40, job) for job in replicas)),
            {name: Pool(SIZE) for name in "abc"},
            threads=128,
            cancels=True,
        ),
        "batches of 32, or of 200 ms": Workload(
            of(flow(seed, 0, 5, 100, get._replace(resource="batcher"))), {"batcher": Batcher(32, 0.2)}
        ),
        "a pool that is 85% busy": Workload(
            of(flow(seed, 0, 8, 34, get._replace(resource="pool"), stats.log_normal(0.1, seed))), pool
        ),
        "1,000 calls in a second at a pool, no deadline": Workload(
            of(_burst(1000, 0, 1, Job(0, "Get", 0.04, None, "pool"))), pool, threads=16
        ),
    }


def overload(seed: int, factor: float, timeout: float, *, calm: bool) -> tuple[Workload, stats.Span]:
    """Returns the span that counts too. It begins five deadlines after the overload does."""
    seconds = HANDLER_TIME[timeout]
    job, capacity, start = Job(0, "Work", seconds, timeout, "pool"), SIZE / seconds, 20 * seconds * calm
    span = start + 5 * timeout, start + 5 * timeout + 40 * seconds
    jobs = of(flow(seed, 0, start, 0.5 * capacity, job), flow(seed, start, span[1], factor * capacity, job))
    return Workload(jobs, {"pool": Pool(SIZE)}), span


def cheap_beside_dear(seed: int) -> tuple[Workload, stats.Span]:
    """A 500 ms method at three times a pool's capacity, and a 5 ms one on the same pool."""
    dear = flow(seed, 0, 24, 3 * SIZE / 0.5, Job(0, "Dear", 0.5, 2, "pool"))
    cheap = flow(seed, 0, 24, 40, Job(0, "Cheap", 0.005, 2, "pool"))
    return Workload(of(dear, cheap), {"pool": Pool(SIZE)}), (10, 22)


def without_deadlines(seed: int, factor: float) -> Workload:
    jobs = flow(seed, 0, 15, factor * SIZE / 0.2, Job(0, "Work", 0.2, None, "pool"))
    return Workload(of(jobs), {"pool": Pool(SIZE)})
