"""Gives an attempt a slot in its service's compartment, or a place in the queue for one."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, Self

from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.compartment.queue import Place, Ticket
from ..._policies.compartment.slots import Compartment
from ..._refusals import Refused
from ..._wire import value_of
from ..attempt import Attempt, Stage


class _Entry(NamedTuple):
    ticket: Ticket
    waits_until: float


class BulkheadStage(Stage):
    def __init__(self, plan: Plan, compartment: Compartment) -> None:
        self._plan = plan
        self._compartment = compartment

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        bulkhead = resolved.values["bulkhead"]
        return None if bulkhead is None else cls(plan, plan.join_compartment(states, bulkhead))

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        compartment, call = self._compartment, attempt.call
        entry: _Entry | None = attempt.permits.get(self)
        if entry is None and call.shape and (resumer := call.resumer) is not None and resumer.slot:
            entry, resumer.slot = resumer.slot[0], None
            attempt.permits[self] = entry
        if entry is None:
            per = compartment.bulkhead and compartment.bulkhead.per
            key = hash(value_of(call.metadata, per)) if per else None
            ticket = Ticket(compartment.limiter, call.priority, key, call.wake)
            patience = compartment.max_wait if compartment.enter(ticket) is Place.WAITING else 0.0
            entry = attempt.permits[self] = _Entry(ticket, now + patience)
        if entry.ticket.place is Place.WAITING:
            if now < entry.waits_until or not self._plan.enforce:
                return entry.waits_until - now
            compartment.give_up(entry.ticket)
        return self._plan.full(compartment) if entry.ticket.place is Place.REFUSED else None

    def answered(self, attempt: Attempt, permit: _Entry) -> None:
        self._compartment.answered(permit.ticket)

    def settle(self, attempt: Attempt, permit: _Entry) -> None:
        if attempt.code == "OK" and not attempt.call.shape:
            self.answered(attempt, permit)
        call = attempt.call
        if call.shape and permit.ticket.place is Place.HOLDING and call.may_be_resumed:
            # A new call would take the slot, and the rest of this stream be refused.
            call.resumer.slot = permit, partial(self._compartment.leave, permit.ticket)
        else:
            self._compartment.leave(permit.ticket)
