"""Makes an attempt wait for its turn under a rate limit, if that leaves it time to be answered."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.pacer import Pacer
from ..._refusals import Refused
from ..attempt import Attempt, Stage

_OBSERVED_BOOKING = 1.0  # seconds ahead: observed calls do not wait, so nothing else would bound the debt


class _Turn(NamedTuple):
    booked: float | None  # on the pacer's clock; None if there is nothing to pass on
    due: float  # on the call's


class RateLimitStage(Stage):
    def __init__(self, plan: Plan, pacer: Pacer) -> None:
        self._plan = plan
        self._pacer = pacer

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        if (buckets := plan.buckets) is None:
            return None
        key = resolved.keys["rate_limit"]
        return cls(plan, states.get("pacer", key, buckets, lambda: Pacer(buckets, states.clock)))

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        turn: _Turn | None = attempt.permits.get(self)
        if turn is None:
            enforce = self._plan.enforce
            max_wait = self._max_wait(attempt.call.at, now)
            booked, wait = self._pacer.book(max_wait if enforce else min(max_wait, _OBSERVED_BOOKING))
            if booked is None and (enforce or wait > max_wait):
                return self._plan.over_rate(self._pacer.buckets, wait)
            turn = attempt.permits[self] = _Turn(booked if wait and enforce else None, now + wait)
        return turn.due - now if turn.due > now else None

    def _max_wait(self, deadline: float | None, now: float) -> float:
        """Under steady excess every call waits this long, so it must leave the method's usual time."""
        if deadline is None:
            return math.inf
        remaining = deadline - now
        return max(0.0, remaining - self._plan.latency.needed(now, remaining))

    def settle(self, attempt: Attempt, permit: _Turn) -> None:
        if not attempt.number and permit.booked is not None:
            self._pacer.vacate(permit.booked)
