"""Remembers that a method's queue was full, to spare the calls that follow the cost of finding that out."""

from __future__ import annotations

from .queue import Ticket
from .slots import Compartment

_FULL_FOR = 0.025  # seconds; after that a new call is fresher than those that wait, and may replace one


class FullQueue:
    """It takes no lock. A race lets a call by, or refuses one that would just have fitted."""

    def __init__(self, compartment: Compartment) -> None:
        self._compartment = compartment
        self._last: Ticket | None = None  # the call that filled the queue, or found it full
        self._openings = 0  # the compartment's count at that time, plus the calls that were let by since

    def note(self, ticket: Ticket) -> None:
        if ticket.key is None and ticket.is_plain():  # or others may have room
            self._last, self._openings = ticket, self._compartment.openings

    def refuses(self, priority: int) -> Ticket | None:
        """If a call of this priority would be refused: the one that showed it."""
        last, compartment = self._last, self._compartment
        if last is None or priority < last.priority:
            return None
        # A call that was let by may never enter, as when its request does not parse, so openings can run out.
        if compartment.clock() >= last.arrived + _FULL_FOR or not (
            compartment.running or compartment.waiting.size
        ):
            self._last = None
        elif self._openings < compartment.openings:
            self._openings += 1
        else:
            return last
        return None
