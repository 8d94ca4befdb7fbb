"""When a slow call gets a second attempt beside its first."""

from __future__ import annotations

import math
import threading
from collections import deque
from dataclasses import dataclass

from .. import _checks as checks

_BURST = 10.0  # hedges that can be saved up
_FEWEST, _SAMPLES, _MOST_SAMPLES = 20, 500, 5000
_REFRESH = 50  # samples between two sortings
_PAUSE = 1.0  # seconds with no hedge, after the backend has refused a call
_LATE_STEP = 0.05
_TOO_MANY_LATE = 0.2  # over the share of calls that should outlast the delay
_QUEUEING = 2.0  # times the baseline, from which the median means that calls wait in a queue
_NOISE = 0.005  # seconds
_BASELINE_DOUBLES = 30.0  # seconds, so that a method which has slowed for good is hedged again


@dataclass(frozen=True, init=False)
class Hedge:
    """Sends a second attempt of a unary call that is taking long. The first good answer wins.

    Hedges add at most `max_extra` of the calls. One is sent after `delay`, in seconds or a `timedelta`, or
    with None once the call has outlasted all but `max_extra` of the method's recent calls.
    """

    max_extra: float
    delay: float | None

    def __init__(self, max_extra: float = 0.05, delay: checks.Duration | None = None) -> None:
        checks.freeze(
            self,
            max_extra=checks.number("Hedge.max_extra", max_extra, 0, 1, above=True),
            delay=checks.optional_seconds("Hedge.delay", delay, zero=True),
        )


class Hedger:
    """One method's delay and budget."""

    def __init__(self, policy: Hedge) -> None:
        self._policy = policy
        self._lock = threading.Lock()
        self._latencies: deque[float] = deque(
            maxlen=round(min(_MOST_SAMPLES, max(_SAMPLES, 10 / policy.max_extra)))
        )
        self._refresh_in = _FEWEST
        self._tokens = 1.0
        self._late = 0.0  # the share of the latest calls that outlasted the delay
        self._paused_until = -math.inf
        self._baseline, self._baseline_at = math.inf, 0.0  # the lowest recent median
        self._queueing = False
        self.delay = policy.delay  # None while too little is known

    def began(self) -> float | None:
        """Counts a call. Returns the seconds after which to `ask` for its hedge, if at all."""
        with self._lock:
            self._tokens = min(_BURST, self._tokens + self._policy.max_extra)
            self._late *= 1 - _LATE_STEP
        return self.delay

    def timed(self, latency: float, now: float) -> None:
        """Takes a first attempt's time, or its time so far if its hedge won."""
        with self._lock:
            self._latencies.append(latency)
            self._refresh_in -= 1
            if not self._refresh_in:
                self._refresh(now)

    def _refresh(self, now: float) -> None:
        ordered = sorted(self._latencies)
        self._refresh_in = min(_REFRESH, len(ordered) // 4)
        if self._policy.delay is None:
            self.delay = ordered[int((len(ordered) - 1) * (1 - self._policy.max_extra))]
        median = ordered[len(ordered) // 2]
        drift = 2 ** min(60.0, max(0.0, now - self._baseline_at) / _BASELINE_DOUBLES)
        self._baseline, self._baseline_at = min(median, self._baseline * drift), now
        self._queueing = median > _QUEUEING * self._baseline + _NOISE

    def refused(self, now: float) -> None:
        self._paused_until = now + _PAUSE

    def ask(self, now: float) -> str | None:
        """Spends a token on a hedge that is due, or else says why not."""
        with self._lock:
            self._late += _LATE_STEP
            # Far more late calls than the delay allows for are no tail: everything has slowed.
            slowed = self._policy.delay is None and self._late > self._policy.max_extra + _TOO_MANY_LATE
            if slowed or self._queueing or now < self._paused_until:
                return "overload"
            if self._tokens < 1 - 1e-9:
                return "budget"
            self._tokens -= 1
            return None

    def refund(self) -> None:
        with self._lock:
            self._tokens = min(_BURST, self._tokens + 1)
