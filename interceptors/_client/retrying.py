"""Whether an outgoing call is sent again after a failed attempt, and when."""

from __future__ import annotations

import random
from time import monotonic
from typing import Any

from .. import _wire
from .._policies import retry
from .._refusals import Failure
from .outgoing import REQUEST_STREAM, Outgoing

_SKEW_REPEATS = 2


class Retrying(Outgoing):
    attempts = 0
    skew_repeats = 0
    sent_wall: float | None = None  # set when an absolute deadline went out
    cut_short = False  # by attempt_timeout
    has_answered = False
    sent: float  # when the last attempt was
    shift: float  # that was added to its absolute deadline

    def _next_attempt(self, failure: Failure, *, may_retry: bool) -> float | None:
        skewed = self._read_server_time(failure.trailers)
        if not may_retry or not (failure.outage or failure.code in self.plan.safe_codes):
            return None
        if self.has_answered or self.shape == REQUEST_STREAM:
            return self._withhold("stream")
        timed_out = failure.refused in (_wire.EXPIRED, _wire.CANNOT_FINISH)
        if skewed and timed_out and not failure.may_have_run and self.skew_repeats < _SKEW_REPEATS:
            self.skew_repeats += 1
            return 0.0
        return self._retry_delay(failure)

    def _retry_delay(self, failure: Failure) -> float | None:
        plan, policy = self.plan, self.plan.retry
        if policy is None:
            return None
        cut_short = self.cut_short and failure.code == "DEADLINE_EXCEEDED"
        safe = failure.code in plan.safe_codes or (cut_short and "UNAVAILABLE" in plan.safe_codes)
        left, attempts = self.time_left(), self.attempts - self.skew_repeats
        if failure.pushback == _wire.NEVER:
            return self._withhold("pushback")
        if not safe and failure.may_have_run:
            return self._withhold("not_safe") if cut_short or failure.code == "UNAVAILABLE" else None
        if attempts >= policy.max_attempts:
            return self._withhold("attempts")
        if left is None and (failure.pushback or 0) > policy.max_backoff:
            return self._withhold("pushback")
        delay = retry.delay(policy, attempts, failure.pushback, random.random)
        if left is not None and delay + plan.latency.quantiles(monotonic())[0] >= left:
            return self._withhold("deadline")
        if plan.budget is not None and not plan.budget.withdraw():
            return self._withhold("budget")
        plan.counts["retries" if plan.enforce else "would_retry"] += 1
        if self.report is not None:
            self.report.retried()
        return delay if plan.enforce else None

    def _withhold(self, reason: str) -> float | None:
        if self.report is not None:
            self.report.withheld(reason)
        return None

    def _read_server_time(self, trailers: dict[str, Any]) -> bool:
        """True if the server's clock proves that it saw too early a deadline."""
        server = _wire.parse_time(trailers.get(_wire.SERVER_TIME))
        if server is None or self.sent_wall is None:
            return False
        return self.plan.skew.observe(
            self.sent_wall, server, self.sent_wall + monotonic() - self.sent, self.shift
        )
