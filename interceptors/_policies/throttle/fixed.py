"""The rule of a `ratio`: a fixed number of calls for each one that the server accepts."""

from __future__ import annotations

import math

from .. import Random
from .careful import Slice

_ANY_TIME = Slice()  # this rule does not ask when a call was sent


class FixedRatio:
    """Counts that fade. A call is counted once its fate is known, so a slow answer is no refusal."""

    def __init__(self, ratio: float, window: float, min_calls: int, now: float, random: Random) -> None:
        self._ratio = ratio
        self._window = window
        self._min_calls = min_calls
        self._random = random
        self._requests = self._accepts = 0.0
        self._counted_at = self._sent_at = now

    def admit(self, now: float) -> Slice | None:
        share = self._share(now)
        # One call a second always goes, to learn of a recovery.
        if now - self._sent_at < 1 and self._random() < share:
            self._requests += 1
            return None
        self._sent_at = now
        return _ANY_TIME

    def record(self, now: float, sent_in: Slice, accepted: bool, shed: bool) -> None:
        self._fade(now)
        self._requests += 1
        self._accepts += accepted

    def _share(self, now: float) -> float:
        self._fade(now)
        excess = self._requests - self._ratio * self._accepts - self._min_calls
        return max(0.0, excess / (self._requests + 1))

    def _fade(self, now: float) -> None:
        kept = math.exp((self._counted_at - now) / self._window)
        self._requests *= kept
        self._accepts *= kept
        self._counted_at = now
