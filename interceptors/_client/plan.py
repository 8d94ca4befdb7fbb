"""A client's plan for one method: its settings and its stages, made once so that calls only read them."""

from __future__ import annotations

from typing import Any, TypeVar

from .._config import protos
from .._config.table import Resolved
from .._plans.plans import Plan, States
from .._policies import retry
from .._policies.budget import Budget
from .._policies.fallback import Fallback, LastGood
from .._policies.resume import Resume
from .._policies.skew import Skew
from .attempt import Stage
from .stages import STAGES

_Stage = TypeVar("_Stage", bound=Stage)


def skew_of(states: States) -> Skew:
    """The figure that the guard reports. Each channel and replica corrects deadlines by its own."""
    return states.get("skew", "", None, lambda: Skew(states.clock))


class ClientPlan(Plan):
    def __init__(self, resolved: Resolved, states: States) -> None:
        super().__init__(resolved, states)
        values, name, clock = resolved.values, self.name, states.clock
        self.margin: float = values["margin"]
        self.idempotency_key: bool = values["idempotency_key"] and self.enforce
        self.inherit: bool = values["inherit"]
        self.affinity: str | None = values["affinity"]
        self.skew = skew_of(states)
        self.resume: Resume | None = values["resume"] if self.enforce else None
        self.watches_streams = any((self.idle_timeout, self.first_message_timeout, self.resume))

        self.retry: retry.Retry | None = values["retry"]
        self.safe_codes: frozenset[str] = frozenset()
        self.attempt_timeout: float | None = None
        self.budget: Budget | None = None
        if self.retry is not None:
            self.safe_codes = retry.safe_codes(self.retry, protos.declared_idempotent(name))
            self.attempt_timeout = self.retry.attempt_timeout if self.enforce else None
            if (budget := self.retry.budget) is not None:
                self.budget = states.get("budget", name, budget, lambda: Budget(budget, clock))

        self.retries_outages = self.enforce and "UNAVAILABLE" in self.safe_codes

        fallback: Fallback | None = values["fallback"]
        self.fallback = fallback if self.enforce else None
        self.last_good: LastGood | None = None
        if fallback is not None and fallback.last_good:
            self.last_good = states.get("last_good", name, fallback, lambda: LastGood(fallback, clock))

        self.stages = tuple(stage for kind in STAGES if (stage := kind.of(self, resolved, states)))
        self.queues = self.compartment is not None or self.buckets is not None

    def stage(self, kind: type[_Stage]) -> _Stage | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    def snapshot(self) -> dict[str, Any]:
        return {
            **super().snapshot(),
            "breaker": None,
            "retry_budget": None if self.budget is None else self.budget.tokens(),
            "retries": self.counts["retries"],
            "resumes": self.counts["resumes"],
            "would_retry": self.counts["would_retry"],
            **{name: value for stage in self.stages for name, value in stage.snapshot().items()},
        }
