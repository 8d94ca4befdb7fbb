"""When a breaker opens, and its reach (see `reach.py`). The circuit calls these under its lock."""

from __future__ import annotations

import heapq
import itertools
import math
import statistics
from collections import deque
from typing import NamedTuple

from .permit import Permit
from .settings import MIN_CALLS, WINDOW, Breaker, opening_rate

_EVENTS = 10  # separate failures in a row that open it
_SAME_EVENT = 0.05  # seconds within which overlapping calls start, or end, as one event
_SLOW_SHARE = 0.05  # slower calls in flight, for each failure, that keep it closed
_FAR_LONGER = 2  # times as long as failures take: a call that is still open by then is not one of them

_CHANCE = 1e-6  # a run this unlikely is an outage. A busy method has thousands of runs an hour
_MOST_RUNS = 100  # so is one of this many times the mean length, however few answers that mean rests on
_LONGEST_RUN = 30.0  # and one that has lasted this many seconds
_MOSTLY_FAILING = 8  # failures for each answer. Answers so few may all be one caller's, and come in bursts
_ANSWERS_KEPT = 30  # about how many the mean goes by: enough to be steady, few enough to follow a change
_HEALTHY_ANSWERS, _HEALTHY_SECONDS = 10, 1.0  # in a row, after which the failures are forgotten

_BUCKETS = 10  # that a window of calls moves by
_REACHES_KEPT = 100  # the latest failures whose median reach a fixed rule goes by


class Failed(NamedTuple):
    took: float = 0.0
    timed_out: bool = False
    in_run: bool = True  # under thresholds, False counts toward the rate alone
    reach: float = math.inf


class _Sent(NamedTuple):
    at: float
    failures: int  # how long the run was by then


class _History:
    """The answers that have lately come among failures, which show a backend that is partly up."""

    def __init__(self) -> None:
        self.answers = self._failures = 0.0  # both fade
        self._counted_at = self._streak_began = 0.0
        self._streak = 0  # answers since the last failure

    def answered(self, now: float, run: int) -> None:
        if run:
            self._streak, self._streak_began = 0, now
        self._streak += 1
        if self._streak >= _HEALTHY_ANSWERS and now - self._streak_began >= _HEALTHY_SECONDS:
            self.answers = self._failures = 0.0
        elif run or now - self._counted_at >= _SAME_EVENT:  # a batch of answers is one piece of luck
            kept, self._counted_at = 1 - 1 / _ANSWERS_KEPT, now
            self.answers, self._failures = self.answers * kept + 1, self._failures * kept + run

    def explains(self, run: int) -> bool:
        """After f failures among a answers, the chance of n more in a row is about (f / (f + n)) ** a."""
        answers, failures = self.answers, self._failures
        if run * answers >= _MOST_RUNS * failures:
            return False
        return failures >= _MOSTLY_FAILING * answers or (failures / (failures + run)) ** answers > _CHANCE


class Outage:
    """The default rule: a run of failures that neither one event, chance nor slow answers explain."""

    def __init__(self) -> None:
        self.run = 0  # failures since the last answer
        self._began = self._event_started = self._event_ended = 0.0
        self._history = _History()
        self._in_flight: dict[Permit, _Sent] = {}  # calls sent during this run, oldest first
        self._event_reach: float | None = None  # of the latest event
        self._reaches: list[float] = []  # a heap of the longest among the events before it
        self._took: deque[float] = deque(maxlen=_EVENTS)  # by the latest failures of calls sent in the run

    @property
    def at_rest(self) -> bool:
        """No run is going on or remembered, so an answer changes nothing."""
        return not (self.run or self._history.answers)

    @property
    def reach(self) -> float:
        """The most time that a call failed with in each of ten events."""
        return heapq.nlargest(_EVENTS, [self._event_reach or 0.0, *self._reaches])[-1]

    @property
    def patience(self) -> float:
        """A call that stays open for longer than this has not met what the run's calls met."""
        return _FAR_LONGER * max(self._took, default=0.0)

    def sent(self, permit: Permit, now: float) -> None:
        """Needed only during a run, so a healthy method tracks nothing."""
        self._in_flight[permit] = _Sent(now, self.run)

    def released(self, permit: Permit) -> None:
        self._in_flight.pop(permit, None)

    def restart(self) -> None:
        """Later failures must open it by themselves."""
        self._in_flight.clear()
        self._reaches.clear()
        self._took.clear()
        self._event_reach = None

    def succeeded(self, permit: Permit, now: float) -> None:
        # Calls from before an outage still answer as it begins, and show nothing of what came after.
        if self._history.answers or (self.run and not permit.shared):
            self._history.answered(now, self.run)
        if self.run:
            self.run = 0
            self.restart()

    def failed(self, permit: Permit, now: float, failure: Failed) -> bool:
        """Whether to open."""
        sent = self._in_flight.pop(permit, None)
        if not self.run:
            self._began = now
        follows = permit.probe or (sent is not None and sent.failures == self.run)
        self._add_to_event(now, failure, follows=follows)
        self.run += 1
        if not permit.shared:
            self._took.append(failure.took)
        if sent is None:  # in flight when the run began, so perhaps lost to the same event as the first
            return False
        by_chance = now - self._began < _LONGEST_RUN and self._history.explains(self.run)
        if len(self._reaches) + 1 < _EVENTS or by_chance or self._may_be_slow(sent, now):
            return False
        self._history = _History()  # the backend is no longer as it was
        return True

    def _add_to_event(self, now: float, failure: Failed, *, follows: bool) -> None:
        # A hang shows only as overlapping timeouts, so short deadlines separate events more finely.
        gap = min(_SAME_EVENT, failure.took / (2 * _EVENTS)) if failure.timed_out else _SAME_EVENT
        start = now - failure.took
        apart = min(now - self._event_ended, abs(start - self._event_started)) >= gap
        if self._event_reach is not None:
            if not (follows or apart):
                self._event_reach = max(self._event_reach, failure.reach)
                return
            push = heapq.heappush if len(self._reaches) < _EVENTS else heapq.heappushpop
            push(self._reaches, self._event_reach)
        self._event_started, self._event_ended, self._event_reach = start, now, failure.reach

    def _may_be_slow(self, failed: _Sent, now: float) -> bool:
        """Where failures are quick and answers slow, the answers of this run are still on their way."""
        enough = math.ceil(_SLOW_SHARE * self.run)
        sent = next(itertools.islice(self._in_flight.values(), enough - 1, None), None)
        return sent is not None and now - sent.at > _FAR_LONGER * (now - failed.at)


class Thresholds:
    """The fixed rule: a failure rate over a window, or a number of failures in a row."""

    at_rest = False  # every answer counts toward the rate
    patience = math.inf

    def __init__(self, policy: Breaker) -> None:
        self.run = 0
        self.reach = math.inf
        self._rate, self._most_in_a_row = opening_rate(policy), policy.consecutive_failures or math.inf
        self._window, self._min_calls = policy.window or WINDOW, policy.min_calls or MIN_CALLS
        self.restart()

    def restart(self) -> None:
        """Later failures must open it by themselves."""
        self._past: deque[tuple[float, int, int]] = deque()  # (began, calls, failures)
        self._reaches: deque[float] = deque(maxlen=_REACHES_KEPT)  # latest first
        self._calls = self._failures = self._in_a_row = 0
        self._bucket_ends = -math.inf

    def sent(self, permit: Permit, now: float) -> None:
        """Only outcomes count here."""

    def released(self, permit: Permit) -> None:
        """Only outcomes count here."""

    def succeeded(self, permit: Permit, now: float) -> None:
        self._count(now)
        self.run = self._in_a_row = 0

    def failed(self, permit: Permit, now: float, failure: Failed) -> bool:
        self._count(now)
        self._failures += 1
        self._reaches.appendleft(failure.reach)
        self.run += failure.in_run
        self._in_a_row = failures = self._in_a_row + failure.in_run
        if failures < self._most_in_a_row:
            calls = self._calls + sum(bucket[1] for bucket in self._past)
            failures = self._failures + sum(bucket[2] for bucket in self._past)
            if self._rate is None or calls < self._min_calls or failures / calls < self._rate:
                return False
        self.reach = statistics.median_low(itertools.islice(self._reaches, failures))
        return True

    def _count(self, now: float) -> None:
        if now >= self._bucket_ends:
            width = self._window / _BUCKETS
            self._past.append((self._bucket_ends - width, self._calls, self._failures))
            self._calls = self._failures = 0
            self._bucket_ends = now + width
            while self._past and self._past[0][0] < now - self._window:
                self._past.popleft()
        self._calls += 1
