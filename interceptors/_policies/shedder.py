"""`Shed`'s rule for one compartment: when a method gets a limit, and when it loses it again.

A limit starts only on evidence (`history`), moves by experiment (`limit`), and only makes calls wait
(`lane`). Not thread-safe: its gate's lock covers it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .lane import LONGEST_DEADLINE, Lane
from .limit import HEADROOM, Limit, Reading
from .queue import Ticket
from .shed import Shed, most_calls

QUIET_AFTER = 0.5  # of silence, from a stream or a caller that has yet to send its request
LONG_BURN = 0.002  # seconds for which one call holds the interpreter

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


def _expects_a_message(ticket: Ticket) -> bool:
    """A stream with a near deadline may be a request for work. With none it may wait for events for ever."""
    return ticket.streams and ticket.timeout <= LONGEST_DEADLINE


class Shedder:
    def __init__(self, policy: Shed) -> None:
        self.policy = policy
        self.threads: int | None = None  # in a sync server's own pool
        self.changes: list[Change] = []  # for the gate to pass on
        self.interpreter_full = False
        self.limited: dict[Lane, str] = {}  # with the evidence for each
        self._lanes: dict[str, Lane] = {}
        self.running = 0  # the calls of all methods that count
        self._pooled = 0  # running unary calls of methods that have no limit
        self._burnt, self._burning_since = 0.0, -math.inf

    # Waiting calls

    def arrived(self, ticket: Ticket, now: float) -> Lane:
        lane = self._lanes.get(ticket.method)
        if lane is None:
            lane = self._lanes[ticket.method] = Lane(ticket.method, ticket.streams)
        lane.arrived(ticket, now)
        if lane.silent:
            self._discount_quiet(lane, now)
        if self.limited:
            self._lift_unneeded(now)
        return lane

    def has_room(self, ticket: Ticket) -> bool:
        lane: Lane = ticket.lane
        if lane.limit is not None:
            if lane.running >= lane.slots:
                return False
            if not lane.running or lane.history.latency < _CONTENDED * lane.limit.baseline:
                return True
            # Overloaded methods may share a resource, so one's lower calls must not take it from another's.
            rivals = (other.queue for other in self.limited if other is not lane and other.queue.size)
            return all(queue.priorities()[0] >= ticket.priority for queue in rivals)
        if self.threads is None or not ticket.threaded:
            return True
        threads = max(self.threads, self.policy.min_limit)
        # Streams that turn out to be quiet make room for as many more, so any number opens in a few steps.
        return lane.running < threads + lane.quiet if lane.streams else self._pooled < threads

    # Running calls

    def admitted(self, ticket: Ticket, now: float) -> None:
        lane = ticket.lane
        lane.admitted = ticket.number = lane.admitted + 1
        self._count(ticket, 1)
        ticket.concurrency, lane.priority = lane.running, ticket.priority
        if ticket.waited:
            lane.needed_at = now
        if ticket.streams or ticket.unread or lane.limit is not None:
            lane.silent[ticket] = None

    def _count(self, ticket: Ticket, step: int) -> None:
        lane = ticket.lane
        ticket.counted = step > 0
        lane.running += step
        self.running += step
        if lane.limit is None and not lane.streams:
            self._pooled += step

    def review(self, now: float) -> None:
        for lane in self._lanes.values():
            if lane.silent:
                self._discount_quiet(lane, now)
        self._lift_unneeded(now)

    def got_request(self, ticket: Ticket) -> None:
        ticket.unread = False
        if not ticket.streams and ticket.lane.limit is None:
            ticket.lane.silent.pop(ticket, None)

    def _discount_quiet(self, lane: Lane, now: float) -> None:
        """A quiet stream is not a slow call. Nor must a few silent callers or stuck calls fill a limit."""
        after = QUIET_AFTER
        if lane.limit is not None:
            after = max(QUIET_AFTER if lane.streams else _STUCK_AFTER, 5 * lane.history.latency)
        while lane.silent and now - (ticket := next(iter(lane.silent))).since >= after:
            if _expects_a_message(ticket) and now - lane.answered_at < max(after, lane.history.baseline):
                return  # the method's other streams are getting theirs, so this one is slow
            del lane.silent[ticket]
            # On a backend that hangs, stuck calls take no more threads than they would with no guard.
            spare = self.threads is None or lane.quiet < max(lane.slots, self.threads)
            if ticket.streams or ticket.unread or (lane.limit is not None and spare):
                self._count(ticket, -1)
                ticket.quiet = True
                lane.quiet += 1

    def left(self, ticket: Ticket) -> None:
        """The call no longer counts. Safe to call again."""
        lane = ticket.lane
        if ticket.counted:
            self._count(ticket, -1)
            lane.silent.pop(ticket, None)
        elif ticket.quiet:
            ticket.quiet = False
            lane.quiet -= 1

    def answered(self, ticket: Ticket, now: float, burnt: float, *, late: bool, cut: bool) -> None:
        lane, latency = ticket.lane, now - ticket.since
        if not cut:
            lane.answered_at = now
        # To be cut off by its deadline is how a quiet stream ends, so no limit starts on that.
        ordinary_end = cut and ticket.streams and lane.limit is None
        if (ticket.counted or (_expects_a_message(ticket) and not cut)) and not ordinary_end:
            history, limit = lane.history, lane.limit
            history.record(now, ticket, lane.admitted - ticket.number, lane.running, late=late, cut=cut)
            self._note_burn(lane, now, burnt)
            if limit is None:
                if not cut:
                    history.learn_baseline(now, latency)
                self._judge(lane, now)
            elif self.limited[lane] != _INTERPRETER_FULL and self._fills_interpreter(lane):
                self._limit_computing(lane, now)  # other evidence came first, and allows too many calls
            else:
                self._follow(ticket, limit, now, late=late)
        if ticket.streams:  # from its first message on, it may stay for hours
            self.left(ticket)

    def _note_burn(self, lane: Lane, now: float, burnt: float) -> None:
        lane.burnt += (burnt - lane.burnt) / 4 if lane.burnt else burnt
        if self._burning_since == -math.inf:
            self._burning_since = now - burnt
        self._burnt += burnt
        if (span := now - self._burning_since) >= max(
            0.25 if self.interpreter_full else 0.05, 3 * lane.burnt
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
        computing = (self.running + 1) * lane.burnt
        return self.interpreter_full and lane.burnt > LONG_BURN and computing > _FULL * lane.history.latency

    def _limit_computing(self, lane: Lane, now: float) -> None:
        # Calls that shared the interpreter from the first have a baseline that is far too high.
        shared = (self.running + 1) * lane.burnt if lane.admitted < 100 else 0
        baseline = max(lane.burnt, lane.history.baseline - shared)
        knee = baseline / lane.burnt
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
        elif self.threads and lane.limit is None and lane.queue.size > long_queue:
            baseline = baseline if history.queue_grows(now) else deadline / 4
            self._start(lane, now, THREADS_BUSY, self.threads, baseline)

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
        lane.slots, lane.needed_at = self._slots(lane.limit), now
        if lane not in self.limited and not lane.streams:
            self._pooled -= lane.running
        self.limited[lane] = evidence
        figures = (
            f"{lane.running} calls running and {lane.queue.size} waiting, {throughput:.0f} answers a second, "
            f"latency {latency * 1000:.0f} ms, deadline {lane.deadline * 1000:.0f} ms"
        )
        self.changes.append(Change(lane.method, lane.slots, evidence, figures))

    def _follow(self, ticket: Ticket, limit: Limit, now: float, *, late: bool) -> None:
        lane, latency = ticket.lane, now - ticket.since
        # A quick call that was late had lost its time before it came to us.
        late = late and latency > lane.deadline / 3
        restored = limit.restore(now, Reading(ticket.concurrency, latency, in_time=not late))
        pressed = lane.queue.size > 0
        complete = not restored and limit.record(now, latency, lane.running, late=late, pressed=pressed)
        lane.slots = self._slots(limit)
        # A second slot seldom helps a handler that keeps the interpreter busy alone, so that is seldom tried.
        computes = lane.slots == 1 and self.interpreter_full and lane.burnt > _FULL * lane.history.latency
        if complete and not (computes and now - limit.changed_at < _COMPUTING_ROUND):
            others = (each.limit.baseline for each in self.limited if each.limit and each is not lane)
            limit.adjust(now, self._tolerable(lane), max(others, default=0.0), self.policy.min_limit)
            lane.slots = self._slots(limit)
        elif limit.start is not None:
            self._reconsider(lane, limit.start, now)
        elif self.limited[lane] == THREADS_BUSY and lane.due(now):
            self._weigh(lane, now)  # the threads themselves may be far too many

    def _slots(self, limit: Limit) -> int:
        return min(round(limit.value), most_calls(self.policy, self.threads))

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
                self.lift(lane, "other_method", "its calls wait behind those of a dearer method")
            elif throughput > 2.5 * before:
                self.lift(lane, "throughput_rose", f"from {before:.0f} to {throughput:.0f} answers a second")

    def _lift_unneeded(self, now: float) -> None:
        for lane in list(self.limited):
            # With no limit, a sync server has only its pool's threads.
            most = min(lane.slots, self.threads or lane.slots)
            if lane.queue.size or lane.running >= most or (self.interpreter_full and lane.running):
                lane.needed_at = now
            elif now - lane.needed_at > max(_LIFT_AFTER, 2 * lane.history.latency):
                self.lift(lane, "calm", f"no call has waited for {now - lane.needed_at:.1f} s")

    def lift(self, lane: Lane, evidence: str, figures: str) -> None:
        del self.limited[lane]
        lane.limit, lane.slots = None, 0
        self._pooled += 0 if lane.streams else lane.running
        self.changes.append(Change(lane.method, None, evidence, figures))
