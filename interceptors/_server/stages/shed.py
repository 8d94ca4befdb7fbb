"""Gives a call a slot under `Shed`, and tells the limiter how the call went."""

from __future__ import annotations

import math
import threading
from functools import partial
from typing import Self

from ... import _threads, _wire
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.compartment.slots import Compartment
from ..._policies.compartment.threads import Threads
from ..._policies.shed.limiter import QUIET_AFTER, ShedLimiter
from ..._policies.shed.queues import LONGEST_DEADLINE
from ..._policies.shed.ticket import ShedTicket
from ..._refusals import Refused
from ..._telemetry import limits
from ..admission import Admission
from ..pause import Pause
from .bulkhead import BulkheadStage

_REVIEW_EVERY = QUIET_AFTER / 4  # so that a quiet call is noticed not much later than it is due
_REQUEST_LAG = 0.005  # a request that takes longer is on a slow link, and no thread is kept for it
_LONG_SHORTAGE = 1.0  # seconds with no idle thread; a shorter time is a burst
_BOTTLENECK = (
    "Calls of %r wait for the server's executor, whose %d threads have all been busy for %.0f s. If the "
    "handlers mostly wait, give it more. Give handlers that hang or stream a Bulkhead, which has its own"
)


class ShedStage(BulkheadStage):
    _limiter: ShedLimiter

    def __init__(self, plan: Plan, compartment: Compartment) -> None:
        super().__init__(plan, compartment)
        self._review_pending = threading.Lock()

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        shed, bulkhead, name = resolved.values["shed"], resolved.values["bulkhead"], plan.compartment_name
        if shed is None:
            return None
        report = partial(limits.changed, plan.telemetry, name)
        limiter = states.get("limiter", name, (shed, bulkhead), lambda: ShedLimiter(shed, bulkhead, report))
        return cls(plan, plan.join_compartment(states, bulkhead, limiter))

    def _ticket(self, call: Admission, key: int | None, now: float) -> ShedTicket:
        ticket = ShedTicket(self._limiter, call.rank, key, call.wake)
        ticket.method = self._plan.name
        ticket.unread, ticket.threads, ticket.age = call.unread, call.threads, call.age
        if call.at is not None:
            ticket.timeout = ticket.deadline = call.at - now
        if not call.responds_once:
            if call.first_by is not None:
                ticket.timeout = min(ticket.timeout, call.first_by - now)
            if ticket.timeout <= LONGEST_DEADLINE:
                ticket.paced, call.progress = True, ticket
        return ticket

    def admit(self, call: Admission, now: float) -> Refused | float | None:
        verdict = super().admit(call, now)
        if verdict is None and call.later is not None:
            call.later(_REQUEST_LAG, partial(self._lend_thread, call.permits[self]))
        return verdict

    def _lend_thread(self, ticket: ShedTicket) -> None:
        if ticket.unread:
            self._compartment.lend_thread(ticket)

    def _begin_wait(self, call: Admission, ticket: ShedTicket, now: float) -> float:
        self._plan_review(call.threads)
        if call.answer_by is None:
            return math.inf
        waits: list[float] = []
        self._compartment.change(lambda _: waits.append(self._limiter.useful_wait(ticket)))
        return now + waits[0]

    def _plan_review(self, threads: Threads | None) -> None:
        if self._review_pending.acquire(blocking=False):
            _threads.later(_REVIEW_EVERY, partial(self._review, threads))

    def _review(self, threads: Threads | None) -> None:
        compartment, plan = self._compartment, self._plan
        self._review_pending.release()
        compartment.change(self._limiter.review)
        if not compartment.waiting.size:
            return
        self._plan_review(threads)
        if threads is not None and (since := threads.short_since) is not None:  # noqa: SIM102
            if (seconds := compartment.clock() - since) >= _LONG_SHORTAGE:
                limits.warn(
                    (plan.telemetry.log_owner, "threads"), _BOTTLENECK, plan.name, threads.size, seconds
                )

    def _refusal(self, ticket: ShedTicket) -> Refused:
        compartment, method, most = self._compartment, ticket.state, self._limiter.most
        fixed = compartment.bulkhead is not None and compartment.bulkhead.max_concurrent == most
        if compartment.running >= most or (fixed and method.limit is None):
            return self._plan.full(compartment, _wire.BULKHEAD_FULL if fixed else _wire.SHED)
        if ticket.paced and (slots := method.stream_slots):
            working = method.streams.progress.working
            return Refused(
                _wire.SHED, f"{working} of its streams at work (limit {slots}), {method.waiting} waiting"
            )
        limit = "" if method.limit is None else f" (limit {method.slots})"
        return Refused(_wire.SHED, f"{method.running} of its calls running{limit}, {method.waiting} waiting")

    def got_request(self, call: Admission, permit: ShedTicket) -> None:
        permit.unread = False
        if permit.threads is None and call.threads is not None:
            self._compartment.reclaim_thread(permit, call.threads)

    def starting(self, call: Admission, permit: ShedTicket, now: float) -> None:
        """`Shed` tries every call that has a chance, until its queue stands."""

    def answered(self, call: Admission, permit: ShedTicket, *, late: bool, cut: bool) -> None:
        permit.late, permit.cut, permit.refused_below = late, cut, call.refused_below
        permit.interpreter_seconds = call.interpreter_seconds + (call.cpu_clock() if call.cpu_clock else 0)
        self._compartment.answered(permit)

    def settle(self, call: Admission, permit: ShedTicket) -> None:
        if self._limiter.calls_for_pause(permit) and self._plan.enforce:
            self._pause(1)
            call.pause = Pause(call.intake, permit.interpreter_seconds, partial(self._pause, -1))
        if permit.paced:
            permit.completed, permit.ran_out, call.progress = call.completed, call.ran_out, None
        self._compartment.leave(permit)

    def _pause(self, step: int) -> None:
        self._compartment.change(lambda _: self._limiter.pause(step))
