"""What one client knows of one replica."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from ..skew import Skew

STATES = ("ready", "warming", "shunned", "draining", "down")
WARM_UP = 10.0  # seconds over which a new replica's share grows from a tenth to all of it

_PENALTY_FADES = 0.5  # seconds in which a failure's weight falls to 1/e
_NEGLIGIBLE = 0.2


# The states of a replica's connection. Plain text, as each call reads one and an Enum's members are slower.
Link: TypeAlias = Literal["ready", "connecting", "failed"]
READY: Link = "ready"
CONNECTING: Link = "connecting"
FAILED: Link = "failed"


class Replica:
    """Plain data, under the chooser's lock. Only `ask_link` reaches outside, and it must not block."""

    def __init__(self, address: str, ask_link: Callable[[], Link], channel: Any = None) -> None:
        self.address = address
        self.ask_link = ask_link
        self.channel = channel
        self.slot = 0  # its number in the metrics
        self.skew: Skew | None = None  # None until it has told its time

        self.link = CONNECTING
        self.connected_at = math.inf
        self.cold = False  # it will need warming up once it is connected
        self.warm_at = -math.inf
        self.draining_since: float | None = None
        self.listen_at = -math.inf  # from when an attempt will look for the drain mark again
        self.removed = False

        self.calls = self.streams = 0  # in flight
        self.penalty = self._penalized_at = 0.0
        self.suspicion = 0.0  # over all methods
        self.failure_rate = 0.0  # of its last few attempts
        self.slow_at = -math.inf  # when its last slow answer came

        self.shunned: str | None = None  # "failing" or "slow"
        self.slower_than = "", math.inf  # the method and the time by which it was found slow
        self.shunned_at = self.restored_at = -math.inf
        self.probe_at = self.probe_every = self.last_probe_due = 0.0

        self.attempts = self.failures = 0
        self.faded = 0.0  # attempts that no longer count as recent
        self.latency: float | None = None

    def penalize(self, now: float) -> None:
        """A failure weighs like a call that is still in flight, or failing fast would attract calls."""
        self.penalty, self._penalized_at = self.penalty_now(now) + 1, now

    def penalty_now(self, now: float) -> float:
        left = self.penalty * math.exp((self._penalized_at - now) / _PENALTY_FADES)
        if left < _NEGLIGIBLE:
            left = self.penalty = 0.0
        return left

    def state(self, now: float) -> str:
        if self.link != READY:
            return "down"
        if self.draining_since is not None:
            return "draining"
        return "shunned" if self.shunned else "warming" if now < self.warm_at else "ready"
