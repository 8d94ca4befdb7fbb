"""Gives an attempt a slot in its service's compartment, or a place in the queue for one."""

from __future__ import annotations

from typing import NamedTuple, Self

from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.gate import Gate
from ..._policies.queue import Place, Ticket
from ..._refusals import Refused
from ..attempt import Attempt, Stage


class _Entry(NamedTuple):
    ticket: Ticket
    waits_until: float


class BulkheadStage(Stage):
    def __init__(self, plan: Plan, gate: Gate) -> None:
        self._plan = plan
        self._gate = gate

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        return None if plan.gate is None else cls(plan, plan.gate)

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        gate, call = self._gate, attempt.call
        entry: _Entry | None = attempt.permits.get(self)
        if entry is None:
            per = gate.bulkhead and gate.bulkhead.per
            ticket = Ticket(call.priority, hash(dict(call.metadata).get(per)) if per else None, call.wake)
            patience = gate.max_wait(call.priority) if gate.enter(ticket) is Place.WAITING else 0.0
            entry = attempt.permits[self] = _Entry(ticket, now + patience)
        if entry.ticket.place is Place.WAITING:
            if now < entry.waits_until or not self._plan.enforce:
                return entry.waits_until - now
            gate.give_up(entry.ticket)
        return self._plan.full(gate) if entry.ticket.place is Place.REFUSED else None

    def answered(self, attempt: Attempt, permit: _Entry) -> None:
        self._gate.answered(permit.ticket, late=False)

    def settle(self, attempt: Attempt, permit: _Entry) -> None:
        if attempt.code == "OK" and not attempt.call.shape:
            self.answered(attempt, permit)
        self._gate.leave(permit.ticket)
