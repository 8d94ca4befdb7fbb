"""Which of a method's response streams are at work, and how many messages they send between them.

A stream only counts its own messages, with no lock and no clock. All are looked at together, about once for
each message that one of them sends. A first message does not show that a stream is at work, since a watch
often begins with one.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from .limit import TINY
from .ticket import LONG_HOLD, ShedTicket

_SHORTEST_LOOK, _LONGEST_LOOK = 0.04, 2.0  # seconds between looks
_LOOK_PER_STREAM = 0.0001  # seconds more, so that looking takes about 1% of the time however many are open
_GAPS = 1.5  # between two of its messages, in each look, so that a stream at work is seen to send
_QUIET_GAPS = 4  # of the usual stream's. One with a longer gap waits for something else
_AT_ONCE = 0.002  # seconds; a first message that comes sooner only greets the caller
_BURST = 4  # times the usual stream's messages in a look. More are a snapshot, and say nothing of capacity
_OLD = 3  # one in this many of the working streams is among the oldest
_OUTLIVES = 4  # times a usual job's duration; a stream that is open for longer is a subscription
_STARTS = 8  # streams, of which the median time to get under way is taken
_WEIGHT = 0.1  # of each stream that ends by itself, in the means


class Span(NamedTuple):
    """What the streams did over some time."""

    seconds: float = 0.0
    stream_seconds: float = 0.0  # of those that worked, or waited to begin
    messages: float = 0.0
    from_oldest: float = 0.0
    sender_seconds: float = 0.0  # of the streams that sent them
    idle_seconds: float = 0.0  # of those that had lately been sending, and now did not
    silences: float = 0.0  # looks that found no message

    def plus(self, other: Span) -> Span:
        return Span(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    @property
    def streams(self) -> float:
        return self.stream_seconds / max(self.seconds, TINY)

    @property
    def rate(self) -> float:
        return self.messages / max(self.seconds, TINY)

    @property
    def gap(self) -> float:
        """The seconds that a message takes, with the wait of the streams that have yet to begin."""
        return self.stream_seconds / max(self.messages, TINY)


class _Sender(NamedTuple):
    """A stream that has sent messages since the last look."""

    since: float  # when it was admitted
    messages: int
    gap: float  # the seconds for each


class Progress:
    def __init__(self) -> None:
        self.open: dict[ShedTicket, None] = {}  # oldest first
        self.working = 0
        self.due = -math.inf  # the next look
        self.sent_at = 0.0  # the last one that found messages
        self.every = _SHORTEST_LOOK
        self.rate = 0.0  # messages a second
        self.finished = 0  # streams that ended by themselves, which makes them jobs
        self.length = self.duration = 0.0  # of a usual job, in messages and seconds
        self.starts: deque[float] = deque(maxlen=_STARTS)
        self.first_waits: deque[float] = deque(maxlen=_STARTS)
        self._begin_span(0.0)

    def _begin_span(self, now: float) -> None:
        self.sent_at = self._counted_at = now
        self.due = now + self.every + _LOOK_PER_STREAM * len(self.open)
        self._stream_seconds = 0.0
        self._firsts = self._silences = 0  # first messages that took work, and looks that found no message
        self._senders: list[_Sender] = []

    @property
    def start_seconds(self) -> float:
        """From the arrival of the latest streams until their second message."""
        return max(statistics.median_high(self.starts or [0.0]), _AT_ONCE)

    def oldest_age(self, now: float) -> float:
        return now - next(iter(self.open)).since if self.open else 0.0

    def job_seconds(self, streams: float) -> float:
        """How long a usual job takes among so many, by Little's law. It is 0 until one has ended."""
        return self.length * streams / max(self.rate, TINY)

    def began(self, ticket: ShedTicket, now: float) -> None:
        if not self.open and not self._senders:  # time with no streams says nothing
            self._begin_span(now)
        self.open[ticket], ticket.seen_at = None, now
        self._set_working(ticket, now, True)

    def answered(self, ticket: ShedTicket, now: float) -> None:
        ticket.seen_at = now
        self.first_waits.append(now - ticket.arrived)
        self._firsts += now - ticket.since > _AT_ONCE

    def ended(self, ticket: ShedTicket, now: float) -> None:
        self._set_working(ticket, now, False)
        del self.open[ticket]
        self._read(ticket, now)
        if ticket.completed and ticket.seen:
            self.finished += 1
            weight = max(_WEIGHT, 1 / self.finished)
            self.length += weight * (ticket.seen + 1 - self.length)
            self.duration += weight * (now - ticket.since - self.duration)

    def _set_working(self, ticket: ShedTicket, now: float, working: bool) -> None:
        self._stream_seconds += self.working * (now - self._counted_at)
        self.working += working - ticket.working
        ticket.working, self._counted_at = working, now

    def _read(self, ticket: ShedTicket, now: float) -> None:
        if (sent := (ticket.steps - 1) // 2 - ticket.seen) <= 0:
            return
        if not ticket.seen:
            self.starts.append(ticket.under_way_at - ticket.arrived)
        ticket.gap = (now - ticket.seen_at) / sent
        ticket.seen, ticket.seen_at = ticket.seen + sent, now
        if not _waits_for_reader(ticket):
            self._senders.append(_Sender(ticket.since, sent, ticket.gap))

    def look(self, now: float, waiting: int) -> Span | None:
        """Judges each stream anew. Returns the time since messages were last found, unless none are now."""
        for ticket in self.open:
            # A handler that computes waits for the event loop where another would wait for its reader.
            writing = ticket.steps % 2 and ticket.interpreter_seconds <= LONG_HOLD
            ticket.writing_looks = ticket.writing_looks + 1 if writing else 0
            self._read(ticket, now)
        if not self._senders:
            self._silences += 1
            self.due = now + _SHORTEST_LOOK + _LOOK_PER_STREAM * len(self.open)
            return None
        most = _BURST * statistics.median_low(sender.messages for sender in self._senders)
        senders = [sender._replace(messages=min(sender.messages, most)) for sender in self._senders]
        gap = _usual((sender.gap, sender.messages) for sender in senders)
        self.every = min(max(_GAPS * gap, _SHORTEST_LOOK), _LONGEST_LOOK)
        span = self._measure(now, senders, gap, waiting)
        self.rate += (span.rate - self.rate) / (2 if self.rate else 1)
        self._begin_span(now)
        return span

    def _measure(self, now: float, senders: list[_Sender], gap: float, waiting: int) -> Span:
        quiet = _QUIET_GAPS * max(gap, _SHORTEST_LOOK)
        senders = [sender for sender in senders if sender.gap <= quiet]
        seconds, before = now - self.sent_at, self.working
        stream_seconds = self._stream_seconds + before * (now - self._counted_at)
        working = self._judge(now, _usual((sender.since, sender.messages) for sender in senders), quiet)
        stream_seconds *= min(1.0, len(working) / max(before, 1))  # the others had stopped some time ago
        oldest = working[len(working) // _OLD].since if working else now
        messages = sum(sender.messages for sender in senders)
        return Span(
            seconds,
            max(seconds, stream_seconds + waiting * seconds),
            messages + min(self._firsts, _BURST * messages),
            from_oldest=sum(sender.messages for sender in senders if sender.since <= oldest),
            sender_seconds=len(senders) * seconds,
            idle_seconds=sum(ticket.seen > 0 and now - ticket.seen_at > gap for ticket in working) * seconds,
            silences=self._silences,
        )

    def _judge(self, now: float, served: float, quiet: float) -> list[ShedTicket]:
        """Those at work keep pace, or have yet to begin and came no sooner than `served`, as senders did."""
        usual = max(self.duration, self.job_seconds(self.working)) if self.finished else math.inf
        working = []
        for ticket in self.open:
            if ticket.seen:
                works = max(ticket.gap, now - ticket.seen_at) <= quiet
            else:
                works = ticket.since >= served - quiet
            works = works and not _waits_for_reader(ticket) and now - ticket.since < _OUTLIVES * usual
            if works != ticket.working:
                self._set_working(ticket, now, works)
            if works:
                working.append(ticket)
        return working


def _usual(weighted: Iterable[tuple[float, int]]) -> float:
    """The median of values, each of which comes with its weight."""
    values, weights = zip(*sorted(weighted), strict=True)
    sums = list(itertools.accumulate(weights))
    return float(values[bisect.bisect(sums, sums[-1] / 2)])


def _waits_for_reader(ticket: ShedTicket) -> bool:
    return ticket.writing_looks > 1
