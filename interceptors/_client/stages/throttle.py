"""Holds back the attempts that an overloaded server would probably refuse."""

from __future__ import annotations

import math
import random
from typing import Self

from ... import _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.throttle import Slice, Throttler
from ..._private import grpcio
from ..._refusals import Refused
from ..attempt import Attempt, Stage

_OVERLOAD = (*_wire.OVERLOADS, _wire.RATE_LIMITED, _wire.THROTTLED)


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
        if self not in attempt.permits:
            call = attempt.call
            timeout = math.inf if call.at is None else call.at - now
            if (sent_in := self._throttler.admit(call.priority, timeout)) is None:
                return Refused(_wire.THROTTLED, "held back, as the server is refusing most calls")
            attempt.permits[self] = sent_in
        return None

    def settle(self, attempt: Attempt, permit: Slice) -> None:
        priority = attempt.call.priority
        if attempt.code == "OK":
            self._throttler.record(priority, permit, accepted=True)
        elif (failure := attempt.failure) is not None and failure.code != "CANCELLED":
            refusal = failure.refused or failure.downstream
            exhausted = failure.code == "RESOURCE_EXHAUSTED" and not grpcio.is_too_large(attempt.error)
            overloaded = refusal in _OVERLOAD or exhausted
            shed, reach = refusal == _wire.SHED, math.inf
            if refusal == _wire.CANNOT_FINISH and attempt.timeout is not None and not attempt.cut_short:
                reach = attempt.timeout
            self._throttler.record(priority, permit, accepted=not overloaded, shed=shed, reach=reach)
