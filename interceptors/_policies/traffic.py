"""A summary of one method's calls, for live status. None is kept until status has been asked for.

Nothing here takes a lock, since a finalizer may end a call. A count that a race loses is of no consequence.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter
from typing import Any

from . import Clock

_STEPS = 32  # buckets for each doubling, so a quantile is at most 2.2% too high
_SHORTEST, _LONGEST = 1e-5, 1e6  # seconds
_PERIOD, _PERIODS = 10, 6  # "recent" is the last minute
_QUANTILES = {"p1": 0.01, "p50": 0.5, "p99": 0.99, "p999": 0.999}


def _bucket(seconds: float) -> int:
    return math.ceil(math.log2(min(seconds, _LONGEST) if seconds > _SHORTEST else _SHORTEST) * _STEPS)


def _quantiles(histogram: Counter[int]) -> dict[str, float] | None:
    total, below, found = histogram.total(), 0, dict[str, float]()
    for bucket in sorted(histogram):
        below += histogram[bucket]
        for name, share in _QUANTILES.items():
            if below >= share * total:
                found.setdefault(name, float(f"{2 ** (bucket / _STEPS):.3g}"))
    return found or None


class _Tally:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.latency: Counter[int] = Counter()
        self.time_left: Counter[int | None] = Counter()  # None counts calls with no deadline


def _summary(tallies: list[_Tally], seconds: float) -> dict[str, Any]:
    joined = _Tally()
    for tally in tallies:  # each is copied first, as calls go on ending
        joined.statuses.update(dict(tally.statuses))
        joined.latency.update(dict(tally.latency))
        joined.time_left.update(dict(tally.time_left))
    deadlines = Counter({bucket: count for bucket, count in joined.time_left.items() if bucket is not None})
    return {
        "seconds": round(seconds, 3),
        "calls": joined.statuses.total(),
        "statuses": dict(joined.statuses),
        "latency": _quantiles(joined.latency),
        "time_left": _quantiles(deadlines),
        "no_deadline": joined.time_left[None],
    }


class Traffic:
    wanted = False
    """Whether plans that are made from now on keep one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since = clock()
        self._total = _Tally()
        self._periods: dict[int, _Tally] = {}
        self._second = self._in_second = self._most_in_a_second = 0
        self._running = self._most_running = 0
        self._streams = self._on_executor = False

    def started(self, handler: object) -> None:
        """A handler begins. Its `ended` must say that it `ran`."""
        if not (self._on_executor or inspect.iscoroutinefunction(handler)):
            self._on_executor = not inspect.isasyncgenfunction(handler)
        self._running = running = self._running + 1
        if running > self._most_running:
            self._most_running = running

    def ended(
        self, status: str, latency: float | None, time_left: float | None, *, streams: bool, ran: bool = False
    ) -> None:
        """`latency` is None for a call that was refused, and `time_left` is what it had at its start."""
        self._running -= ran
        self._streams = streams
        recent, total = self._count(status), self._total
        left = None if time_left is None else _bucket(time_left)
        recent.time_left[left] += 1
        total.time_left[left] += 1
        if latency is not None:
            took = _bucket(latency)
            recent.latency[took] += 1
            total.latency[took] += 1

    def turned_away(self, status: str) -> None:
        """A call was refused before anything was known of it."""
        self._count(status)

    def _count(self, status: str) -> _Tally:
        second = int(self._clock())
        if second != self._second:
            self._second, self._in_second = second, 0
        self._in_second += 1
        if self._in_second > self._most_in_a_second:
            self._most_in_a_second = self._in_second
        if (recent := self._periods.get(period := second // _PERIOD)) is None:
            recent = self._periods.setdefault(period, _Tally())
            for old in [each for each in list(self._periods) if each <= period - _PERIODS]:
                self._periods.pop(old, None)
        recent.statuses[status] += 1
        self._total.statuses[status] += 1
        return recent

    def snapshot(self) -> dict[str, Any]:
        now = self._clock()
        first = int(now) // _PERIOD - _PERIODS + 1
        recent = [tally for period, tally in self._periods.copy().items() if period >= first]
        return {
            "streams": self._streams,
            "on_executor": self._on_executor,
            "running": self._running,
            "most_running": self._most_running,
            "most_in_a_second": self._most_in_a_second,
            "total": _summary([self._total], now - self._since),
            "recent": _summary(recent, now - max(self._since, first * _PERIOD)),
        }
