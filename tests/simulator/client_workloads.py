"""Seeded random workloads for a client: who calls when, and how the backend answers.

A backend is a function of the time and the call, and gives the attempt's `Fate`. Chance is drawn from the
call and its attempt's number, so a first attempt meets the same luck with and without a guard.
"""

import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Call(NamedTuple):
    at: float
    timeout: float | None
    luck: tuple[float, ...]  # for each attempt, uniform on [0, 1)
    pace: float  # scales the time that it takes
    tenant: str = "good"
    stream: bool = False  # a quiet one, which its caller opens again if it fails


class Fate(NamedTuple):
    code: str
    after: float
    refused: str | None = None


HANG = Fate("OK", math.inf)


@dataclass
class Workload:
    calls: list[Call]
    backend: Callable[[], Callable[[float, Call, int], Fate]]  # makes a new one for each run
    trouble: tuple[float, float] = (0.0, 0.0)
    latency: float = 0.0
    timeout: float | None = None


class Draw(random.Random):
    def scale(self, least, most):
        return math.exp(self.uniform(math.log(least), math.log(most)))

    def call(self, at, timeout, **kind):
        luck = self.random(), self.random(), self.random()
        return Call(at, timeout, luck, min(3.0, self.lognormvariate(0, 0.4)), **kind)

    def calls(self, rate, seconds, timeout, batch=1, **kind):
        calls, at = [], 0.0
        while (at := at + self.expovariate(rate / batch)) < seconds:
            calls += [self.call(at, timeout, **kind) for _ in range(batch)]
        return calls


def _stateless(backend):
    return lambda: backend


def random_failures(draw, share=None, codes=("UNAVAILABLE", "INTERNAL", "UNKNOWN", "hang")):
    """Up to 80% of calls fail for a minute, from the start or after a healthy spell, quickly or slowly."""
    share = draw.choice([0.8, draw.uniform(0, 0.8)]) if share is None else share
    latency, code, start = draw.scale(0.002, 2), draw.choice(codes), draw.choice([0, 5])
    failing_takes = draw.choice([0.001, latency])

    def backend(now, call, attempt):
        if now < start or call.luck[attempt] >= share:
            return Fate("OK", latency * call.pace)
        return HANG if code == "hang" else Fate(code, failing_takes * call.pace)

    timeout = latency * draw.scale(4, 20)
    calls = draw.calls(draw.scale(1, 300), start + 60, timeout, batch=draw.choice([1, 1, 1, 10]))
    return Workload(calls, _stateless(backend))


def one_event(draw, code="UNAVAILABLE"):
    """Every call in flight fails at one moment, or a batch fails as it is sent."""
    latency, at, spread = draw.scale(0.005, 3), draw.uniform(0, 5), draw.scale(0.001, 0.1)
    size = round(draw.scale(10, 1000))
    doomed = [draw.call(at - draw.choice([0, 1]) * draw.random(), 30, tenant="doomed") for _ in range(size)]

    def backend(now, call, attempt):
        takes = latency * call.pace
        if now <= at and (call.tenant == "doomed" or at < now + takes):
            return Fate(code, at - now + spread * call.luck[attempt])
        return Fate("OK", takes)

    calls = [*draw.calls(draw.scale(2, 300), at + 5, 30), *(call for call in doomed if call.at >= 0)]
    return Workload(calls, _stateless(backend))


def outage(draw, rate=None, latency=None, code=None):
    """One outage, dead or hung, of 0.1 s to 2 minutes."""
    rate, latency = rate or draw.scale(2, 200), latency or draw.scale(0.002, 15)
    start = draw.choice([0, 3])
    end, timeout = start + draw.scale(0.1, 120), max(0.1, latency * draw.scale(4, 20))
    down = Fate(code, 0.001) if code else draw.choice([HANG, Fate("UNAVAILABLE", draw.scale(0.001, 0.3))])

    def backend(now, call, attempt):
        return down if start <= now < end else Fate("OK", latency * call.pace)

    calls = draw.calls(rate, end + 3 * latency + 3, timeout)
    return Workload(calls, _stateless(backend), (start, end), latency, timeout)


def cut_off(draw):
    """100 calls a second meet a dead or hung backend for good, perhaps after a time of partial failure."""
    timeout, start, flaky = draw.scale(0.1, 5), draw.choice([0, 10]), draw.choice([0, 0, 0.5])
    down = draw.choice([HANG, Fate("UNAVAILABLE", draw.scale(0.0005, 0.05))])

    def backend(now, call, attempt):
        if now >= start:
            return down
        return Fate("UNAVAILABLE" if call.luck[attempt] < flaky else "OK", 0.005 * call.pace)

    end = start + 2 * timeout + 10
    hang = timeout if down is HANG else None
    return Workload(draw.calls(100, end, timeout), _stateless(backend), (start, end), timeout=hang)


def flapping(draw):
    """Outages that come and go for a minute."""
    down, up, latency = draw.scale(0.05, 10), draw.scale(0.2, 10), draw.scale(0.002, 0.05)

    def backend(now, call, attempt):
        return Fate("OK", latency * call.pace) if now % (up + down) < up else Fate("UNAVAILABLE", 0.001)

    return Workload(draw.calls(draw.scale(2, 200), 60, 1), _stateless(backend), (up, up + down))


def bad_tenant(draw, codes=("UNKNOWN", "INTERNAL", "INVALID_ARGUMENT", "hurried")):
    """A busy tenant's calls all fail on a healthy backend: bad requests, or deadlines that are too short."""
    latency, code, rate = draw.scale(0.01, 0.5), draw.choice(codes), draw.scale(10, 200)

    def backend(now, call, attempt):
        bad = call.tenant == "bad" and code != "hurried"
        return Fate(code, 0.001) if bad else Fate("OK", latency * max(0.5, call.pace))

    bad = draw.calls(rate, 60, latency / 4 if code == "hurried" else 5, tenant="bad")
    return Workload([*bad, *draw.calls(max(1, rate / draw.scale(1, 100)), 60, 5)], _stateless(backend))


def mostly_failing(draw):
    """90 to 98% of calls fail at once, perhaps after a healthy spell. The others may come in batches."""
    rate, start, latency = draw.scale(30, 300), draw.choice([0, 5]), draw.scale(0.002, 0.5)
    batch = draw.choice([1, 1, 5])

    def backend(now, call, attempt):
        bad = call.tenant == "bad" and now >= start
        return Fate("UNAVAILABLE", 0.001) if bad else Fate("OK", latency * call.pace)

    good = draw.calls(max(batch, rate * draw.scale(0.02, 0.1)), 60, 5, batch=batch)
    return Workload([*draw.calls(rate, 60, 5, tenant="bad"), *good], _stateless(backend), (start, 60))


def slow_after_outage(draw):
    """An outage of quick failures, of a method whose calls take seconds."""
    return outage(draw, draw.scale(10, 200), draw.choice([3, 11, draw.scale(1, 15)]), "UNAVAILABLE")


def unlike_deadlines(draw, refused=None):
    """Busy callers ask for more work than their deadlines allow. Another has more time, and calls seldom.

    With `refused`, the server refuses the calls that it cannot finish. Only the last caller is ever answered.
    """
    work, calls = draw.scale(0.1, 2), []
    for _ in range(draw.choice([1, 3])):
        timeout = work * draw.uniform(0.05, 0.5)
        hurried = draw.calls(draw.scale(20, 200), 30, timeout, tenant="bad")
        calls += [call._replace(timeout=timeout * draw.uniform(0.9, 1)) for call in hurried]
    takes = work * draw.choice([0.01, 0.2])
    calls += draw.calls(
        draw.scale(0.5, 10), 30, draw.choice([None, 0.7 * work, 20 * work]), draw.choice([1, 5])
    )

    def backend(now, call, attempt):
        if call.tenant == "good":
            return Fate("OK", takes * call.pace)
        return Fate("DEADLINE_EXCEEDED", 0.001, refused) if refused else Fate("OK", work)

    return Workload(calls, _stateless(backend))


def hung_with_unlike_deadlines(draw):
    """100 calls a second, with deadlines of up to `timeout`, meet a backend that hangs for good."""
    longest = draw.scale(0.5, 3)
    end, spread = 3 * longest + 10, draw.choice([True, False])
    calls = [
        call._replace(timeout=longest * (draw.uniform(0.1, 1) if spread else draw.choice([0.1, 0.3, 1])))
        for call in draw.calls(100, end, None)
    ]
    return Workload(calls, _stateless(lambda now, call, attempt: HANG), (0, end), timeout=longest)


def subscriptions(draw):
    """Quiet streams, all cut by an outage, and opened again by their callers."""
    end = 1 + draw.scale(0.1, 30)

    def backend(now, call, attempt):
        return HANG if now >= end else Fate("UNAVAILABLE", max(0, 1 - now) + 0.001)

    calls = [draw.call(draw.random(), None, stream=True) for _ in range(round(draw.scale(2, 200)))]
    return Workload(calls, _stateless(backend), (1, end))


def _pool(workers, queue, latency, share=0.0, refused=None):
    """Workers and a queue, which refuses when full. Work goes on after its caller has left."""

    def make():
        free, ends = [0.0] * workers, []

        def backend(now, call, attempt):
            while ends and ends[0] <= now:
                heapq.heappop(ends)
            if len(ends) >= workers + queue:
                return Fate("RESOURCE_EXHAUSTED", 0.001, refused)
            end = max(now, heapq.heappop(free)) + latency * call.pace
            heapq.heappush(free, end)
            heapq.heappush(ends, end)
            return Fate("UNAVAILABLE" if call.luck[attempt] < share else "OK", end - now)

        return backend

    return make


def flood(draw):
    """5 to 10 times what a server can take. It refuses the rest, and may say why."""
    workers, capacity = draw.choice([2, 4, 16]), draw.scale(30, 100)
    refused = draw.choice([None, "bulkhead_full", "shed"])
    backend = _pool(workers, draw.choice([0, 4 * workers]), workers / capacity, refused=refused)
    return Workload(draw.calls(capacity * draw.uniform(5, 10), 20, 30), backend)


def nearly_full(draw):
    """A flaky, unguarded server at 80 to 98% of its capacity, which retries could tip over."""
    capacity = draw.scale(20, 200)
    latency = 4 / capacity
    backend = _pool(4, math.inf, latency / 1.08, share=draw.uniform(0.05, 0.6))  # the mean pace is 1.08
    return Workload(draw.calls(capacity * draw.uniform(0.8, 0.98), 60, latency * draw.scale(5, 50)), backend)
