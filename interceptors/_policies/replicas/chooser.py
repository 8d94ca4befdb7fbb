"""Gives each attempt the less busy of two random replicas, among those that are in service.

A replica is in service while it is connected, is not draining and is not shunned. One that is clearly worse
than its peers is shunned, and gets only a probe now and then until it answers one well.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .. import Random
from .evidence import CONVINCING, Evidence
from .replica import CONNECTING, FAILED, READY, WARM_UP, Link, Replica

_FIRST_PROBE, _RAREST_PROBE = 1.0, 10.0  # seconds; the wait doubles from one to the other
_WRITES_WAIT = 5.0  # seconds, at most, for which a probe that is due waits for a call that is safe to retry
_FORGIVEN = 30.0  # seconds in service after which probing starts afresh
_ON_PROBATION = CONVINCING / 2
_ASK_CONNECTING, _ASK_FAILED = 0.002, 0.05  # seconds between looks at replicas that are not in service
# In a large fleet each call would find its connection gone from the CPU's caches. So there, replicas take
# turns at a run of calls, for as long as the one whose turn it is has none in flight.
_LARGE, _RUN = 16, 16
_COLDEST = 0.1
_HELD_BACK = 1e9  # the load of a warming replica, in the draws that it sits out
_STRAINED = 0.2  # the failure rate of replicas in service from which shunned ones may be needed
_NEEDED_FOR = 30.0  # seconds in which none is shunned as slow, once the others could not do without one
_FLEET_STEP, _REPLICA_STEP, _LATENCY_STEP = 0.05, 0.2, 0.1  # weights of the latest sample in moving averages
_SHARE_FADES = 10.0


class Chooser:
    """`on_change` hears of a replica that was lost, shunned or restored. It is called under the lock."""

    def __init__(self, random: Random, on_change: Callable[[Replica, str], None]) -> None:
        self._random = random
        self._on_change = on_change
        self._lock = threading.Lock()
        self.replicas: list[Replica] = []
        self._serving: list[Replica] = []
        self._shunned: list[Replica] = []  # and connected
        self._unavailable: list[Replica] = []  # not connected, or draining
        self._methods: dict[str, Evidence] = {}
        self._ask_at = self._probe_at = math.inf
        self._failure_rate = 0.0  # of the replicas in service
        self._slow_needed_until = -math.inf
        self._faded_at = 0.0
        self._turn = int(random() * 1e6)

    # Members and their connections

    def replace(self, replicas: list[Replica]) -> None:
        with self._lock:
            for gone in set(self.replicas) - set(replicas):
                gone.removed = True
                self._forget(gone)
            for new in set(replicas) - set(self.replicas):
                new.cold = bool(self._serving)
            self.replicas = replicas
            self._sort()
            self._ask_at = -math.inf

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.replace([])

    def links(self, now: float) -> set[Link]:
        """Asks every replica's connection."""
        with self._lock:
            self._ask(self.replicas, now)
            return {replica.link for replica in self.replicas}

    def _ask(self, replicas: list[Replica], now: float) -> None:
        if sum(self._changed(replica, now) for replica in replicas):
            self._sort()
        connecting = any(replica.link == CONNECTING for replica in self._unavailable)
        wait = _ASK_CONNECTING if connecting else _ASK_FAILED if self._unavailable else math.inf
        self._ask_at = now + wait

    def _changed(self, replica: Replica, now: float) -> bool:
        before, link = replica.link, replica.ask_link()
        if link == before:
            return False
        replica.link = link
        if link == READY:
            replica.connected_at = now
            if replica.cold:  # most likely a new process, whose record is clean
                replica.cold, replica.warm_at = False, now + WARM_UP
                replica.shunned, replica.suspicion = None, 0.0
                self._forget(replica)
        else:
            replica.cold |= link == FAILED or replica.draining_since is not None
            replica.connected_at, replica.draining_since = math.inf, None
            self._on_change(replica, "lost")
        return True

    def _sort(self) -> None:
        self._serving, self._shunned, self._unavailable = [], [], []
        for replica in self.replicas:
            if replica.link != READY or replica.draining_since is not None:
                self._unavailable.append(replica)
            else:
                (self._shunned if replica.shunned else self._serving).append(replica)
        self._probe_at = min((replica.probe_at for replica in self._shunned), default=math.inf)

    def _forget(self, replica: Replica) -> None:
        for evidence in self._methods.values():
            evidence.forget(replica)

    # Choosing

    def pick(
        self, now: float, tried: Sequence[Replica], stream: bool, safe: bool, again: bool = False
    ) -> Replica | None:
        """None if no replica is connected. `release` or `succeeded` must follow.

        `tried` are the call's earlier replicas, which it avoids; with `again` it returns to the last of them.
        A call that is `safe` to retry is preferred as a probe.
        """
        with self._lock:
            if now >= self._ask_at:
                self._ask(self._unavailable, now)
            replica = tried[-1] if again and tried[-1] in self._serving else None
            if now >= self._probe_at and not tried:
                replica = self._probe(now, safe)
            while True:
                replica = replica or self._better_of_two(now, tried, stream)
                if replica is None:
                    return None
                if replica.ask_link() == READY:
                    break
                self._lose(replica, now)
                replica = None
            if stream:
                replica.streams += 1
            else:
                replica.calls += 1
            replica.attempts += 1
            return replica

    def _lose(self, replica: Replica, now: float) -> None:
        self._changed(replica, now)
        self._sort()
        self._ask_at = now

    def _better_of_two(self, now: float, tried: Sequence[Replica], stream: bool) -> Replica | None:
        among = self._serving or self._last_resorts()
        if tried:
            among = [replica for replica in among if replica not in tried] or among
        count = len(among)
        if count < 2:
            return among[0] if among else None
        if count >= _LARGE and not stream:
            self._turn += 1
            one = among[self._turn // _RUN % count]
            if not (one.calls or one.penalty or now < one.warm_at):
                return one
        first = int(self._random() * count)
        one, other = among[first], among[first - 1 - int(self._random() * (count - 1))]
        lead: float = one.calls - other.calls
        if stream:  # an open stream may be quiet for hours, so it is no load to a unary call
            lead += one.streams - other.streams
        if one.penalty or other.penalty or now < one.warm_at or now < other.warm_at:
            if one.penalty and other.penalty and count > 2:  # where most fail, two draws seldom find another
                return min(among, key=lambda each: each.calls + self._handicap(each, now) + self._random())
            lead += self._handicap(one, now) - self._handicap(other, now)
        return other if lead > 0 else one

    def _handicap(self, replica: Replica, now: float) -> float:
        cold = (1 - _COLDEST) * (replica.warm_at - now) / WARM_UP
        return replica.penalty_now(now) + (_HELD_BACK if self._random() < cold else 0.0)

    def _last_resorts(self) -> list[Replica]:
        slow = [replica for replica in self._shunned if replica.shunned == "slow"]
        return slow or [replica for replica in self._unavailable if replica.link == READY] or self._shunned

    def _probe(self, now: float, safe: bool) -> Replica | None:
        for replica in self._shunned:
            harmless = safe or replica.shunned == "slow"
            if now >= replica.probe_at + (0.0 if harmless else min(_WRITES_WAIT, replica.probe_every)):
                replica.last_probe_due = replica.probe_at
                self._put_off_probe(replica, now)
                self._sort()
                return replica
        return None

    def _put_off_probe(self, replica: Replica, now: float) -> None:
        replica.probe_every = min(_RAREST_PROBE, 2 * replica.probe_every or _FIRST_PROBE)
        replica.probe_at = now + replica.probe_every * (0.8 + 0.4 * self._random())

    def pick_failed(self, stream: bool) -> Replica | None:
        """Any replica if none is even connecting, so that the caller gets gRPC's own account of it."""
        with self._lock:
            if not self.replicas or any(replica.link != FAILED for replica in self.replicas):
                return None
            replica = self.replicas[int(self._random() * len(self.replicas))]
            replica.streams += stream
            replica.calls += not stream
            replica.attempts += 1
            return replica

    def has_other(self, tried: Sequence[Replica]) -> bool:
        return any(replica not in tried for replica in self._serving)

    def others_answer(self, method: str, replica: Replica) -> bool:
        """Whether another replica in service has not failed its latest attempt of this method."""
        with self._lock:
            evidence = self._evidence(method)
            return any(other is not replica and not evidence.failing(other) for other in self._serving)

    # Outcomes

    def release(self, replica: Replica, stream: bool, *, sent: bool = True) -> None:
        with self._lock:
            if stream:
                replica.streams -= 1
            else:
                replica.calls -= 1
            if not sent:
                replica.attempts -= 1
                if replica.shunned:  # another policy held the probe back, so it is still due
                    replica.probe_at = replica.last_probe_due
                    self._sort()

    def _evidence(self, method: str) -> Evidence:
        return self._methods.get(method) or self._methods.setdefault(method, Evidence())

    def answered(self, replica: Replica, method: str, sent_at: float) -> None:
        """An answer whose time says nothing, such as NOT_FOUND or a stream's first message."""
        with self._lock:
            if replica.removed:
                return
            self._update_rates(replica, failed=False)
            if not replica.shunned:
                self._evidence(method).good(replica)
            elif sent_at > replica.shunned_at:
                self._restore(replica, sent_at)

    def succeeded(self, replica: Replica, method: str, sent_at: float, latency: float, depth: int) -> None:
        """A unary attempt's good end, which releases it too. This is the common case."""
        with self._lock:
            replica.calls -= 1
            if replica.removed:
                return
            usual = replica.latency
            replica.latency = latency if usual is None else usual + _LATENCY_STEP * (latency - usual)
            evidence = self._methods.get(method) or self._evidence(method)
            evidence.fresh.append((latency, depth))
            if len(evidence.fresh) >= evidence.batch:
                evidence.refresh()
                self._restore_if_needed(sent_at + latency)
            if self._failure_rate:
                self._update_rates(replica, failed=False)
            slow = latency > evidence.slow and evidence.is_slow(latency, depth)
            if slow and self._note_slow(replica, method, sent_at + latency):
                return
            if not replica.shunned:
                evidence.good(replica)
            elif sent_at > replica.shunned_at:
                self._restore(replica, sent_at)

    def abandoned(
        self, replica: Replica, method: str, sent_at: float, now: float, depth: int, *, beaten: bool
    ) -> None:
        """A unary attempt was cancelled. Its time so far counts, and so does being `beaten` by its hedge."""
        with self._lock:
            if not replica.removed and (beaten or self._evidence(method).is_slow(now - sent_at, depth)):
                self._note_slow(replica, method, now)

    def _note_slow(self, replica: Replica, method: str, now: float) -> bool:
        """False if slowness is no fault just now."""
        if self._failure_rate > _STRAINED or now < self._slow_needed_until:
            return False
        evidence = self._evidence(method)
        # Answers that come together were held up by one pause, there or here.
        if not replica.shunned and now - replica.slow_at > min(evidence.slow / 10, 0.01):
            replica.slow_at, replica.slower_than = now, (method, evidence.slow)
            if evidence.bad(replica, failed=False) + replica.suspicion > CONVINCING:  # one more would do it
                replica.penalize(now)
            if 2 * (len(self._serving) - 1) >= len(self._serving) + len(self._shunned):
                self._judge(replica, evidence, now, "slow")
        return True

    def failed(self, replica: Replica, method: str, now: float, *, blamed: bool = True) -> None:
        """A failure that is not `blamed` on the replica only keeps it from attracting calls."""
        with self._lock:
            replica.failures += 1
            replica.penalize(now)
            if replica.removed or not blamed:
                return
            self._update_rates(replica, failed=True)
            if replica.shunned:
                replica.shunned = "failing"
                return
            self._restore_if_needed(now)
            evidence = self._evidence(method)
            evidence.bad(replica, failed=True)
            if not self._is_needed(replica):
                self._judge(replica, evidence, now, "failing")

    def _update_rates(self, replica: Replica, *, failed: bool) -> None:
        replica.failure_rate += _REPLICA_STEP * (failed - replica.failure_rate)
        if not replica.shunned:
            self._failure_rate += _FLEET_STEP * (failed - self._failure_rate)

    def _is_needed(self, replica: Replica) -> bool:
        """Those in service are failing too, and at least half as much."""
        return self._failure_rate > max(_STRAINED, replica.failure_rate / 2)

    def _restore_if_needed(self, now: float) -> None:
        """A slow replica is also needed once the others take twice as long as when it was shunned."""
        for replica in self._shunned:
            method, slow = replica.slower_than
            if replica.shunned == "slow" and self._evidence(method).slow > 2 * slow:
                self._slow_needed_until = now + _NEEDED_FOR
            elif not self._is_needed(replica):
                continue
            self._restore(replica, now)

    def _judge(self, replica: Replica, evidence: Evidence, now: float, fault: str) -> None:
        if (suspicion := evidence.suspicion(replica)) < CONVINCING or replica not in self._serving:
            return
        # When all turn bad at once, their past says that each is an outlier, but they are suspected alike.
        peers = sorted(evidence.suspicion(other) for other in self._serving if other is not replica)
        if not peers or suspicion - peers[len(peers) // 8] < CONVINCING:
            return
        if now - replica.restored_at > _FORGIVEN:
            replica.probe_every = _FIRST_PROBE if fault == "slow" else 0.0
        replica.shunned, replica.shunned_at = fault, now
        self._put_off_probe(replica, now)
        replica.last_probe_due = replica.probe_at
        self._forget(replica)
        self._sort()
        self._on_change(replica, fault)

    def _restore(self, replica: Replica, now: float) -> None:
        replica.shunned, replica.restored_at, replica.suspicion = None, now, _ON_PROBATION
        self._on_change(replica, "restored")
        self._sort()

    def marked(self, replica: Replica, sent_at: float, now: float, *, draining: bool) -> None:
        """Takes whether an answer had the drain mark. One from an earlier connection says nothing."""
        with self._lock:
            since = replica.draining_since
            if draining and since is None and sent_at >= replica.connected_at:
                replica.draining_since, self._ask_at = now, now
                self._on_change(replica, "draining")
            elif not draining and since is not None and sent_at > since:
                replica.draining_since = None
            else:
                return
            self._sort()

    # Reports

    def fade(self, now: float) -> None:
        with self._lock:
            kept, self._faded_at = math.exp(min(0.0, self._faded_at - now) / _SHARE_FADES), now
            for replica in self.replicas:
                replica.faded += (1 - kept) * (replica.attempts - replica.faded)

    def snapshot(self, now: float) -> list[dict[str, Any]]:
        replicas = self.replicas
        recent = {replica: max(0.0, replica.attempts - replica.faded) for replica in replicas}
        total = sum(recent.values())
        return [
            {
                "address": replica.address,
                "slot": replica.slot,
                "state": replica.state(now),
                "share": recent[replica] / total if total else 0.0,
                "latency": replica.latency,
                "in_flight": replica.calls + replica.streams,
                "attempts": replica.attempts,
                "failures": replica.failures,
            }
            for replica in replicas
        ]
