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

HEADROOM = 2.0
_LARGE = 1.4  # the least change of concurrency that is an experiment
_SAFE = 0.7  # of the deadline
_FEWEST, _MOST = 4, 64  # calls in a round
_PRECISION = 0.08  # the standard error of its mean latency at which a round ends
_FIRST_PROBE, _RAREST_PROBE = 2, 16  # rounds at rest
_SHORTEST_REST = 0.1  # seconds in each of those rounds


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
            self._settling -= now - latency >= self.changed_at - 1e-9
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
        spread = self._squares * calls / max(self._seconds**2, 1e-18) - 1  # variance over squared mean
        # In a queue each latency is the sum of several calls' work, which hides how much those vary.
        return calls >= _MOST or spread * (1 if calls >= _MOST / 2 else 4) / (calls - 3) < _PRECISION**2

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
        reading = Reading(self._concurrency / calls, max(self._seconds / calls, 1e-6), 1 - self._late / calls)
        self._hopeless = reading.in_time < 0.1
        if self._hopeless:  # such latencies may be only the deadline, so they say nothing of the baseline
            self.value, self._before = max(min(self.value, 2), self.value / 2), None
            self._restored = False
        else:
            self._move(reading, deadline, slowest, least)
        self.value = max(self.value, least)
        self._begin_round(now, changed=round(self.value) != slots)

    def _move(self, reading: Reading, deadline: float, slowest: float, least: int) -> None:
        binds, concurrency = self._pressed > self._calls / 2, reading.concurrency
        grows = self._judge_change(reading) if binds else False
        self.baseline = min(self.baseline, 1.25 * reading.latency)
        target = min(HEADROOM * max(self.baseline, slowest), (self.baseline + deadline) / 2)
        wanted = concurrency * min(HEADROOM, max(target, 1.1 * self.baseline) / reading.cost)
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
        # 0 if latency stayed, and 1 if it followed in proportion.
        followed = math.log(high.cost / low.cost) / math.log(high.concurrency / low.concurrency)
        self._under_knee = followed < 0.3
        if reading is high and followed < 0.75:
            self.baseline, self._proven = max(self.baseline, low.latency * min(1.0, 1.5 - followed)), True
            self._probe_soon(up=True)
        elif reading is high:
            self.baseline = min(self.baseline, low.latency * (0.85 if self._proven else 0.6))
        elif followed < 0.6:  # the cut cost throughput, so it is undone
            self.baseline = low.latency * min(1.0, high.concurrency / low.concurrency / HEADROOM)
            self._proven = True
            if self._under_knee:
                self._probe_soon(up=True)
        elif followed > 0.85 and self.baseline > 0.95 * low.latency:
            self.baseline = 0.8 * low.latency
            self._probe_soon(up=False)
        return reading is high and followed < 0.4

    def _probe_soon(self, *, up: bool) -> None:
        self._probe_up, self._probe_after = up, _FIRST_PROBE

    def _rest(self, reading: Reading, wanted: float, deadline: float) -> None:
        self._rested += 1
        if self._rested < self._probe_after:
            self.value = (self.value + wanted) / 2
            return
        # Should latency follow, a probe upward must not make calls late, unless it is likely to pay.
        room = _SAFE * deadline / reading.latency
        up = self._probe_up and (room >= 1.5 or self._under_knee or reading.concurrency < 1.5)
        self.value = math.ceil(reading.concurrency * (min(2.0, max(1.5, room)) if up else 0.5) - 0.25)
        self._before, self._rested, self._probe_up = reading, 0, not up
        self._probe_after = min(2 * self._probe_after, _RAREST_PROBE)
