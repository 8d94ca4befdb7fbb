"""Streams that do work under overload, and one workload of each kind of stream that `Shed` must not harm."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable

from . import stats
from .workloads import Job, Pool, Slots, Workload, flow, of

SLOTS, TOKENS, TOKEN_SECONDS = 10, 20, 0.1
CAPACITY = SLOTS / TOKENS / TOKEN_SECONDS  # streams a second
FIRST_WITHIN, ENDS_WITHIN = 2.0, 6.0  # seconds, for a good stream
ENGINES: dict[str, Pool | Slots] = {"fixed slots": Slots(SLOTS), "a shared engine": Pool(SLOTS)}
BOUNDS = ("a deadline", "only first_message_timeout")

_TOKENS = Job(0, "Generate", 0, ENDS_WITHIN, "engine", stream=True, gaps=(TOKEN_SECONDS,) * TOKENS)
_WATCH = Job(0, "Watch", 60, 30, stream=True)


def overload(seed: int, engine: str, bound: str, factor: float, seconds: float) -> Workload:
    """From a cold start. A sync server has a thread for each stream that could pile up within a deadline."""
    job = _TOKENS if bound == BOUNDS[0] else _TOKENS._replace(timeout=None)
    return Workload(
        of(flow(seed, 0, seconds, factor * CAPACITY, job)),
        {"engine": ENGINES[engine]},
        threads=256,
        cancels=True,
        first_message_timeout=None if bound == BOUNDS[0] else FIRST_WITHIN,
    )


def on_events(jobs: Iterable[Job], times: Iterable[float], snapshot: int = 1) -> Iterable[Job]:
    """Each stream sends a snapshot, and then a message at each of the times that are yet to come."""
    times = list(times)
    for job in jobs:
        later = [job.at, *(at for at in times if at > job.at)]
        yield job._replace(gaps=(0,) * snapshot + tuple(b - a for a, b in itertools.pairwise(later)))


def healthy(seed: int) -> dict[str, Workload]:
    """Each has a deadline or a `first_message_timeout`, since `Shed` does not judge other streams."""
    draw = random.Random(f"healthy streams {seed}")

    def watches(rate: float) -> Iterable[Job]:
        return flow(seed, 0, 6, rate, _WATCH)

    def own_events(job: Job) -> Job:
        return job._replace(gaps=(0,) * 20 + tuple(draw.expovariate(0.5) for _ in range(4)))

    download = Job(0, "Download", 0, 30, stream=True, gaps=(0.05,) * 120)
    busy = list(flow(seed, 0, 9, 0.7 * CAPACITY, _TOKENS))
    burst = [_TOKENS._replace(timeout=None, at=1 + number / 100) for number in range(40)]
    flows = {
        "watches: a snapshot, then rare events": map(own_events, watches(20)),
        "subscriptions to one feed": on_events(watches(15), stats.arrivals([(9, 2)], f"feed {seed}")),
        "subscriptions with heartbeats": (job._replace(gaps=(0,) + (0.5,) * 12) for job in watches(15)),
        "long downloads": flow(seed, 0, 6, 5, download),
        "slow readers": flow(seed, 0, 5, 8, download._replace(gaps=(0,) * 30, reads=0.2)),
        "token streams on slots that are 70% busy": (job._replace(resource="slots") for job in busy),
        "token streams on an engine that is 70% busy": busy,
    }
    resources: dict[str, Pool | Slots] = {"engine": Pool(SLOTS), "slots": Slots(SLOTS)}
    return {
        **{name: Workload(of(jobs), resources, threads=256, cancels=True) for name, jobs in flows.items()},
        "40 token streams at once on an engine, first_message_timeout": Workload(
            burst, resources, threads=256, cancels=True, first_message_timeout=FIRST_WITHIN
        ),
    }
