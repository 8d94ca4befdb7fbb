"""Makes a call wait while another thread asks Redis for its token. Without an answer, the call goes on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Self

from ... import _shared_limit, _threads
from ..._config.policy import given
from ..._config.table import Resolved, Table
from ..._plans.plans import Plan, States
from ..._policies.rate_limit import Buckets, RateLimit
from ..._refusals import Refused
from ..._shared_limit import SharedLimit
from ..admission import Admission, Stage
from .rate_limit import key_of

_ASKERS = _threads.Workers("guard-redis", most=16, daemon=True)


@dataclass(slots=True)
class _Question:
    until: float
    answered: bool = False
    wait: float | None = None  # for a token, if there is none


def _shared(limit: RateLimit, key: str, states: States) -> SharedLimit:
    return states.get("shared", key, limit, lambda: SharedLimit(limit, key, states.clock))


class SharedRateLimitStage(Stage):
    always_waits = True

    def __init__(self, plan: Plan, buckets: Buckets, shared: SharedLimit) -> None:
        self._plan = plan
        self._buckets = buckets
        self._shared = shared

    @classmethod
    def prepare(cls, table: Table, states: States) -> None:
        for key, policy in table.policies.items():
            if (limit := given(policy).get("rate_limit")) is not None and limit.redis is not None:
                _shared(limit, key, states)

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        if (buckets := plan.buckets) is None or buckets.policy.redis is None:
            return None
        return cls(plan, buckets, _shared(buckets.policy, resolved.keys["rate_limit"], states))

    def admit(self, call: Admission, now: float) -> Refused | float | None:
        patience = 2 * _shared_limit.TIMEOUT  # once for a thread, and once for Redis
        question: _Question | None = call.permits.get(self)
        if question is None:
            if not self._shared.worth_asking():
                return None
            question = call.permits[self] = _Question(now + patience)
            _ASKERS.run(partial(self._ask, call, question, key_of(call, self._buckets.policy.per)))
        if question.answered:
            return None if question.wait is None else self._plan.over_rate(self._buckets, question.wait)
        if now < question.until:
            return question.until - now
        _threads.BACKGROUND.run(partial(self._shared.failed, TimeoutError(f"no answer in {patience} s")))
        return None

    def _ask(self, call: Admission, question: _Question, key: object) -> None:
        if monotonic() < question.until:
            question.wait = self._shared.take(key)
            question.answered = True
            call.wake()
