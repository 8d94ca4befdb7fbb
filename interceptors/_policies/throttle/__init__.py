"""A refusal is cheap for a server but not free, so a client stops sending most of what would be refused."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from ... import _checks as checks
from ..._wire import PRIORITIES
from .. import Clock, Random
from ..written import DefaultFloat, DefaultInt, KnowsWritten, written
from .careful import Careful, Slice
from .fixed import FixedRatio

__all__ = ["Slice", "Throttle", "Throttler"]

_RATIO, _WINDOW, _MIN_CALLS = DefaultFloat(2), DefaultFloat(2), DefaultInt(10)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Throttle(KnowsWritten):
    """With no arguments, holds calls back from an overloaded server for as long as that costs no answers.

    With any argument, sends about `ratio` times as many calls as the server has accepted in the last `window`
    seconds, whatever that costs.
    """

    ratio: float
    window: float
    min_calls: int

    def __init__(
        self, ratio: float = _RATIO, window: checks.Duration = _WINDOW, min_calls: int = _MIN_CALLS
    ) -> None:
        self._fill(
            {"ratio": ratio, "window": window, "min_calls": min_calls},
            ratio=checks.number("Throttle.ratio", ratio, 1, 100, above=True),
            window=checks.seconds("Throttle.window", window),
            min_calls=int(checks.whole("Throttle.min_calls", min_calls, 0)),
        )


class Throttler:
    """Keeps a rule for each priority, so that refusals of low calls do not hold critical ones back."""

    def __init__(self, policy: Throttle, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._rules = [
            FixedRatio(policy.ratio, policy.window, policy.min_calls, clock(), random)
            if written(policy)
            else Careful(clock(), random)
            for _ in PRIORITIES
        ]

    def admit(self, priority: int) -> Slice | None:
        """None holds the call back. Otherwise the result goes to `record`, with the call's fate."""
        with self._lock:
            return self._rules[priority].admit(self._clock())

    def record(self, priority: int, sent_in: Slice, *, accepted: bool, shed: bool = False) -> None:
        """`shed` is a refusal in which the server said that it is overloaded by all its callers together."""
        with self._lock:
            self._rules[priority].record(self._clock(), sent_in, accepted, shed)
