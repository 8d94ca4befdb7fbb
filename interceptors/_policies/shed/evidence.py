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

from .limit import TINY, Reading
from .queues import deadline_class
from .ticket import ShedTicket

_RECENT = 16  # answers that are kept: half of them late is no accident
_FEWEST = 8  # answers that show a trend
FIRST_ANSWERS = 4  # they found the service empty, and give the first baseline
_QUICK_MEAN = 4  # answers over which `latency` is smoothed, so that it keeps up with a growing queue
_BUCKETS_PER_LATENCY, _BUCKETS = 8, 48  # enough to see a trend within a latency, and to look back over six
_WINDOW = 1.01  # of the slowest latency, so that rounding does not drop the answers from when it began
_IN_TURN = 0.6  # a call ends in turn if the calls admitted after it are this share of those still running
_RISE = 1.3  # of latency, which is more than noise
_OLDER = 2 / 3  # of the window; a rise is measured from the answers that are older
_STEADY = 1.1  # a mean that rises by less is no queue that builds
_BASELINE_SPAN = 0.25  # seconds at least between moves of the baseline, so that a hiccup does not move it
_BASELINE_UP, _BASELINE_DOWN = 0.1, 0.3  # weights: a queue can only raise latency, so a fall is surer
_FEW_RUNNING = 8  # calls, among which one is seldom late for having queued
_AS_SLOW = 2  # latencies within this factor are of one kind of call


class _Ending(NamedTuple):
    latency: float
    concurrency: int  # when it was admitted
    in_turn: bool
    late: bool
    timeout: float


class _Bucket:
    """Answers that came close together."""

    __slots__ = ("answers", "first", "last", "seconds")

    def __init__(self, now: float) -> None:
        self.first = self.last = now
        self.answers = 0
        self.seconds = 0.0


class History:
    def __init__(self) -> None:
        self.recent: deque[_Ending] = deque(maxlen=_RECENT)
        self._buckets: deque[_Bucket] = deque(maxlen=_BUCKETS)
        self.latency = 0.0  # a quick moving average
        self.baseline = 0.0  # the latency when nothing queues
        self.settled = False  # until then it rests on the first few answers, which are the quick ones
        self.calm = Reading(0.0, 0.0)  # how it ran when the baseline last moved
        self._last_mean = 0.0
        self._since = _Bucket(-math.inf)  # the answers since the baseline last moved
        self._dearest = _Ending(0.0, 1, False, False, 0.0)  # the call that a queue explains least
        self._dearest_at = self._passed_at = -math.inf  # when one as slow, and one far quicker, last ended

    def record(self, now: float, ticket: ShedTicket, behind: int, running: int) -> None:
        """Takes a call that `behind` others were admitted after."""
        latency, in_turn, dear = now - ticket.since, behind >= _IN_TURN * (running - 1), self._dearest
        self.recent.append(
            ending := _Ending(latency, ticket.concurrency, in_turn, ticket.late, ticket.timeout)
        )
        self.latency += (latency - self.latency) / min(_QUICK_MEAN, len(self.recent))
        forgotten = now - self._dearest_at > _AS_SLOW * dear.latency
        if forgotten or latency * dear.concurrency > dear.latency * ticket.concurrency:
            self._dearest, self._dearest_at = ending, now
        elif _AS_SLOW * latency > dear.latency:
            self._dearest_at = now
        if ticket.cut:
            return
        if not in_turn and not ticket.late and _AS_SLOW * latency < max(self.latency, dear.latency):
            self._passed_at = now
        if not self._buckets or now - self._buckets[-1].first > self.latency / _BUCKETS_PER_LATENCY:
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
        if since.first == -math.inf:
            self.baseline = self._last_mean = mean
            if since.answers >= FIRST_ANSWERS:
                self._since = _Bucket(now)
        elif since.answers >= _RECENT and now - since.first >= max(_BASELINE_SPAN, mean):
            if mean < _STEADY * self._last_mean:
                weight = 1 if not self.settled else _BASELINE_UP if mean > self.baseline else _BASELINE_DOWN
                self.baseline += weight * (mean - self.baseline)
                self.settled, self.calm = True, Reading(since.seconds / (now - since.first), self.baseline)
            self._last_mean = mean
            self._since = _Bucket(now)

    def quickest(self) -> float:
        return min((ending.latency for ending in self.recent), default=0.0)

    def median(self) -> float:
        return statistics.median_low([ending.latency for ending in self.recent] or [0.0])

    def usual_timeout(self, above: int) -> float:
        """That of the recent calls whose deadline class is above this one. There must be one."""
        timeouts = sorted(ending.timeout for ending in self.recent)
        if deadline_class(timeouts[0]) <= above:
            timeouts = [timeout for timeout in timeouts if deadline_class(timeout) > above]
        return timeouts[(len(timeouts) - 1) // 2]

    def latest(self) -> Reading:
        """The mean concurrency and latency of the last few calls."""
        latest = list(self.recent)[-_FEWEST:]
        latency = sum(ending.latency for ending in latest) / len(latest)
        return Reading(sum(ending.concurrency for ending in latest) / len(latest), max(latency, TINY))

    def _window(self, now: float) -> list[_Bucket]:
        """The answers that came while the slowest of the recent calls ran, newest first."""
        since = now - _WINDOW * max(ending.latency for ending in self.recent)
        return list(itertools.takewhile(lambda bucket: bucket.last >= since, reversed(self._buckets)))

    def throughput(self, now: float) -> float:
        """Answers a second, as counted or by Little's law, whichever is more."""
        window, latest = self._window(now), self.latest()
        answers = sum(bucket.answers for bucket in window[:-1])
        counted = answers / max(now - window[-1].last, TINY) if answers else 0.0
        in_time = 1 - sum(ending.late for ending in self.recent) / len(self.recent)
        return max(counted, latest.concurrency / latest.latency * in_time)

    def falls_behind(self, now: float, calls: int, seconds: float) -> bool:
        """Whether `calls` are surely more than it answers in `seconds`. One silence does not count."""
        calls_at_least, window = calls - math.sqrt(calls), self._window(now)
        answers = sum(bucket.answers for bucket in window[:-1])
        if len(self.recent) < _FEWEST or not answers or calls_at_least <= self.throughput(now) * seconds:
            return False
        silences = [later.first - earlier.last for later, earlier in itertools.pairwise(window)]
        busy = window[0].last - window[-1].last - max(silences)
        return calls_at_least * busy > answers * seconds

    def queue_grows(self, now: float) -> bool:
        """Calls end in turn, and take clearly longer than they did one latency ago."""
        if sum(ending.in_turn for ending in list(self.recent)[-_FEWEST:]) < _FEWEST - 1:
            return False
        window = self._window(now)
        older = window[int(len(window) * _OLDER) :]
        answers = sum(bucket.answers for bucket in older)
        return self.latency * answers > _RISE * sum(bucket.seconds for bucket in older)

    def misses_deadlines(self, timeout: float) -> bool:
        """Half of the calls were late with about this much time or more, and nearly all end in turn."""
        late = [ending.timeout for ending in self.recent if ending.late]
        if len(late) < _RECENT / 2 or sum(ending.in_turn for ending in self.recent) < _RECENT - 1:
            return False
        return sum(deadline_class(each) >= deadline_class(timeout) for each in late) >= _RECENT / 2

    def slowed_by_load(self) -> bool:
        """Whether calls are far slower than the slowest that found few others running."""
        return self.latency > _AS_SLOW * self._dearest.latency

    def has_dear_calls(self, now: float) -> bool:
        """Whether some calls are slow by nature, while quick ones get past. A limit would hold those up."""
        return now - self._passed_at < _AS_SLOW * self._dearest.latency and not self.slowed_by_load()

    def is_late_by_nature(self, now: float) -> bool:
        """Whether such a dear call was late even among a few calls, so that no limit would save its kind."""
        return self._dearest.late and self._dearest.concurrency <= _FEW_RUNNING and self.has_dear_calls(now)
