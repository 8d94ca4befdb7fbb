"""A breaker's settings, and which rules they select."""

from __future__ import annotations

from dataclasses import dataclass

from ... import _checks as checks

# What a fixed rule goes by where its other settings are not given.
_RATE, WINDOW, MIN_CALLS, OPEN_FOR, PROBES = 0.5, 10.0, 20, 5.0, 1
_CODES = frozenset({"UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "DATA_LOSS"})


@dataclass(frozen=True, init=False)
class Breaker:
    """With no arguments, opens when the backend answers next to nothing, and closes once it answers again.

    Giving `failure_rate`, `window`, `min_calls`, `slow_call` or `consecutive_failures` selects fixed
    thresholds instead. With those, or with `open_for` or `probes`, it waits a fixed time before it probes.
    None is a setting that is not set. Times are seconds or `timedelta`.
    """

    failure_rate: float | None
    window: float | None
    min_calls: int | None
    consecutive_failures: int | None
    slow_call: float | None
    open_for: float | None
    probes: int | None
    codes: frozenset[str] | None

    def __init__(
        self,
        failure_rate: float | None = None,
        window: checks.Duration | None = None,
        min_calls: int | None = None,
        consecutive_failures: int | None = None,
        slow_call: checks.Duration | None = None,
        open_for: checks.Duration | None = None,
        probes: int | None = None,
        codes: checks.Codes | None = None,
    ) -> None:
        if failure_rate is not None:
            failure_rate = checks.number("Breaker.failure_rate", failure_rate, 0, 1, above=True)
        if consecutive_failures is not None:
            consecutive_failures = checks.whole("Breaker.consecutive_failures", consecutive_failures, 1)
        checks.freeze(
            self,
            failure_rate=failure_rate,
            window=checks.optional_seconds("Breaker.window", window),
            min_calls=None if min_calls is None else checks.whole("Breaker.min_calls", min_calls, 1),
            consecutive_failures=consecutive_failures,
            slow_call=checks.optional_seconds("Breaker.slow_call", slow_call),
            open_for=checks.optional_seconds("Breaker.open_for", open_for),
            probes=None if probes is None else checks.whole("Breaker.probes", probes, 1, 1000),
            codes=None if codes is None else checks.codes("Breaker.codes", codes),
        )


def opening_rate(policy: Breaker) -> float | None:
    """The failure rate at which it opens, if any."""
    implied = policy.window or policy.min_calls or (policy.slow_call and not policy.consecutive_failures)
    return policy.failure_rate or (_RATE if implied else None)


def has_thresholds(policy: Breaker) -> bool:
    return bool(opening_rate(policy) or policy.consecutive_failures)


def has_fixed_wait(policy: Breaker) -> bool:
    return has_thresholds(policy) or bool(policy.open_for or policy.probes)


def failure_codes(policy: Breaker) -> frozenset[str]:
    """UNKNOWN is a handler that raised, which one caller's bad requests can cause on a healthy server."""
    if policy.codes is not None:
        return policy.codes
    return _CODES | {"UNKNOWN"} if has_thresholds(policy) else _CODES
