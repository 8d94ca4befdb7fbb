"""Gives a call a slot in its compartment, or a place in the queue for one."""

from __future__ import annotations

import math
from typing import Any, Self

from ... import _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.compartment.full import FullQueue
from ..._policies.compartment.queue import ANSWER_TIME, Place, Ticket
from ..._policies.compartment.slots import Compartment
from ..._refusals import Refused
from ..admission import Admission, Stage


class BulkheadStage(Stage):
    """The permit is the call's ticket."""

    def __init__(self, plan: Plan, compartment: Compartment) -> None:
        self._plan = plan
        self._compartment = compartment
        self._limiter: Any = compartment.limiter
        self._per = compartment.bulkhead and compartment.bulkhead.per
        self._full = FullQueue(compartment)

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        if (bulkhead := resolved.values["bulkhead"]) is None or resolved.values["shed"] is not None:
            return None  # `ShedStage` does the work of both
        return cls(plan, plan.join_compartment(states, bulkhead))

    def precheck(self, metadata: _wire.Pairs, rank: int) -> Refused | None:
        last = self._full.refuses(rank)
        return None if last is None else self._refusal(last)

    def admit(self, call: Admission, now: float) -> Refused | float | None:
        compartment, ticket = self._compartment, call.permits.get(self)
        if ticket is None:
            key = hash(_wire.value_of(call.metadata, self._per)) if self._per else None
            ticket = call.permits[self] = self._ticket(call, key, now)
            self._order(call, ticket)
            if (place := compartment.enter(ticket)) is Place.HOLDING:
                return None
            if ticket.found_full:
                self._full.note(ticket)
            if place is Place.WAITING:
                ticket.hopeless_at = self._begin_wait(call, ticket, now)
                ticket.waits_until = min(now + compartment.max_wait, ticket.hopeless_at)
        if ticket.place is Place.WAITING:
            if now < ticket.waits_until or not self._plan.enforce:
                return float(ticket.waits_until - now)
            if compartment.give_up(ticket) and ticket.waits_until == ticket.hopeless_at:
                where = f"{(now - call.arrived) * 1000:.0f} ms in the queue of {self._plan.compartment_name}"
                return Refused(_wire.CANNOT_FINISH, f"after {where}, too little time is left")
        return self._refusal(ticket) if ticket.place is Place.REFUSED else None

    def _order(self, call: Admission, ticket: Ticket) -> None:
        """Tells the queue what it goes by, besides the priority."""
        ticket.streams = call.streams
        if self._plan.priority is not None:
            ticket.tier = self._plan.priority
        if call.tenant is not None:
            ticket.digest, ticket.name = (
                call.tenant.digest,
                call.tenant.name if call.plan.show_tenant_names else None,
            )
        if call.begun:
            ticket.began = self._compartment.clock() - call.age
            if call.at is not None:
                ticket.request_timeout = call.at - call.arrived + call.age
        ticket.draw = call.draw

    def starting(self, call: Admission, permit: Any, now: float) -> Refused | None:
        crowded = permit.waited and self._compartment.waiting.size and self._plan.enforce
        return call.cannot_finish(now) if crowded else None

    def answered(self, call: Admission, permit: Any, *, late: bool, cut: bool) -> None:
        self._compartment.answered(permit)

    def settle(self, call: Admission, permit: Any) -> None:
        self._compartment.leave(permit)

    # `ShedStage` has its own versions of these.

    def _ticket(self, call: Admission, key: int | None, now: float) -> Any:
        return Ticket(self._limiter, call.rank, key, call.wake)

    def _begin_wait(self, call: Admission, ticket: Any, now: float) -> float:
        """Returns the time from which the call has too little of its deadline left."""
        if (due := call.answer_by) is None:
            return math.inf
        return due - max(ANSWER_TIME, self._plan.latency.needed(now, due - call.arrived))

    def _refusal(self, ticket: Any) -> Refused:
        return self._plan.full(self._compartment)
