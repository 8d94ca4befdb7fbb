"""Seeded random workloads. They know nothing of the rule that they test."""

import dataclasses
import itertools
import math
import random
from collections import namedtuple

from benchmarks.workloads import Batcher, Job, Pool, Workload, flow, mix, of

_MOST_CALLS = 700  # of one method, to keep a run short

# A job that names its caller. One that `stalls` sends no request, and hangs up after that many seconds.
Sent = namedtuple(
    "Sent", [*Job._fields, "caller", "stalls"], defaults=[*Job._field_defaults.values(), "ordinary", 0]
)
# A resource: the server's own. Handlers compute for a share of their time, and taking in a call costs too.
Interpreter = namedtuple("Interpreter", ["share", "intake"], defaults=[1.0, 0.0003])


@dataclasses.dataclass(frozen=True)
class Stopping(Workload):
    stops: tuple = ()  # (start, end) of each span for which the server's process stands still


def _between(draw, low, high):
    """As likely in each order of magnitude."""
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _times(draw, mean, mixes=True):
    spread = draw.choice([0, 0, 0.1, 0.25, 0.5, 0.8, 1.2, "mix"] if mixes else [0, 0.25, 0.5, 0.8])
    if spread == "mix":
        share = draw.uniform(0.05, 0.7)
        yield from mix(draw.random(), (share, mean / share * 0.98), (1 - share, mean * 0.02))
    while True:
        yield mean * draw.lognormvariate(-(spread**2) / 2, spread)


def ordinary(seed):
    """One to three methods, on their own or on a shared pool or batcher, with bursts and step changes."""
    draw = random.Random(f"ordinary {seed}")
    slowest = _between(draw, 0.005, 2)
    seconds = slowest * draw.uniform(10, 60) + draw.uniform(1, 6)
    count, size = draw.choice([1, 1, 2, 3]), round(_between(draw, 1, 50))
    resources = {
        "pool": Pool(size),
        "batcher": Batcher(round(_between(draw, 4, 128)), slowest * draw.uniform(0.2, 2)),
    }
    timeout, flows = slowest * _between(draw, 1.3, 60), []
    for number in range(count):
        mean = slowest * (_between(draw, 0.01, 1) if number else 1)
        resource = draw.choice([None, None, "pool", "pool", "batcher"])
        rate = draw.uniform(0.2, 0.95) * size / count / mean if resource == "pool" else _between(draw, 5, 400)
        rate = (
            min(rate, _MOST_CALLS / seconds) if resource != "pool" else min(rate, 3 * _MOST_CALLS / seconds)
        )
        own = draw.choice([timeout, timeout, timeout, timeout * draw.uniform(1, 5), None])
        job = Job(0, f"M{number}", mean, own, resource, draw.choice(["OK", "OK", "NOT_FOUND"]))
        # Before the step, calls may have been quicker, or fewer, or both.
        step = seconds * draw.uniform(0.1, 0.7)
        quicker = draw.choice([1, 1, _between(draw, 1.2, 400)])
        fewer = draw.choice([1, 1, _between(draw, 1.2, 20)])
        flows.append(flow(seed, 0, step, rate / fewer, job, _times(draw, mean / quicker)))
        flows.append(flow(seed, step, seconds, rate, job, _times(draw, mean)))
        for _ in range(draw.choice([0, 0, 1, 2])):
            calls, lasts = _between(draw, 10, 400), _between(draw, 0.001, 1)
            if resource == "pool" and own is not None:  # around as many as it can just serve in time
                calls = min(calls, draw.uniform(0.3, 1) * size * own / mean)
            at = seconds * draw.random()
            flows.append(flow(seed, at, at + lasts, calls / lasts, job, _times(draw, mean)))
    if draw.random() < 0.2:
        watch, at = Job(0, "Watch", seconds, None, stream=True), seconds * draw.random() / 2
        flows.append(flow(seed, at, at + 0.1, _between(draw, 50, 2000), watch))
    return Workload(of(*flows), resources, round(_between(draw, 4, 256)), draw.random() < 0.5)


def overload(seed, factor, timeout):
    """Returns a pool under `factor` times its capacity, its size, and when that load starts and ends."""
    draw = random.Random(f"overload {seed} {factor} {timeout}")
    mean = timeout * _between(draw, 1 / 50, 1 / 7)
    size = draw.choice([2, 4, 4, 8, 16])
    job, capacity = Job(0, "Work", mean, timeout, "pool"), size / mean
    start = draw.choice([0, 3 * timeout, 3 * timeout])
    end = start + 5 * timeout + max(5 * timeout, 300 / capacity)
    before = flow(seed, 0, start, draw.uniform(0.2, 0.7) * capacity, job, _times(draw, mean, False))
    if start and draw.random() < 0.4:  # the same calls, but the pool's work used to be far quicker
        before = flow(seed, 0, start, factor * capacity, job, _times(draw, mean / factor / 2, False))
    during = flow(seed, start, end, factor * capacity, job, _times(draw, mean, False))
    threads = round(_between(draw, 4, 256))
    return Workload(of(before, during), {"pool": Pool(size)}, threads, draw.random() < 0.5), size, start, end


def services(seed):
    """An ordinary workload whose methods are each in a service of their own, on one executor."""
    workload = ordinary(f"services {seed}")
    jobs = [job._replace(method=f"{job.method}/Call") for job in workload.jobs]
    return dataclasses.replace(workload, jobs=jobs)


def stopping(seed):
    """An ordinary workload on a process that stops once or twice, for 0.1 to 5 s."""
    draw, workload = random.Random(f"stopping {seed}"), ordinary(f"stopping {seed}")
    seconds = workload.jobs[-1].at if workload.jobs else 0
    starts = [seconds * draw.uniform(0.1, 0.7) for _ in range(draw.choice([1, 2]))]
    stops = [(at, at + _between(draw, 0.1, 5)) for at in starts]
    resumed = max(end for _, end in stops)  # many calls are lost until then, so later ones are judged apart
    jobs = [Sent(*job, caller="later" if job.at > resumed else "earlier") for job in workload.jobs]
    return Stopping(**vars(workload) | {"jobs": jobs}, stops=stops)


def computing(seed, load=None):
    """Handlers that compute for all or part of their time. `load` is their share of the interpreter."""
    draw = random.Random(f"computing {seed}")
    computes, share = _between(draw, 0.004, 0.05), draw.choice([1, 1, 0.5, 0.1, 0.03])
    job = Job(0, "Work", computes / share, computes / share * _between(draw, 6, 60), "interpreter")
    rate = (load or draw.uniform(0.2, 0.9)) / computes
    seconds = (300 * computes + 4 * job.timeout) if load else 400 / rate
    jobs = flow(seed, 0, seconds, rate, job, _times(draw, job.seconds, False))
    return Workload(of(jobs), {"interpreter": Interpreter(share)}, round(_between(draw, 4, 64) / share))


NEIGHBOURS = ("hasty", "impatient", "failing", "dear", "patient", "stalling")


def mixed(seed):
    """An ordinary caller of a method, and a neighbour who calls it too, from the start or from later on."""
    draw = random.Random(f"mixed {seed}")
    mean, size = _between(draw, 0.01, 1), round(_between(draw, 2, 30))
    resource, timeout = draw.choice([None, "pool"]), mean * _between(draw, 4, 60)
    rate = draw.uniform(0.1, 0.7) * size / mean
    seconds = min(400 / rate, 100 * mean) + timeout / 2
    job = Sent(0, "Work", mean, draw.choice([timeout, timeout, timeout, None]), resource)
    other = job._replace(caller=(neighbour := NEIGHBOURS[seed % len(NEIGHBOURS)]))
    other = {
        "hasty": other._replace(timeout=mean * _between(draw, 0.05, 0.9)),  # too short ever to be met
        "impatient": other._replace(timeout=max(1.2 * mean, timeout / _between(draw, 3, 20))),
        "failing": other._replace(seconds=mean / 100, resource=None, code="INVALID_ARGUMENT"),
        "dear": other._replace(seconds=mean * _between(draw, 5, 100), resource=None, timeout=timeout),
        "patient": other._replace(timeout=draw.choice([None, 10 * timeout])),
        "stalling": other._replace(stalls=seconds),
    }[neighbour]
    start = draw.choice([0, seconds * draw.uniform(0.1, 0.5)])
    own = of(flow(seed, 0, seconds, rate, job, _times(draw, mean, False)))
    its_rate = min(rate * _between(draw, 0.2, 8), 2 * _MOST_CALLS / seconds)
    its = flow(f"other {seed}", start, seconds, its_rate, other, _times(draw, other.seconds, False))
    step = draw.choice([0, 0, seconds / 3])  # until then, the handler was far quicker for both
    jobs = [job._replace(seconds=job.seconds / 20) if job.at < step else job for job in of(own, its)]
    return Workload(jobs, {"pool": Pool(size)}, round(_between(draw, 8, 512)), draw.random() < 0.7)


def uneven_overload(seed, factor, timeout, unevenness):
    """As `overload`, but a tenth of the calls has no deadline, deadlines vary, or a cache answers a third."""
    workload, *rest = overload(seed, factor, timeout)
    draw = random.Random(f"uneven {seed}")
    change = {
        "some without": lambda job: job._replace(timeout=None) if draw.random() < 0.1 else job,
        "spread": lambda job: job._replace(timeout=timeout * _between(draw, 0.1, 1)),
        "cached": lambda job: (
            job._replace(seconds=job.seconds / 100, resource=None) if draw.random() < 0.3 else job
        ),
    }[unevenness]
    return dataclasses.replace(workload, jobs=[change(job) for job in workload.jobs]), *rest


def shifting(seed):
    """Returns what `overload` does, for a pool whose work becomes quicker or slower amid the overload."""
    draw = random.Random(f"shifting {seed}")
    size, mean, factor = draw.choice([2, 4, 16, 32]), _between(draw, 0.002, 0.2), draw.choice([2, 3])
    before, timeout = mean * _between(draw, 1 / 8, 4), mean * _between(draw, 5, 100)
    start = before * (20 + 200 / size)
    end = start + mean * (40 + 400 / size)
    job = Job(0, "Work", mean, timeout, "pool")
    first = flow(seed, 0, start, factor * size / before, job, _times(draw, before, False))
    second = flow(seed, start, end, factor * size / mean, job, _times(draw, mean, False))
    threads = round(size * _between(draw, 2, 16))
    return Workload(of(first, second), {"pool": Pool(size)}, threads, draw.random() < 0.5), size, start, end


def often_late(seed):
    """A handler that waits for nothing shared, and whose calls are often late all the same."""
    draw = random.Random(f"often late {seed}")
    rate, median, spread = _between(draw, 5, 60), draw.uniform(0.5, 1.2), draw.uniform(0.4, 1.5)
    times = (median * draw.lognormvariate(0, spread) for _ in itertools.count())
    return Workload(of(flow(seed, 0, 300 / rate, rate, Job(0, "Work", median, 1), times)), threads=1000)
