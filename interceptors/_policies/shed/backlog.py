"""Tells lasting overload from a burst, for calls that have no deadline to tell it by."""

from __future__ import annotations

import itertools
import math
from collections import deque

_TICK = 0.5
_SPANS = (4, 12, 36)  # ticks. The milder the overload, the longer it takes to stand out from chance.


class Backlog:
    """A burst adds to the backlog once. Overload adds to it in each of three spans of time in a row."""

    def __init__(self) -> None:
        self._readings: deque[tuple[int, int]] = deque(maxlen=3 * _SPANS[-1] + 1)  # (backlog, arrivals)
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
        return any(self._grew(span) for span in _SPANS if len(self._readings) > 3 * span)

    def _grew(self, span: int) -> bool:
        readings = [self._readings[-1 - steps * span] for steps in (3, 2, 1, 0)]
        spans = [
            (after[0] - before[0], after[1] - before[1]) for before, after in itertools.pairwise(readings)
        ]
        most = max(growth for growth, _ in spans)
        return all(growth > max(1.25 * math.sqrt(arrivals), most / 8) for growth, arrivals in spans)
