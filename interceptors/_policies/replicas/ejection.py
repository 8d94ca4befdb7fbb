"""Outlier ejection, which the docs call shunning.

A replica that is clearly worse than its peers gets only a probe now and then, until it answers one well or
the others cannot do without it.
"""

from __future__ import annotations

import math

from .. import Random
from .evidence import CONVINCING
from .members import Members
from .replica import READY, Replica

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

# With affinity, replicas get different work. A key's first slow answer may be a cache miss, and a heavy key
# is slow anywhere. So of a key's slow answers in a row, only this one tells against the replica.
_TELLING = 2
_MOST_SLOW_KEYS = 256  # that are remembered for each replica


def _count_slow(replica: Replica, key: int) -> int:
    keys = replica.slow_keys
    keys[key] = keys.pop(key, 0) + 1
    if len(keys) > _MOST_SLOW_KEYS:
        del keys[next(iter(keys))]
    return keys[key]


class Ejector:
    def __init__(self, members: Members, random: Random) -> None:
        self._members = members
        self._random = random
        self._failure_rate = 0.0  # of the replicas in service
        self._overloaded_until = -math.inf

    def succeeded(
        self, replica: Replica, method: str, sent_at: float, latency: float, key: int | None
    ) -> None:
        """A unary attempt's good end. This is the common case, so it is released under the same lock."""
        members = self._members
        with members.lock:
            replica.load.calls -= 1
            if key is not None:
                members.key_ended(key, False)
                if members.failing_keys:
                    members.failing_keys.pop(key, None)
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
                self._answered_slowly(replica, method, sent_at, sent_at + latency, key)
            elif replica.shunned or replica.slow_keys:
                self._answered_well(replica, method, sent_at, key)
            else:
                evidence.good(replica)

    def answered(
        self, replica: Replica, method: str, sent_at: float, key: int | None, took: float | None = None
    ) -> None:
        """A stream's first message, which `took` so long if that is known, or an answer such as NOT_FOUND."""
        with self._members.lock:
            if key is not None:
                self._members.failing_keys.pop(key, None)
            if replica.removed:
                return
            self._update_rates(replica, failed=False)
            evidence = self._members.evidence[method]
            evidence.first_messages.heard(replica)
            if took is not None:
                evidence.fresh.append(took)
                if len(evidence.fresh) >= evidence.batch:
                    evidence.refresh()
                    self._restore_if_needed(sent_at + took)
                if evidence.first_messages.is_late(replica, took):
                    self._answered_slowly(replica, method, sent_at, sent_at + took, key)
                    return
            self._answered_well(replica, method, sent_at, key)

    def abandoned(
        self, replica: Replica, method: str, sent_at: float, now: float, key: int | None, stream: bool
    ) -> None:
        """An attempt was cancelled unanswered, by its caller or for a hedge. Its time so far counts."""
        with self._members.lock:
            if replica.removed:
                return
            evidence, waited = self._members.evidence[method], now - sent_at
            if stream:
                firsts = evidence.first_messages
                slow = waited > firsts.overdue and firsts.is_late(replica, waited)
            else:
                slow = waited > evidence.slow
            if slow and (key is None or _count_slow(replica, key) == _TELLING):
                self._note_slow(replica, method, sent_at, now)

    def cut_with_others(self, replica: Replica, sent_at: float, now: float) -> bool:
        """An open stream has failed. Those that were open together are ended by one event, so count once."""
        with self._members.lock:
            before, replica.cut_at = replica.cut_at, now
            return sent_at < before

    def failed(
        self, replica: Replica, method: str, sent_at: float, now: float, *, timed_out: bool, blamed: bool
    ) -> None:
        """A failure that is not `blamed` on the replica only keeps it from attracting calls.

        `timed_out` is for a unary attempt that reached its deadline.
        """
        with self._members.lock:
            replica.failures += 1
            if replica.removed:
                return
            self._members.ask([replica], now)
            if sent_at < replica.connected_at:  # its connection is lost, and the next may be to a new process
                replica.cold |= replica.link != READY
                return
            replica.load.penalize(now)
            if not blamed:
                return
            self._update_rates(replica, failed=True)
            if replica.shunned:
                return
            self._restore_if_needed(now)
            evidence = self._members.evidence[method]
            if not timed_out or now - sent_at > evidence.enough:  # else no replica had time to answer
                evidence.bad(replica, failed=True)
                if not self._is_needed(replica):
                    self._judge(replica, method, now, "failing")
                    if timed_out:  # any answer, even to an earlier call, shows a queue and no hang
                        replica.shunned_at = -math.inf

    def others_answer(self, method: str, replica: Replica) -> bool:
        """Whether another replica in service has not failed its latest attempt of this method."""
        with self._members.lock:
            failing = self._members.evidence[method].failing
            return any(other is not replica and not failing(other) for other in self._members.serving)

    # The caller of these holds the lock.

    def probe(self, among: list[Replica], now: float, safe: bool) -> Replica | None:
        """One of these, which are out of service, if its probe is due and this call suits it."""
        for replica in among:
            harmless = safe or not replica.shunned  # one that drains still answers
            if now >= replica.probe_at + (0.0 if harmless else min(_WRITES_WAIT, replica.probe_every)):
                replica.last_probe_due = replica.probe_at
                self._put_off_probe(replica, now)
                # A call may meet a draining process just as it stops. One that answers hellos is asked so.
                if replica.draining_since is None or replica.process is None:
                    return replica
        return None

    def _put_off_probe(self, replica: Replica, now: float) -> None:
        replica.probe_every = min(_RAREST_PROBE, 2 * replica.probe_every or _FIRST_PROBE)
        replica.probe_at = now + replica.probe_every * (1 + _JITTER * (2 * self._random() - 1))
        self._members.sort()

    def _answered_well(self, replica: Replica, method: str, sent_at: float, key: int | None) -> None:
        if key is not None:
            replica.slow_keys.pop(key, None)
        if not replica.shunned:
            self._members.evidence[method].good(replica)
        elif sent_at > replica.shunned_at:  # a probe, and not a call that was already in flight
            self._restore(replica, sent_at)

    def _answered_slowly(
        self, replica: Replica, method: str, sent_at: float, now: float, key: int | None
    ) -> None:
        in_a_row = _TELLING if key is None else _count_slow(replica, key)
        if in_a_row == _TELLING:
            self._note_slow(replica, method, sent_at, now)
        elif in_a_row < _TELLING and replica.shunned and sent_at > replica.shunned_at:
            self._restore(replica, sent_at)  # or its cache, which gets no calls, would stay cold for good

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
            if fault == "slow" and evidence.first_messages.overdue < math.inf:
                replica.probe_every = _RAREST_PROBE  # streams are few, so each slow one weighs more
        replica.shunned, replica.shunned_at, replica.baseline = fault, now, (method, evidence.slow)
        self._put_off_probe(replica, now)
        replica.last_probe_due = replica.probe_at
        members.on_change(replica, fault)

    def _restore(self, replica: Replica, now: float) -> None:
        """It stays suspect until good answers have worked that off, since one probe proves little."""
        replica.shunned, replica.restored_at = None, now
        self._members.on_change(replica, "restored")
        self._members.sort()
