"""What one client knows of one replica."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from .. import Random
from ..skew import Skew
from .load import Load

STATES = ("ready", "warming", "shunned", "draining", "down")

# The states of a replica's connection. Plain text, as each call reads one and an Enum's members are slower.
Link: TypeAlias = Literal["ready", "connecting", "failed"]
READY: Link = "ready"
CONNECTING: Link = "connecting"
FAILED: Link = "failed"
READY_CODE = 2  # gRPC's own number for READY


class Replica:
    """Plain data, under the lock of `Members`. Only `ask_link` and `ask_code` reach out, and never block."""

    __slots__ = (
        "address", "ask_code", "ask_link", "attempts", "baseline", "channel", "cold", "connected_at",
        "cut_at", "draining_since", "faded", "failure_rate", "failures", "last_probe_due", "latency", "link",
        "listen_at", "load", "marked_at", "probe_at", "probe_every", "process", "removed", "restored_at",
        "serving", "shunned", "shunned_at", "skew", "slot", "slow_at", "slow_keys", "suspicion",
    )  # fmt: skip

    def __init__(self, address: str, ask_link: Callable[[], Link], channel: Any, random: Random) -> None:
        self.address = address
        self.ask_link = ask_link
        # Tells READY_CODE, where it can with no Python call between. It may raise ValueError once closed.
        self.ask_code: Callable[[], int] = lambda: READY_CODE if ask_link() == READY else -1
        self.channel = channel
        self.slot = 0  # its number in the metrics
        self.process: str | None = None  # the id of the process behind its connection, if that has told it
        self.skew: Skew | None = None  # None until it has told its time

        self.link = CONNECTING
        self.connected_at = math.inf
        self.serving = False  # it is in `Members.serving`
        self.cold = False  # it will need warming up once it is connected
        self.draining_since: float | None = None
        self.marked_at = -math.inf  # when an answer last had the drain mark
        self.listen_at = -math.inf  # from when an attempt will look for the drain mark again
        self.removed = False

        self.load = Load(random)
        self.suspicion = 0.0  # over all methods
        self.failure_rate = 0.0  # of its last few attempts
        self.slow_at = -math.inf  # when its last slow answer came
        self.cut_at = -math.inf  # when one of its open streams last failed
        self.slow_keys: dict[int, int] = {}  # how many slow answers in a row it has given each

        self.shunned: str | None = None  # "failing" or "slow"
        self.baseline = "", math.inf  # the method that it was shunned for, and what was slow for it then
        self.shunned_at = self.restored_at = -math.inf
        self.probe_at = self.probe_every = self.last_probe_due = 0.0

        self.attempts = self.failures = 0
        self.faded = 0.0  # attempts that no longer count as recent
        self.latency: float | None = None

    def state(self, now: float) -> str:
        if self.link != READY:
            return "down"
        if self.draining_since is not None:
            return "draining"
        return "shunned" if self.shunned else "warming" if now < self.load.warm_at else "ready"
