"""A breaker's settings, and which rules they select."""

from __future__ import annotations

from dataclasses import dataclass

from ... import _checks as checks
from ..written import DefaultCodes, DefaultFloat, DefaultInt, KnowsWritten, written

_RATE, _WINDOW, _MIN_CALLS = DefaultFloat(0.5), DefaultFloat(10), DefaultInt(20)
_RUN, _OPEN_FOR, _PROBES = DefaultInt(10), DefaultFloat(5), DefaultInt(1)
_CODES = DefaultCodes({"UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN", "DATA_LOSS"})


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Breaker(KnowsWritten):
    """With no arguments, opens when the backend answers next to nothing, and closes once it answers again.

    Giving `failure_rate`, `window`, `min_calls`, `slow_call` or `consecutive_failures` selects fixed
    thresholds instead. With those, or with `open_for` or `probes`, it waits `open_for` before it probes. The
    defaults in the signature apply only then. Times are seconds or `timedelta`.
    """

    failure_rate: float | None
    window: float
    min_calls: int
    consecutive_failures: int | None
    slow_call: float | None
    open_for: float
    probes: int
    codes: frozenset[str]

    def __init__(
        self,
        failure_rate: float | None = _RATE,
        window: checks.Duration = _WINDOW,
        min_calls: int = _MIN_CALLS,
        consecutive_failures: int | None = _RUN,
        slow_call: checks.Duration | None = None,
        open_for: checks.Duration = _OPEN_FOR,
        probes: int = _PROBES,
        codes: checks.Codes = _CODES,
    ) -> None:
        given = dict(locals())
        if failure_rate is not None:
            failure_rate = checks.number("Breaker.failure_rate", failure_rate, 0, 1, above=True)
        if consecutive_failures is not None:
            consecutive_failures = int(checks.whole("Breaker.consecutive_failures", consecutive_failures, 1))
        self._fill(
            given,
            failure_rate=failure_rate,
            window=checks.seconds("Breaker.window", window),
            min_calls=int(checks.whole("Breaker.min_calls", min_calls, 1)),
            consecutive_failures=consecutive_failures,
            slow_call=checks.optional_seconds("Breaker.slow_call", slow_call),
            open_for=checks.seconds("Breaker.open_for", open_for),
            probes=int(checks.whole("Breaker.probes", probes, 1, 1000)),
            codes=checks.codes("Breaker.codes", codes),
        )


def opening_rate(policy: Breaker) -> float | None:
    """The failure rate at which it opens, if any. Switching off the run alone leaves the rate as the rule."""
    asked = written(policy).keys() & {"failure_rate", "window", "min_calls", "slow_call"}
    return policy.failure_rate if asked or policy.consecutive_failures is None else None


def has_thresholds(policy: Breaker) -> bool:
    return opening_rate(policy) is not None or bool(
        written(policy).keys() & {"consecutive_failures", "slow_call"}
    )


def has_fixed_wait(policy: Breaker) -> bool:
    return has_thresholds(policy) or bool(written(policy).keys() & {"open_for", "probes"})


def failure_codes(policy: Breaker) -> frozenset[str]:
    """UNKNOWN is a handler that raised, which one caller's bad requests can cause on a healthy server."""
    return policy.codes if has_thresholds(policy) or "codes" in written(policy) else _CODES - {"UNKNOWN"}
