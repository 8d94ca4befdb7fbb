"""A client's plan for one method."""

from __future__ import annotations

import logging
import random
from typing import Any

from .. import _log as log
from .._config import protos
from .._config.table import Resolved
from .._policies import breaker, retry
from .._policies.budget import Budget
from .._policies.fallback import Fallback, LastGood
from .._policies.pacer import Pacer
from .._policies.skew import Skew
from .._policies.throttle import Throttler
from .plans import Plan, States


def skew_of(states: States) -> Skew:
    return states.get("skew", "", None, lambda: Skew(states.clock))


def _circuit(name: str, policy: breaker.Breaker | None, states: States) -> breaker.Circuit | None:
    if policy is None:
        if (resting := states.keep("circuit", name)) is not None:  # for its listeners, should it come back
            resting.configure(resting.policy)
            if resting.current_state != breaker.CLOSED:
                resting.close()
        return None
    owner, backend = states.telemetry.log_owner, states.telemetry.labels.get("guard.name")
    where = "" if backend is None else f" on {backend}"

    def on_change(state: str) -> None:
        level = logging.WARNING if state == breaker.OPEN else logging.INFO
        log.sparingly((owner, name, state), level, "The breaker of %r%s is now %s", name, where, state)

    # One object for good, whatever its settings: users hold it and add listeners to it.
    clock = states.clock
    circuit = states.get(
        "circuit", name, None, lambda: breaker.Circuit(name, policy, clock, random.random, on_change)
    )
    if circuit.policy != policy:
        circuit.configure(policy)
    return circuit


class ClientPlan(Plan):
    def __init__(self, resolved: Resolved, states: States) -> None:
        super().__init__(resolved, states)
        values, name, clock = resolved.values, self.name, states.clock
        self.margin: float = values["margin"]
        self.idempotency_key: bool = values["idempotency_key"] and self.enforce
        self.skew = skew_of(states)

        self.retry: retry.Retry | None = values["retry"]
        self.safe_codes: frozenset[str] = frozenset()
        self.attempt_timeout: float | None = None
        self.budget: Budget | None = None
        if self.retry is not None:
            self.safe_codes = retry.safe_codes(self.retry, protos.declared_idempotent(name))
            self.attempt_timeout = self.retry.attempt_timeout if self.enforce else None
            if (budget := self.retry.budget) is not None:
                self.budget = states.get("budget", name, budget, lambda: Budget(budget, clock))

        self.circuit = _circuit(name, values["breaker"], states)

        self.throttler: Throttler | None = None
        if (throttle := values["throttle"]) is not None:
            self.throttler = states.get(
                "throttler", name, throttle, lambda: Throttler(throttle, clock, random.random)
            )

        self.pacer: Pacer | None = None
        if (buckets := self.buckets) is not None:
            key = resolved.keys["rate_limit"]
            self.pacer = states.get("pacer", key, buckets, lambda: Pacer(buckets, clock))

        fallback: Fallback | None = values["fallback"]
        self.fallback = fallback if self.enforce else None
        self.last_good: LastGood | None = None
        if fallback is not None and fallback.last_good:
            self.last_good = states.get("last_good", name, fallback, lambda: LastGood(fallback, clock))

        self.limited = any(part is not None for part in (self.throttler, self.buckets, self.gate))

    def snapshot(self) -> dict[str, Any]:
        return {
            **super().snapshot(),
            "breaker": None if self.circuit is None else self.circuit.current_state,
            "retry_budget": None if self.budget is None else self.budget.tokens(),
            "retries": self.counts["retries"],
            "would_retry": self.counts["would_retry"],
        }
