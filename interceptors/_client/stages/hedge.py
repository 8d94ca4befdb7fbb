"""Plans a second attempt beside a unary call's first, and lets it go if it is still wanted and affordable."""

from __future__ import annotations

from collections import Counter
from typing import Any, Self

from ... import _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies import hedge
from ..._policies.breaker import CLOSED
from ..._policies.budget import Budget
from ..._refusals import Refused
from ..attempt import Attempt, Stage

_WITHHELD = Refused(_wire.THROTTLED, "no hedge")  # no caller sees it, as the first attempt is still running
_FIRST, _HEDGE = "first", "hedge"
_EXHAUSTED = "RESOURCE_EXHAUSTED"


class HedgeStage(Stage):
    def __init__(self, plan: Plan, resolved: Resolved, states: States) -> None:
        name, values = plan.name, resolved.values
        self._plan = plan
        self._hedger = states.get("hedger", name, values["hedge"], lambda: hedge.Hedger(values["hedge"]))
        self._outcomes: Counter[str] = states.get("hedges", name, None, Counter)
        self._circuit = states.each("circuit").get(name)
        self._retries: Budget | None = states.each("budget").get(name)
        self._reserve = 0.0 if self._retries is None else values["retry"].budget.burst / 2

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        return cls(plan, resolved, states) if resolved.values["hedge"] and resolved.may_hedge() else None

    def admit(self, attempt: Attempt, now: float) -> Refused | None:
        call = attempt.call
        if attempt.is_hedge:
            if (reason := self._withheld(attempt, now)) is not None:
                self._count(attempt, reason)
                return _WITHHELD
            attempt.permits[self] = _HEDGE
        elif not (call.shape or call.attempts):
            attempt.permits[self] = _FIRST
            if (delay := self._hedger.began()) is not None:
                call.overlap(delay)
        return None

    def _withheld(self, attempt: Attempt, now: float) -> str | None:
        at, retries = attempt.call.at, self._retries
        if (reason := self._hedger.ask(now)) is not None:
            return reason
        if self._circuit is not None and self._circuit.current_state != CLOSED:
            reason = "overload"
        elif at is not None and now + self._plan.latency.quantiles(now)[0] >= at:
            reason = "deadline"
        elif retries is not None and not (retries.tokens() > self._reserve and retries.withdraw()):
            reason = "budget"  # half of it is kept for calls that have failed
        if reason is not None:
            self._hedger.refund()
        return reason

    def settle(self, attempt: Attempt, permit: str) -> None:
        call, failure = attempt.call, attempt.failure
        now = call.clock()
        if failure is not None and (failure.refused or failure.downstream or failure.code == _EXHAUSTED):
            self._hedger.refused(now)
        if permit is _HEDGE:
            self._count(attempt, "won" if attempt.code == "OK" else "lost")
        elif attempt.number and _tells_latency(attempt):
            took, delay = now - attempt.sent_at, self._hedger.delay
            self._hedger.timed(took, now)
            if not self._plan.enforce and delay is not None and took > delay and not self._hedger.ask(now):
                self._count(attempt, "observed")

    def _count(self, attempt: Attempt, outcome: str) -> None:
        self._outcomes[outcome] += 1
        if attempt.call.report is not None:
            attempt.call.report.hedged(outcome)

    def snapshot(self) -> dict[str, Any]:
        return {"hedges": dict(self._outcomes), "hedge_delay": self._hedger.delay}


def _tells_latency(attempt: Attempt) -> bool:
    """An answer, a timeout or a loss to its hedge. An outage may be quick, and a caller may leave early."""
    if attempt.code is None:
        return attempt.call.status == "OK"
    return attempt.failure is None or attempt.code == "DEADLINE_EXCEEDED" or not attempt.failure.outage
