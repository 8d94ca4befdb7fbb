"""When a closed breaker opens. The circuit calls these under its lock."""

from __future__ import annotations

import itertools
import math
from collections import deque
from typing import NamedTuple

from .permit import Permit
from .settings import Breaker, opening_rate

_EVENTS = 10  # separate failures in a row that open it
_SAME_EVENT = 0.05  # seconds within which overlapping calls start, or fail, as one event
_RUN_FACTOR = 3  # a run must be this many times the longest recent one,
_CERTAIN_FAILURES, _CERTAIN_SECONDS = 60, 0.75  # or else have both this length and this age
_MEMORY_SECONDS, _MEMORY_ANSWERS = 10.0, 50  # a run fades over whichever of these takes longer
_SLOW_SHARE = 0.05  # slower calls in flight, for each failure, that keep it closed
_BUCKETS = 10


class Failed(NamedTuple):
    took: float = 0.0
    timed_out: bool = False
    in_run: bool = True  # under thresholds, False counts toward the rate alone


class _Sent(NamedTuple):
    at: float
    failures: int  # how long the run was by then


class Outage:
    """The default rule: a run of failures that neither one event, chance nor slow answers explain."""

    def __init__(self) -> None:
        self.run = 0  # failures since the last answer
        self._events = 0
        self._began = self._answered = self._event_started = self._event_ended = 0.0
        self._longest = 0.0  # of recent runs, fading
        self._in_flight: dict[Permit, _Sent] = {}  # calls sent during this run, oldest first

    @property
    def at_rest(self) -> bool:
        """No run is going on or remembered, so an answer changes nothing."""
        return not (self.run or self._longest)

    def sent(self, permit: Permit, now: float) -> None:
        """Needed only during a run, so a healthy method tracks nothing."""
        self._in_flight[permit] = _Sent(now, self.run)

    def released(self, permit: Permit) -> None:
        self._in_flight.pop(permit, None)

    def succeeded(self, now: float) -> None:
        if not self.at_rest:
            fade = min((now - self._answered) / _MEMORY_SECONDS, 1 / _MEMORY_ANSWERS)
            longest = max(self.run, self._longest * math.exp(-fade))
            self._longest, self._answered = longest if longest >= 1 else 0.0, now
            self.run = self._events = 0
            self._in_flight.clear()

    def failed(self, permit: Permit, now: float, failure: Failed) -> bool:
        """Whether to open."""
        sent = self._in_flight.pop(permit, None)
        if not self.run:
            self._began = now
        # A hang shows only as overlapping timeouts, so short deadlines separate events more finely.
        gap = min(_SAME_EVENT, failure.took / (2 * _EVENTS)) if failure.timed_out else _SAME_EVENT
        start = now - failure.took
        apart = min(now - self._event_ended, abs(start - self._event_started)) >= gap
        if not self.run or (sent and sent.failures == self.run) or apart:
            self._events += 1
            self._event_started, self._event_ended = start, now
        self.run += 1
        if sent is None:  # in flight when the run began, so perhaps lost to the same event as the first
            return False
        return self._events >= _EVENTS and not self._is_chance(now) and not self._may_be_slow(sent, now)

    def _is_chance(self, now: float) -> bool:
        """Whether a partly failing backend, like the one seen lately, could have produced this run."""
        certain = self.run >= _CERTAIN_FAILURES and now - self._began >= _CERTAIN_SECONDS
        return self.run <= _RUN_FACTOR * self._longest and not certain

    def _may_be_slow(self, failed: _Sent, now: float) -> bool:
        """Where failures are quick and answers slow, the answers of this run are still on their way."""
        enough = math.ceil(_SLOW_SHARE * self.run)
        sent = next(itertools.islice(self._in_flight.values(), enough - 1, None), None)
        return sent is not None and now - sent.at > 2 * (now - failed.at)


class Thresholds:
    """The rule of written settings: a failure rate over a window, or a fixed number of failures in a row."""

    at_rest = False  # every answer counts toward the rate

    def __init__(self, policy: Breaker, now: float) -> None:
        self.run = 0
        self._policy = policy
        self._rate = opening_rate(policy)
        self._past: deque[tuple[float, int, int]] = deque()  # (began, calls, failures)
        self._calls = self._failures = 0
        self._bucket_ends = now + policy.window / _BUCKETS

    def sent(self, permit: Permit, now: float) -> None:
        """Only outcomes count here."""

    def released(self, permit: Permit) -> None:
        """Only outcomes count here."""

    def succeeded(self, now: float) -> None:
        self._count(now)
        self.run = 0

    def failed(self, permit: Permit, now: float, failure: Failed) -> bool:
        self._count(now)
        self._failures += 1
        self.run += failure.in_run
        policy = self._policy
        if policy.consecutive_failures is not None and self.run >= policy.consecutive_failures:
            return True
        calls = self._calls + sum(bucket[1] for bucket in self._past)
        failures = self._failures + sum(bucket[2] for bucket in self._past)
        return self._rate is not None and calls >= policy.min_calls and failures / calls >= self._rate

    def _count(self, now: float) -> None:
        if now >= self._bucket_ends:
            width = self._policy.window / _BUCKETS
            self._past.append((self._bucket_ends - width, self._calls, self._failures))
            self._calls = self._failures = 0
            self._bucket_ends = now + width
            while self._past and self._past[0][0] < now - self._policy.window:
                self._past.popleft()
        self._calls += 1
