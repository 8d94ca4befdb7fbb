"""The order in which waiting calls are served and refused. Every operation takes constant time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum

from .._wire import PRIORITIES


class Place(Enum):
    OUTSIDE = "outside"
    WAITING = "waiting"
    HOLDING = "holding"
    REFUSED = "refused"


class Ticket:
    """One call's place at a gate. `wake` is called once if it waits and is then admitted or pushed out."""

    __slots__ = ("caller", "crowd", "key", "lasting", "line", "place", "priority", "since", "waited", "wake")

    def __init__(self, priority: int, key: int | None, wake: Callable[[], object]) -> None:
        self.priority = priority
        self.key = key
        self.wake: Callable[[], object] | None = wake
        self.place = Place.OUTSIDE
        self.line: Line | None = None
        self.caller: Caller | None = None
        self.since = 0.0  # when it got its slot
        self.crowd = 0  # how many held a slot then
        self.waited = False
        self.lasting = False


class Caller:
    """A caller's use of a gate. `passes` of its calls compete for slots; the rest wait in its own line."""

    __slots__ = ("line", "passes", "waiting")

    def __init__(self) -> None:
        self.line = Line()
        self.passes = 0
        self.waiting = 0


class Line:
    """Highest priority first. Within one: first in, first out, until it has not been empty for `patience`.

    A queue that stands only adds delay, and its oldest call is the least likely to be of use. So from then
    on the newest goes first and the oldest is refused.
    """

    __slots__ = ("_busy_since", "_ranks", "size")

    def __init__(self) -> None:
        self._ranks: list[OrderedDict[Ticket, None]] = [OrderedDict() for _ in PRIORITIES]
        self._busy_since = [0.0] * len(PRIORITIES)
        self.size = 0

    def add(self, ticket: Ticket, now: float) -> None:
        rank = self._ranks[ticket.priority]
        if not rank:
            self._busy_since[ticket.priority] = now
        rank[ticket] = None
        ticket.line = self
        self.size += 1

    def remove(self, ticket: Ticket) -> None:
        del self._ranks[ticket.priority][ticket]
        ticket.line = None
        self.size -= 1

    def stands(self, priority: int, now: float, patience: float) -> bool:
        return bool(self._ranks[priority]) and now - self._busy_since[priority] > patience

    def holds_below(self, priority: int) -> bool:
        return any(self._ranks[priority + 1 :])

    def pop(self, now: float, patience: float) -> Ticket:
        priority = next(priority for priority, rank in enumerate(self._ranks) if rank)
        rank = self._ranks[priority]
        ticket = next(reversed(rank) if self.stands(priority, now, patience) else iter(rank))
        self.remove(ticket)
        return ticket

    def victim(self, newcomer: int, now: float, patience: float) -> Ticket | None:
        """The waiter that should make room for a newcomer of this priority, if any should."""
        for priority in range(len(PRIORITIES) - 1, newcomer - 1, -1):
            if self._ranks[priority] and (priority > newcomer or self.stands(priority, now, patience)):
                return next(iter(self._ranks[priority]))
        return None
