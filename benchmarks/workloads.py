"""Traffic as plain data, so that real servers and the simulator, with and without a guard, get the same."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from . import stats


class Job(NamedTuple):
    """One call, and what its handler does."""

    at: float
    method: str
    seconds: float  # of work; for a stream, for how long it stays open and quiet after its messages
    timeout: float | None
    resource: str | None = None  # where the work is done; with none, the handler only sleeps
    code: str = "OK"  # of its answer
    stream: bool = False
    priority: str = "normal"
    gaps: tuple[float, ...] = ()  # of a stream that sends: the seconds of work before each message
    reads: float = 0.0  # the seconds that its caller takes over each


class Pool(NamedTuple):
    """Does `size` jobs at once, first come first served. Each message of a stream is a job."""

    size: int


class Slots(NamedTuple):
    """Each stream holds one of `size` from before its first work to its end, first come first served."""

    size: int


class Batcher(NamedTuple):
    """Gathers `size` jobs, or those that come within `wait`, and does them all in the time of the first."""

    size: int
    wait: float


@dataclass(frozen=True)
class Workload:
    jobs: list[Job]
    resources: Mapping[str, Pool | Slots | Batcher] = field(default_factory=dict)
    threads: int = 64  # of a sync server
    cancels: bool = False  # on aio, work stops when its caller leaves
    first_message_timeout: float | None = None  # of its streams, on a guarded server


def flow(
    seed: object,
    start: float,
    end: float,
    rate: float,
    job: Job,
    times: Iterable[float] | None = None,
) -> Iterator[Job]:
    """Poisson arrivals of copies of `job`, which take `times` in turn if those are given."""
    arrivals = stats.arrivals([(start, 0), (end - start, rate)], f"{seed} {job.method} {start}")
    for at, seconds in zip(arrivals, times or itertools.repeat(job.seconds), strict=False):
        yield job._replace(at=at, seconds=seconds)


def mix(seed: object, *parts: tuple[float, float]) -> Iterator[float]:
    """Handler times drawn from (share, seconds) pairs."""
    draw, (shares, times) = random.Random(f"mix {seed}"), zip(*parts, strict=True)
    while True:
        yield draw.choices(times, shares)[0]


def of(*flows: Iterable[Job]) -> list[Job]:
    return sorted(itertools.chain(*flows), key=lambda job: job.at)
