"""A refusal is cheap for a server but not free, so a client stops sending most of what would be refused."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass

from .. import _checks as checks
from .._wire import PRIORITIES
from . import Clock, Random


@dataclass(frozen=True, init=False)
class Throttle:
    """Sends about `ratio` times as many calls as the server has accepted in the last `window` seconds."""

    ratio: float
    window: float
    min_calls: int

    def __init__(self, ratio: float = 2.0, window: checks.Duration = 2.0, min_calls: int = 10) -> None:
        checks.freeze(
            self,
            ratio=checks.number("Throttle.ratio", ratio, 1, 100, above=True),
            window=checks.seconds("Throttle.window", window),
            min_calls=checks.whole("Throttle.min_calls", min_calls, 0),
        )


class _Tally:
    """Counts that fade. A call is counted once its fate is known, so a slow answer is no refusal."""

    def __init__(self, now: float) -> None:
        self.requests = self.accepts = 0.0
        self.counted_at = self.sent_at = now


class Throttler:
    """Keeps a tally for each priority, so that refusals of low calls do not hold critical ones back."""

    def __init__(self, policy: Throttle, clock: Clock, random: Random) -> None:
        self._policy = policy
        self._clock = clock
        self._random = random
        self._lock = threading.Lock()
        self._tallies = [_Tally(clock()) for _ in PRIORITIES]

    def admit(self, priority: int) -> bool:
        with self._lock:
            tally = self._faded(priority)
            # One call a second always goes, to learn of a recovery.
            if tally.counted_at - tally.sent_at < 1 and self._random() < self._share(tally):
                tally.requests += 1
                return False
            tally.sent_at = tally.counted_at
            return True

    def record(self, priority: int, *, accepted: bool) -> None:
        with self._lock:
            tally = self._faded(priority)
            tally.requests += 1
            tally.accepts += accepted

    def share(self, priority: int) -> float:
        """The share of calls now held back."""
        with self._lock:
            return self._share(self._faded(priority))

    def _share(self, tally: _Tally) -> float:
        excess = tally.requests - self._policy.ratio * tally.accepts - self._policy.min_calls
        return max(0.0, excess / (tally.requests + 1))

    def _faded(self, priority: int) -> _Tally:
        tally, now = self._tallies[priority], self._clock()
        kept = math.exp((tally.counted_at - now) / self._policy.window)
        tally.requests *= kept
        tally.accepts *= kept
        tally.counted_at = now
        return tally
