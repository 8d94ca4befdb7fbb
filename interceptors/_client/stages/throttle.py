"""Holds back the attempts that an overloaded server would probably refuse."""

from __future__ import annotations

import random
from typing import Self

from ... import _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.throttle import Throttler
from ..._refusals import Refused
from ..attempt import Attempt, Stage

_OVERLOAD = (_wire.BULKHEAD_FULL, _wire.SHED, _wire.CANNOT_FINISH, _wire.RATE_LIMITED, _wire.THROTTLED)


class ThrottleStage(Stage):
    def __init__(self, throttler: Throttler) -> None:
        self._throttler = throttler

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        if (policy := resolved.values["throttle"]) is None:
            return None
        clock = states.clock
        return cls(
            states.get("throttler", plan.name, policy, lambda: Throttler(policy, clock, random.random))
        )

    def admit(self, attempt: Attempt, now: float) -> Refused | None:
        priority = attempt.call.priority
        if self in attempt.permits or self._throttler.admit(priority):
            attempt.permits[self] = priority
            return None
        share = self._throttler.share(priority)
        return Refused(_wire.THROTTLED, f"the server is overloaded, so {share:.0%} of calls are held back")

    def settle(self, attempt: Attempt, permit: int) -> None:
        if attempt.code == "OK":
            self._throttler.record(permit, accepted=True)
        elif (failure := attempt.failure) is not None and failure.code != "CANCELLED":
            refusal = failure.refused or failure.downstream
            overloaded = refusal in _OVERLOAD or failure.code == "RESOURCE_EXHAUSTED"
            self._throttler.record(permit, accepted=not overloaded)
