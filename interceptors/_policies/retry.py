"""Which failures may be sent again, and after how long."""

from __future__ import annotations

from dataclasses import dataclass

from .. import _checks as checks
from . import Random
from .budget import RetryBudget

JITTER = 0.2
MAX_MULTIPLIER = 1000  # its 99th power still fits in a float
_BUDGET = RetryBudget()


@dataclass(frozen=True, init=False)
class Retry:
    """Retries with exponential backoff, under one deadline. Times are seconds or `timedelta`.

    A call that the server refused before its handler ran is always safe to retry. With `codes=None`, so is
    UNAVAILABLE on a method whose proto declares an `idempotency_level`. Giving `codes` says that these
    codes are safe instead, on every method that the policy covers.
    """

    max_attempts: int
    codes: frozenset[str] | None
    initial_backoff: float
    max_backoff: float
    attempt_timeout: float | None
    budget: RetryBudget | None
    backoff_multiplier: float

    def __init__(
        self,
        max_attempts: int = 3,
        codes: checks.Codes | None = None,
        initial_backoff: checks.Duration = 0.05,
        max_backoff: checks.Duration = 2.0,
        attempt_timeout: checks.Duration | None = None,
        budget: RetryBudget | None = _BUDGET,
        backoff_multiplier: float = 2.0,
    ) -> None:
        checks.freeze(
            self,
            max_attempts=checks.whole("Retry.max_attempts", max_attempts, 1, 100),
            codes=None if codes is None else checks.codes("Retry.codes", codes),
            initial_backoff=checks.seconds("Retry.initial_backoff", initial_backoff, zero=True),
            max_backoff=checks.seconds("Retry.max_backoff", max_backoff, zero=True),
            attempt_timeout=checks.optional_seconds("Retry.attempt_timeout", attempt_timeout),
            budget=checks.optional("Retry.budget", budget, RetryBudget),
            backoff_multiplier=checks.number(
                "Retry.backoff_multiplier", backoff_multiplier, 0, MAX_MULTIPLIER, above=True
            ),
        )
        if self.initial_backoff > self.max_backoff:
            allowed = f"at most max_backoff ({self.max_backoff:g} s)"
            raise checks.wrong("Retry.initial_backoff", initial_backoff, allowed)


def safe_codes(policy: Retry, idempotent: bool) -> frozenset[str]:
    if policy.codes is not None:
        return policy.codes
    return frozenset({"UNAVAILABLE"} if idempotent else ())


def delay(policy: Retry, attempts: int, pushback: float | None, random: Random) -> float:
    """Seconds to wait after `attempts` attempts. Jitter stays above a pushback and under `max_backoff`."""
    if pushback is not None:
        return pushback * (1 + JITTER * random())
    middle = min(policy.initial_backoff * policy.backoff_multiplier ** (attempts - 1), policy.max_backoff)
    least = middle * (1 - JITTER)
    return least + (min(middle * (1 + JITTER), policy.max_backoff) - least) * random()
