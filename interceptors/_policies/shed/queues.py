"""Where a method's calls wait, and when one that waits is refused.

Calls that miss their deadline say nothing about calls that have more time. So each class of deadlines has a
queue of its own, which stands only when its own calls cannot be served. Until then none of them is refused
while it can still make its deadline.
"""

from __future__ import annotations

import itertools
import math
from collections import deque

from ..compartment.queue import ANSWER_TIME, Queue

LONGEST_DEADLINE = 60.0  # seconds; a longer one is as good as none
NO_DEADLINE = 1000  # the class of such calls, above all others
STANDING_CALLS = 16  # a standing queue keeps these and one for each slot, so that chance does not empty it

_SHORTEST_DEADLINE = 0.001  # seconds; this bounds the number of classes
_ANSWER_SHARE = 0.05  # the most of a deadline that is set aside for the answer's way back
_TICK = 0.5  # seconds between readings of a backlog
_SPANS = (4, 12, 36)  # ticks. The milder the overload, the longer it takes to stand out from chance
_SPANS_IN_A_ROW = 3  # one burst can straddle two
_DEVIATIONS = 1.25  # of Poisson arrivals, by which a backlog must grow in each span
_EVEN_GROWTH = 1 / 8  # of the largest span's growth, so that chance on both sides of a burst does not count


def deadline_class(timeout: float) -> int:
    """Each class spans a factor of two. Usual timeouts, such as 0.25, 1, 2 and 5 s, are not near an edge."""
    return NO_DEADLINE if timeout > LONGEST_DEADLINE else round(math.log2(max(timeout, _SHORTEST_DEADLINE)))


def time_to_spare(timeout: float, latency: float) -> float:
    return timeout - latency - min(ANSWER_TIME, _ANSWER_SHARE * timeout)


class DeadlineQueue(Queue):
    """For the calls of one method and one class of deadlines."""

    def __init__(self, deadline_class: int) -> None:
        super().__init__()
        self.deadline_class = deadline_class
        self.latency = 0.0  # of its last call
        self.used_at = -math.inf
        self.stood: dict[int, tuple[float, int]] = {}  # for a priority: since when, and its size then


class Backlog:
    """Tells lasting overload from a burst, for calls that have no deadline to tell it by.

    A burst adds to the backlog once. Overload adds to it in each of several spans of time in a row.
    """

    def __init__(self) -> None:
        self._readings: deque[tuple[int, int]] = deque(maxlen=_SPANS_IN_A_ROW * _SPANS[-1] + 1)
        self._read_at = -math.inf
        self._arrivals = 0

    def arrived(self, now: float, backlog: int) -> None:
        """Takes a new call, and how many it found running or waiting."""
        if now - self._read_at >= _TICK:
            missed = min((now - self._read_at) / _TICK, _SPANS[-1]) if self._readings else 1
            self._readings.extend([(backlog, self._arrivals)] * int(missed))
            self._read_at = now
        self._arrivals += 1

    def keeps_growing(self) -> bool:
        return any(self._grew(span) for span in _SPANS if len(self._readings) > _SPANS_IN_A_ROW * span)

    def _grew(self, span: int) -> bool:
        readings = [self._readings[-1 - steps * span] for steps in range(_SPANS_IN_A_ROW, -1, -1)]
        spans = [(new[0] - old[0], new[1] - old[1]) for old, new in itertools.pairwise(readings)]
        least = _EVEN_GROWTH * max(growth for growth, _ in spans)
        return all(growth > max(_DEVIATIONS * math.sqrt(arrivals), least) for growth, arrivals in spans)
