"""The order in which waiting calls are served and refused."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from typing import Any

from ..._wire import NORMAL, PRIORITIES
from .order import Order
from .service_time import ServiceTimes
from .tenants import Tenant
from .threads import Threads

ANSWER_TIME = 0.01  # for a refusal to reach the caller before its deadline
_CANDIDATES = 8  # of the oldest calls, for a refusal. A modest tenant has few among them


class Place(Enum):
    OUTSIDE = "outside"
    WAITING = "waiting"
    HOLDING = "holding"
    REFUSED = "refused"


class Ticket:
    """One call's place in a compartment. `wake` is called once if it waits, and is admitted or pushed out."""

    threads: Threads | None = None  # if it is to wait for one of them too
    tier = NORMAL  # the priority that the server's own policy gives its method, which comes before tenants
    digest: str | None = None  # of its tenant
    name: str | None = None  # of its tenant, if status may show that
    began: float | None = None  # when its request did, if that has had an answer
    request_timeout = 2.0  # seconds from then to its deadline, or a stand-in for none
    draw: int | None = None  # of a request that sends several calls at once
    streams = False

    tenant: Tenant | None = None
    modest = False  # its tenant asks for no more than its share, so it waits in turn and is not refused early
    charged: float | None = None  # to its tenant, as a guess that is yet to be corrected
    served = served_until = 0.0  # a stream's seconds of service, and up to when they have been counted
    place = Place.OUTSIDE
    service_times: ServiceTimes  # of the calls that are like it; its limiter chooses them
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
    cut = False  # its deadline ended it
    timed = False  # its latency has been taken

    def __init__(self, limiter: Any, priority: int, key: int | None, wake: Callable[[], object]) -> None:
        self.limiter = limiter
        self.priority = priority
        self.key = key  # names its caller, under `Bulkhead.per`
        self.wake: Callable[[], object] | None = wake

    def is_plain(self) -> bool:
        return self.tenant is None and self.began is None and self.draw is None

    def unwanted(self) -> tuple[int, float, int, bool]:
        """The call for which this is highest is the first to be refused."""
        return self.tier, self.tenant.load if self.tenant else 0.0, self.priority, self.began is None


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
    first and the oldest is refused. While some calls have a tenant or a rank, an `Order` refines this.
    """

    __slots__ = ("_busy_since", "_ranks", "order", "size")

    def __init__(self) -> None:
        self._ranks: list[OrderedDict[Ticket, None]] = [OrderedDict() for _ in PRIORITIES]
        self._busy_since = [0.0] * len(PRIORITIES)
        self.order: Order | None = None
        self.size = 0

    def add(self, ticket: Ticket, now: float) -> None:
        rank = self._ranks[ticket.priority]
        if not rank:
            self._busy_since[ticket.priority] = now
        if self.order is None and not ticket.is_plain():
            self.order = Order()
            for earlier in itertools.chain(*self._ranks):
                self.order.add(earlier, stands=False)
        if self.order is not None:
            self.order.add(ticket, stands=self.stands(ticket.priority, now))
        rank[ticket] = None
        ticket.queue = self
        self.size += 1

    def remove(self, ticket: Ticket) -> None:
        del self._ranks[ticket.priority][ticket]
        ticket.queue = None
        self.size -= 1
        if self.order is not None:
            self.order.remove(ticket)
            self.order = self.order if self.size else None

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
        if self.order is not None:
            ticket: Ticket = self.order.next(lambda priority: self.stands(priority, now, patience))
            return ticket
        priority = self.priorities()[0]
        rank = self._ranks[priority]
        return next(reversed(rank) if self.stands(priority, now, patience) else iter(rank))

    def oldest_few(self, priority: int) -> list[Ticket]:
        return list(itertools.islice(self._ranks[priority], 1 if self.order is None else _CANDIDATES))

    def victim(self, newcomer: Ticket, now: float, patience: float) -> Ticket | None:
        """The waiter that should make room for a newcomer, if any should."""
        if not self.size:
            return None
        worst = max(itertools.chain(*map(self.oldest_few, self.priorities())), key=Ticket.unwanted)
        if (theirs := worst.unwanted()) != (ours := newcomer.unwanted()):
            return worst if theirs > ours else None
        better_draw = worst.draw is not None and newcomer.draw is not None and worst.draw <= newcomer.draw
        return (
            worst
            if worst.began is None and not better_draw and self.stands(worst.priority, now, patience)
            else None
        )
