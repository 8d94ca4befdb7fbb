"""Gives out a compartment's slots, so that none is idle while a call that may run waits for one."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

from .. import Clock
from .bulkhead import Bulkhead
from .limiter import NO_LIMIT, Limiter
from .queue import Place, Ticket
from .tenants import LONGEST_CHARGE, Tenants
from .threads import Threads
from .waiting import WaitingRoom

_DEFAULT_QUEUE = 10_000  # with no bulkhead, the limiter bounds the queue by time and this bounds the memory
_STANDS_AFTER_HOLDS = 10  # a bulkhead's queue stands once it has lasted this many times a call's duration
_STANDS_AFTER = 0.1  # seconds at least, so that a hiccup among very quick calls is served in order
_HOLD_WEIGHT = 0.1  # of each call in the mean duration
_MOST_SURPLUS = 8  # refusals for each arrival: enough to clear a long queue, too few to hold up the server
_CHARGE_EVERY, _CHARGE_EACH = 0.05, 0.0001  # seconds between charges for open streams, and more for each


class Compartment:
    def __init__(self, clock: Clock, lock: threading.Lock | None = None) -> None:
        """Compartments that share an executor's `Threads` must share their `lock`."""
        self.clock = clock
        self._lock = lock or threading.Lock()
        self._hold = 0.0  # the mean seconds until a call's first answer
        self._served_at = -math.inf
        self.limiter = Limiter(NO_LIMIT)
        self.bulkhead: Bulkhead | None = None
        self.waiting = WaitingRoom()
        self.tenants = Tenants()
        self._streams: dict[Ticket, None] = {}  # of tenants, from their first message on
        self._charge_at = -math.inf
        self.running = 0
        self.openings = 0  # how often a place in the queue, or with no queue a slot, has come free

    def configure(self, limiter: Limiter, bulkhead: Bulkhead | None) -> None:
        """Changes the limits in place, so that calls already inside still count against them."""

        def apply(now: float) -> None:
            if limiter is not self.limiter:
                self.limiter.retire()
            self.limiter, self.bulkhead = limiter, bulkhead
            self._set_patience()
            places, share = (bulkhead.max_queue, bulkhead.max_share) if bulkhead else (_DEFAULT_QUEUE, None)
            self.waiting.configure(places, share, limiter.most, now)

        self.change(apply)

    def _set_patience(self) -> None:
        patience = max(_STANDS_AFTER, _STANDS_AFTER_HOLDS * self._hold)
        self.waiting.patience = math.inf if self.bulkhead is None else patience

    @property
    def max_wait(self) -> float:
        """How long a call may wait, whatever its deadline."""
        return math.inf if self.bulkhead is None or self.bulkhead.max_wait is None else self.bulkhead.max_wait

    def change(self, action: Callable[[float], object]) -> None:
        """Runs `action(now)` under the lock, and admits the calls for which that has made room."""
        with self._lock:
            action(now := self.clock())
            woken = self._admit(now)
        _wake(woken)

    def snapshot(self) -> dict[str, Any]:
        state: dict[str, Any] = {}

        def read(now: float) -> None:
            limits = self.limiter.snapshot(self.running, now)
            state.update(in_use=self.running, **limits, waiting=self.waiting.size)
            if now < self.tenants.named_until:
                state["tenants"] = self.tenants.heaviest(now)

        self.change(read)
        return state

    # A call's steps

    def enter(self, ticket: Ticket) -> Place:
        """Returns HOLDING, WAITING or REFUSED. After WAITING, `ticket.place` may change at any moment."""
        with self._lock:
            ticket.arrived = now = self.clock()
            if ticket.digest is not None or now < self.tenants.named_until:
                ticket.tenant = self.tenants.arrived(ticket.digest, ticket.name, now)
                ticket.modest = self.tenants.is_modest(ticket.tenant)
            if ticket.began is not None:
                self.waiting.doubt(ticket, now)
            ticket.competes_in = ticket.limiter.arrived(ticket, now)
            woken = self._admit(now) if self.waiting.queues else []  # the limiter may have made room
            place = self._place(ticket, now, woken)
        if woken:
            _wake(woken)
        return place

    def give_up(self, ticket: Ticket) -> bool:
        """Refuses a ticket if it is still waiting. If so, it will not be woken."""
        with self._lock:
            if ticket.place is not Place.WAITING:
                return False
            now, ticket.wake = self.clock(), None
            woken = self._refuse_surplus(ticket, now)
            if ticket.place is Place.WAITING:
                self._withdraw(ticket, now)
            woken += self._admit(now)  # its caller's next call may have got its pass
        _wake(woken)
        return True

    def answered(self, ticket: Ticket) -> None:
        """The holder has given its first answer, good or bad, or has run out of time."""
        with self._lock:
            if ticket.place is not Place.HOLDING or ticket.timed:
                return
            ticket.timed, now = True, self.clock()
            if self.bulkhead is not None:
                self._hold += (_HOLD_WEIGHT if self._hold else 1) * (now - ticket.since - self._hold)
                self._set_patience()
            if ticket.charged is not None and ticket.streams:
                ticket.served = ticket.service_times.ended(ticket, now, answered=not ticket.cut)
                ticket.served_until, self._streams[ticket] = now, None
            elif ticket.charged is not None:
                self._charge(ticket, now)
            ticket.limiter.answered(ticket, now)
            if not self.waiting.queues:
                return
            woken = self._admit(now)
        _wake(woken)

    def leave(self, ticket: Ticket) -> None:
        """Returns whatever the ticket has, a slot or a place in the queue. Safe to call again."""
        with self._lock:
            now, woken = self.clock(), []
            if ticket.place is Place.WAITING:
                self._withdraw(ticket, now)
            elif ticket.place is Place.HOLDING:
                if ticket in self._streams:
                    self._count_service(ticket, now)
                self.running -= 1
                self.openings += not self.waiting.queues
                ticket.limiter.left(ticket, now)
                if ticket.caller is not None:
                    self.waiting.return_pass(ticket.caller, now)
                woken = self._return_thread(ticket, now)
            if ticket.tenant is not None and ticket.place is not Place.OUTSIDE:
                self.tenants.left(ticket.tenant, refused=ticket.place is Place.REFUSED)
                self._charge(ticket, now)
            ticket.place, ticket.wake = Place.OUTSIDE, None
            if self.waiting.queues:
                woken += self._admit(now)
        if woken:
            _wake(woken)

    def lend_thread(self, ticket: Ticket) -> None:
        """Lets another call have the thread of a holder that cannot use it yet."""
        with self._lock:
            woken = self._return_thread(ticket, self.clock())
        _wake(woken)

    def reclaim_thread(self, ticket: Ticket, threads: Threads) -> None:
        """The holder is about to use one, whether or not one is free."""
        with self._lock:
            if ticket.threads is None and ticket.place is Place.HOLDING:
                ticket.threads = threads
                threads.busy += 1

    # Under the lock

    def _place(self, ticket: Ticket, now: float, woken: list[Ticket]) -> Place:
        waiting, victim = self.waiting, None
        ticket.caller = caller = waiting.shares.caller_of(ticket)
        has_pass = caller is None or waiting.shares.has_pass(caller, ticket)
        runs = has_pass and self.running < self.limiter.most and _may_run(ticket)
        if not runs and not waiting.has_place(caller):
            victim = waiting.victim(ticket, now, has_pass=has_pass)
            if victim is None:
                ticket.place, ticket.wake, ticket.found_full = Place.REFUSED, None, True
                waiting.refused(ticket, now)
                return Place.REFUSED
        if caller is not None and has_pass:
            waiting.shares.give_pass(caller)
        if runs:
            self._give_slot(ticket, now)
            return Place.HOLDING
        ticket.place, ticket.waited = Place.WAITING, True
        waiting.add(ticket, now, has_pass=has_pass)
        if (threads := ticket.threads) is not None:
            threads.rivals.add(self)
            if threads.short_since is None and threads.busy >= threads.size:
                threads.short_since = now
        if victim is not None:
            self._withdraw(victim, now)
            woken.append(victim)
            if victim.caller is not None:  # that caller's next call may have got its pass
                woken += self._admit(now)
        woken += self._refuse_surplus(ticket, now)
        ticket.found_full = waiting.is_full(ticket.priority) or ticket.limiter.is_full(ticket, now)
        return Place.WAITING

    def _charge(self, ticket: Ticket, now: float) -> None:
        if ticket.tenant is not None and ticket.charged is not None:
            if self._streams.pop(ticket, self) is None:
                seconds = ticket.served
            else:
                seconds = ticket.service_times.ended(ticket, now, answered=ticket.timed and not ticket.cut)
            self.tenants.correct(ticket.tenant, ticket.charged, seconds, now)
            ticket.charged = None

    def _count_service(self, ticket: Ticket, now: float) -> None:
        if ticket.limiter.is_served(ticket, self.running):
            ticket.served += min(now - ticket.served_until, LONGEST_CHARGE)
        ticket.served_until = now

    def _charge_streams(self, now: float) -> None:
        """Or a tenant would go on being served first until its long streams had ended."""
        self._charge_at = now + _CHARGE_EVERY + _CHARGE_EACH * len(self._streams)
        for ticket in self._streams:
            assert ticket.tenant is not None and ticket.charged is not None
            self._count_service(ticket, now)
            ticket.charged = self.tenants.charge_more(ticket.tenant, ticket.charged, ticket.served)

    def _refuse_surplus(self, ticket: Ticket, now: float) -> list[Ticket]:
        refused: list[Ticket] = []
        while len(refused) < _MOST_SURPLUS and (surplus := ticket.limiter.surplus(ticket, now)) is not None:
            self._withdraw(surplus, now)
            refused.append(surplus)
        return refused

    def _withdraw(self, ticket: Ticket, now: float) -> None:
        ticket.place = Place.REFUSED
        self.waiting.refused(ticket, now)
        self.openings += 1
        if self.waiting.remove(ticket) and ticket.caller is not None:
            self.waiting.return_pass(ticket.caller, now)

    def _admit(self, now: float) -> list[Ticket]:
        admitted = []
        if self._streams and self.waiting.queues and now >= self._charge_at:
            self._charge_streams(now)
        while self.running < self.limiter.most and (ticket := self.waiting.next(now, _may_run)):
            self.openings += 1
            if (order := ticket.competes_in.order) is not None:
                order.admitting(ticket)
            self.waiting.remove(ticket)
            self._give_slot(ticket, now)
            admitted.append(ticket)
        return admitted

    def _give_slot(self, ticket: Ticket, now: float) -> None:
        self.running += 1
        ticket.place = Place.HOLDING
        ticket.since = self._served_at = now
        if ticket.threads is not None:
            ticket.threads.busy += 1
        if ticket.tenant is not None:
            ticket.charged = self.tenants.admitted(ticket.tenant)
            ticket.service_times.began(ticket, now)
        ticket.limiter.admitted(ticket, now)

    def _return_thread(self, ticket: Ticket, now: float) -> list[Ticket]:
        """It goes to the compartment with the fewest calls running, and among those to each in turn."""
        woken: list[Ticket] = []
        if (threads := ticket.threads) is None or ticket.place is not Place.HOLDING:
            return woken
        ticket.threads = None
        threads.busy -= 1
        if threads.rivals:
            for rival in sorted(threads.rivals, key=lambda each: (each.running, each._served_at)):
                if threads.busy < threads.size:
                    woken += rival._admit(now)
                if not rival.waiting.size:
                    threads.rivals.remove(rival)
        if threads.busy < threads.size or not threads.rivals:
            threads.short_since = None
        return woken


def _may_run(ticket: Ticket) -> bool:
    threads = ticket.threads
    return (threads is None or threads.busy < threads.size) and ticket.limiter.has_room(ticket)


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        wake, ticket.wake = ticket.wake, None
        if wake is not None:
            wake()
