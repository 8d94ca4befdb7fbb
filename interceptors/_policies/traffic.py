"""A summary of one method's calls, for live status. None is kept until status has been asked for.

Nothing here takes a lock, since a finalizer may end a call. A count that a race loses is of no consequence.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from . import Clock

HISTOGRAMS = ("latency", "first_message", "time_left")
MOST_CALLERS = 64  # inbound methods that are told apart for one outgoing method
OTHER_CALLERS = "_OTHER/_OTHER"

_STEPS = 32  # buckets for each doubling, so a quantile is at most 2.2% too high
_SHORTEST, _LONGEST = 1e-5, 1e6  # seconds
_PERIOD, _PERIODS = 10, 6  # "recent" is the last minute
_QUANTILES = {"p1": 0.01, "p50": 0.5, "p99": 0.99, "p999": 0.999, "max": 1}
_FAILURES_KEPT = 32  # enough to catch some of a handler's repeats under any load


class _Handlers:
    running = 0


HANDLERS = _Handlers()  # of all the process's methods


def _bucket(seconds: float) -> int:
    return math.ceil(math.log2(min(seconds, _LONGEST) if seconds > _SHORTEST else _SHORTEST) * _STEPS)


def quantiles(histogram: Mapping[str, int]) -> dict[str, float] | None:
    """From counts by bucket, as a summary has them. Those of several processes can be added up first."""
    total, below, found = sum(histogram.values()), 0, dict[str, float]()
    for bucket in sorted(histogram, key=int):
        below += histogram[bucket]
        for name, share in _QUANTILES.items():
            if below >= share * total:
                found.setdefault(name, float(f"{2 ** (int(bucket) / _STEPS):.3g}"))
    return found or None


class _Tally:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.not_run: Counter[str] = Counter()  # of those, the calls that were refused or left the queue
        self.latency: Counter[int] = Counter()
        self.first_message: Counter[int] = Counter()
        self.time_left: Counter[int | None] = Counter()  # None counts calls with no deadline
        self.made_for: Counter[tuple[str, str]] = Counter()  # by inbound method and event


def _summary(tallies: list[_Tally], seconds: float) -> dict[str, Any]:
    joined = _Tally()
    for tally in tallies:
        for name, counts in vars(tally).items():
            getattr(joined, name).update(dict(counts))  # copied first, as calls go on ending
    no_deadline = joined.time_left.pop(None, 0)
    buckets = {name: {str(at): count for at, count in getattr(joined, name).items()} for name in HISTOGRAMS}
    made_for: dict[str, dict[str, int]] = {}
    for (caller, event), count in joined.made_for.items():
        made_for.setdefault(caller, {})[event] = count
    return {
        "seconds": round(seconds, 3),
        "calls": joined.statuses.total(),
        "statuses": dict(joined.statuses),
        "not_run": dict(joined.not_run),
        **{name: quantiles(histogram) for name, histogram in buckets.items()},
        "no_deadline": no_deadline,
        "made_for": made_for,
        "buckets": buckets,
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
        self._running = self._most_running = self._active_periods = 0
        self._streams = self._on_executor = False
        self._callers: set[str] = set()
        self._failures: deque[tuple[object, float]] = deque(maxlen=_FAILURES_KEPT)

    def started(self, handler: object) -> None:
        """A handler begins. Its `ended` must say that it `ran`."""
        if not (self._on_executor or inspect.iscoroutinefunction(handler)):
            self._on_executor = not inspect.isasyncgenfunction(handler)
        HANDLERS.running += 1
        self._running = running = self._running + 1
        if running > self._most_running:
            self._most_running = running

    def ended(
        self,
        status: str,
        latency: float | None,
        time_left: float | None,
        first_message: float | None = None,
        *,
        streams: bool,
        ran: bool = False,
        caller: str = "",
        events: Iterable[str] = (),
    ) -> None:
        """`latency` is None for a call that was refused, and `time_left` is what it had at its start.

        An outgoing call's `events` are counted under `caller`, the inbound method that it was made for.
        """
        HANDLERS.running -= ran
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
        else:
            recent.not_run[status] += 1
            total.not_run[status] += 1
        if first_message is not None:
            took = _bucket(first_message)
            recent.first_message[took] += 1
            total.first_message[took] += 1
        for event in events:
            pair = (caller if caller in self._callers else self._new_caller(caller)), event
            recent.made_for[pair] += 1
            total.made_for[pair] += 1

    def _new_caller(self, caller: str) -> str:
        if len(self._callers) >= MOST_CALLERS and "/" in caller:
            return OTHER_CALLERS
        self._callers.add(caller)
        return caller

    def failed_again(self, request: object, began: float, now: float) -> bool:
        """Notes a failed call. True if one for the same request had failed before this one began."""
        again = any(earlier == request and ended <= began for earlier, ended in self._failures.copy())
        self._failures.append((request, now))
        return again

    def turned_away(self, status: str) -> None:
        """A call was refused before anything was known of it."""
        self._count(status).not_run[status] += 1
        self._total.not_run[status] += 1

    def _count(self, status: str) -> _Tally:
        second = int(self._clock())
        if second != self._second:
            self._second, self._in_second = second, 0
        self._in_second += 1
        if self._in_second > self._most_in_a_second:
            self._most_in_a_second = self._in_second
        if (recent := self._periods.get(period := second // _PERIOD)) is None:
            recent = self._periods.setdefault(period, _Tally())
            self._active_periods += 1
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
            "active_seconds": self._active_periods * _PERIOD,
            "total": _summary([self._total], now - self._since),
            "recent": _summary(recent, now - max(self._since, first * _PERIOD)),
        }
