"""Seeded random workloads of streams. They know nothing of the rule that they test."""

import itertools
import random
from collections import namedtuple

from benchmarks import stats
from benchmarks.workloads import Job, Pool, Slots, Workload, flow, of
from tests.simulator.server_workloads import _between
from tests.simulator.stream_model import Batches, Link

ENGINES = ("slots", "turns", "one lock", "batches")
# `capacity` is in streams a second, and the last two are the seconds in which a good one begins and ends.
Overload = namedtuple("Overload", ["workload", "capacity", "span", "first_within", "ends_within"])


def _jobs(draw, engine):
    """Returns a resource, its capacity, a job's seconds at the knee, and a function for a job's gaps."""
    size, tokens = round(_between(draw, 4, 32)), round(_between(draw, 8, 60))
    gap, spread = _between(draw, 0.02, 0.2), draw.choice([0, 0, 0.2, 0.4])
    jitter, prefill, ack = draw.choice([0, 0.3]), draw.choice([1, 1, 4]), draw.choice([(), (), (0,)])
    own = gap / size if engine == "one lock" else gap

    def gaps():
        count = max(2, round(tokens * min(1.8, draw.lognormvariate(-(spread**2) / 2, spread))))
        times = [own * draw.lognormvariate(-(jitter**2) / 2, jitter) for _ in range(count)]
        return (*ack, prefill * times[0], *times[1:])

    seconds = gap * (tokens + (prefill - 1) * (engine != "batches"))
    resource = {
        "slots": Slots(size),
        "turns": Pool(size),
        "one lock": Pool(1),
        "batches": Batches(0.7 * gap, 0.3 * gap / size),
    }[engine]
    return resource, size / seconds * (2 if engine == "batches" else 1), seconds, gaps


def overload(seed, engine, factor, *, deadline):
    """From a cold start or from calm. With no `deadline` the streams have a `first_message_timeout`."""
    draw = random.Random(f"streams {seed} {engine}")
    resource, capacity, seconds, gaps = _jobs(draw, engine)
    ends_within = min(60, seconds * _between(draw, 3, 8))
    job = Job(0, "Generate", 0, ends_within if deadline else None, "engine", stream=True)
    start = draw.choice([0, 5 * seconds])
    span = start + 3 * ends_within, start + 3 * ends_within + max(10 * seconds, 100 / capacity)
    jobs = of(flow(seed, 0, start, 0.4 * capacity, job), flow(seed, start, span[1], factor * capacity, job))
    workload = Workload(
        [job._replace(gaps=gaps()) for job in jobs],
        {"engine": resource},
        threads=round(capacity * seconds * _between(draw, 1.5, 30)),
        first_message_timeout=None if deadline else ends_within / 3,
    )
    return Overload(workload, capacity, span, ends_within / 3, ends_within)


def working(seed):
    """Jobs within capacity, with a burst or a step in their pace."""
    draw = random.Random(f"working {seed}")
    resource, capacity, seconds, gaps = _jobs(draw, draw.choice(ENGINES))
    end, timeout = 300 / capacity, min(60, seconds * _between(draw, 3, 20))
    own = draw.choice([None, None, timeout / 3])
    job = Job(
        0, "Generate", 0, None if own else timeout, draw.choice(["engine", "engine", None]), stream=True
    )
    flows = [flow(seed, 0, end, draw.uniform(0.2, 0.9) * capacity, job)]
    if draw.random() < 0.5:
        calls, at = draw.uniform(0.2, 1) * capacity * timeout, draw.uniform(0, end)
        lasts = seconds * _between(draw, 0.01, 3)
        flows.append(flow(seed, at, at + lasts, calls / lasts, job))
    step, quicker = draw.uniform(0, end), draw.choice([1, 1, _between(draw, 1.5, 20)])
    jobs = [
        job._replace(gaps=tuple(gap / (quicker if job.at < step else 1) for gap in gaps()))
        for job in of(*flows)
    ]
    threads = round(capacity * seconds * _between(draw, 1, 30))
    return Workload(jobs, {"engine": resource}, threads, first_message_timeout=own)


WATCHES = (
    "rare events",
    "one feed",
    "heartbeats",
    "long polls",
    "downloads",
    "slow readers",
    "one slow link",
)


def watching(seed):
    """Streams that do not wait for one another in their handlers, and whose number grows all the time."""
    draw = random.Random(f"watching {seed}")
    kind, end = WATCHES[seed % len(WATCHES)], _between(draw, 3, 40)
    gap, own = _between(draw, 0.01, 1) * end / 2, draw.choice([None, 2])
    job = Job(0, "Watch", end, None if own else min(60, end * _between(draw, 0.3, 3)), stream=True)
    feed = stats.arrivals([(2 * end, 1 / gap)], f"feed {seed}")
    most, pace = draw.choice([0, 1, 1, 5, 30]), draw.choice([0, 0, _between(draw, 0.002, 0.1)])

    def stream(job):
        snapshot = (0,) * bool(own) + (pace,) * draw.choice([most, most, draw.randint(0, most)])
        count, begun = round(min(100, end / gap)) + 1, job.at + sum(snapshot)
        events = [b - a for a, b in itertools.pairwise([begun, *(at for at in feed if at > begun)])]
        return {
            "rare events": lambda: job._replace(
                gaps=snapshot + tuple(draw.expovariate(1 / gap) for _ in range(count))
            ),
            "one feed": lambda: job._replace(gaps=snapshot + tuple(events[:100])),
            "heartbeats": lambda: job._replace(gaps=snapshot + (gap,) * count),
            "long polls": lambda: job._replace(gaps=snapshot + tuple(events[:1]), seconds=0),
            "downloads": lambda: job._replace(gaps=(0,) + (end / 60,) * 60, seconds=0),
            "slow readers": lambda: job._replace(gaps=(0,) * 50, reads=end / 50 * draw.random(), seconds=0),
            "one slow link": lambda: job._replace(gaps=(0,) * 50, resource="link", seconds=0),
        }[kind]()

    jobs = [stream(job) for job in flow(seed, 0, end, _between(draw, 20, 300) / end, job)]
    return Workload(jobs, {"link": Link(end / 2000)}, 1000, first_message_timeout=own)
