"""`Shed` as its compartment sees it: which calls count as running, and whether one more may."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..compartment.bulkhead import Bulkhead
from ..compartment.limiter import NO_LIMIT, Limiter
from ..compartment.queue import Queue, Ticket
from .method import MethodState
from .queues import LONGEST_DEADLINE, NO_DEADLINE, DeadlineQueue, deadline_class
from .rule import Change, Rule
from .settings import Shed
from .streams import Streams
from .ticket import LONG_HOLD, ShedTicket

QUIET_AFTER = 0.5  # seconds of silence, from a stream or a caller that has yet to send its request

_STUCK_SECONDS, _STUCK_LATENCIES = 0.1, 5  # a call that has run for longer than both is not in the queue
_FORGET_AFTER = 60.0  # seconds; for the state of a method on a server that has stopped
_CONTENDED = 1.3  # times the baseline latency, which shows that calls wait for a resource
_MOST_CALLS = 0.75  # of those running. With fewer, other methods' bursts make its throughput no forecast


def _expects_a_message(ticket: ShedTicket) -> bool:
    """A stream with a near deadline may be a request for work. With none it may wait for events for ever."""
    return ticket.streams and ticket.timeout <= LONGEST_DEADLINE


class ShedLimiter(Limiter):
    def __init__(
        self, policy: Shed, bulkhead: Bulkhead | None, on_change: Callable[[Change], object]
    ) -> None:
        """`on_change` hears of each limit that starts or ends. It must not block."""
        super().__init__(min(policy.max_limit or NO_LIMIT, bulkhead.max_concurrent if bulkhead else NO_LIMIT))
        self._rule = Rule(policy.min_limit, self.most, on_change)
        self._methods, self._limited = self._rule.methods, self._rule.limited
        self._least, self._on_change = policy.min_limit, on_change
        self._bounds_queue = bulkhead is None
        self._retired = False
        self._pauses = 0
        self._running = 0  # the calls of all methods that count

    def retire(self) -> None:
        self._retired = True
        for method in list(self._limited):
            self._rule.lift(method, "new_policy", "its settings changed")
        for method in self._methods.values():
            if method.streams and method.streams.limit:
                method.streams.lift("new_policy", "its settings changed")

    def snapshot(self, running: int, now: float) -> dict[str, Any]:
        """While some methods have limits, the others count as they stand."""
        self.review(now)  # with no calls, nothing else would end a limit
        limit = max((method.threads or NO_LIMIT for method in self._methods.values()), default=NO_LIMIT)
        if self._limited:
            limit = min(limit, running + sum(method.slots - method.running for method in self._limited))
        limits = {method.name: method.slots for method in self._limited}
        for method in self._methods.values():
            if method.streams and method.streams.limit:
                limits[method.name] = slots = method.streams.limit.slots
                limit = min(limit, running + slots - method.streams.progress.working)
        return {"limit": min(limit, self.most), "method_limits": limits}

    # Waiting calls

    def arrived(self, ticket: ShedTicket, now: float) -> Queue:
        # A guard may serve a method on several executors.
        ticket.state = method = self._methods.get((ticket.method, ticket.threads)) or self._add(ticket, now)
        if (queue := method.queues.get(own := deadline_class(ticket.timeout))) is None:
            queue = method.queues[own] = DeadlineQueue(own)
        queue.used_at, ticket.service_times = now, method.service_times
        if ticket.began is not None and ticket.timeout < method.history.latency:
            method.request_fails(ticket, now)
        if own == NO_DEADLINE:
            method.backlog.arrived(now, method.running + queue.size)
        if method.silent:
            self._discount_quiet(method, now)
        if ticket.paced:
            method.streams = method.streams or Streams(self._least, partial(self._streams_changed, method))
            method.streams.arrived(ticket)
            self._look(method, now)
        if self._limited:
            self._rule.lift_unneeded(now)
        return queue

    def _look(self, method: MethodState, now: float) -> None:
        if method.streams and now >= method.streams.progress.due and not self._retired:
            method.streams.look(now, method.waiting)

    def _streams_changed(self, method: MethodState, slots: int | None, evidence: str, figures: str) -> None:
        if method.limit is not None:  # it counted them only until their first message
            self._rule.lift(method, "replaced", "a limit on its working streams takes over")
        self._on_change(Change(method.name, slots, evidence, figures))

    def _add(self, ticket: ShedTicket, now: float) -> MethodState:
        for key, old in list(self._methods.items()):
            stopped = old.name == ticket.method and now - old.answered_at > _FORGET_AFTER
            if stopped and not old.running and not old.waiting:
                del self._methods[key]
        method = MethodState(ticket.method, ticket.threads.size if ticket.threads else None)
        self._methods[ticket.method, ticket.threads] = method
        return method

    def capacity(self, ticket: ShedTicket) -> int:
        method: MethodState = ticket.state
        return method.slots or (ticket.paced and method.stream_slots) or method.threads or NO_LIMIT

    def has_room(self, ticket: ShedTicket) -> bool:
        method: MethodState = ticket.state
        if ticket.paced and method.streams and not method.streams.has_room():
            return False
        if self._pauses or method.limit is None:
            return not self._pauses
        if method.running >= method.slots:
            return ticket.competes_in.deadline_class > method.limited_class
        if not method.running or method.history.latency < _CONTENDED * method.limit.baseline:
            return True
        # Overloaded methods may share a resource, so one's lower calls must not take it from another's.
        return not any(
            other is not method and other.has_waiting_above(ticket.priority) for other in self._limited
        )

    def crowding(self, ticket: ShedTicket, now: float) -> tuple[int, ...]:
        """A queue that stands gets only what the others leave. Among such, more time is a better chance."""
        queue = ticket.competes_in
        return (ticket.state.running, -queue.deadline_class) if queue.stands(ticket.priority, now) else ()

    def surplus(self, ticket: ShedTicket, now: float) -> Ticket | None:
        method: MethodState = ticket.state
        if self._retired or not self._bounds_queue:
            return None
        return method.surplus(
            ticket.competes_in, now, predictable=method.running >= _MOST_CALLS * self._running
        )

    def is_full(self, ticket: ShedTicket, now: float) -> bool:
        method: MethodState = ticket.state
        return method.is_full(ticket.competes_in, ticket.priority, now)

    def useful_wait(self, ticket: ShedTicket) -> float:
        method: MethodState = ticket.state
        return method.useful_wait(ticket)

    def calls_for_pause(self, ticket: ShedTicket) -> bool:
        """Whether the server should take in its backlog before another handler follows this one."""
        return ticket.interpreter_seconds > LONG_HOLD and ticket.timed and self._rule.interpreter.full

    def pause(self, step: int) -> None:
        """1 begins a pause, and -1 ends it. Nothing is admitted during one."""
        self._pauses += step

    # Running calls

    def admitted(self, ticket: ShedTicket, now: float) -> None:
        method = ticket.state
        method.admitted = ticket.number = method.admitted + 1
        ticket.counted = True
        method.running += 1
        self._running += 1
        ticket.concurrency, method.priority = method.running, ticket.priority
        if ticket.waited:
            method.needed_at = now
        if ticket.streams or ticket.unread or method.limit is not None:
            method.silent[ticket] = None
        if ticket.paced:
            method.streams.progress.began(ticket, now)

    def review(self, now: float) -> None:
        """To be called a few times a second while calls wait: time alone can make room."""
        for method in self._methods.values():
            self._discount_quiet(method, now)
            self._look(method, now)
        self._rule.lift_unneeded(now)

    def _discount_quiet(self, method: MethodState, now: float) -> None:
        """A quiet stream is not a slow call. Nor must a few silent callers or stuck calls fill a limit."""
        after, history = QUIET_AFTER, method.history
        if method.limit is not None:
            after = max(_STUCK_SECONDS, _STUCK_LATENCIES * history.latency)
        while method.silent and now - (ticket := next(iter(method.silent))).since >= after:
            if _expects_a_message(ticket) and now - method.answered_at < max(after, history.baseline):
                return  # the method's other streams are getting theirs, so this one is slow
            del method.silent[ticket]
            if ticket.streams or ticket.unread or method.limit is not None:
                self._discount(ticket)

    def is_served(self, ticket: ShedTicket, running: int) -> bool:
        return ticket.working or ticket.threads is not None or running >= self.most

    def left(self, ticket: ShedTicket, now: float) -> None:
        self._discount(ticket)
        if ticket.paced:
            ticket.state.streams.ended(ticket, now)
            self._look(ticket.state, now)

    def _discount(self, ticket: ShedTicket) -> None:
        """The call no longer counts. Safe to call again."""
        if ticket.counted:
            ticket.counted = False
            ticket.state.running -= 1
            ticket.state.silent.pop(ticket, None)
            self._running -= 1

    def answered(self, ticket: ShedTicket, now: float) -> None:
        method, cut = ticket.state, ticket.cut
        ticket.competes_in.latency = ticket.timeout if cut else now - ticket.since
        if not cut:
            method.answered_at = now
        # To be cut off by its deadline is how a quiet stream ends, so no limit starts on that.
        tells_nothing = self._retired or (cut and ticket.streams and method.limit is None)
        if ticket.paced:
            method.streams.answered(ticket, now)
            tells_nothing = tells_nothing or method.streams.limit is not None
        if (ticket.counted or (_expects_a_message(ticket) and not cut)) and not tells_nothing:
            self._rule.answered(ticket, now, self._running)
        if ticket.streams:  # from its first message on, it may stay for hours
            self._discount(ticket)
