"""How a method's latest calls went, and whether that shows a queue behind its handler.

Such a queue, at a connection pool or a lock, shows in three ways at once. Calls end in the order in which
they began. Each takes longer than those before it. And they end too slowly for a new call to make its
deadline. A handler that only got slower, a burst, a batch and one slow backend among several each lack one.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from typing import NamedTuple

from .limit import Reading
from .ticket import ShedTicket

_FEWEST = 8  # answers that are evidence of anything
_RECENT = 16
_IN_TURN = 0.6  # a call ends in turn if the calls admitted after it are this share of those still running
_RISE, _STEADY = 1.3, 1.1


class _Ending(NamedTuple):
    latency: float
    concurrency: int  # when it was admitted
    in_turn: bool
    late: bool


class _Bucket:
    """Answers that came close together."""

    __slots__ = ("answers", "first", "last", "seconds")

    def __init__(self, now: float) -> None:
        self.first = self.last = now
        self.answers = 0
        self.seconds = 0.0


class History:
    def __init__(self) -> None:
        self._recent: deque[_Ending] = deque(maxlen=_RECENT)
        self._buckets: deque[_Bucket] = deque(maxlen=48)
        self.latency = 0.0  # a quick moving average
        self.baseline = 0.0  # the latency when nothing queues: it falls readily and rises slowly
        self.settled = False  # until then it rests on the first few answers, which are the quick ones
        self.calm = Reading(0.0, 0.0)  # how it ran when the baseline last moved
        self._last_mean = 0.0
        self._since = _Bucket(-math.inf)  # the answers since the baseline last moved

    def record(self, now: float, ticket: ShedTicket, behind: int, running: int) -> None:
        """Takes a call that `behind` others were admitted after."""
        latency, late = now - ticket.since, ticket.late
        self._recent.append(_Ending(latency, ticket.concurrency, behind >= _IN_TURN * (running - 1), late))
        self.latency += (latency - self.latency) / min(4, len(self._recent))
        if ticket.cut:
            return
        if not self._buckets or now - self._buckets[-1].first > self.latency / 8:
            self._buckets.append(_Bucket(now))
        bucket = self._buckets[-1]
        bucket.last = now
        bucket.answers += 1
        bucket.seconds += latency

    def learn_baseline(self, now: float, latency: float) -> None:
        since = self._since
        since.answers += 1
        since.seconds += latency
        mean = since.seconds / since.answers
        if since.first == -math.inf:  # the first calls, which found the service empty
            self.baseline = self._last_mean = mean
            if since.answers >= 4:
                self._since = _Bucket(now)
        elif since.answers >= _RECENT and now - since.first >= max(0.25, mean):
            if mean < _STEADY * self._last_mean:  # one that still climbs may be a queue that builds
                weight = 1 if not self.settled else 0.1 if mean > self.baseline else 0.3
                self.baseline += weight * (mean - self.baseline)
                self.settled, self.calm = True, Reading(since.seconds / (now - since.first), self.baseline)
            self._last_mean = mean
            self._since = _Bucket(now)

    def is_known(self) -> bool:
        return len(self._recent) >= _FEWEST / 2

    def quickest(self) -> float:
        return min((ending.latency for ending in self._recent), default=0.0)

    def median(self) -> float:
        return statistics.median_low([ending.latency for ending in self._recent] or [0.0])

    def latest(self) -> Reading:
        """The mean concurrency and latency of the last few calls."""
        latest = list(self._recent)[-_FEWEST:]
        latency = sum(ending.latency for ending in latest) / len(latest)
        return Reading(sum(ending.concurrency for ending in latest) / len(latest), max(latency, 1e-6))

    def _window(self, now: float) -> list[_Bucket]:
        """The answers that came while the slowest of the recent calls ran, newest first."""
        since = now - 1.01 * max(ending.latency for ending in self._recent)
        return list(itertools.takewhile(lambda bucket: bucket.last >= since, reversed(self._buckets)))

    def throughput(self, now: float) -> float:
        """Answers a second, as counted or by Little's law, whichever is more."""
        window, latest = self._window(now), self.latest()
        answers = sum(bucket.answers for bucket in window[:-1])
        counted = answers / max(now - window[-1].last, 1e-6) if answers else 0.0
        return max(counted, latest.concurrency / latest.latency * (1 - self.late_share()))

    def late_share(self) -> float:
        return sum(ending.late for ending in self._recent) / len(self._recent)

    def falls_behind(self, now: float, calls: int, seconds: float) -> bool:
        """Whether `calls` are surely more than it answers in `seconds`. One silence does not count."""
        calls_at_least, window = calls - math.sqrt(calls), self._window(now)
        answers = sum(bucket.answers for bucket in window[:-1])
        if len(self._recent) < _FEWEST or not answers or calls_at_least <= self.throughput(now) * seconds:
            return False
        silences = [later.first - earlier.last for later, earlier in itertools.pairwise(window)]
        busy = window[0].last - window[-1].last - max(silences)
        return busy >= self.latency / 4 and calls_at_least * busy > answers * seconds

    def queue_grows(self, now: float) -> bool:
        """Calls end in turn, and take clearly longer than they did one latency ago."""
        if sum(ending.in_turn for ending in list(self._recent)[-_FEWEST:]) < _FEWEST - 1:
            return False
        window = self._window(now)
        older = window[len(window) * 2 // 3 :]
        answers = sum(bucket.answers for bucket in older)
        return self.latency * answers > _RISE * sum(bucket.seconds for bucket in older)

    def misses_deadlines(self) -> bool:
        """Half of the calls are late, and next to none gets past the others."""
        recent = self._recent
        late, in_turn = sum(ending.late for ending in recent), sum(ending.in_turn for ending in recent)
        return late >= _RECENT / 2 and in_turn >= _RECENT - 1
