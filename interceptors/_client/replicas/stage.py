"""Gives each attempt of one method a replica, and judges what its ending says about that replica."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ... import _wire
from ..._policies.replicas.replica import Replica
from ..._private import grpcio
from ..._refusals import Failure, Refused
from ..attempt import REQUEST_STREAM, Attempt, Stage
from .pool import Pool

_FAULTS = (
    "UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN", "DATA_LOSS", "RESOURCE_EXHAUSTED",
    "UNIMPLEMENTED",
)  # fmt: skip
# Seconds between looks for the drain mark in one replica's good unary answers. Fetching trailers costs CPU.
LISTEN_EVERY = 0.05
_FIRST_CHECK = 0.5  # seconds until a call that waits for a connection checks on its own caller; it doubles


class ReplicaStage(Stage):
    """A stage that belongs to a channel, and not to a plan. It acts even under `enforce=False`."""

    def __init__(self, pool: Pool, make: Callable[[Any], Any]) -> None:
        """`make` gives the method's multicallable on a replica's channel."""
        self._pool = pool
        self._members, self._picker, self._ejector = pool.members, pool.picker, pool.ejector
        self._make = make
        self._made: dict[Replica, Any] = {}

    def admit(self, attempt: Attempt, now: float) -> Refused | float | None:
        """Once the channel is closed, an attempt goes on with no replica, to meet grpcio's own error."""
        call, pool = attempt.call, self._pool
        if not pool.started:
            pool.start()
        stream = call.shape > 0
        safe = call.plan.retries_outages and call.shape != REQUEST_STREAM
        replica = self._picker.pick(now, call.tried, stream, safe, call.same_replica)
        if replica is None and not call.wait_for_ready:
            if pool.problem and not self._members.replicas:
                return Refused(
                    _wire.NO_REPLICA, f"found no addresses for {pool.target.name} ({pool.problem})"
                )
            replica = self._picker.pick_failed(stream)
        if replica is None:
            if pool.closed:
                return None
            pool.wake_when_connected(attempt)
            return max(_FIRST_CHECK, now - attempt.began)
        attempt.permits[self] = attempt.replica = replica
        if stream or now >= replica.listen_at or replica.draining_since is not None:
            replica.listen_at, attempt.wants_trailers = now + LISTEN_EVERY, True
        attempt.via = self._made.get(replica) or self._first_use(replica)
        return None

    def _first_use(self, replica: Replica) -> Any:
        try:
            made = self._make(replica.channel)
        except ValueError:
            if self._pool.closed:  # it has closed in the meantime
                return None
            raise
        self._made = {each: kept for each, kept in self._made.items() if not each.removed} | {replica: made}
        return made

    def answered(self, attempt: Attempt, permit: Replica) -> None:
        self._ejector.answered(permit, attempt.call.plan.name, attempt.sent_at)

    def settle(self, attempt: Attempt, permit: Replica) -> None:
        ejector, call = self._ejector, attempt.call
        unmarked = permit.draining_since is not None and attempt.code == "OK" and attempt.wants_trailers
        if attempt.draining or unmarked:
            self._members.marked(permit, attempt.sent_at, call.clock(), draining=attempt.draining)
        if attempt.latency is not None and not call.shape:
            ejector.succeeded(permit, call.plan.name, attempt.sent_at, attempt.latency)
            return
        self._picker.release(permit, call.shape > 0, sent=attempt.number > 0)
        if attempt.code is None:
            if not attempt.number:
                attempt.replica = attempt.via = None
            elif not call.shape:
                ejector.abandoned(permit, call.plan.name, attempt.sent_at, call.clock())
        elif attempt.failure is not None and not attempt.draining:
            self._failed(attempt, permit, attempt.failure)

    def _failed(self, attempt: Attempt, replica: Replica, failure: Failure) -> None:
        """The table of endings in docs/replicas.md."""
        call = attempt.call
        ran_its_course = failure.code == "DEADLINE_EXCEEDED" and attempt.latency is not None
        if failure.refused == _wire.RATE_LIMITED or failure.code == "CANCELLED" or ran_its_course:
            return
        if grpcio.is_callers_fault(attempt.error) or failure.trailers.get(_wire.IDLE) == "client":
            return
        method, now = call.plan.name, call.clock()
        if failure.code in _FAULTS:
            further_down = not failure.refused and bool(failure.downstream or failure.pushback == _wire.NEVER)
            timed_out = failure.code == "DEADLINE_EXCEEDED" and not call.shape
            waited = now - attempt.sent_at if timed_out else math.inf
            self._ejector.failed(replica, method, now, waited, blamed=not further_down)
        elif attempt.latency is None:
            self._ejector.answered(replica, method, attempt.sent_at)

    def goes_elsewhere(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether one replica refused it for overload, and the call has yet to try another."""
        tried = attempt.call.tried
        return failure.refused in _wire.OVERLOADS and any(each not in tried for each in self._members.serving)

    def others_answer(self, attempt: Attempt) -> bool:
        return attempt.replica is not None and self._ejector.others_answer(
            attempt.call.plan.name, attempt.replica
        )
