"""Outlier ejection, which the docs call shunning.

A replica that is clearly worse than its peers gets only a probe now and then, until it answers one well or
the others cannot do without it.
"""

from __future__ import annotations

import math

from .. import Random
from .evidence import CONVINCING
from .members import Members
from .replica import Replica

# Seconds between probes, doubling: a brief fault costs a second, and a recovery is found within ten.
_FIRST_PROBE, _RAREST_PROBE = 1.0, 10.0
_JITTER = 0.2  # either way, so that clients do not probe together
_WRITES_WAIT = 5.0  # seconds, at most, for which a probe that is due waits for a call that is safe to retry
_FORGIVEN = 30.0  # seconds in service after which probing starts afresh; one that flaps stays out longer

_STRAINED = 0.2  # the failure rate of replicas in service from which shunned ones may be needed
_OVERLOADED = 2  # times their latency at a shunning, from which the others are taken to be queueing
_NEEDED_FOR = 30.0  # seconds in which shunning then stops, or it would overload them over and over
_USELESS = 0.8  # the failure rate from which a replica relieves nobody, and is shunned even then
# Weights of the latest sample in moving averages. Three failures must not make the whole fleet look strained.
_FLEET_STEP, _REPLICA_STEP, _LATENCY_STEP = 0.05, 0.2, 0.1


class Ejector:
    def __init__(self, members: Members, random: Random) -> None:
        self._members = members
        self._random = random
        self._failure_rate = 0.0  # of the replicas in service
        self._overloaded_until = -math.inf

    def succeeded(self, replica: Replica, method: str, sent_at: float, latency: float) -> None:
        """A unary attempt's good end. This is the common case, so it is released under the same lock."""
        members = self._members
        with members.lock:
            replica.load.calls -= 1
            if replica.removed:
                return
            usual = replica.latency
            replica.latency = latency if usual is None else usual + _LATENCY_STEP * (latency - usual)
            evidence = members.evidence[method]
            evidence.fresh.append(latency)
            if len(evidence.fresh) >= evidence.batch:
                evidence.refresh()
                self._restore_if_needed(sent_at + latency)
            if self._failure_rate:
                self._update_rates(replica, failed=False)
            if latency > evidence.slow:
                self._note_slow(replica, method, sent_at, sent_at + latency)
            elif not replica.shunned:
                evidence.good(replica)
            elif sent_at > replica.shunned_at:  # a probe, and not a call that was already in flight
                self._restore(replica, sent_at)

    def answered(self, replica: Replica, method: str, sent_at: float) -> None:
        """An answer whose time says nothing, such as NOT_FOUND or a stream's first message."""
        with self._members.lock:
            if replica.removed:
                return
            self._update_rates(replica, failed=False)
            if not replica.shunned:
                self._members.evidence[method].good(replica)
            elif sent_at > replica.shunned_at:
                self._restore(replica, sent_at)

    def abandoned(self, replica: Replica, method: str, sent_at: float, now: float) -> None:
        """A unary attempt was cancelled, by its caller or for a hedge. Its time so far counts."""
        with self._members.lock:
            if not replica.removed and now - sent_at > self._members.evidence[method].slow:
                self._note_slow(replica, method, sent_at, now)

    def failed(self, replica: Replica, method: str, now: float, waited: float, *, blamed: bool) -> None:
        """A failure that is not `blamed` on the replica only keeps it from attracting calls.

        `waited` is how long a unary attempt had before it timed out, and infinite for any other failure.
        """
        with self._members.lock:
            replica.failures += 1
            replica.load.penalize(now)
            if replica.removed or not blamed:
                return
            self._update_rates(replica, failed=True)
            if replica.shunned:
                return
            self._restore_if_needed(now)
            evidence = self._members.evidence[method]
            if waited > evidence.enough:  # else the deadline was too short for any replica
                evidence.bad(replica, failed=True)
                if not self._is_needed(replica):
                    self._judge(replica, method, now, "failing")
                    if waited < math.inf:  # any answer, even to an earlier call, shows a queue and no hang
                        replica.shunned_at = -math.inf

    def others_answer(self, method: str, replica: Replica) -> bool:
        """Whether another replica in service has not failed its latest attempt of this method."""
        with self._members.lock:
            failing = self._members.evidence[method].failing
            return any(other is not replica and not failing(other) for other in self._members.serving)

    # The caller of these holds the lock.

    def probe(self, now: float, safe: bool) -> Replica | None:
        """A shunned replica whose probe is due, if this call suits it."""
        for replica in self._members.shunned:
            if now >= replica.probe_at + (0.0 if safe else min(_WRITES_WAIT, replica.probe_every)):
                replica.last_probe_due = replica.probe_at
                self._put_off_probe(replica, now)
                return replica
        return None

    def _put_off_probe(self, replica: Replica, now: float) -> None:
        replica.probe_every = min(_RAREST_PROBE, 2 * replica.probe_every or _FIRST_PROBE)
        replica.probe_at = now + replica.probe_every * (1 + _JITTER * (2 * self._random() - 1))
        self._members.sort()

    def _note_slow(self, replica: Replica, method: str, sent_at: float, now: float) -> None:
        members = self._members
        # Calls that were in flight together were held up by one pause or one heavy request, so count once.
        if not replica.shunned and sent_at > replica.slow_at:
            replica.slow_at = now
            replica.load.penalize(now)  # each call that it gets until the verdict adds to the callers' tail
            members.evidence[method].bad(replica, failed=False)
            if len(members.serving) - 1 >= len(members.shunned) + 1:  # at least half stay in service
                self._judge(replica, method, now, "slow")

    def _update_rates(self, replica: Replica, *, failed: bool) -> None:
        replica.failure_rate += _REPLICA_STEP * (failed - replica.failure_rate)
        if not replica.shunned:
            self._failure_rate += _FLEET_STEP * (failed - self._failure_rate)

    def _is_needed(self, replica: Replica) -> bool:
        """Those in service are failing too, and at least half as much."""
        return self._failure_rate > max(_STRAINED, replica.failure_rate / 2)

    def _restore_if_needed(self, now: float) -> None:
        for replica in self._members.shunned:
            method, slow = replica.baseline
            if self._members.evidence[method].slow > _OVERLOADED * slow:
                self._overloaded_until = now + _NEEDED_FOR
            elif not self._is_needed(replica):
                continue
            self._restore(replica, now)

    def _judge(self, replica: Replica, method: str, now: float, fault: str) -> None:
        members = self._members
        evidence = members.evidence[method]
        has_peers = replica in members.serving and len(members.serving) > 1
        if not has_peers or evidence.suspicion(replica) < CONVINCING:
            return
        if now < self._overloaded_until and replica.failure_rate < _USELESS:
            return
        if now - replica.restored_at > _FORGIVEN:
            # No retry hides the probe of a slow replica from its caller, so those start rarer.
            replica.probe_every = _FIRST_PROBE if fault == "slow" else 0.0
        replica.shunned, replica.shunned_at, replica.baseline = fault, now, (method, evidence.slow)
        self._put_off_probe(replica, now)
        replica.last_probe_due = replica.probe_at
        members.on_change(replica, fault)

    def _restore(self, replica: Replica, now: float) -> None:
        """It stays suspect until good answers have worked that off, since one probe proves little."""
        replica.shunned, replica.restored_at = None, now
        self._members.on_change(replica, "restored")
        self._members.sort()
