"""Whether a method's response streams wait for one another.

They do when ever more of them are at work, and send no more messages between them than far fewer did. That is
so whether they queue for a slot or take turns on an engine. Watches and subscriptions can look like that for
a while, since their events come and go. But they are not served in turn, and new ones begin as soon as ever.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from .progress import Span

_RUNG = 1.15  # times the streams of the rung below
_RUNGS = 4  # over which the number of streams must have been seen to double
_RUNG_MESSAGES, _RUNG_SECONDS = 8, 10.0  # enough for a rate; and the most that a rung remembers
_SLOWED = 2.0  # times the gap between messages on the quickest rung
_HELD_UP = 1.6  # times the least that new streams took to get under way
_OF_THE_GAP = 0.25  # which they must have lost at least, so that the jitter of a quick start does not count
_OF_A_TURN = 0.5  # of the gap, and of what earlier ones took, which new streams must take to get under way
_JUST_CAME = 1.4  # times the streams of the top rung
_FLAT = 0.5  # how far messages followed the number of streams: 0 if they stayed, and 1 if in proportion
_NOISE = 1.35  # times the rate of a rung, by which another's may differ by chance
_OLDEST = 0.25  # of the messages. If the oldest third of the streams sends fewer, those only have less to say
_IDLE = 0.25  # of the streams that send. If more skip a turn, they wait for events of their own
_DEVIATIONS = 2.5  # of Poisson arrivals, by which their number must have grown
_NEARLY_FULL = 0.85  # of the present rate; a rung with less had too few streams


class _Rung(NamedTuple):
    """What the streams did while there were about so many."""

    span: Span
    arrivals: int  # until the last look at it
    start_seconds: float  # that new streams then took to get under way


def _in_turn(span: Span) -> bool:
    """Whatever is saturated serves all that it has begun to serve, and the old ones no less than the new."""
    return span.from_oldest >= _OLDEST * span.messages and span.idle_seconds <= _IDLE * span.sender_seconds


class PileUp:
    """The way up to the present number of streams, in rungs. It has no time scale of its own."""

    def __init__(self) -> None:
        self._rungs: list[_Rung] = []

    def add(self, span: Span, arrivals: int, start_seconds: float) -> bool:
        """True if their number has risen by a rung."""
        rungs = self._rungs
        rose = bool(rungs) and span.streams > _RUNG * rungs[-1].span.streams
        while rungs and rungs[-1].span.streams > _RUNG * span.streams:
            rungs.pop()
        last = rungs[-1].span if rungs else None
        if last is not None and (_RUNG * last.streams > span.streams or last.messages < _RUNG_MESSAGES):
            kept = min(1.0, _RUNG_SECONDS / last.seconds)
            span = Span(*(kept * part for part in rungs.pop().span)).plus(span)
        rungs.append(_Rung(span, arrivals, start_seconds))
        return rose

    def forget_above(self, streams: int) -> None:
        self._rungs = [rung for rung in self._rungs if rung.span.streams <= streams]

    @property
    def top(self) -> Span:
        rungs = self._rungs
        return rungs[-1].span.plus(rungs[-2].span) if len(rungs) > 2 else rungs[-1].span

    @property
    def quickest(self) -> float:
        """The gap between messages when the fewest waited."""
        return min((rung.span.gap for rung in self._rungs if _in_turn(rung.span)), default=math.inf)

    def are_slowed(self) -> bool:
        return self._rungs[-1].span.gap >= _SLOWED * self.quickest and _in_turn(self.top)

    def lags(self, streams: int) -> bool:
        """Whether so many have just come that it is not yet known what they will send."""
        return streams > _JUST_CAME * self._rungs[-1].span.streams

    def can_be_jumped(self, firsts: Sequence[float], starts: Sequence[float]) -> bool:
        """Whether some new streams wait for no turn, as those do that join a feed just before an event.

        These are the seconds that the latest took to their first message, which may only be a greeting, and
        to their second. It takes two quick ones, since one may be a stray watch among jobs.
        """
        if len(starts) < 2:
            return True
        turn = _OF_A_TURN * self._rungs[-1].span.gap
        return any(
            sorted(waits)[1] < turn or max(waits[-1], waits[-2]) < _OF_A_TURN * max(waits)
            for waits in ((firsts, starts) if len(firsts) > 1 and max(firsts) > turn else (starts,))
        )

    def has_grown(self, streams: int, times: int, *, late: bool) -> bool:
        """Whether their number has, by `times` and not by chance, as messages came steadily and no faster.

        Less is asked if many are `late` already, since their deadlines then stop the growth.
        """
        rungs, last = self._rungs, self._rungs[-1]
        soonest = min(rung.start_seconds for rung in rungs)
        if last.start_seconds < max(
            _HELD_UP * soonest, soonest + _OF_THE_GAP * (last.span.gap - self.quickest)
        ):
            return False
        far_enough = enumerate(rungs[: 1 + late - _RUNGS])
        lower = [at for at, rung in far_enough if times * rung.span.streams <= last.span.streams]
        if not lower:
            return False
        (first, arrivals, _), above = rungs[lower[-1]], [rung.span for rung in rungs[lower[-1] + 1 :]]
        if any(span.silences for span in (above[-1:] if late else above)):
            return False
        half = len(above) // 2  # an engine that sends in batches makes single rungs uneven
        middle, top = reduce(Span.plus, above[:half]), reduce(Span.plus, above[half:])
        if _NOISE * top.rate < first.rate or not (late or 1 / _NOISE < top.rate / middle.rate < _NOISE):
            return False
        if math.log(top.rate / first.rate) > _FLAT * math.log(top.streams / first.streams):
            return False
        return late or streams - first.streams > _DEVIATIONS * math.sqrt(last.arrivals - arrivals)

    def enough(self) -> float:
        """About how many streams would send as many messages, with none waiting."""
        top = self.top
        lower = (rung.span for rung in self._rungs if _NOISE * rung.span.streams < top.streams)
        too_few = max((span.streams for span in lower if span.rate < _NEARLY_FULL * top.rate), default=0.0)
        served = (top.sender_seconds + top.idle_seconds) / top.seconds
        return min(served, max(top.rate * self.quickest, too_few))
