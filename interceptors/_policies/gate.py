"""A compartment's slots and queue, under a bulkhead's fixed limit, `Shed`'s limits, or both."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _wire
from . import Clock
from .bulkhead import Bulkhead
from .lane import Lane
from .queue import Caller, Place, Queue, Ticket
from .shed import NO_LIMIT, Shed, most_calls
from .shedder import Change, Shedder

_SHED_QUEUE = 10_000  # Shed bounds its queue by time; this only bounds the memory
_FULL_FOR = 0.025  # seconds; after that a new call is fresher than those that wait, and may replace one


@dataclass(slots=True)
class _Full:
    """A method's queue was seen full. This spares the calls that follow the cost of finding that out."""

    last: Ticket  # the call that filled the queue, or found it full
    until: float
    openings: int = 0  # places that have come free since, less the calls that were let by to take them


class Gate:
    def __init__(self, clock: Clock, on_change: Callable[[Change], object] = lambda change: None) -> None:
        """`on_change` hears of each limit that `Shed` starts or ends. It must not block."""
        self._clock = clock
        self._on_change = on_change
        self._lock = threading.Lock()
        self._queue = Queue()  # of calls that came with no `Shed`, which keeps a queue for each method
        self._queues: dict[Queue, Lane | None] = {}  # those that have calls waiting
        self._callers: dict[int, Caller] = {}
        self._parked: dict[Caller, None] = {}  # callers with calls in their own queue
        self._pauses = 0
        self._hold = 0.0  # mean seconds that a slot is held
        self._threads: int | None = None
        self._shedder: Shedder | None = None  # kept when `Shed` is switched off, for the calls that it counts
        self._sheds = False
        self.bulkhead: Bulkhead | None = None
        self.full_for: dict[str, _Full] = {}  # by method; see `last_to_fit`
        self.running = 0
        self.waiting = 0
        self.limit = self.max_queue = 0

    def configure(self, bulkhead: Bulkhead | None, shed: Shed | None) -> None:
        """Changes the limits in place, so that calls already inside still count against them."""
        with self._lock:
            self.full_for.clear()
            self.bulkhead, self._sheds = bulkhead, shed is not None
            self.max_queue = _SHED_QUEUE if bulkhead is None else bulkhead.max_queue
            if self._shedder is not None and self._shedder.policy != shed:
                for lane in list(self._shedder.limited):
                    self._shedder.lift(lane, "new_policy", "its settings changed")
            if shed is not None:
                self._shedder = self._shedder or Shedder(shed)
                self._shedder.policy = shed
            now = self._clock()
            self._set_limit()
            for caller in list(self._parked):
                self._unpark(caller, now)
            admitted = self._admit(now)
        _wake(admitted)

    def start_from(self, threads: int) -> None:
        """Takes the size of a sync server's own pool, which is how many calls it would run with no guard."""
        if threads != self._threads:
            with self._lock:
                self._threads = threads
                self._set_limit()

    def _set_limit(self) -> None:
        self.limit = NO_LIMIT if self.bulkhead is None else self.bulkhead.max_concurrent
        if (shedder := self._shedder) is not None:
            # A bulkhead's size is the user's own word on how many threads to run.
            shedder.threads = self._threads if self._sheds and self.bulkhead is None else None
            if self._sheds:
                self.limit = min(self.limit, most_calls(shedder.policy, shedder.threads))

    # What it tells of itself

    def reason(self, ticket: Ticket | None = None) -> str:
        """Which of the limits keeps this call out."""
        lane = None if ticket is None else ticket.lane
        if lane is not None and lane.limit is not None and self.running < self.limit:
            return _wire.SHED
        fixed = self.bulkhead is not None and self.limit >= self.bulkhead.max_concurrent
        return _wire.BULKHEAD_FULL if fixed or not self._sheds else _wire.SHED

    def _slots(self) -> int:
        """How many calls may run now. While `Shed` limits some methods, the others count as they stand."""
        if (shedder := self._shedder) is None:
            return self.limit
        if shedder.limited:
            return min(self.limit, self.running + sum(lane.slots - lane.running for lane in shedder.limited))
        threads = shedder.threads
        return (
            min(self.limit, max(threads, shedder.policy.min_limit, self.running)) if threads else self.limit
        )

    def snapshot(self) -> dict[str, Any]:
        if self._shedder is not None and self._shedder.limited:
            self.review()  # with no calls, nothing else would end a limit
        with self._lock:
            state: dict[str, Any] = {"in_use": self.running, "limit": self._slots(), "waiting": self.waiting}
            if self._sheds and self._shedder is not None:
                state["method_limits"] = {lane.method: lane.slots for lane in self._shedder.limited}
        return state

    @property
    def interpreter_full(self) -> bool:
        return self._sheds and self._shedder is not None and self._shedder.interpreter_full

    def last_to_fit(self, method: str, priority: int) -> Ticket | None:
        """If such a call would be refused: the one that filled the queue, or found it full. Takes no lock."""
        full = self.full_for.get(method)
        if full is None or priority < full.last.priority:
            return None
        # A call that was let by may never enter, as when its request does not parse, so openings can run out.
        if self._clock() >= full.until or not (self.running or self.waiting):
            self.full_for.pop(method, None)
        elif full.openings:
            full.openings -= 1
        else:
            return full.last
        return None

    def _note_opening(self) -> None:
        for full in list(self.full_for.values()):
            full.openings += 1

    def _is_full(self, ticket: Ticket, now: float) -> bool:
        """Whether one more call like this waiting one would mean a refusal of its own kind."""
        if self.waiting >= self.max_queue:
            return all(queue.priorities()[-1] <= ticket.priority for queue in self._queues)
        return ticket.lane is not None and ticket.lane.is_full(ticket.priority, now)

    def _note_full(self, ticket: Ticket, now: float) -> None:
        if ticket.key is None:  # with shares, another caller may well have room
            self.full_for[ticket.method] = _Full(ticket, now + _FULL_FOR)

    def max_wait(self, priority: int) -> float:
        """How long a call that has just begun to wait may do so, whatever its deadline."""
        return math.inf if self.bulkhead is None or self.bulkhead.max_wait is None else self.bulkhead.max_wait

    def useful_wait(self, ticket: Ticket) -> float:
        """Under `Shed`: how long a call can wait and still have a chance of making its deadline."""
        lane: Lane = ticket.lane
        with self._lock:
            return lane.useful_wait(ticket)

    # A call's steps

    def enter(self, ticket: Ticket) -> Place:
        """Returns HOLDING, WAITING or REFUSED. After WAITING, `ticket.place` may change at any moment."""
        with self._lock:
            ticket.arrived = now = self._clock()
            woken = []
            if self._sheds and self._shedder is not None:
                ticket.lane = self._shedder.arrived(ticket, now)
                woken = self._admit(now)  # that may have made room, and earlier calls come first
            place = self._place(ticket, now, woken)
        _wake(woken)
        return place

    def _place(self, ticket: Ticket, now: float, woken: list[Ticket]) -> Place:
        caller = None if ticket.key is None else self._callers.get(ticket.key) or Caller()
        has_pass = caller is None or caller.passes < self._share(self.limit)
        runs = has_pass and self.running < self.limit and not self._pauses and self._has_room(ticket)
        victim = None
        if not runs and self._queue_full_for(caller):
            victim = self._victim(ticket, caller, has_pass, now)
            if victim is None:
                ticket.place, ticket.wake = Place.REFUSED, None
                self._note_full(ticket, now)
                return Place.REFUSED
        if caller is not None and ticket.key is not None:
            self._callers[ticket.key] = ticket.caller = caller
            caller.passes += has_pass
        if runs:
            self._hold_slot(ticket, now)
            return Place.HOLDING
        ticket.place, ticket.waited = Place.WAITING, True
        self.waiting += 1
        if caller is not None:
            caller.waiting += 1
        if caller is None or has_pass:
            self._enqueue(ticket, now)
        else:
            caller.queue.add(ticket, now)
            self._parked[caller] = None
        if victim is not None:
            self._withdraw(victim, now)
            woken.append(victim)
            if victim.caller is not None:  # that caller's next call may have got its pass
                woken += self._admit(now)
        woken += self._refuse_surplus(ticket.lane, now)
        if self._is_full(ticket, now):
            self._note_full(ticket, now)
        return Place.WAITING

    def give_up(self, ticket: Ticket) -> bool:
        """Refuses a ticket if it is still waiting. If so, it will not be woken."""
        with self._lock:
            if ticket.place is not Place.WAITING:
                return False
            now = self._clock()
            woken = [] if ticket.lane is None else self._refuse_surplus(ticket.lane, now)
            ticket.wake = None
            if ticket.place is Place.WAITING:
                self._withdraw(ticket, now)
            woken += self._admit(now)  # its caller's next call may have got its pass
        _wake(woken)
        return True

    def got_request(self, ticket: Ticket) -> None:
        """The request of a call that was admitted `unread` has come."""
        with self._lock:
            if ticket.lane is not None and self._shedder is not None:
                self._shedder.got_request(ticket)

    def answered(self, ticket: Ticket, *, late: bool, cut: bool = False, burnt: float = 0.0) -> None:
        """The holder has given its first answer, good or bad, or has been `cut` off by its deadline.

        `burnt` is the time for which it held the interpreter or the event loop.
        """
        with self._lock:
            if ticket.place is not Place.HOLDING or ticket.timed:
                return
            ticket.timed, now = True, self._clock()
            held = now - ticket.since
            self._hold += 0.1 * (held - self._hold) if self._hold else held
            if ticket.lane is None or self._shedder is None or not self._sheds:
                return
            self._shedder.answered(ticket, now, burnt, late=late, cut=cut)
            admitted = self._admit(now)
        _wake(admitted)

    def leave(self, ticket: Ticket) -> None:
        """Returns whatever the ticket has, a slot or a place in the queue. Safe to call again."""
        with self._lock:
            now = self._clock()
            if ticket.place is Place.WAITING:
                self._withdraw(ticket, now)
            elif ticket.place is Place.HOLDING:
                self.running -= 1
                if self.full_for and not self._queues:
                    self._note_opening()
                if ticket.lane is not None and self._shedder is not None:
                    self._shedder.left(ticket)
                self._return_pass(ticket, now)
            ticket.place, ticket.wake = Place.OUTSIDE, None
            admitted = self._admit(now)
        _wake(admitted)

    def review(self) -> None:
        """Under `Shed`, to be called a few times a second while calls wait: time alone can make room."""
        with self._lock:
            now = self._clock()
            if self._shedder is not None:
                self._shedder.review(now)
            admitted = self._admit(now)
        _wake(admitted)

    def pause(self) -> None:
        """Admits nothing until each pause has had its `resume`."""
        with self._lock:
            self._pauses += 1

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
            admitted = self._admit(self._clock())
        _wake(admitted)

    # The queue

    def _patience(self) -> float:
        """After how long a bulkhead's queue stands. `Shed` judges its own."""
        return math.inf if self.bulkhead is None else max(0.1, 10 * self._hold)

    def _share(self, whole: int) -> int:
        share = self.bulkhead and self.bulkhead.max_share
        return max(1, int(whole * share + 1e-9)) if share else whole

    def _queue_full_for(self, caller: Caller | None) -> bool:
        over_share = caller is not None and caller.waiting >= self._share(self.max_queue)
        return over_share or self.waiting >= self.max_queue

    def _victim(self, ticket: Ticket, caller: Caller | None, has_pass: bool, now: float) -> Ticket | None:
        """Those who ask for more than their share make room first, and take it only from a lower priority."""
        priority, patience = ticket.priority, self._patience()
        if caller is not None:
            own = caller.queue.victim(priority, now, patience)
            if own is not None or caller.waiting >= self._share(self.max_queue):
                return own
        if self._parked:
            victim = next(iter(self._parked)).queue.victim(priority, now, -math.inf if has_pass else math.inf)
            if victim is not None:
                return victim
        victims = (queue.victim(priority, now, patience if has_pass else math.inf) for queue in self._queues)
        return max(filter(None, victims), key=lambda each: (each.priority, -each.arrived), default=None)

    def _refuse_surplus(self, lane: Lane | None, now: float) -> list[Ticket]:
        refused: list[Ticket] = []
        if lane is not None and self._shedder is not None and self._sheds and self.bulkhead is None:
            alone = lane.running >= 0.75 * self._shedder.running
            # A few for each arrival clear a long queue soon, and never hold up the serving thread.
            while len(refused) < 8 and (surplus := lane.surplus(now, alone=alone)) is not None:
                self._withdraw(surplus, now)
                refused.append(surplus)
        return refused

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        queue = self._queue if ticket.lane is None else ticket.lane.queue
        queue.add(ticket, now)
        self._queues[queue] = ticket.lane

    def _dequeue(self, ticket: Ticket) -> bool:
        """True if it was competing for a slot, and not parked in its caller's own queue."""
        queue, caller = ticket.queue, ticket.caller
        assert queue is not None
        queue.remove(ticket)
        self.waiting -= 1
        self._note_opening()
        if caller is not None:
            caller.waiting -= 1
            if queue is caller.queue:
                if not queue.size:
                    del self._parked[caller]
                return False
        if not queue.size:
            del self._queues[queue]
        return True

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        ticket.place = Place.REFUSED
        if self._dequeue(ticket):
            self._return_pass(ticket, now)

    def _return_pass(self, ticket: Ticket, now: float) -> None:
        if (caller := ticket.caller) is not None and ticket.key is not None:
            caller.passes -= 1
            self._unpark(caller, now)
            if not caller.passes:
                del self._callers[ticket.key]

    def _unpark(self, caller: Caller, now: float) -> None:
        while caller.queue.size and caller.passes < self._share(self.limit):
            caller.queue.remove(ticket := caller.queue.next(now, self._patience()))
            self._enqueue(ticket, now)
            caller.passes += 1
        if not caller.queue.size:
            self._parked.pop(caller, None)

    # The slots

    def _has_room(self, ticket: Ticket) -> bool:
        shedder = self._shedder
        return ticket.lane is None or shedder is None or shedder.has_room(ticket)

    def _hold_slot(self, ticket: Ticket, now: float) -> None:
        self.running += 1
        ticket.place, ticket.since = Place.HOLDING, now
        if ticket.lane is not None and self._shedder is not None:
            self._shedder.admitted(ticket, now)

    def _next(self, now: float) -> Ticket | None:
        """By priority and then by age, but a method whose queue stands gets only what the others leave."""
        patience, best = self._patience(), None
        for queue, lane in self._queues.items():
            ticket = queue.next(now, patience)
            if self._has_room(ticket):
                crowding = 1 + lane.running if lane and queue.stands(ticket.priority, now, patience) else 0
                order = (ticket.priority, crowding, ticket.arrived)
                if best is None or order < best[0]:
                    best = order, ticket
        return None if best is None else best[1]

    def _admit(self, now: float) -> list[Ticket]:
        """Every step ends with this, so that no slot is idle while a call waits for it."""
        while self._shedder is not None and self._shedder.changes:
            self._on_change(self._shedder.changes.pop(0))
        admitted = []
        while self._queues and self.running < self.limit and not self._pauses and (ticket := self._next(now)):
            self._dequeue(ticket)
            self._hold_slot(ticket, now)
            admitted.append(ticket)
        return admitted


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        wake, ticket.wake = ticket.wake, None
        if wake is not None:
            wake()
