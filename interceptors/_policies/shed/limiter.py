"""`Shed`'s rule for one compartment: when a method gets a limit, and when it loses it again.

A limit starts only on evidence (`history`), moves by experiment (`limit`), and only makes calls wait
(`lane`).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..compartment.bulkhead import Bulkhead
from ..compartment.limiter import NO_LIMIT, Limiter
from ..compartment.queue import Queue, Ticket
from ..compartment.threads import Threads
from .lane import LONGEST_DEADLINE, Lane
from .limit import HEADROOM, Limit, Reading
from .settings import Shed
from .ticket import ShedTicket

QUIET_AFTER = 0.5  # of silence, from a stream or a caller that has yet to send its request
LONG_BURN = 0.002  # seconds for which one call holds the interpreter

_FORGET_AFTER = 60.0  # seconds; for the lane of a server that has stopped
_STUCK_AFTER = 0.1  # or five latencies
_LIFT_AFTER = 1.0
_COMPUTING_ROUND = 2.5
_FULL, _ROOMY = 0.75, 0.5  # shares of the time for which handlers hold the interpreter
_CONTENDED = 1.3  # times the baseline latency
_DEARER = 4  # times the work
THREADS_BUSY = "threads_busy"
_INTERPRETER_FULL = "interpreter_full"


class Change(NamedTuple):
    """A method's limit has started or ended."""

    method: str
    limit: int | None  # None if it has ended
    evidence: str
    figures: str


def _expects_a_message(ticket: ShedTicket) -> bool:
    """A stream with a near deadline may be a request for work. With none it may wait for events for ever."""
    return ticket.streams and ticket.timeout <= LONGEST_DEADLINE


class ShedLimiter(Limiter):
    def __init__(
        self, policy: Shed, bulkhead: Bulkhead | None, on_change: Callable[[Change], object]
    ) -> None:
        """`on_change` hears of each limit that starts or ends. It must not block."""
        super().__init__(min(policy.max_limit or NO_LIMIT, bulkhead.max_concurrent if bulkhead else NO_LIMIT))
        self.policy = policy
        self._bounds_queue = bulkhead is None
        self._on_change = on_change
        self._retired = False
        self.pauses = 0  # nothing is admitted during one
        self.interpreter_full = False
        self.limited: dict[Lane, str] = {}  # with the evidence for each
        self._lanes: dict[tuple[str, Threads | None], Lane] = {}  # a guard may serve on several executors
        self.running = 0  # the calls of all methods that count
        self._burnt, self._burning_since = 0.0, -math.inf

    def retire(self) -> None:
        self._retired = True
        for lane in list(self.limited):
            self._lift(lane, "new_policy", "its settings changed")

    def snapshot(self, running: int, now: float) -> dict[str, Any]:
        """While some methods have limits, the others count as they stand."""
        self.review(now)  # with no calls, nothing else would end a limit
        limit = max((lane.threads or NO_LIMIT for lane in self._lanes.values()), default=NO_LIMIT)
        if self.limited:
            limit = min(limit, running + sum(lane.slots - lane.running for lane in self.limited))
        limits = {lane.method: lane.slots for lane in self.limited}
        return {"limit": min(limit, self.most), "method_limits": limits}

    # Waiting calls

    def arrived(self, ticket: ShedTicket, now: float) -> Queue:
        ticket.lane = lane = self._lanes.get((ticket.method, ticket.threads)) or self._new_lane(ticket, now)
        lane.arrived(ticket, now)
        if lane.silent:
            self._discount_quiet(lane, now)
        if self.limited:
            self._lift_unneeded(now)
        return lane.queue

    def _new_lane(self, ticket: ShedTicket, now: float) -> Lane:
        for key, old in list(self._lanes.items()):
            unused = not old.running and not old.queue.size and now - old.answered_at > _FORGET_AFTER
            if unused and old.method == ticket.method:
                del self._lanes[key]
        lane = Lane(ticket.method, ticket.streams, None if ticket.threads is None else ticket.threads.size)
        self._lanes[ticket.method, ticket.threads] = lane
        return lane

    def has_room(self, ticket: ShedTicket) -> bool:
        lane: Lane = ticket.lane
        if self.pauses or lane.limit is None:
            return not self.pauses
        if lane.running >= lane.slots:
            return False
        if not lane.running or lane.history.latency < _CONTENDED * lane.limit.baseline:
            return True
        # Overloaded methods may share a resource, so one's lower calls must not take it from another's.
        rivals = (other.queue for other in self.limited if other is not lane and other.queue.size)
        return all(queue.priorities()[0] >= ticket.priority for queue in rivals)

    def crowding(self, ticket: ShedTicket, now: float) -> int:
        """A method whose queue stands gets only what the others leave."""
        lane: Lane = ticket.lane
        return 1 + lane.running if lane.queue.stands(ticket.priority, now) else 0

    def surplus(self, ticket: ShedTicket, now: float) -> Ticket | None:
        lane: Lane = ticket.lane
        if self._retired or not self._bounds_queue:
            return None
        return lane.surplus(now, alone=lane.running >= 0.75 * self.running)

    def is_full(self, ticket: ShedTicket, now: float) -> bool:
        lane: Lane = ticket.lane
        return lane.is_full(ticket.priority, now)

    # Running calls

    def admitted(self, ticket: ShedTicket, now: float) -> None:
        lane = ticket.lane
        lane.admitted = ticket.number = lane.admitted + 1
        ticket.counted = True
        lane.running += 1
        self.running += 1
        ticket.concurrency, lane.priority = lane.running, ticket.priority
        if ticket.waited:
            lane.needed_at = now
        if ticket.streams or ticket.unread or lane.limit is not None:
            lane.silent[ticket] = None

    def review(self, now: float) -> None:
        """To be called a few times a second while calls wait: time alone can make room."""
        for lane in self._lanes.values():
            if lane.silent:
                self._discount_quiet(lane, now)
        self._lift_unneeded(now)

    def _discount_quiet(self, lane: Lane, now: float) -> None:
        """A quiet stream is not a slow call. Nor must a few silent callers or stuck calls fill a limit."""
        after = QUIET_AFTER
        if lane.limit is not None:
            after = max(QUIET_AFTER if lane.streams else _STUCK_AFTER, 5 * lane.history.latency)
        while lane.silent and now - (ticket := next(iter(lane.silent))).since >= after:
            if _expects_a_message(ticket) and now - lane.answered_at < max(after, lane.history.baseline):
                return  # the method's other streams are getting theirs, so this one is slow
            del lane.silent[ticket]
            if ticket.streams or ticket.unread or lane.limit is not None:
                self.left(ticket)

    def left(self, ticket: ShedTicket) -> None:
        """The call no longer counts. Safe to call again."""
        if ticket.counted:
            ticket.counted = False
            ticket.lane.running -= 1
            ticket.lane.silent.pop(ticket, None)
            self.running -= 1

    def answered(self, ticket: ShedTicket, now: float) -> None:
        lane, latency, cut = ticket.lane, now - ticket.since, ticket.cut
        if not cut:
            lane.answered_at = now
        # To be cut off by its deadline is how a quiet stream ends, so no limit starts on that.
        tells_nothing = self._retired or (cut and ticket.streams and lane.limit is None)
        if (ticket.counted or (_expects_a_message(ticket) and not cut)) and not tells_nothing:
            history, limit = lane.history, lane.limit
            history.record(now, ticket, lane.admitted - ticket.number, lane.running)
            self._note_burn(lane, now, ticket.interpreter_seconds)
            if limit is None:
                if not cut:
                    history.learn_baseline(now, latency)
                self._judge(lane, now)
            elif self.limited[lane] != _INTERPRETER_FULL and self._fills_interpreter(lane):
                self._limit_computing(lane, now)  # other evidence came first, and allows too many calls
            else:
                self._follow(ticket, limit, now)
        if ticket.streams:  # from its first message on, it may stay for hours
            self.left(ticket)

    def _note_burn(self, lane: Lane, now: float, burnt: float) -> None:
        lane.interpreter_seconds += (
            (burnt - lane.interpreter_seconds) / 4 if lane.interpreter_seconds else burnt
        )
        if self._burning_since == -math.inf:
            self._burning_since = now - burnt
        self._burnt += burnt
        if (span := now - self._burning_since) >= max(
            0.25 if self.interpreter_full else 0.05, 3 * lane.interpreter_seconds
        ):
            self.interpreter_full = self._burnt > (_ROOMY if self.interpreter_full else _FULL) * span
            self._burnt, self._burning_since = 0.0, now

    # The start and the end of a limit

    def _judge(self, lane: Lane, now: float) -> None:
        if self._fills_interpreter(lane):
            self._limit_computing(lane, now)
        elif lane.running + lane.queue.size > 4 and lane.history.is_known() and lane.due(now):
            self._weigh(lane, now)

    def _fills_interpreter(self, lane: Lane) -> bool:
        # A few answers that came close together look like a full interpreter, so Little's law must agree.
        computing = (self.running + 1) * lane.interpreter_seconds
        return (
            self.interpreter_full
            and lane.interpreter_seconds > LONG_BURN
            and computing > _FULL * lane.history.latency
        )

    def _limit_computing(self, lane: Lane, now: float) -> None:
        # Calls that shared the interpreter from the first have a baseline that is far too high.
        shared = (self.running + 1) * lane.interpreter_seconds if lane.admitted < 100 else 0
        baseline = max(lane.interpreter_seconds, lane.history.baseline - shared)
        knee = baseline / lane.interpreter_seconds
        # Two calls that only compute each take twice as long, and hold up an urgent one that much more.
        share = 1 if knee > 1.5 else 0.6
        self._start(lane, now, _INTERPRETER_FULL, HEADROOM * share * knee, share * baseline)

    def _weigh(self, lane: Lane, now: float) -> None:
        history, deadline, throughput = lane.history, lane.deadline, lane.history.throughput(now)
        baseline = min(history.baseline * (1 if history.settled else 2) or math.inf, deadline / 4)
        fits = max(2, throughput * deadline / 3)  # with room for a throughput that was overestimated
        long_queue = min(throughput * deadline / 4, throughput + 2 * lane.running)
        if history.misses_deadlines() and not self._waits_behind_another(lane):
            self._start(lane, now, "missed_deadlines", max(fits, min(lane.running / 2, 8)), baseline)
        elif history.falls_behind(now, lane.running, deadline) and history.queue_grows(now):
            if not self._waits_behind_another(lane):
                self._start(lane, now, "growing_backlog", fits, baseline, doubted=True)
        elif lane.threads and lane.limit is None and lane.queue.size > long_queue:
            baseline = baseline if history.queue_grows(now) else deadline / 4
            self._start(lane, now, THREADS_BUSY, lane.threads, baseline)

    def _waits_behind_another(self, lane: Lane) -> bool:
        """Whether a method that does far more work is as slow. If they share a resource, that one yields."""
        work, latency = _DEARER * lane.work(), 0.8 * lane.history.latency
        return any(other.work() > work and other.history.latency > latency for other in self._lanes.values())

    def _start(
        self, lane: Lane, now: float, evidence: str, value: float, baseline: float, *, doubted: bool = False
    ) -> None:
        throughput, latency = lane.history.throughput(now), lane.history.latest().latency
        value = max(self.policy.min_limit, value)
        start = Reading(throughput * latency, latency) if doubted else None
        lane.limit = Limit(now, value, baseline, start, lane.history.calm)
        lane.slots, lane.needed_at = self._slots(lane, lane.limit), now
        self.limited[lane] = evidence
        figures = (
            f"{lane.running} calls running and {lane.queue.size} waiting, {throughput:.0f} answers a second, "
            f"latency {latency * 1000:.0f} ms, deadline {lane.deadline * 1000:.0f} ms"
        )
        self._on_change(Change(lane.method, lane.slots, evidence, figures))

    def _follow(self, ticket: ShedTicket, limit: Limit, now: float) -> None:
        lane, latency = ticket.lane, now - ticket.since
        # A quick call that was late had lost its time before it came to us.
        late = ticket.late and latency > lane.deadline / 3
        restored = limit.restore(now, Reading(ticket.concurrency, latency, in_time=not late))
        pressed = lane.queue.size > 0
        complete = not restored and limit.record(now, latency, lane.running, late=late, pressed=pressed)
        lane.slots = self._slots(lane, limit)
        # A second slot seldom helps a handler that keeps the interpreter busy alone, so that is seldom tried.
        computes = (
            lane.slots == 1
            and self.interpreter_full
            and lane.interpreter_seconds > _FULL * lane.history.latency
        )
        if complete and not (computes and now - limit.changed_at < _COMPUTING_ROUND):
            others = (each.limit.baseline for each in self.limited if each.limit and each is not lane)
            limit.adjust(now, self._tolerable(lane), max(others, default=0.0), self.policy.min_limit)
            lane.slots = self._slots(lane, limit)
        elif limit.start is not None:
            self._reconsider(lane, limit.start, now)
        elif self.limited[lane] == THREADS_BUSY and lane.due(now):
            self._weigh(lane, now)  # the threads themselves may be far too many

    def _slots(self, lane: Lane, limit: Limit) -> int:
        return min(round(limit.value), self.most, lane.threads or NO_LIMIT)

    def _tolerable(self, lane: Lane) -> float:
        """The longest latency that a limit may cause. It leaves a margin if more urgent calls share it."""
        priority, latency = lane.priority, lane.history.latency / 2
        others = (other for other in self._lanes.values() if other.running and other.priority < priority)
        return lane.deadline / (2 if any(other.history.latency > latency for other in others) else 1)

    def _reconsider(self, lane: Lane, start: Reading, now: float) -> None:
        """A limit may have started on the first few answers of a burst, which the rest then belie."""
        if lane.due(now):
            throughput, before = lane.history.throughput(now), start.concurrency / start.latency
            if self._waits_behind_another(lane):
                self._lift(lane, "other_method", "its calls wait behind those of a dearer method")
            elif throughput > 2.5 * before:
                self._lift(lane, "throughput_rose", f"from {before:.0f} to {throughput:.0f} answers a second")

    def _lift_unneeded(self, now: float) -> None:
        for lane in list(self.limited):
            if lane.queue.size or lane.running >= lane.slots or (self.interpreter_full and lane.running):
                lane.needed_at = now
            elif now - lane.needed_at > max(_LIFT_AFTER, 2 * lane.history.latency):
                self._lift(lane, "calm", f"no call has waited for {now - lane.needed_at:.1f} s")

    def _lift(self, lane: Lane, evidence: str, figures: str) -> None:
        del self.limited[lane]
        lane.limit, lane.slots = None, 0
        self._on_change(Change(lane.method, None, evidence, figures))
