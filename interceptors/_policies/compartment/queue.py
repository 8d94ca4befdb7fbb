"""The order in which waiting calls are served and refused. Every operation takes constant time."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from typing import Any

from ..._wire import PRIORITIES
from .threads import Threads

ANSWER_TIME = 0.01  # for a refusal to reach the caller before its deadline


class Place(Enum):
    OUTSIDE = "outside"
    WAITING = "waiting"
    HOLDING = "holding"
    REFUSED = "refused"


class Ticket:
    """One call's place in a compartment. `wake` is called once if it waits, and is admitted or pushed out."""

    threads: Threads | None = None  # if it is to wait for one of them too
    place = Place.OUTSIDE
    competes_in: Queue  # its limiter chooses that
    queue: Queue | None = None  # where it waits now
    caller: Caller | None = None
    waited = False
    found_full = False  # it was refused for want of a place, or took the last one
    arrived = 0.0
    since = 0.0  # when it got its slot
    waits_until = hopeless_at = (
        math.inf
    )  # for its owner: when its wait ends, and when its deadline would end it
    timed = False  # its latency has been taken

    def __init__(self, limiter: Any, priority: int, key: int | None, wake: Callable[[], object]) -> None:
        self.limiter = limiter
        self.priority = priority
        self.key = key  # names its caller, under `Bulkhead.per`
        self.wake: Callable[[], object] | None = wake


class Caller:
    """One caller's use of a compartment. See `Shares`."""

    __slots__ = ("key", "passes", "queue", "waiting")

    def __init__(self, key: int) -> None:
        self.key = key
        self.queue = Queue()
        self.passes = 0
        self.waiting = 0


class Queue:
    """Highest priority first; within one, first in, first out, until that priority's queue stands.

    It stands once it has not been empty for `patience`, or from `stand` until it is next empty. Such a queue
    only adds delay, and its oldest call is the least likely to be of use. So from then on the newest goes
    first and the oldest is refused.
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
        ticket.queue = self
        self.size += 1

    def remove(self, ticket: Ticket) -> None:
        del self._ranks[ticket.priority][ticket]
        ticket.queue = None
        self.size -= 1

    def stand(self, priority: int) -> None:
        self._busy_since[priority] = -math.inf

    def stands(self, priority: int, now: float, patience: float = math.inf) -> bool:
        return bool(self._ranks[priority]) and self._busy_since[priority] <= now - patience

    def priorities(self) -> list[int]:
        """Those that have calls waiting, highest first."""
        return [priority for priority, rank in enumerate(self._ranks) if rank]

    def count(self, priority: int) -> int:
        return len(self._ranks[priority])

    def oldest(self, priority: int) -> Ticket:
        return next(iter(self._ranks[priority]))

    def next(self, now: float, patience: float) -> Ticket:
        """The call whose turn it is."""
        priority = self.priorities()[0]
        rank = self._ranks[priority]
        return next(reversed(rank) if self.stands(priority, now, patience) else iter(rank))

    def victim(self, newcomer: int, now: float, patience: float) -> Ticket | None:
        """The waiter that should make room for a newcomer of this priority, if any should."""
        for priority in range(len(PRIORITIES) - 1, newcomer - 1, -1):
            if self._ranks[priority] and (priority > newcomer or self.stands(priority, now, patience)):
                return self.oldest(priority)
        return None
