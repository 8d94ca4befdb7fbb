"""How long a method takes to give its first answer, from its latest good calls."""

from __future__ import annotations

import math
from collections import deque

_SAMPLES = 128
_TOO_FEW = 5
_REFRESH = 0.05
_HEADROOM = 1.25
_LONGEST_TAIL = 10  # medians. Slower calls met a stall, which says nothing of the calls that follow


class Latency:
    """Recording is one atomic append; the sorting is left to those who ask, which is under load only."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self.record = self._samples.append
        self._sorted_at = -math.inf
        self._quantiles = (0.0, 0.0)

    def quantiles(self, now: float) -> tuple[float, float]:
        """The median and the 95th percentile; both 0 while too little is known."""
        if now - self._sorted_at >= _REFRESH and len(self._samples) >= _TOO_FEW:
            ordered = sorted(self._samples)
            self._quantiles = ordered[len(ordered) // 2], ordered[int(len(ordered) * 0.95)]
            self._sorted_at = now
        return self._quantiles

    def needed(self, now: float, given: float) -> float:
        """The time a call should have left to be worth a worker that others are waiting for.

        Asking for less than the slow end lets the head of a long queue start and then expire, every time.
        But a method with a very long tail must still be able to wait for half the time it was `given`.
        """
        median, slow = self.quantiles(now)
        return max(_HEADROOM * median, min(_HEADROOM * slow, _LONGEST_TAIL * median, given / 2))
