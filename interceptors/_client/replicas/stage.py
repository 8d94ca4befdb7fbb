"""Gives each attempt of one method a replica, and judges what its ending says about that replica."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import _wire
from ..._policies.replicas.ranking import key_of
from ..._policies.replicas.replica import Replica
from ..._private import grpcio
from ..._refusals import Failure, Refused
from ..attempt import REQUEST_STREAM, RESPONSE_STREAM, Attempt, Stage
from .pool import Pool

_FAULTS = (
    "UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN", "DATA_LOSS", "RESOURCE_EXHAUSTED",
    "UNIMPLEMENTED",
)  # fmt: skip
# Seconds between looks for the drain mark in one replica's good unary answers. Fetching trailers costs CPU,
# but a drain's notice is in effect shorter by this much, whatever the size of the fleet.
_LISTEN_EVERY = 0.05
_FIRST_CHECK = 0.5  # seconds until a call that waits for a connection checks on its own caller; it doubles
# A channel's connections open one by one, and a key must not go to whichever is first. So for this many
# seconds a call waits for its key's own, looking this often, for up to this share of the time that it has.
_CONNECTING, _CHECK_CONNECTING, _WAITS_SHARE = 0.5, 0.005, 0.1


class ReplicaStage(Stage):
    """A stage that belongs to a channel, and not to a plan. It acts even under `enforce=False`.

    Its permit is the hash of the call's affinity key, or None.
    """

    retry_codes: frozenset[str] = frozenset()  # of the method's `retryPolicy` in the channel's service config

    def __init__(self, pool: Pool, make: Callable[[Any], Any]) -> None:
        """`make` gives the method's multicallable on a replica's channel."""
        self._pool = pool
        self._members, self._picker, self._ejector = pool.members, pool.picker, pool.ejector
        self._affinity = pool.picker.affinity
        self._make = make
        self._made: dict[Replica, Any] = {}
        self.target = pool.target.name if pool.target.fixed else pool.target.authority

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        """Once the channel is closed, an attempt goes on with no replica, to meet grpcio's own error."""
        call = attempt.call
        key = None if (name := call.plan.affinity) is None else key_of(call.metadata, name)
        if call.shape or call.tried or (replica := self._picker.pick_usual(now, key)) is None:
            return self._admit_any(attempt, key, now)
        attempt.permits[self], attempt.replica = key, replica
        if now >= replica.listen_at:
            replica.listen_at, attempt.wants_trailers = now + _LISTEN_EVERY, True
        attempt.via = self._made.get(replica) or self._first_use(replica)
        return None

    def _admit_any(self, attempt: Attempt, key: int | None, now: float) -> Refused | float | None:
        call, pool = attempt.call, self._pool
        plan, shape = call.plan, call.shape
        stream = shape > 0
        if key is not None and not pool.has_keys:
            pool.expect_keys()
        if not pool.started:  # as it also is after a fork
            pool.start()
        replica = firsts = None
        if key is not None and now < self._affinity.connected_by and self._waits(attempt, key, now):
            if self._members.serving:  # else it waits, or fails, as any call does with no connection
                return _CHECK_CONNECTING
        else:
            if shape == RESPONSE_STREAM:
                with self._members.lock:
                    firsts = self._members.evidence[plan.name].first_messages
            safe = plan.retries_outages and shape != REQUEST_STREAM
            replica = self._picker.pick(now, call.tried, stream, safe, call.same_replica, key, firsts)
        if replica is None and not call.wait_for_ready:
            if pool.problem and not self._members.replicas:
                return Refused(
                    _wire.NO_REPLICA, f"found no addresses for {pool.target.name} ({pool.problem})"
                )
            replica, key = self._picker.pick_failed(stream), None
        if replica is None:
            if pool.closed:
                return None
            pool.wake_when_connected(attempt)
            return max(_FIRST_CHECK, now - attempt.began)
        attempt.permits[self], attempt.replica = key, replica
        if stream or now >= replica.listen_at or replica.draining_since is not None:
            replica.listen_at, attempt.wants_trailers = now + _LISTEN_EVERY, True
        attempt.via = self._made.get(replica) or self._first_use(replica)
        return None

    def _waits(self, attempt: Attempt, key: int, now: float) -> bool:
        """Whether the call waits for its key's replica to connect."""
        members, affinity, at = self._members, self._affinity, attempt.call.at
        with members.lock:
            connecting = self._pool.has_own_subset or affinity.is_connecting(key, now)
            if not (members.serving or members.probed):
                return True
            affinity.connected_by = min(affinity.connected_by, now + _CONNECTING)
        has_time = at is None or now + _CHECK_CONNECTING - attempt.began < _WAITS_SHARE * (at - attempt.began)
        return connecting and has_time and not attempt.call.tried and bool(members.serving)

    def _first_use(self, replica: Replica) -> Any:
        try:
            made = self._make(replica.channel)
        except ValueError:
            if self._pool.closed:  # it has closed in the meantime
                return None
            raise
        self._made = {each: kept for each, kept in self._made.items() if not each.removed} | {replica: made}
        return made

    def answered(self, attempt: Attempt, permit: int | None) -> None:
        assert attempt.replica is not None
        method = attempt.call.plan.name
        self._ejector.answered(attempt.replica, method, attempt.sent_at, permit, attempt.first_message_after)

    def settle(self, attempt: Attempt, permit: int | None) -> None:
        replica, call = attempt.replica, attempt.call
        assert replica is not None
        if attempt.draining or (replica.draining_since is not None and _has_no_mark(attempt)):
            self._members.marked(replica, attempt.sent_at, call.clock(), draining=attempt.draining)
        if attempt.latency is not None and not call.shape:
            self._ejector.succeeded(replica, call.plan.name, attempt.sent_at, attempt.latency, permit)
            return
        stream = call.shape > 0
        self._picker.release(replica, stream, permit, sent=attempt.number > 0)
        if call.shape == RESPONSE_STREAM and attempt.latency is None:  # however it ended, it waits no more
            with self._members.lock:
                self._members.evidence[call.plan.name].first_messages.heard(replica)
        if attempt.code == "DEADLINE_EXCEEDED" or (
            attempt.number and not attempt.code and not attempt.latency
        ):
            self._pool.unanswered(replica)
        if attempt.code is None:
            if not attempt.number:
                attempt.replica = attempt.via = None
            elif attempt.latency is None and call.shape != REQUEST_STREAM:
                self._ejector.abandoned(
                    replica, call.plan.name, attempt.sent_at, call.clock(), permit, stream
                )
        elif attempt.failure is not None and not attempt.draining:
            self._failed(attempt, replica, attempt.failure, permit)

    def _failed(self, attempt: Attempt, replica: Replica, failure: Failure, key: int | None) -> None:
        """Only a fault that is the replica's own counts against it."""
        call, ejector, sent_at = attempt.call, self._ejector, attempt.sent_at
        was_open, timed_out = attempt.latency is not None, failure.code == "DEADLINE_EXCEEDED"
        if failure.refused == _wire.RATE_LIMITED or failure.code == "CANCELLED" or (timed_out and was_open):
            return
        if grpcio.is_callers_fault(attempt.error) or failure.trailers.get(_wire.IDLE) == "client":
            return
        method, now = call.plan.name, call.clock()
        if failure.code not in _FAULTS:
            if not was_open:
                ejector.answered(replica, method, sent_at, key)
            return
        further_down = not failure.refused and bool(failure.downstream or failure.pushback == _wire.NEVER)
        blamed = not further_down and not (was_open and ejector.cut_with_others(replica, sent_at, now))
        ejector.failed(replica, method, sent_at, now, timed_out=timed_out and not call.shape, blamed=blamed)
        if key is not None and blamed and replica.serving:
            with self._members.lock:
                self._affinity.failed(key)

    def goes_elsewhere(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether the call has yet to try a replica, and this failure is a reason to do so at once.

        Either it was refused for overload, or gRPC could only retry it on a replica that fails alone. gRPC
        may have used all of `maxAttempts` there, so a `retryPolicy` alone does not make another one safe.
        """
        if failure.may_have_run and not attempt.call.plan.retries_outages:
            return False
        tried = attempt.call.tried
        return (
            failure.refused in _wire.OVERLOADS
            or (failure.code in self.retry_codes and self.others_answer(attempt))
        ) and any(each not in tried for each in self._members.serving)

    def others_answer(self, attempt: Attempt) -> bool:
        return attempt.replica is not None and self._ejector.others_answer(
            attempt.call.plan.name, attempt.replica
        )


def _has_no_mark(attempt: Attempt) -> bool:
    """Whether a handler's own answer was seen to lack the drain mark. An outage may come from elsewhere."""
    if attempt.code == "OK":
        return attempt.wants_trailers
    return attempt.failure is not None and attempt.code not in (*_FAULTS, "CANCELLED")
