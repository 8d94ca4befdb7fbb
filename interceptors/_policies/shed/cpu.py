"""Notices handlers that fill the interpreter (the GIL or the event loop), and finds their first limit.

Such handlers starve the intake of calls, so their queue forms inside gRPC and leaves no other evidence.
"""

from __future__ import annotations

import math

from .limit import HEADROOM
from .method import MethodState
from .ticket import LONG_HOLD

_FULL, _ROOMY = 0.75, 0.5  # shares of the time; the gap keeps the verdict from flapping
_SPAN, _SPAN_WHEN_FULL = 0.05, 0.25  # seconds measured: quick to notice, and slow to believe in a lull
_SPAN_CALLS = 3  # and at least this many calls' worth
_WEIGHT = 0.25  # of each call in its method's mean
_FIRST_CALLS = 100  # until then, a baseline may rest on calls that shared the interpreter
_WAITS_TOO = 1.5  # a call that lasts this many times its computing leaves room for a second one
_ONE_SLOT = 0.6  # of the usual limit and baseline, which rounds to one slot and keeps it there


class Interpreter:
    def __init__(self) -> None:
        self.full = False
        self._held, self._since = 0.0, -math.inf

    def record(self, method: MethodState, now: float, seconds: float) -> None:
        """Takes a call that has held it for `seconds`."""
        mean = method.interpreter_seconds
        method.interpreter_seconds = mean = mean + (seconds - mean) * (_WEIGHT if mean else 1)
        if self._since == -math.inf:
            self._since = now - seconds
        self._held += seconds
        if (span := now - self._since) >= max(_SPAN_WHEN_FULL if self.full else _SPAN, _SPAN_CALLS * mean):
            self.full = self._held > (_ROOMY if self.full else _FULL) * span
            self._held, self._since = 0.0, now

    def is_filled_by(self, method: MethodState, calls: int) -> bool:
        """A few answers that came close together look like a full interpreter, so Little's law must agree."""
        seconds = method.interpreter_seconds
        return self.full and seconds > LONG_HOLD and calls * seconds > _FULL * method.history.latency


def first_limit(method: MethodState, calls: int) -> tuple[float, float]:
    """The limit and the baseline for a method that fills the interpreter, which `calls` share."""
    seconds = method.interpreter_seconds
    shared = calls * seconds if method.admitted < _FIRST_CALLS else 0
    baseline = max(seconds, method.history.baseline - shared)
    knee = baseline / seconds
    # Two calls that only compute each take twice as long, and hold up an urgent one that much more.
    share = 1 if knee > _WAITS_TOO else _ONE_SLOT
    return HEADROOM * share * knee, share * baseline


def corrected_limit(method: MethodState, latency: float, seconds: float) -> tuple[float, float] | None:
    """Sharing the interpreter looks like waiting for I/O. The first call under the limit tells them apart."""
    knee = latency / max(seconds, LONG_HOLD) - (method.slots - 1)
    return (HEADROOM * knee, knee * method.interpreter_seconds) if knee > _WAITS_TOO * method.slots else None
