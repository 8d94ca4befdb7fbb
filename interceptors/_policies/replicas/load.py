"""How busy a replica is, as one number, by which the picker compares replicas."""

from __future__ import annotations

import math

from .. import Random

WARM_UP = 10.0  # seconds in which a new process fills its caches and pools, and its share grows to all of it
_FIRST_SHARE = 0.1  # of a full share: enough calls to warm it
_SITS_OUT = 1e9  # more than any real load, for the draws that a warming replica must lose
_PENALTY_FADES = 0.5  # seconds in which a failure's weight falls to 1/e, so one failure is soon forgotten
_NEGLIGIBLE = 0.2  # a smaller penalty is dropped, or it would lose every tie for ever


class Load:
    __slots__ = ("_random", "calls", "penalty_ends", "steady_at", "streams", "warm_at")

    def __init__(self, random: Random) -> None:
        self._random = random
        self.calls = self.streams = 0  # in flight
        self.steady_at = -math.inf  # from when its load is just what it has in flight
        self.warm_at = self.penalty_ends = -math.inf

    def value(self, now: float, stream: bool) -> float:
        """In calls. An open stream may be quiet for hours, so it counts only against another stream."""
        sits_out = now < self.warm_at and self._random() < (1 - _FIRST_SHARE) * (self.warm_at - now) / WARM_UP
        return self.calls + self.streams * stream + self._penalty(now) + _SITS_OUT * sits_out

    def warm_up(self, now: float) -> None:
        self.warm_at = self.steady_at = now + WARM_UP
        self.penalty_ends = -math.inf

    def penalize(self, now: float) -> None:
        """A failure weighs like a call that is still in flight, or failing fast would attract calls."""
        self.penalty_ends = now + _PENALTY_FADES * math.log((self._penalty(now) + 1) / _NEGLIGIBLE)
        self.steady_at = max(self.warm_at, self.penalty_ends)

    def _penalty(self, now: float) -> float:
        left = self.penalty_ends - now
        return _NEGLIGIBLE * math.exp(left / _PENALTY_FADES) if left > 0 else 0.0
