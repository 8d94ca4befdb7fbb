"""Which calls an open breaker lets through. The circuit calls these under its lock."""

from __future__ import annotations

import math

from .. import Random
from .permit import Permit
from .settings import OPEN_FOR, PROBES, Breaker

_INTERVAL = 0.2  # seconds between steady probes
_SAVED = 10  # unused turns, so that a slow caller is hardly ever refused
_PAUSE = 2.0  # seconds in which no call began or failed, after which the last failure says little
_MUCH_MORE = 2  # times the time of a probe that timed out
_JITTER = 0.2  # of a wait, so that clients do not probe in step
_LONGEST_WAIT = 8  # times open_for
_PROBE_LIFE = 10.0  # seconds after which another call may take its place


def _jittered(seconds: float, random: Random) -> float:
    return seconds * (1 - _JITTER * random())


class SteadyProbes:
    """The default: a few probes a second, however long the outage and whether or not earlier ones have ended.

    Callers with short deadlines could take every probe and fail on a healthy backend. So a call also goes if
    it has much more time than a probe that has just timed out.

    After a pause in the calls, the backend may have been back for long. So the calls of the next interval all
    go, or a caller that sends in batches would lose most of its first batch after every outage.
    """

    def __init__(self, now: float, random: Random, reach: float) -> None:
        self.reach = reach
        self.timed_out = math.inf  # the time that the latest probe had, if that is how it failed
        self._random = random
        self._latest: Permit | None = None
        self.active_at = self._all_go_until = now
        self.due = now + _jittered(_INTERVAL, random)

    def admit(self, now: float, timeout: float) -> Permit | None:
        if now - self.active_at > _PAUSE:
            self._all_go_until = now + _INTERVAL
        self.active_at = now
        if timeout > _MUCH_MORE * self.timed_out:
            self.timed_out = math.inf
        elif now < self.due:
            return Permit(self) if now < self._all_go_until else None
        self.due = min(now, max(self.due, now - _SAVED * _INTERVAL)) + _jittered(_INTERVAL, self._random)
        self._latest = Permit(self, probe=True)
        return self._latest

    def released(self, permit: Permit, now: float) -> None:
        if permit is self._latest:
            self.due = min(self.due, now)


class TimedProbes:
    """For a fixed wait and for `open()`: a wait, and then `probes` calls that must all succeed."""

    def __init__(
        self, policy: Breaker, now: float, random: Random, openings: int | None, reach: float = math.inf
    ) -> None:
        """`openings` just before this one each double the wait. With None there is no wait."""
        self.policy = policy
        self.reach = reach
        growth = 0 if openings is None else min(2 ** min(openings, _LONGEST_WAIT), _LONGEST_WAIT)
        self.due = now + _jittered((policy.open_for or OPEN_FOR) * growth, random)
        self.running: dict[Permit, float] = {}  # until each is replaced
        self._passed: set[Permit] = set()

    def admit(self, now: float, timeout: float) -> Permit | None:
        self.running = {probe: until for probe, until in self.running.items() if until > now}
        if now < self.due or len(self.running) + len(self._passed) >= (self.policy.probes or PROBES):
            return None
        permit = Permit(self, probe=True)
        self.running[permit] = now + max(_PROBE_LIFE, self.policy.open_for or OPEN_FOR)
        return permit

    def released(self, permit: Permit, now: float) -> None:
        self.running.pop(permit, None)

    def passed(self, permit: Permit) -> bool:
        """Whether that was the last one needed. A probe counts even if it was so slow as to be replaced."""
        self.running.pop(permit, None)
        self._passed.add(permit)
        return len(self._passed) >= (self.policy.probes or PROBES)
