"""Seeded random workloads. They know nothing of the rule that they test."""

import math
import random

from benchmarks.workloads import Batcher, Job, Pool, Workload, flow, mix, of

_MOST_CALLS = 700  # of one method, to keep a run short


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
