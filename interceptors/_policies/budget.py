"""Retries multiply load just when a backend can least take it, so they are paid for by first attempts."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from .. import _checks as checks
from . import Clock


@dataclass(frozen=True)
class RetryBudget:
    """In any stretch of time, retries stay under burst + ratio x calls + min_per_second x seconds.

    It also stops retrying attempts that were slow to fail while many calls are failing.
    """

    ratio: float = 0.1
    min_per_second: float = 1.0
    burst: int = 10

    def __post_init__(self) -> None:
        checks.freeze(
            self,
            ratio=checks.number("RetryBudget.ratio", self.ratio, 0, 100),
            min_per_second=checks.number("RetryBudget.min_per_second", self.min_per_second, 0),
            burst=checks.whole("RetryBudget.burst", self.burst, 1),
        )


class Budget:
    def __init__(self, policy: RetryBudget, clock: Clock) -> None:
        self._policy = policy
        self._clock = clock
        self._lock = threading.Lock()
        self._tokens = float(policy.burst)
        self._counted_at = clock()
        self.full = True  # lets a healthy method skip `deposit`

    def deposit(self) -> None:
        with self._lock:
            self._add(self._policy.ratio)

    def withdraw(self, *, slow: bool = False) -> bool:
        """Takes a token for a retry, if there is one. `slow` says that the attempt was slow to fail.

        Such a retry needs over half of the burst, and spends a token even when it is withheld. So these
        retries stop altogether while failures outrun the budget.
        """
        with self._lock:
            self._add(0)
            if slow and self._tokens <= self._policy.burst / 2:
                self._tokens = max(0.0, self._tokens - 1)
                return False
            if self._tokens < 1 - 1e-9:  # ten deposits of 0.1 make a whole token
                return False
            self._tokens -= 1
            self.full = False
            return True

    def refund(self) -> None:
        """Returns the token of a retry that was not sent after all."""
        with self._lock:
            self._add(1)

    def tokens(self) -> float:
        with self._lock:
            self._add(0)
            return max(0.0, self._tokens)

    def _add(self, tokens: float) -> None:
        now = self._clock()
        earned = (now - self._counted_at) * self._policy.min_per_second
        self._counted_at = now
        self._tokens = min(self._policy.burst, self._tokens + earned + tokens)
        self.full = self._tokens == self._policy.burst
