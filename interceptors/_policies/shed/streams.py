"""When a method's response streams get a limit, and which of those that wait are refused.

Streams are overloaded when ever more of them are at work, and send no more messages between them than far
fewer did. That is so whether they queue for a slot or take turns on an engine. Watches and subscriptions do
not wait for one another, so their messages grow with their number, or come from the newest alone.

Only streams with a near deadline or a `first_message_timeout` are judged. Others may wait for ever.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, cast

from ..compartment.queue import Queue, Ticket
from .limit import TINY
from .progress import Progress, Span
from .queues import LONGEST_DEADLINE, time_to_spare
from .stream_limit import StreamLimit
from .ticket import ShedTicket

_FEW_STREAMS = 8  # no limit would be much lower
_RUNG = 1.15  # times the streams of the rung below
_RUNGS = 4  # over which the number of streams must have been seen to double
_RUNG_MESSAGES, _RUNG_SECONDS = 8, 10.0  # enough for a rate; and the most that a rung remembers
_SLOWED = 2.0  # times the gap between messages on the quickest rung
_HELD_UP = 1.6  # times the least that new streams took to get under way
_FLAT = 0.5  # how far messages followed the number of streams: 0 if they stayed, and 1 if in proportion
_NOISE = 1.35  # times the rate of a rung, by which another's may differ by chance
_OLDEST = 0.25  # of the messages. If the oldest third of the streams sends fewer, those only have less to say
_DEVIATIONS = 2.5  # of Poisson arrivals, by which their number must have grown
_AT_RISK = 0.5  # of the deadline, as the time that a new stream would take
_LATE_WEIGHT, _OFTEN_LATE = (
    0.1,
    0.4,
)  # of each job in the share that ran out of time; and a share that is no chance
_IDLE = 0.25  # of the streams that send. If more skip a turn, they wait for events of their own
_NEARLY_FULL = 0.85  # of the present rate; a rung with less had too few streams
_HEADROOM = 1.25  # times the streams that would send as many messages with none waiting, for a first limit
_BELIED = 2.5  # times the rate on which a limit began
_TOO_OFTEN_LATE = 0.2  # of the jobs under a limit, at which speed matters more than throughput
_NEAR_DEADLINE = 0.75  # of it, as a usual job's duration

_MARGIN = 1.2  # times a usual job's duration, which one that has waited must still have left
_WAIT_WHEN_OVERLOADED, _LASTS = (
    0.25,
    2,
)  # of its deadline; and the deadlines for which a refusal is remembered
_ARRIVALS, _LATEST = 32, 8  # that give the rate at which streams pile up, and the present one
_SLOWER = 3  # a fall in that rate which is no chance
_GROWS_AGAIN = 1.5  # times the streams that are left of a burst, which shows that it was not the end
_CALM_SECONDS, _CALM_JOBS = 1.0, 2  # with no wait, which end a limit
_SILENT_LOOKS = 4  # with no message, which end a limit that no finished job has borne out
_UNPROVEN_SECONDS, _UNPROVEN_DEADLINES = 30.0, 2  # and so does this long a time, or as many deadlines


class _Rung(NamedTuple):
    """What the streams did while there were about so many."""

    span: Span
    arrivals: int  # until the last look at it
    start_seconds: float


def _in_turn(span: Span) -> bool:
    """Whatever is saturated serves all that it has begun to serve, and the old ones no less than the new."""
    return span.from_oldest >= _OLDEST * span.messages and span.idle_seconds <= _IDLE * span.sender_seconds


class Streams:
    """The response streams of one method."""

    def __init__(self, least: int, on_change: Callable[[int | None, str, str], object]) -> None:
        self._least, self._on_change = least, on_change
        self.progress = Progress()
        self.limit: StreamLimit | None = None
        self._rungs: list[_Rung] = []  # the way up to the present number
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
            if self._rungs and span.streams > _RUNG * self._rungs[-1].span.streams:
                self._pile_up_rate = len(self._arrived) / max(now - self._arrived[0], TINY)
            self._climb(span)
            self._weigh(now, self.progress.working + waiting)

    def _climb(self, span: Span) -> None:
        rungs = self._rungs
        while rungs and rungs[-1].span.streams > _RUNG * span.streams:
            rungs.pop()
        if rungs and (
            _RUNG * (top := rungs[-1].span).streams > span.streams or top.messages < _RUNG_MESSAGES
        ):
            kept = min(1.0, _RUNG_SECONDS / top.seconds) if top.seconds else 0.0
            span = Span(*(kept * part for part in rungs.pop().span)).plus(span)
        rungs.append(_Rung(span, self._arrivals, self.progress.start_seconds))

    def _weigh(self, now: float, streams: int) -> None:
        progress, rungs = self.progress, [rung.span for rung in self._rungs]
        self._tolerated = max(_FEW_STREAMS, min(self._tolerated, _GROWS_AGAIN * streams))
        if streams <= self._tolerated or len(rungs) < 2 or progress.finished == self._doubted:
            return
        top = rungs[-1].plus(rungs[-2]) if len(rungs) > 2 else rungs[-1]
        quickest = min((rung.gap for rung in rungs if _in_turn(rung)), default=math.inf)
        if rungs[-1].gap < _SLOWED * quickest or not _in_turn(top):
            return
        if self._was_a_burst(now):
            return
        late = self._late > _OFTEN_LATE
        if not (late and progress.finished) and not self._piles_up(streams, late=late):
            return
        lower = (rung for rung in rungs if _NOISE * rung.streams < top.streams)
        too_few = max((rung.streams for rung in lower if rung.rate < _NEARLY_FULL * top.rate), default=0.0)
        served = (top.sender_seconds + top.idle_seconds) / top.seconds
        enough = min(served, max(top.rate * quickest, too_few))
        self.limit = StreamLimit(min(_HEADROOM * enough, progress.working), self._least)
        self._began, self._needed_at, self._late = now, now, 0.0
        self._first_rate, self._finished_before = top.rate, progress.finished
        figures = (
            f"{streams} streams send {top.rate:.0f} messages a second, "
            f"so each takes {rungs[-1].gap * 1000:.0f} ms where it took {quickest * 1000:.0f} ms"
        )
        self._on_change(self.limit.slots, "streams_compete", figures)

    def _piles_up(self, streams: int, *, late: bool) -> bool:
        """Whether their number has doubled, beyond chance, while messages came steadily and no faster."""
        top, far_enough = self._rungs[-1].span, self._rungs[: 1 + late - _RUNGS]
        lower = [at for at, rung in enumerate(far_enough) if 2 * rung.span.streams <= top.streams]
        if not lower:
            return False
        first, arrivals, _ = self._rungs[lower[-1]]
        if self.progress.start_seconds < _HELD_UP * min(rung.start_seconds for rung in self._rungs):
            return False
        above = [rung.span for rung in self._rungs[lower[-1] + 1 :]]
        if any(span.silences for span in (above[-1:] if late else above)):
            return False
        # In halves, since an engine that sends in batches makes single rungs uneven.
        middle, top = (
            reduce(Span.plus, half) for half in (above[: len(above) // 2], above[len(above) // 2 :])
        )
        if _NOISE * top.rate < first.rate or not (late or 1 / _NOISE < top.rate / middle.rate < _NOISE):
            return False
        if math.log(top.rate / first.rate) > _FLAT * math.log(top.streams / first.streams):
            return False
        beyond_chance = streams - first.streams > _DEVIATIONS * math.sqrt(self._arrivals - arrivals)
        bearable = min(self._timeout, _AT_RISK * self._deadline)
        return late or (beyond_chance and not 0 < self.progress.job_seconds(streams) < bearable)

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
        self._rungs = [rung for rung in self._rungs if rung.span.streams <= self.limit.slots]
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
        if now >= self._overloaded_until and now - oldest.arrived <= self.useful_wait(oldest, now, _MARGIN):
            return None
        queue.stand(priority)
        for ticket in cast(list[ShedTicket], queue.oldest_few(priority)):
            if now - ticket.arrived > _WAIT_WHEN_OVERLOADED * ticket.timeout and not ticket.modest:
                self._overloaded_until = now + _LASTS * ticket.timeout
                return ticket
        return None
