"""One inbound call's way through its limits. It owns the slot. Each step leaves its verdict in `refused`."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from .. import _wire
from .._plans.server import ServerPlan
from .._policies.lane import ANSWER_TIME
from .._policies.queue import Place, Ticket
from .._policies.shedder import LONG_BURN
from .._refusals import Refused
from .intake import Intake, Pause


class Admission:
    refused: Refused | None = None
    ticket: Ticket | None = None
    threaded = False  # on a sync server
    blind = False  # it waits where gRPC does not tell its deadline, so `Shed` goes by the last call's
    burnt = 0.0  # seconds for which the handler held the interpreter or the event loop
    cpu_clock: Callable[[], float] | None = None  # where an adapter has `burnt` read off a clock
    _rated = False
    _hopeless_at = math.inf

    def __init__(
        self, plan: ServerPlan, metadata: _wire.Pairs, rank: int, arrived: float, *, streams: bool
    ) -> None:
        self._plan = plan
        self._metadata = metadata
        self._rank = rank
        self._arrived = arrived
        self._streams = streams

    # Rate limits

    def check_rate(self, peer: Callable[[], str] | None = None) -> None:
        """The local limit. One for each peer is put off until a call of this method can tell the `peer`."""
        buckets = self._plan.buckets
        if buckets is None or self._rated or self.refused is not None:
            return
        per = buckets.policy.per
        if per != "peer":
            self._rate_key: object = per and _wire.value_of(self._metadata, per)
        elif peer is None:
            return
        else:
            address = str(peer())  # such as ipv4:10.0.0.1:5000
            self._rate_key = address.rpartition(":")[0] if address.startswith("ipv") else address
        self._rated = True
        taken, wait = buckets.take(self._rate_key)
        if not taken:
            self.refused = self._plan.over_rate(buckets, wait)

    def needs_shared_rate(self) -> bool:
        shared = self._plan.shared
        return shared is not None and self._rated and self.refused is None and shared.worth_asking()

    def shared_rate(self) -> Refused | None:
        """Blocks while it asks Redis."""
        plan = self._plan
        assert plan.shared is not None and plan.buckets is not None
        wait = plan.shared.take(self._rate_key)
        return None if wait is None else plan.over_rate(plan.buckets, wait)

    # The slot

    def enter(self, at: float | None, wake: Callable[[], object], *, unread: bool = False) -> float | None:
        """Asks for a slot. A number means: wait that long at most for `wake`, then call `stop_waiting`.

        If the call's request is still `unread`, `got_request` is due when it comes.
        """
        plan, gate = self._plan, self._plan.gate
        if gate is None or self.refused is not None:
            return None
        now, rank = monotonic(), self._rank
        if plan.ceilings is not None:
            self.refused = plan.ceilings.refusal(rank, now, idle=not gate.running)
            if self.refused is not None:
                return None
        per = gate.bulkhead and gate.bulkhead.per
        key = hash(_wire.value_of(self._metadata, per)) if per else None
        self.ticket = ticket = Ticket(rank, key, wake if plan.enforce else _nothing)
        ticket.method = plan.name
        if plan.reviews is not None:
            ticket.streams, ticket.unread = self._streams, unread
            ticket.threaded = self.threaded
            ticket.timeout = at - now if at is not None else plan.last_timeout if self.blind else math.inf
        place = gate.enter(ticket)
        if place is Place.REFUSED:
            self.refused = plan.full(gate, ticket)
        if place is not Place.WAITING:
            return None
        if plan.reviews is not None:
            plan.reviews.start()
        if not plan.enforce:
            return None
        if at is not None and ticket.lane is not None:
            self._hopeless_at = now + gate.useful_wait(ticket)
        elif at is not None:
            self._hopeless_at = at - max(ANSWER_TIME, plan.latency.needed(now, at - self._arrived))
        return max(0.0, min(gate.max_wait(rank), self._hopeless_at - now))

    def stop_waiting(self) -> bool:
        """The wait has run out. True if this ended it; otherwise `wake` has been or is being called."""
        plan = self._plan
        assert plan.gate is not None and self.ticket is not None
        if not plan.gate.give_up(self.ticket):
            return False
        if monotonic() >= self._hopeless_at - 0.001:
            waited = (monotonic() - self._arrived) * 1000
            why = f"after {waited:.0f} ms in the queue of {plan.compartment}, too little time is left"
            self.refused = Refused(_wire.CANNOT_FINISH, why)
        return True

    def after_waiting(self) -> None:
        self.refused = self.refused or self.pushed_out()

    def pushed_out(self) -> Refused | None:
        if self.ticket is None or self.ticket.place is not Place.REFUSED:
            return None
        assert self._plan.gate is not None
        return self._plan.full(self._plan.gate, self.ticket)

    def keeps_others_waiting(self) -> bool:
        """Under a bulkhead. `Shed` tries every call that has a chance, until its queue stands."""
        gate, ticket = self._plan.gate, self.ticket
        return (
            gate is not None and ticket is not None and ticket.waited and not ticket.lane and gate.waiting > 0
        )

    def got_request(self) -> None:
        if self.ticket is not None and self.ticket.unread and self._plan.gate is not None:
            self._plan.gate.got_request(self.ticket)

    def answered(self, *, late: bool, cut: bool = False) -> None:
        if self.ticket is not None and self._plan.gate is not None:
            if self.cpu_clock is not None:
                self.burnt += self.cpu_clock()
            self._plan.gate.answered(self.ticket, late=late, cut=cut, burnt=self.burnt)

    def measure_cpu(self, clock: Callable[[], float]) -> None:
        """Counts the time on `clock` from now to the first answer as `burnt`."""
        self.cpu_clock, self.burnt = clock, -clock()

    def pause(self, intake: Intake) -> Pause | None:
        """To be asked before `release`. The adapter must see a pause to its end."""
        gate, timed = self._plan.gate, self.ticket is not None and self.ticket.timed
        if (
            timed
            and self.burnt > LONG_BURN
            and gate is not None
            and gate.interpreter_full
            and self._plan.enforce
        ):
            return Pause(intake, gate, self.burnt)
        return None

    def release(self) -> None:
        if self.ticket is not None and self._plan.gate is not None:
            self._plan.gate.leave(self.ticket)


def _nothing() -> None:
    pass
