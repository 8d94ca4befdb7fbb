"""A refusal is cheap for a server but not free, so a client stops sending most of what would be refused."""

from __future__ import annotations

import math
import statistics
import threading
from collections import deque
from dataclasses import dataclass

from ... import _checks as checks
from ..._wire import PRIORITIES
from .. import Clock, Random
from ..reach import has_more_time
from .careful import Careful, Slice
from .fixed import FixedRatio

__all__ = ["Slice", "Throttle", "Throttler"]

_REACHES_KEPT = 20  # the latest refusals, whose median reach it goes by


@dataclass(frozen=True, init=False)
class Throttle:
    """Holds calls back from an overloaded server for as long as that costs no answers.

    With a `ratio`, sends about that many times as many calls as the server has accepted in the last `window`
    seconds, whatever that costs. `window` and `min_calls` apply only then.
    """

    ratio: float | None
    window: float
    min_calls: int

    def __init__(
        self, ratio: float | None = None, window: checks.Duration = 2.0, min_calls: int = 10
    ) -> None:
        checks.freeze(
            self,
            ratio=None if ratio is None else checks.number("Throttle.ratio", ratio, 1, 100, above=True),
            window=checks.seconds("Throttle.window", window),
            min_calls=checks.whole("Throttle.min_calls", min_calls, 0),
        )


class Throttler:
    """Keeps a rule for each priority, so that refusals of low calls do not hold critical ones back."""

    def __init__(self, policy: Throttle, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._rules = [
            FixedRatio(policy.ratio, policy.window, policy.min_calls, clock(), random)
            if policy.ratio is not None
            else Careful(clock(), random)
            for _ in PRIORITIES
        ]
        self._reaches: deque[float] = deque(maxlen=_REACHES_KEPT)
        self._reach = math.inf

    def admit(self, priority: int, timeout: float = math.inf) -> Slice | None:
        """None holds the call back. Otherwise the result goes to `record`, with the call's fate."""
        if has_more_time(timeout, self._reach):
            return Slice()
        with self._lock:
            return self._rules[priority].admit(self._clock())

    def record(
        self, priority: int, sent_in: Slice, *, accepted: bool, shed: bool = False, reach: float = math.inf
    ) -> None:
        """`shed` is a refusal in which the server said that it is overloaded by all its callers together."""
        with self._lock:
            self._rules[priority].record(self._clock(), sent_in, accepted, shed)
            if not accepted:
                self._reaches.append(reach)
                self._reach = statistics.median_high(self._reaches)
