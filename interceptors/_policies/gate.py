"""A compartment's slots and queue, under a fixed limit, an adaptive one, or both."""

from __future__ import annotations

import math
import threading

from .. import _wire
from . import Clock
from .bulkhead import Bulkhead
from .line import Caller, Line, Place, Ticket
from .shed import AdaptiveLimit, Shed

_SHED_QUEUE = 1000  # Shed bounds its queue by time; this only bounds the memory
_UNLIMITED = 1_000_000_000


class Gate:
    def __init__(self, clock: Clock, cpu_clock: Clock) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._lock = threading.Lock()
        self._line = Line()
        self._callers: dict[int, Caller] = {}
        self._parked: dict[Caller, None] = {}  # callers with calls in their own line
        self._lasting = 0
        self._pauses = 0
        self._hold = 0.0  # mean seconds that a slot is held
        self._adaptive: AdaptiveLimit | None = None
        self.bulkhead: Bulkhead | None = None
        self.running = 0
        self.waiting = 0
        self.limit = self.max_queue = 0

    def configure(self, bulkhead: Bulkhead | None, shed: Shed | None) -> None:
        """Changes the limits in place, so that calls already inside still count against them."""
        with self._lock:
            self.bulkhead = bulkhead
            self.max_queue = _SHED_QUEUE if bulkhead is None else bulkhead.max_queue
            if shed is None:
                self._adaptive = None
            elif self._adaptive is None or self._adaptive.policy != shed:
                self._adaptive = AdaptiveLimit(shed, self._clock(), self._cpu_clock)
            now = self._clock()
            self._set_limit()
            for caller in list(self._parked):
                self._unpark(caller, now)
            admitted = self._admit(now)
        _wake(admitted)

    def reason(self) -> str:
        """Which of the limits binds."""
        fixed = self.bulkhead is not None and self.limit >= self.bulkhead.max_concurrent
        return _wire.BULKHEAD_FULL if fixed or self._adaptive is None else _wire.SHED

    def max_wait(self, priority: int) -> float:
        """How long a call that has just begun to wait may do so."""
        if self.bulkhead is not None and self.bulkhead.max_wait is not None:
            return self.bulkhead.max_wait
        if self._adaptive is None:
            return math.inf
        if self._line.stands(priority, self._clock(), self._patience()):
            return max(0.05, 3 * self._turn())
        return max(1.0, 10 * self._turn())

    def enter(self, ticket: Ticket) -> Place:
        """Returns HOLDING, WAITING or REFUSED. After WAITING, `ticket.place` may change at any moment."""
        victim = None
        with self._lock:
            now = self._clock()
            caller = None if ticket.key is None else self._callers.get(ticket.key) or Caller()
            has_pass = caller is None or caller.passes < self._share(self.limit)
            runs = has_pass and self.running < self.limit and not self._pauses
            if not runs and self._queue_full_for(caller):
                victim = self._victim(ticket, caller, has_pass, now)
                if victim is None:
                    ticket.place = Place.REFUSED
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
                self._line.add(ticket, now)
            else:
                caller.line.add(ticket, now)
                self._parked[caller] = None
            if victim is not None:
                self._withdraw(victim, now)
            admitted = self._admit(now)
        _wake(admitted if victim is None else [victim, *admitted])
        return Place.WAITING

    def give_up(self, ticket: Ticket) -> bool:
        """Refuses a ticket if it is still waiting. If so, it will not be woken."""
        with self._lock:
            now = self._clock()
            admitted = self._admit(now)  # an adaptive limit may have grown meanwhile
            if refused := ticket.place is Place.WAITING:
                self._withdraw(ticket, now)
                ticket.wake = None
                admitted += self._admit(now)  # its caller's next call may have got its pass
        _wake(admitted)
        return refused

    def pause(self) -> None:
        """Admits nothing until each pause has had its `resume`."""
        with self._lock:
            self._pauses += 1

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
            admitted = self._admit(self._clock())
        _wake(admitted)

    def leave(self, ticket: Ticket) -> None:
        """Returns whatever the ticket has, a slot or a place in line. Safe to call again."""
        with self._lock:
            now = self._clock()
            if ticket.place is Place.WAITING:
                self._withdraw(ticket, now)
            elif ticket.place is Place.HOLDING:
                self.running -= 1
                self._lasting -= ticket.lasting
                self._return_pass(ticket, now)
            ticket.place, ticket.wake = Place.OUTSIDE, None
            admitted = self._admit(now)
        _wake(admitted)

    def answered(self, ticket: Ticket, *, late: bool) -> None:
        """The holder has given its first answer, or run past its caller's deadline."""
        with self._lock:
            if ticket.place is Place.HOLDING and not ticket.lasting:
                now = self._clock()
                held = now - ticket.since
                self._hold += 0.1 * (held - self._hold) if self._hold else held
                if self._adaptive is not None:
                    urgent = self._line.holds_below(ticket.priority)
                    self._adaptive.observe(
                        now, held, ticket.crowd, waited=ticket.waited, late=late, urgent=urgent
                    )

    def mark_lasting(self, ticket: Ticket) -> None:
        """The holder is a stream that may stay for hours. It stops counting against the adaptive limit."""
        with self._lock:
            if ticket.place is not Place.HOLDING or ticket.lasting:
                return
            ticket.lasting = True
            self._lasting += 1
            admitted = self._admit(self._clock())
        _wake(admitted)

    def _turn(self) -> float:
        """The unit of waiting. Chance alone makes long queues at a single adaptive slot, so it gets more."""
        return 3 * self._hold if self._adaptive is not None and self._adaptive.limit == 1 else self._hold

    def _patience(self) -> float:
        return max(0.1, 10 * self._turn())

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
            own = caller.line.victim(priority, now, patience)
            if own is not None or caller.waiting >= self._share(self.max_queue):
                return own
        if self._parked:
            victim = next(iter(self._parked)).line.victim(priority, now, -math.inf if has_pass else math.inf)
            if victim is not None:
                return victim
        return self._line.victim(priority, now, patience if has_pass else math.inf)

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        line, caller = ticket.line, ticket.caller
        assert line is not None
        line.remove(ticket)
        self._stop_waiting(ticket)
        ticket.place = Place.REFUSED
        if line is self._line:
            self._return_pass(ticket, now)
        elif caller is not None and not line.size:
            del self._parked[caller]

    def _stop_waiting(self, ticket: Ticket) -> None:
        self.waiting -= 1
        if ticket.caller is not None:
            ticket.caller.waiting -= 1

    def _return_pass(self, ticket: Ticket, now: float) -> None:
        if (caller := ticket.caller) is not None and ticket.key is not None:
            caller.passes -= 1
            self._unpark(caller, now)
            if not caller.passes:
                del self._callers[ticket.key]

    def _unpark(self, caller: Caller, now: float) -> None:
        while caller.line.size and caller.passes < self._share(self.limit):
            self._line.add(caller.line.pop(now, self._patience()), now)
            caller.passes += 1
        if not caller.line.size:
            self._parked.pop(caller, None)

    def _hold_slot(self, ticket: Ticket, now: float) -> None:
        self.running += 1
        ticket.place, ticket.since, ticket.crowd = Place.HOLDING, now, self.running - self._lasting

    def _set_limit(self) -> None:
        self.limit = _UNLIMITED if self.bulkhead is None else self.bulkhead.max_concurrent
        if (adaptive := self._adaptive) is not None:
            self.limit = min(self.limit, adaptive.limit + self._lasting, adaptive.policy.max_limit)

    def _admit(self, now: float) -> list[Ticket]:
        if self._adaptive is not None and self._line.size:
            self._adaptive.pressed(now, self.running + self.waiting)
        self._set_limit()
        admitted = []
        while self._line.size and self.running < self.limit and not self._pauses:
            ticket = self._line.pop(now, self._patience())
            self._stop_waiting(ticket)
            self._hold_slot(ticket, now)
            admitted.append(ticket)
        return admitted


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        wake, ticket.wake = ticket.wake, None
        if wake is not None:
            wake()
