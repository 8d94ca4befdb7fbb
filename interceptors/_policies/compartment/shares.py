"""Keeps each caller to its share of a compartment's slots and of its queue."""

from __future__ import annotations

from collections.abc import Iterator

from .queue import Caller, Ticket


class Shares:
    """A caller has as many passes as it may have slots. A call with a pass runs, or competes for a slot.

    Its other calls are parked in its own queue, so the compartment's queue never has to skip one.
    """

    def __init__(self) -> None:
        self.callers: dict[int, Caller] = {}  # those that have a call inside
        self.parked: dict[Caller, None] = {}  # those that have calls in their own queue
        self._share, self._slots, self._places = 1.0, 0, 0

    def configure(self, share: float | None, slots: int, places: int) -> None:
        self._share, self._slots = share or 1.0, slots
        self._places = self._part(places)

    def _part(self, whole: int) -> int:
        return max(1, int(whole * self._share + 1e-9))

    def caller_of(self, ticket: Ticket) -> Caller | None:
        return None if ticket.key is None else self.callers.get(ticket.key) or Caller(ticket.key)

    def has_pass(self, caller: Caller, ticket: Ticket) -> bool:
        """Its share is of the limit that is in force for this call."""
        return caller.passes < self._part(min(self._slots, ticket.limiter.capacity(ticket)))

    def has_place(self, caller: Caller) -> bool:
        return caller.waiting < self._places

    def give_pass(self, caller: Caller) -> None:
        self.callers[caller.key] = caller
        caller.passes += 1

    def park(self, caller: Caller, ticket: Ticket, now: float) -> None:
        caller.queue.add(ticket, now)
        self.parked[caller] = None

    def unpark(self, caller: Caller, now: float, patience: float) -> Iterator[Ticket]:
        """Gives the caller's spare passes to its parked calls, and yields those."""
        while caller.queue.size and self.has_pass(caller, ticket := caller.queue.next(now, patience)):
            caller.queue.remove(ticket)
            caller.passes += 1
            yield ticket
        if not caller.queue.size:
            self.parked.pop(caller, None)
        if not caller.passes:
            del self.callers[caller.key]
