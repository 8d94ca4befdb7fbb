"""One method under `Shed`: its running calls, its limit if it has one, and which waiting calls to refuse."""

from __future__ import annotations

import math
from typing import cast

from ..compartment.queue import Ticket
from ..compartment.service_time import ServiceTimes
from .evidence import History
from .limit import TINY, Limit
from .queues import LONGEST_DEADLINE, NO_DEADLINE, STANDING_CALLS, Backlog, DeadlineQueue, time_to_spare
from .requests import RefusalsBelow, Requests
from .streams import Streams
from .ticket import ShedTicket

_PATIENCE, _PATIENT_LATENCIES = 2.0, 10  # seconds or baselines, whichever is more, stand in for no deadline
_LEAST_WAIT = 0.25  # of its deadline, which a call waits before its wait can show that the queue stands
_FAR_BEHIND = 2  # deadlines' worth of calls, which no error in the throughput explains
_LATENCY_MARGIN = 1.2  # the queue must stand before its oldest call gives up
_BURST_END = 8  # calls by which a queue that has begun to stand may grow, and still be only a burst
_REMEMBERS_CALLERS = 60.0  # seconds for which another call with a longer deadline is expected


class MethodState:
    def __init__(self, name: str, threads: int | None) -> None:
        self.name = name
        self.threads = threads  # of the executor that runs its handler, if one does
        self.queues: dict[int, DeadlineQueue] = {}  # by deadline class
        self.backlog = Backlog()
        self.history = History()
        self.requests = Requests()
        self.below = RefusalsBelow()
        self.service_times = ServiceTimes()
        self.streams: Streams | None = None  # once it has had a paced one
        self.running = 0  # those that count against a limit
        self.silent: dict[ShedTicket, None] = {}  # those that may stop counting, oldest first
        self.admitted = 0
        self.priority = 0  # of the last call that was admitted
        self.interpreter_seconds = 0.0  # for which a call usually holds the interpreter
        self.answered_at = self.judged_at = -math.inf

        self.limit: Limit | None = None
        self.slots = 0  # the limit as a whole number, or 0 with none
        self.timeout = 0.0  # of the calls whose overload began it
        self.limited_class = -NO_DEADLINE  # it holds back the calls of this deadline class and shorter ones
        self.needed_at = 0.0  # when it last made a call wait
        self.guessed = False  # it rests on calls that shared the interpreter

    @property
    def waiting(self) -> int:
        return sum(queue.size for queue in self.queues.values())

    @property
    def stream_slots(self) -> int:
        """The limit on its working streams, or 0 with none."""
        return self.streams.limit.slots if self.streams and self.streams.limit else 0

    def has_waiting_above(self, priority: int) -> bool:
        return any(queue.size and queue.priorities()[0] < priority for queue in self.queues.values())

    def deadline(self, timeout: float) -> float:
        """The seconds within which calls with this timeout should be answered."""
        if timeout <= LONGEST_DEADLINE:
            return max(timeout, TINY)
        return max(_PATIENCE, _PATIENT_LATENCIES * (self.limit or self.history).baseline)

    def work(self) -> float:
        """How many calls would be running if none queued, which is its use of whatever it waits for."""
        return self.running * self.history.baseline / max(self.history.latency, TINY)

    def useful_wait(self, ticket: ShedTicket) -> float:
        """Until even the quickest of its calls would be late."""
        if ticket.paced and self.streams and self.streams.limit:
            return max(0.0, self.streams.useful_wait(ticket, ticket.arrived))
        quickest = min(self.history.baseline, self.history.quickest(), ticket.competes_in.latency)
        return max(0.0, time_to_spare(ticket.timeout, quickest))

    def request_fails(self, ticket: ShedTicket, now: float) -> None:
        waits = (
            now - queue.oldest(each).arrived for queue in self.queues.values() for each in queue.priorities()
        )
        deadline = self.deadline(ticket.timeout + ticket.age)
        self.requests.failing(self.history, now, deadline, waited=max(waits, default=0.0))

    def surplus(self, queue: DeadlineQueue, now: float, *, predictable: bool) -> Ticket | None:
        """Judges whether the queue stands, and returns a waiting call that is to be refused."""
        for priority in reversed(queue.priorities()):
            oldest, size = cast(ShedTicket, queue.oldest(priority)), queue.count(priority)
            if oldest.paced and self.streams and self.streams.limit:
                if stale := self.streams.stale(queue, priority, now):
                    return stale
                continue
            if now < self.requests.overloaded_until:
                queue.stand(priority)
                if stale := self.requests.stale(
                    queue, priority, now, self.deadline(oldest.timeout + oldest.age)
                ):
                    return stale
            if not queue.stands(priority, now):
                if not self._stands(oldest, now, predictable=predictable):
                    continue
                queue.stand(priority)
                queue.stood[priority] = now, size
            if queue.order is not None:
                self.requests.note(now, self.deadline(oldest.timeout + oldest.age))
                size -= queue.order.ranked  # a request's calls are kept together, and bounded by time alone
            # Calls from before it began to stand may be the end of a burst, which can still be served.
            since, size_then = queue.stood.get(priority, (-math.inf, 0))
            if oldest.arrived >= since or size > size_then + _BURST_END:
                queue.stood.pop(priority, None)
                if size > STANDING_CALLS + self.slots:
                    spare = (
                        each for each in queue.oldest_few(priority) if each.began is None and not each.modest
                    )
                    return max(spare, key=Ticket.unwanted, default=None)
        return None

    def is_full(self, queue: DeadlineQueue, priority: int, now: float) -> bool:
        """If so, calls are refused before their deadline is known. So none with more time may be expected."""
        if not queue.stands(priority, now) or priority in queue.stood:
            return False
        return queue.count(priority) >= STANDING_CALLS + self.slots + self.stream_slots and not any(
            other.deadline_class > queue.deadline_class and now - other.used_at < _REMEMBERS_CALLERS
            for other in self.queues.values()
        )

    def _stands(self, oldest: ShedTicket, now: float, *, predictable: bool) -> bool:
        waited, deadline, history = now - oldest.arrived, oldest.timeout, self.history
        if deadline > LONGEST_DEADLINE:
            return self.backlog.keeps_growing()
        if predictable and self.limit is not None and (waiting := oldest.competes_in.size) > STANDING_CALLS:
            # Slots that were only just filled have yet to show in the answers.
            throughput = max(
                history.throughput(now), self.slots / max(min(history.latency, history.median()), TINY)
            )
            if self.running + waiting > _FAR_BEHIND * deadline * throughput:
                return True
        if waited < _LEAST_WAIT * deadline:
            return False
        latency = min(history.median(), self.limit.baseline if self.limit else math.inf)
        latency = max(latency, self.interpreter_seconds)  # a baseline may date from when calls computed less
        return waited > time_to_spare(deadline, _LATENCY_MARGIN * latency)
