"""Finds how many calls a service can usefully run at once, and follows that number as it changes.

Up to some concurrency, the knee, latency stays at its base and throughput grows. Past it only latency
grows. By Little's law the knee is throughput x base latency, and the limit aims at twice that: noise then
costs no throughput, and latency stays under twice its base.

A handler that got slower and a pool that got smaller look alike from above the knee. So while the limit
binds, it dips below the knee now and then to measure the base afresh.

Where one call keeps the interpreter busy, a second adds only a point or two of throughput, and doubles the
time for which an urgent call is held up. So while priorities compete there, the dip to one slot is the rule,
and the limit of two a brief trial.

It starts low, since a base that was first measured in a crowd takes seconds to correct, and climbs fast.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .. import _checks as checks
from .._wire import PRIORITIES
from . import Clock, Random

_START = 4
_SILENCE = 0.01  # until the first answer, the limit may double this often
_IDLE, _BUSY = 0.4, 0.75  # of one core
_CLIMB = 3.0
_STALL = 0.25
_HEADROOM = 2.0
_DIP = 0.4  # of the limit, so 0.8 of the knee
_SAMPLES = 20
_SHORTEST_WINDOW, _LONG_WINDOW = 0.1, 0.5
_DIP_EVERY, _LONGEST_DIP = 3.0, 1.0
_ABOUT_ONE = 1.25
_TRIAL_EVERY = 5.0
_LONE_STALL = 4  # base latencies


@dataclass(frozen=True, init=False)
class Shed:
    """Refuses what a service cannot serve, lowest priority first, with no number to tune.

    `max_cpu` and `max_memory` are optional ceilings, as shares of what the container may use.
    """

    max_cpu: float | None
    max_memory: float | None
    min_limit: int
    max_limit: int

    def __init__(
        self,
        max_cpu: float | None = None,
        max_memory: float | None = None,
        min_limit: int = 1,
        max_limit: int = 1000,
    ) -> None:
        if max_cpu is not None:
            max_cpu = checks.number("Shed.max_cpu", max_cpu, 0, 1, above=True)
        if max_memory is not None:
            max_memory = checks.number("Shed.max_memory", max_memory, 0, 1, above=True)
        checks.whole("Shed.max_limit", max_limit, 1, 1_000_000)
        checks.whole("Shed.min_limit", min_limit, 1, max_limit)
        checks.freeze(self, max_cpu=max_cpu, max_memory=max_memory, min_limit=min_limit, max_limit=max_limit)


class AdaptiveLimit:
    """Not thread-safe: its gate's lock covers it."""

    def __init__(self, policy: Shed, now: float, cpu_clock: Clock) -> None:
        self.policy = policy
        self._cpu_clock = cpu_clock
        self._aim = self._bounded(_START)
        self.limit = round(self._aim)
        self._base = 0.0
        self._throughput = 0.0  # before the dip
        self._crowd_rate = math.inf  # answers a second before the dip, if they kept just one core busy
        self._dipping = False
        self._alone = False  # the latest dip to be judged was kept up
        self._climbing = True  # no sign of the knee since the limit began to bind
        self._pressed: tuple[float, float] | None = None  # since when, on both clocks
        self._next_dip = self._next_trial = self._urgent_until = -math.inf
        self._admitted_from = self._dip_ends = self._heard = now
        self._open_window(now)

    def pressed(self, now: float, wanted: int) -> None:
        """Calls are waiting, so the limit cannot rest on answers that do not come."""
        if self._dipping and self._alone and now - self._heard > _LONE_STALL * self._base:
            self._abandon_dip(now, now)  # a slow call has the one slot, or traffic had paused
        elif self._dipping and now >= self._dip_ends:  # long calls hold its slots, or all calls fail
            self._abandon_dip(now, now + 8 * (self._dip_ends - self._admitted_from))
        elif not self._base and not self._count:
            self._grow_in_silence(now, wanted)
        elif not self._dipping and now - self._heard > max(_STALL, 10 * self._base):
            # Long calls hold every slot. One more lets quick ones show whether there is room.
            self._heard, self._aim = now, self._bounded(self._aim + 1)
            self.limit = round(self._aim)

    def _abandon_dip(self, now: float, next_dip: float) -> None:
        self._dipping, self.limit, self._next_dip = False, round(self._aim), next_dip
        self._open_window(now)

    def _grow_in_silence(self, now: float, wanted: int) -> None:
        """With no answer yet and an idle CPU, the handler is slow and needs more slots."""
        since, cpu_then = self._pressed = self._pressed or (now, self._cpu_clock())
        if steps := int((now - since) / _SILENCE):
            _, cpu = self._pressed = now, self._cpu_clock()
            if cpu - cpu_then < _IDLE * (now - since):
                self._aim = self._bounded(min(self._aim * 2 ** min(steps, 20), 1.5 * wanted))
                self.limit = round(self._aim)

    def observe(
        self, now: float, latency: float, crowd: int, *, waited: bool, late: bool, urgent: bool
    ) -> None:
        """Takes one answer: how long it took, and how many calls were running when it began.

        It is `urgent` if calls of a lower priority are waiting.
        """
        self._heard = now
        if urgent:
            self._urgent_until = now + max(1.0, 8 * latency)
        if now - latency < self._admitted_from:
            return  # it ran in the crowd that the dip is to be free of
        self._count += 1
        self._latency += latency
        self._crowd += crowd
        self._waited += waited
        self._late += late
        count, age = self._count, now - self._opened
        latency, mean_crowd = max(self._latency / count, 1e-6), self._crowd / count
        if count >= max(3, mean_crowd) and (
            age >= _LONG_WINDOW
            or (count >= _SAMPLES and age >= _SHORTEST_WINDOW)
            or not self._base
            or (self._climbing and self._waited > count / 2 and latency < 1.5 * self._base)
        ):
            self._adjust(now, latency, mean_crowd)
            self._open_window(now)

    def _open_window(self, now: float) -> None:
        self._opened, self._cpu_then = now, self._cpu_clock()
        self._count = self._crowd = self._waited = self._late = 0
        self._latency = 0.0

    def _adjust(self, now: float, latency: float, crowd: float) -> None:
        self._base = self._base or latency
        binds = self._waited > self._count / 2
        failing = self._late > self._count / 4 and latency > 1.5 * self._base
        if self._dipping:
            dip = self._after_dip(now, latency)
        elif binds or failing:
            if dip := self._follow(now, latency, crowd, failing):
                self._note_crowd(now)
        else:
            dip = False
            self._base += (0.05 if latency > self._base else 0.3) * (latency - self._base)
            needed = _HEADROOM * crowd * min(1, self._base / latency)
            self._aim = self._bounded(max(self._aim, needed, min(self._aim + 1, _START)))
            self._climbing = True
        self._dipping = dip
        self.limit = int(self._bounded(self._aim * _DIP + 0.25)) if dip else round(self._aim)
        if dip:
            self._admitted_from, self._dip_ends = now, now + max(_LONGEST_DIP, 8 * latency)

    def _follow(self, now: float, latency: float, crowd: float, failing: bool) -> bool:
        """Moves the aim toward twice the knee. True if the base should be measured now."""
        if latency < self._base or self.limit == self.policy.min_limit:
            self._base += 0.5 * (latency - self._base)
        self._throughput = crowd / latency
        target = _HEADROOM * self._throughput * self._base
        change = target / self._aim
        # With the interpreter already busy, more calls at once are likely only to share it.
        busy = self._busy(now)
        if busy and self._next_dip == -math.inf:
            return True
        if self._climbing and latency < 1.5 * self._base and not failing and not busy:
            self._aim = self._bounded(max(self._aim, _CLIMB * self._throughput * self._base))
            self._climbing = change > 0.9
            return False
        self._climbing = change > 1.7 and not failing
        if failing or self._climbing:
            self._aim = self._bounded(min(target, 2 * self._aim))
        else:
            self._aim = self._bounded(math.sqrt(target * self._aim))
        return change < 0.5 or (change < 1.3 and now >= self._next_dip)

    def _busy(self, now: float) -> bool:
        return self._cpu_clock() - self._cpu_then > _BUSY * min(now - self._opened, self._latency)

    def _note_crowd(self, now: float) -> None:
        age = now - self._opened
        one_core = _BUSY * age < self._cpu_clock() - self._cpu_then < _ABOUT_ONE * age
        # The count is low if the window had a quiet spell, and Little's law high while the crowd forms.
        self._crowd_rate = max(self._count / age, 0.75 * self._throughput) if one_core else math.inf
        self._next_trial = now + _TRIAL_EVERY

    def _after_dip(self, now: float, latency: float) -> bool:
        """True if the dip goes on, because its one slot serves urgent calls better than the crowd did."""
        enough = self.limit == 1 and self._crowd_rate * latency < _ABOUT_ONE and self._busy(now)
        self._alone = enough and now < self._urgent_until
        if not self._alone:
            self._end_dip(now, latency)
            return False
        self._base, self._aim = latency, self._bounded(_HEADROOM)
        self._climbing, self._next_dip = False, now
        return now < self._next_trial

    def _end_dip(self, now: float, latency: float) -> None:
        """Takes the dip's latency as the base. If that fell, the knee may lie lower still: dip again soon."""
        fell = latency < 0.8 * self._base
        self._base = latency if fell or latency > 1.5 * self._base else (self._base + latency) / 2
        again = fell and self.limit > self.policy.min_limit
        self._aim = self._bounded(min(_HEADROOM * self._throughput * self._base, 4 * self._aim))
        took = min(now, self._dip_ends) - self._admitted_from
        self._next_dip = now + (0 if again else max(_DIP_EVERY, 8 * took))

    def _bounded(self, limit: float) -> float:
        return min(max(limit, self.policy.min_limit), self.policy.max_limit)


class Ceiling:
    """Turns readings of a resource into a share of calls to refuse: low first, and critical never."""

    def __init__(self, ceiling: float, random: Random) -> None:
        self.ceiling = ceiling
        self._random = random
        self.reading = 0.0
        self._pressure = 0.0  # each whole unit refuses all of one more priority

    def observe(self, reading: float) -> None:
        self.reading = reading
        step = 0.25 if reading > self.ceiling else -0.125
        self._pressure = min(max(self._pressure + step, 0.0), len(PRIORITIES) - 1)

    def refuses(self, priority: int) -> bool:
        return self._random() < self._pressure - (len(PRIORITIES) - 1 - priority)
