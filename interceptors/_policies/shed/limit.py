"""The concurrency limit of one overloaded method.

Up to some concurrency, the knee, latency stays at its baseline and throughput grows. Past it only latency
grows. By Little's law, throughput x latency calls are running, so the limit is throughput x a target
latency. The target is twice the baseline: noise then costs no throughput, and answers stay quick.

From above the knee, a slower handler looks like a smaller pool. So each large change of the limit is an
experiment. If latency does not follow it, the method was under its knee, and that latency is its baseline.
While the limit rests, a probe now and then doubles or halves it, in turn, to make such an experiment.
"""

from __future__ import annotations

import math
from typing import NamedTuple

HEADROOM = 2.0  # times the knee, and so times the baseline latency
TINY = 1e-6  # seconds; it keeps a division from failing
_LARGE = 1.4  # the least change of concurrency that is an experiment
_FEWEST, _MOST = 4, 64  # calls in a round: enough for a mean, and few enough that the limit still moves
_HIDDEN_SPREAD = 4  # times the variance that a short round shows: in a queue, latencies are sums of many
_PRECISION = 0.08  # the standard error of its mean latency at which a round ends
_SHORTEST_REST = 0.1  # seconds in a round at rest, so that very quick calls do not probe all the time
_HOPELESS, _HOPELESS_SLOTS = 0.1, 2  # with so few calls in time, it halves down to enough to see a recovery
_NOISE = 1.25  # times a round's latency, which the baseline may exceed by chance
_LEAST_TARGET = 1.1  # times the baseline, however near the deadline, or the limit would only ever fall

# How far latency followed a change of concurrency: 0 if it stayed, and 1 if it changed in proportion.
_FLAT = 0.3  # both sides were under the knee
_KEEP_RISING = 0.4  # the rise paid so well that another follows at once
_CUT_COST = 0.6  # the cut lost throughput
_RISE_PAID = 0.75  # the rise gained some
_QUEUED = 0.85  # both sides were over the knee
_PART_QUEUED = 1.5  # less `followed`, it is the share of the lower latency that was not queueing
# Shares of the lower latency to which the baseline falls, once that latency is known to hold a queue.
_LOWER_PROVEN, _LOWER_GUESSED, _LOWER_AFTER_CUT = 0.85, 0.6, 0.8
_AS_HIGH = 0.95  # of that latency; a baseline under it has already allowed for the queue

_FIRST_PROBE, _RAREST_PROBE = 2, 16  # rounds at rest; the gap doubles, since each probe costs something
_LEAST_PROBE = 1.5  # times the concurrency, which is safely `_LARGE`
_SAFE = 0.7  # of the deadline, which a probe's latency should not pass
_ROUNDING = 0.25  # a mean concurrency just over a whole number does not round a probe up


class Reading(NamedTuple):
    concurrency: float
    latency: float
    in_time: float = 1.0  # the share of the calls

    @property
    def cost(self) -> float:
        """A late answer is of no use, so this is the time spent for each one that was in time."""
        return self.latency / self.in_time


class Limit:
    """It moves once a round. A round begins when calls admitted under the present value have begun to end."""

    def __init__(
        self, now: float, value: float, baseline: float, start: Reading | None, calm: Reading
    ) -> None:
        """`start` is how the method did with no limit, if that evidence is open to doubt.

        `calm` is how it did before the trouble began.
        """
        self._calm = calm
        self._hung = self._restored = False
        self.value = value
        self.baseline = baseline
        self.start = start  # until the first round has ended
        self._before: Reading | None = None  # what the next large change is compared with
        self._proven = False  # the baseline was measured under the knee
        self._hopeless = False  # next to no call of the last round was in time
        self._probe_up, self._under_knee = True, False
        self._rested, self._probe_after = 0, _FIRST_PROBE
        self._begin_round(now, changed=True)

    def _begin_round(self, now: float, *, changed: bool) -> None:
        self.changed_at = now
        self._settling = self.value // 2 + 1 if changed else 0
        self._calls = self._concurrency = self._late = self._pressed = 0
        self._seconds = self._squares = 0.0

    def record(self, now: float, latency: float, running: int, *, late: bool, pressed: bool) -> bool:
        """Takes a call that has ended; `pressed` if others are waiting. True if `adjust` is due."""
        if self._settling > 0:
            self._settling -= now - latency >= self.changed_at - TINY
            return False
        if self._hopeless and not late:  # the backend is back, so the round begins anew
            self._hopeless = False
            self._begin_round(now, changed=True)
            return False
        self._calls = calls = self._calls + 1
        self._concurrency += running
        self._late += late
        self._pressed += pressed
        self._seconds += latency
        self._squares += latency * latency
        if calls < max(_FEWEST, self._concurrency / calls):
            return False
        if self._rested and now - self.changed_at < _SHORTEST_REST:
            return False
        spread = self._squares * calls / max(self._seconds, TINY) ** 2 - 1  # variance over squared mean
        spread *= 1 if calls >= _MOST / 2 else _HIDDEN_SPREAD
        return calls >= _MOST or spread / (calls - _FEWEST + 1) < _PRECISION**2

    def restore(self, now: float, call: Reading) -> bool:
        """When a backend that hung is as quick as before, it gets its earlier concurrency back at once.

        `call` has just ended, with the concurrency at which it was admitted. True if the limit moved.
        """
        calm = self._calm
        if call.latency > _LARGE * calm.latency:
            # No queue explains a call that was late among no more calls than usual.
            self._hung |= not call.in_time and call.concurrency <= calm.concurrency
            return False
        if self._restored or not self._hung or not call.in_time or self.value >= calm.concurrency:
            return False
        self.value, self.baseline, self._before = HEADROOM * calm.concurrency, calm.latency, None
        self._restored, self._hopeless = True, False
        self._begin_round(now, changed=True)
        return True

    def adjust(self, now: float, deadline: float, slowest: float, least: int) -> None:
        """Moves the limit, never under `least`.

        `slowest` is the highest baseline of the other overloaded methods. Those may share its resource, so it
        aims at no less latency than they do, and the dearest yields first.
        """
        calls, slots, self.start = self._calls, round(self.value), None
        reading = Reading(self._concurrency / calls, max(self._seconds / calls, TINY), 1 - self._late / calls)
        self._hopeless = reading.in_time < _HOPELESS
        if self._hopeless:  # such latencies may be only the deadline, so they say nothing of the baseline
            self.value, self._before = max(min(self.value, _HOPELESS_SLOTS), self.value / 2), None
            self._restored = False
        else:
            self._move(reading, deadline, slowest, least)
        self.value = max(self.value, least)
        self._begin_round(now, changed=round(self.value) != slots)

    def _move(self, reading: Reading, deadline: float, slowest: float, least: int) -> None:
        binds, concurrency = self._pressed > self._calls / 2, reading.concurrency
        grows = self._judge_change(reading) if binds else False
        self.baseline = min(self.baseline, _NOISE * reading.latency)
        target = min(HEADROOM * max(self.baseline, slowest), (self.baseline + deadline) / 2)
        wanted = concurrency * min(HEADROOM, max(target, _LEAST_TARGET * self.baseline) / reading.cost)
        if not binds:
            self.value, self._before = max(self.value, wanted), None
        elif grows:
            self.value, self._rested = HEADROOM * concurrency, 0
        elif wanted > _LARGE * concurrency or (wanted < self.value / _LARGE and round(self.value) > least):
            self.value, self._rested, self._before = max(wanted, concurrency / 2), 0, reading
        else:
            self._rest(reading, wanted, deadline)

    def _judge_change(self, reading: Reading) -> bool:
        """Learns from a large change of concurrency, if there was one. True if a rise brought throughput."""
        before = self._before or reading
        low, high = sorted((before, reading))
        if high.concurrency < _LARGE * low.concurrency:
            if self._before is None or not 1 / _LARGE < reading.latency / before.latency < _LARGE:
                self._before = reading  # the workload has changed
            return False
        self._before = reading
        followed = math.log(high.cost / low.cost) / math.log(high.concurrency / low.concurrency)
        self._under_knee = followed < _FLAT
        if reading is high and followed < _RISE_PAID:
            self.baseline = max(self.baseline, low.latency * min(1.0, _PART_QUEUED - followed))
            self._proven = True
            self._probe_soon(up=True)
        elif reading is high:
            self.baseline = min(
                self.baseline, low.latency * (_LOWER_PROVEN if self._proven else _LOWER_GUESSED)
            )
        elif followed < _CUT_COST:  # the cut cost throughput, so it is undone
            self.baseline = low.latency * min(1.0, high.concurrency / low.concurrency / HEADROOM)
            self._proven = True
            if self._under_knee:
                self._probe_soon(up=True)
        elif followed > _QUEUED and self.baseline > _AS_HIGH * low.latency:
            self.baseline = _LOWER_AFTER_CUT * low.latency
            self._probe_soon(up=False)
        return reading is high and followed < _KEEP_RISING

    def _probe_soon(self, *, up: bool) -> None:
        self._probe_up, self._probe_after = up, _FIRST_PROBE

    def _rest(self, reading: Reading, wanted: float, deadline: float) -> None:
        self._rested += 1
        if self._rested < self._probe_after:
            self.value = (self.value + wanted) / 2
            return
        # Should latency follow, a probe upward must not make calls late, unless it is likely to pay.
        room = _SAFE * deadline / reading.latency
        up = self._probe_up and (room >= _LEAST_PROBE or self._under_knee or round(reading.concurrency) == 1)
        factor = min(HEADROOM, max(_LEAST_PROBE, room)) if up else 1 / HEADROOM
        self.value = math.ceil(reading.concurrency * factor - _ROUNDING)
        self._before, self._rested, self._probe_up = reading, 0, not up
        self._probe_after = min(2 * self._probe_after, _RAREST_PROBE)
