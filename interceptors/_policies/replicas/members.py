"""A channel's replicas, sorted by whether they are in service: connected, not draining and not shunned."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .evidence import Evidence
from .replica import CONNECTING, FAILED, READY, Link, Replica

# Seconds between looks at replicas that are not connected. Connecting takes milliseconds, and backoff longer.
_ASK_CONNECTING, _ASK_FAILED = 0.002, 0.05
_SHARE_FADES = 10.0  # seconds for which an attempt counts toward the share that is reported


class Members:
    """`on_change` hears of a replica that was lost, shunned or restored. It is called under the lock."""

    def __init__(self, on_change: Callable[[Replica, str], None]) -> None:
        self.on_change = on_change
        self.lock = threading.Lock()
        self.replicas: list[Replica] = []
        self.serving: list[Replica] = []
        self.shunned: list[Replica] = []  # and connected
        self.unavailable: list[Replica] = []  # not connected, or draining
        self.evidence: defaultdict[str, Evidence] = defaultdict(Evidence)  # by method
        self.ask_at = self.probe_at = math.inf
        self._faded_at = 0.0

    def replace(self, replicas: list[Replica]) -> None:
        with self.lock:
            for gone in set(self.replicas) - set(replicas):
                gone.removed = True
                self.forget(gone)
            for new in set(replicas) - set(self.replicas):
                new.cold = bool(self.serving)
            self.replicas = replicas
            self.sort()
            self.ask_at = -math.inf

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        self.replace([])

    def links(self, now: float) -> set[Link]:
        """Asks every replica's connection."""
        with self.lock:
            self.ask(self.replicas, now)
            return {replica.link for replica in self.replicas}

    def marked(self, replica: Replica, sent_at: float, now: float, *, draining: bool) -> None:
        """Takes whether an answer had the drain mark. One from an earlier connection says nothing."""
        with self.lock:
            since = replica.draining_since
            if draining and since is None and sent_at >= replica.connected_at:
                replica.draining_since, self.ask_at = now, now
                self.on_change(replica, "draining")
            elif not draining and since is not None and sent_at > since:
                replica.draining_since = None
            else:
                return
            self.sort()

    def fade(self, now: float) -> None:
        with self.lock:
            kept, self._faded_at = math.exp(min(0.0, self._faded_at - now) / _SHARE_FADES), now
            for replica in self.replicas:
                replica.faded += (1 - kept) * (replica.attempts - replica.faded)

    def snapshot(self, now: float) -> list[dict[str, Any]]:
        recent = {replica: max(0.0, replica.attempts - replica.faded) for replica in self.replicas}
        total = sum(recent.values())
        return [
            {
                "address": replica.address,
                "slot": replica.slot,
                "state": replica.state(now),
                "share": attempts / total if total else 0.0,
                "latency": replica.latency,
                "in_flight": replica.load.calls + replica.load.streams,
                "attempts": replica.attempts,
                "failures": replica.failures,
            }
            for replica, attempts in recent.items()
        ]

    # The caller of these holds the lock.

    def ask(self, replicas: list[Replica], now: float) -> None:
        if sum(self._changed(replica, now) for replica in replicas):
            self.sort()
        connecting = any(replica.link == CONNECTING for replica in self.unavailable)
        self.ask_at = now + (_ASK_CONNECTING if connecting else _ASK_FAILED if self.unavailable else math.inf)

    def _changed(self, replica: Replica, now: float) -> bool:
        before, link = replica.link, replica.ask_link()
        if link == before:
            return False
        replica.link = link
        if link == READY:
            replica.connected_at = now
            if replica.cold:  # most likely a new process, whose record is clean
                replica.cold, replica.shunned, replica.suspicion = False, None, 0.0
                replica.load.warm_up(now)
                self.forget(replica)
        else:
            replica.cold |= link == FAILED or replica.draining_since is not None
            replica.connected_at, replica.draining_since = math.inf, None
            self.on_change(replica, "lost")
        return True

    def sort(self) -> None:
        serving: list[Replica] = []  # set only once it is whole, as it is also read without the lock
        self.shunned, self.unavailable = [], []
        for replica in self.replicas:
            if replica.link != READY or replica.draining_since is not None:
                self.unavailable.append(replica)
            else:
                (self.shunned if replica.shunned else serving).append(replica)
        self.serving = serving
        self.probe_at = min((replica.probe_at for replica in self.shunned), default=math.inf)

    def forget(self, replica: Replica) -> None:
        for evidence in self.evidence.values():
            evidence.forget(replica)
