"""Who is next for a slot, and who makes room in a full queue."""

from __future__ import annotations

import math
from collections.abc import Callable

from .queue import Caller, Queue, Ticket
from .shares import Shares

_FLOOD_AFTER = 1.5  # deadlines. With no new request let in, all that had begun would be gone after one
_DOUBT_FOR = 20  # deadlines; each time that it is tried again costs the above


class WaitingRoom:
    """All of a compartment's waiting calls. Its limiter may spread them over several queues."""

    def __init__(self) -> None:
        self.size = self.capacity = 0
        self.patience = math.inf  # a queue that has not been empty for this long stands
        self.queues: dict[Queue, None] = {}  # those that have calls competing for a slot
        self.shares = Shares()
        self._begun: set[Ticket] = set()  # that came as begun
        self._begun_since = self._doubts_until = -math.inf

    def configure(self, capacity: int, share: float | None, slots: int, now: float) -> None:
        self.capacity = capacity
        self.shares.configure(share, slots, capacity)
        for caller in list(self.shares.parked):
            self._unpark(caller, now)

    def next(self, now: float, may_run: Callable[[Ticket], bool]) -> Ticket | None:
        """By tier, tenant, priority and request, then by how little its queue crowds others, then age."""
        best = None
        for queue in self.queues:
            if may_run(ticket := queue.next(now, self.patience)):
                used, crowding = (
                    ticket.tenant.used if ticket.tenant else 0,
                    ticket.limiter.crowding(ticket, now),
                )
                order = ticket.tier, used, ticket.priority, ticket.began is None, crowding, ticket.arrived
                if best is None or order < best[0]:
                    best = order, ticket
        return None if best is None else best[1]

    def doubt(self, ticket: Ticket, now: float) -> None:
        """Takes a call that says it has begun. While all requests do, each is served as a new one."""
        if now < self._doubts_until:
            ticket.began = None

    def refused(self, ticket: Ticket, now: float) -> None:
        if (
            ticket.began is not None
            and self._begun
            and now - self._begun_since > _FLOOD_AFTER * ticket.request_timeout
        ):
            self._doubts_until = now + _DOUBT_FOR * ticket.request_timeout

    def has_place(self, caller: Caller | None) -> bool:
        return self.size < self.capacity and (caller is None or self.shares.has_place(caller))

    def is_full(self, priority: int) -> bool:
        """Whether a call of this priority would find no place, and no lower call to push out."""
        return self.size >= self.capacity and all(queue.priorities()[-1] <= priority for queue in self.queues)

    def victim(self, ticket: Ticket, now: float, *, has_pass: bool) -> Ticket | None:
        """Those who ask for more than their share make room first, and take it only from a lower priority."""
        patience, shares = self.patience, self.shares
        if (caller := ticket.caller) is not None:
            own = caller.queue.victim(ticket, now, patience)
            if own is not None or not shares.has_place(caller):
                return own
        if shares.parked:
            greedy = next(iter(shares.parked))
            if victim := greedy.queue.victim(ticket, now, -math.inf if has_pass else math.inf):
                return victim
        victims = (queue.victim(ticket, now, patience if has_pass else math.inf) for queue in self.queues)
        return max(filter(None, victims), key=lambda each: (each.unwanted(), -each.arrived), default=None)

    def add(self, ticket: Ticket, now: float, *, has_pass: bool) -> None:
        self.size += 1
        if ticket.began is not None:
            self._begun_since = self._begun_since if self._begun else now
            self._begun.add(ticket)
        if ticket.tenant is not None:
            ticket.tenant.waiting += 1
        if (caller := ticket.caller) is not None:
            caller.waiting += 1
        if caller is None or has_pass:
            self._compete(ticket, now)
        else:
            self.shares.park(caller, ticket, now)

    def remove(self, ticket: Ticket) -> bool:
        """True if it had a pass, and was not parked."""
        queue, caller = ticket.queue, ticket.caller
        assert queue is not None
        queue.remove(ticket)
        self.size -= 1
        self._begun.discard(ticket)
        if ticket.tenant is not None:
            ticket.tenant.waiting -= 1
        if caller is not None:
            caller.waiting -= 1
            if queue is caller.queue:
                if not queue.size:
                    del self.shares.parked[caller]
                return False
        if not queue.size:
            del self.queues[queue]
        return True

    def return_pass(self, caller: Caller, now: float) -> None:
        caller.passes -= 1
        self._unpark(caller, now)

    def _unpark(self, caller: Caller, now: float) -> None:
        for ticket in self.shares.unpark(caller, now, self.patience):
            self._compete(ticket, now)

    def _compete(self, ticket: Ticket, now: float) -> None:
        ticket.competes_in.add(ticket, now)
        self.queues[ticket.competes_in] = None
