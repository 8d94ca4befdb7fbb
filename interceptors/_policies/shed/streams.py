"""When a method's response streams get a limit, when they lose it, and which of those that wait are refused.

Only streams with a near deadline or a `first_message_timeout` are judged: others may wait for ever. A limit
may start before any has ended, since under heavy overload none would. It lasts only if they then prove to be
jobs, which end by themselves. It never ends a stream that is open.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import cast

from ..compartment.queue import Queue, Ticket
from .limit import TINY
from .pile_up import PileUp
from .progress import Progress, Span
from .queues import LONGEST_DEADLINE, time_to_spare
from .stream_limit import StreamLimit
from .ticket import ShedTicket

_FEW_STREAMS = 8  # no limit would be much lower
_AT_RISK = 0.5  # of the deadline, as the time that a new stream would take
_HOPELESS = 1.5  # the same, beyond what a batching engine's gain could make up
_LATE_WEIGHT = 0.1  # of each stream in the share that ran out of time
_OFTEN_LATE = 0.4  # a share that is no chance
_HEADROOM = 1.25  # times the streams that would be enough, for a first limit
_TOO_OFTEN_LATE = 0.2  # of the jobs under a limit, at which speed matters more than throughput
_NEAR_DEADLINE = 0.75  # of it, as a usual job's duration, at which it does too

_MARGIN = 1.2  # times a usual job's duration, which one that has waited must still have left
_BEFORE_IT_GIVES_UP = 0.9  # of a stream's useful wait, so that its queue stands while it is still there
_WAIT_WHEN_OVERLOADED = 0.25  # of its deadline
_LASTS = 2  # deadlines after the last refusal; a shorter lull is chance

_CALM_SECONDS, _CALM_JOBS = 1.0, 2  # with no wait, which end a limit
_ARRIVALS, _LATEST = 32, 8  # that give the rate at which streams pile up, and the present one
_SLOWER = 3  # a fall in that rate which is no chance
_GROWS_AGAIN = 1.5  # times the streams that are left of a burst, which shows that it was not the end
_SILENT_LOOKS = 4  # with no message, which end a limit
_BELIED = 2.5  # times the rate on which a limit began, which ends it unless a job has finished
_UNPROVEN_SECONDS, _UNPROVEN_DEADLINES = 30.0, 2  # and so does this long a time, or as many deadlines


class Streams:
    """The response streams of one method."""

    def __init__(self, least: int, on_change: Callable[[int | None, str, str], object]) -> None:
        self._least, self._on_change = least, on_change
        self.progress = Progress()
        self.limit: StreamLimit | None = None
        self._pile_up = PileUp()
        self._arrivals = 0
        self._arrived: deque[float] = deque(maxlen=_ARRIVALS)
        self._timeout = self._deadline = math.inf  # of the last stream: to its first message, and to its end
        self._first_message = 0.0  # seconds from a stream's admission
        self._late = 0.0  # the share of the latest jobs that ran out of time
        self._overloaded_until = -math.inf
        self._began = self._needed_at = self._first_rate = self._pile_up_rate = 0.0
        self._finished_before = 0
        self._tolerated: float = _FEW_STREAMS  # no limit starts with so few
        self._doubted = -1  # no limit starts while this many jobs have finished

    def has_room(self) -> bool:
        return self.limit is None or self.progress.working < self.limit.slots

    def arrived(self, ticket: ShedTicket) -> None:
        self._arrivals += 1
        self._arrived.append(ticket.arrived)
        self._timeout, self._deadline = ticket.timeout, ticket.deadline

    def answered(self, ticket: ShedTicket, now: float) -> None:
        if not ticket.cut:
            self.progress.answered(ticket, now)
            self._first_message += (now - ticket.since - self._first_message) / 2

    def ended(self, ticket: ShedTicket, now: float) -> None:
        if ticket.working and (self.limit is None or ticket.since >= self._began):
            self._late += _LATE_WEIGHT * ((ticket.cut or ticket.ran_out) - self._late)
        self.progress.ended(ticket, now)

    def look(self, now: float, waiting: int) -> None:
        """For when `progress.due` has come."""
        span, limit = self.progress.look(now, 0 if self.limit else waiting), self.limit
        if limit is not None:
            self._follow(limit, span, now, waiting)
        elif span is not None:
            if self._pile_up.add(span, self._arrivals, self.progress.start_seconds):
                self._pile_up_rate = len(self._arrived) / max(now - self._arrived[0], TINY)
            self._weigh(now, self.progress.working + waiting)

    def _weigh(self, now: float, streams: int) -> None:
        progress, pile_up, late = self.progress, self._pile_up, self._late > _OFTEN_LATE
        self._tolerated = max(_FEW_STREAMS, min(self._tolerated, _GROWS_AGAIN * streams))
        if streams <= self._tolerated or progress.finished == self._doubted or self._was_a_burst(now):
            return
        in_time = 0 < progress.job_seconds(streams) < min(self._timeout, _AT_RISK * self._deadline)
        if in_time and not late:
            return
        if self._compete(streams, late=late):
            slots = min(_HEADROOM * pile_up.enough(), progress.working)
        elif progress.finished and streams > 2 * progress.working:
            slots = progress.working  # threads or another limit hold jobs back, but may let too many run
        else:
            return
        if progress.finished:
            slots = min(slots, _NEAR_DEADLINE * self._deadline / progress.job_seconds(1))
        self.limit = StreamLimit(slots, self._least)
        self._began, self._needed_at, self._late, top = now, now, 0.0, pile_up.top
        self._first_rate, self._finished_before = top.rate, progress.finished
        quickest = min(top.gap, pile_up.quickest)
        figures = (
            f"{streams} streams send {top.rate:.0f} messages a second, "
            f"so each takes {top.gap * 1000:.0f} ms where it took {quickest * 1000:.0f} ms"
        )
        self._on_change(self.limit.slots, "streams_compete", figures)

    def _compete(self, streams: int, *, late: bool) -> bool:
        """Whether they slow each other down. The less is at stake, the more evidence it takes."""
        progress, pile_up = self.progress, self._pile_up
        if not pile_up.are_slowed():
            return False
        if late:
            return progress.finished > 0 or pile_up.has_grown(streams, 2, late=True)
        if pile_up.lags(streams) or pile_up.can_be_jumped(progress.first_waits, progress.starts):
            return False
        # An engine that works in batches gains less and less from more streams, but may yet clear a burst.
        deadline = self._deadline
        can_wait = deadline > LONGEST_DEADLINE or 0 < progress.job_seconds(streams) < _HOPELESS * deadline
        return all(pile_up.has_grown(streams, times, late=False) for times in ((2, 4) if can_wait else (2,)))

    def _follow(self, limit: StreamLimit, span: Span | None, now: float, waiting: int) -> None:
        progress = self.progress
        if waiting:
            self._needed_at = now
        calm = now - self._needed_at > max(_CALM_SECONDS, _CALM_JOBS * progress.duration)
        if calm and progress.working < limit.slots:
            return self.lift("calm", f"no stream has waited for {now - self._needed_at:.1f} s")
        refusing = now < self._overloaded_until and now - self._began > _LASTS * self._timeout
        if waiting and not refusing and self._was_a_burst(now):
            self._tolerated = math.inf
            return self.lift("burst", "its streams have stopped piling up, and have time to share")
        if progress.open and now - progress.sent_at > _SILENT_LOOKS * max(
            progress.every, self._first_message
        ):
            return self.lift("not_jobs", "its streams have gone quiet")
        if progress.finished == self._finished_before:
            if span is not None and span.rate > _BELIED * self._first_rate:
                figures = f"from {self._first_rate:.0f} to {span.rate:.0f} messages a second"
                return self.lift("throughput_rose", figures)
            if now - self._began > min(_UNPROVEN_SECONDS, _UNPROVEN_DEADLINES * self._deadline):
                self._doubted = progress.finished
                return self.lift("not_jobs", "none of its streams ends by itself")
        if span is not None and waiting:
            duration = progress.job_seconds(limit.slots)
            near = duration > _NEAR_DEADLINE * self._deadline
            limit.record(span, duration, 1.0 if near else min(1.0, self._late / _TOO_OFTEN_LATE))

    def lift(self, evidence: str, figures: str) -> None:
        assert self.limit is not None
        self._pile_up.forget_above(self.limit.slots)
        self.limit, self._late, self._overloaded_until = None, 0.0, -math.inf
        self._on_change(None, evidence, figures)

    # Waiting streams, under a limit

    def useful_wait(self, ticket: ShedTicket, now: float, margin: float = 1.0) -> float:
        """Until it would send its first message too late, or be cut off half way."""
        assert self.limit is not None
        job = self.progress.job_seconds(self.limit.slots) or self.progress.oldest_age(now)
        first = min(self._first_message, job or math.inf, ticket.timeout / 2)
        return min(
            time_to_spare(ticket.timeout, margin * first),
            time_to_spare(ticket.deadline, min(margin * job, (1 - _WAIT_WHEN_OVERLOADED) * ticket.deadline)),
        )

    def _was_a_burst(self, now: float) -> bool:
        """Whether streams that have no deadline now come far less often than while they piled up."""
        latest = list(self._arrived)[-_LATEST:]
        slowed = (now - latest[0]) * self._pile_up_rate > _SLOWER * len(latest)
        return slowed and self._deadline > LONGEST_DEADLINE

    def stale(self, queue: Queue, priority: int, now: float) -> Ticket | None:
        """A stream to refuse. Once one has waited in vain, the newest go first and the others hear soon."""
        oldest = cast(ShedTicket, queue.oldest(priority))
        bearable = _BEFORE_IT_GIVES_UP * self.useful_wait(oldest, now, _MARGIN)
        if now >= self._overloaded_until and now - oldest.arrived <= bearable:
            return None
        queue.stand(priority)
        for ticket in cast(list[ShedTicket], queue.oldest_few(priority)):
            if now - ticket.arrived > _WAIT_WHEN_OVERLOADED * ticket.timeout and not ticket.modest:
                self._overloaded_until = now + _LASTS * ticket.timeout
                return ticket
        return None
