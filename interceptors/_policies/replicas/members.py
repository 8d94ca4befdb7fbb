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
# A server that passes on its backend's trailers may send a drain mark that is not its own. So a mark is
# checked by a probe after the first of these many seconds, and lapses after the second if none repeats it.
# No usual notice ends at that time, for a call that meets a server just as it stops may be lost.
_MARK_CHECKED, _MARK_LAPSES = 2.6, 30.0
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
        self.probed: list[Replica] = []  # connected, and shunned or draining
        self.keys_in_flight: tuple[dict[int, int], dict[int, int]] = {}, {}  # of unary calls, and of streams
        self.failing_keys: dict[int, int] = {}  # how many attempts of each have failed in a row
        self.evidence: defaultdict[str, Evidence] = defaultdict(Evidence)  # by method
        self.ask_at = self.probe_at = math.inf
        self._faded_at = 0.0

    def replace(self, replicas: list[Replica]) -> None:
        with self.lock:
            for gone in set(self.replicas) - set(replicas):
                gone.removed, gone.serving = True, False
                self.forget(gone)
            for new in set(replicas) - set(self.replicas):
                new.cold = bool(self.serving)
            self.replicas = replicas
            self.sort()
            self.ask_at = -math.inf

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        self.keys_in_flight = {}, {}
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
            if draining:
                replica.marked_at = now
            if draining and since is None and sent_at >= replica.connected_at:
                replica.draining_since, self.ask_at = now, now
                replica.probe_every = _MARK_CHECKED
                replica.probe_at = replica.last_probe_due = now + _MARK_CHECKED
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
            if lapsed := replica.draining_since is not None and now > replica.marked_at + _MARK_LAPSES:
                replica.draining_since = None
            return lapsed
        replica.link = link
        if link == READY:
            replica.connected_at = now
            if replica.cold:
                self.start_afresh(replica, now)
        else:
            # One that was well, and lost no call, has most likely only renewed its connection.
            replica.cold |= link == FAILED or replica.draining_since is not None or bool(replica.shunned)
            replica.connected_at, replica.draining_since = math.inf, None
            self.on_change(replica, "lost")
        return True

    def start_afresh(self, replica: Replica, now: float) -> None:
        """It is most likely a new process, which needs warming up and has a clean record."""
        replica.cold, replica.shunned, replica.slow_keys = False, None, {}
        replica.suspicion = replica.failure_rate = 0.0
        replica.load.warm_up(now)
        self.forget(replica)

    def key_ended(self, key: int, stream: bool) -> None:
        in_flight = self.keys_in_flight[stream]
        if others := in_flight.pop(key, 1) - 1:
            in_flight[key] = others

    def sort(self) -> None:
        serving: list[Replica] = []  # set only once it is whole, as it is also read without the lock
        self.shunned, self.unavailable = [], []
        for replica in self.replicas:
            available = replica.link == READY and replica.draining_since is None
            replica.serving = available and not replica.shunned
            (serving if replica.serving else self.shunned if available else self.unavailable).append(replica)
        self.serving = serving
        self.probed = self.shunned + [replica for replica in self.unavailable if replica.link == READY]
        self.probe_at = min((replica.probe_at for replica in self.probed), default=math.inf)

    def forget(self, replica: Replica) -> None:
        for evidence in self.evidence.values():
            evidence.forget(replica)
