"""Refuses a call for which its rate limit has no token in this process."""

from __future__ import annotations

from typing import Self

from ... import _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.rate_limit import Buckets
from ..._refusals import Refused
from ..admission import Admission, Stage


def key_of(call: Admission, per: str | None) -> str | bytes | None:
    """The value of a metadata key, or the peer's address."""
    if per != "peer":
        return per and _wire.value_of(call.metadata, per)
    address = "" if call.peer is None else str(call.peer())  # such as ipv4:10.0.0.1:5000
    return address.rpartition(":")[0] if address.startswith("ipv") else address


class RateLimitStage(Stage):
    def __init__(self, plan: Plan, buckets: Buckets) -> None:
        self._plan = plan
        self._buckets = buckets

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        return None if plan.buckets is None else cls(plan, plan.buckets)

    def precheck(self, metadata: _wire.Pairs, rank: int) -> Refused | None:
        per = self._buckets.policy.per
        wait = per != "peer" and self._buckets.wait(per and _wire.value_of(metadata, per))
        return self._plan.over_rate(self._buckets, wait) if wait else None

    def admit(self, call: Admission, now: float) -> Refused | None:
        taken, wait = self._buckets.take(key_of(call, self._buckets.policy.per))
        return None if taken else self._plan.over_rate(self._buckets, wait)
