"""Moves the streams that have a `Resume` off a replica that is leaving, before it cuts them.

An open stream hears nothing of a drain. The signs are the drain mark on another call's answer, and the GOAWAY
with which a server begins its grace, which leaves the connection no longer ready. A stream moves only while
some replica is in service, since it may otherwise still finish where it is. It makes one trial;
if that fails it stays, and is resumed like any other should the drain cut it.
"""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Self

from ... import _threads
from ..._config.table import Resolved
from ..._plans.plans import Plan, States
from ..._policies.replicas.replica import READY, Replica
from ..attempt import Attempt, Stage
from ..replicas.pool import Pool

_LOOK_EVERY = 0.1  # seconds
_SPREAD = 0.3  # seconds over which a replica's streams leave it


class _Connection:
    """The streams on one connection to a replica, which share one timer."""

    def __init__(self, replica: Replica, pool: Pool, soon: Callable[[_threads.Job], None]) -> None:
        self.key = replica, replica.connected_at
        self.soon = soon
        self.attempts: set[Attempt] = set()
        self.moves_end_at = 0.0
        self._pool = pool
        self._is_closing = False

    def should_be_left(self, now: float) -> bool:
        (replica, connected_at), members = self.key, self._pool.members
        with contextlib.suppress(ValueError):  # the channel has closed
            self._is_closing |= replica.connected_at != connected_at or replica.ask_link() != READY
            if self._is_closing or replica.draining_since is not None:
                members.links(now)
                return bool(members.serving)
        return False


class MoveStage(Stage):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: dict[tuple[Replica, float], _Connection] = {}

    @classmethod
    def of(cls, plan: Plan, resolved: Resolved, states: States) -> Self | None:
        return cls() if resolved.values["resume"] is not None and plan.enforce else None

    def admit(self, attempt: Attempt, now: float) -> None:
        call: Any = attempt.call
        if (replica := attempt.replica) is None or call.resumer is None:
            return
        made = _Connection(replica, call.method.pool, call.resumer.soon)
        with self._lock:
            connection = attempt.permits[self] = self._connections.setdefault(made.key, made)
            connection.attempts.add(attempt)
        if connection is made:
            self._look_later(made)

    def answered(self, attempt: Attempt, permit: _Connection) -> None:
        """A trial gets here by ending well with no message."""
        call: Any = attempt.call
        call.end_trial(attempt)

    def settle(self, attempt: Attempt, permit: _Connection) -> None:
        if attempt.replaces is not None:
            call: Any = attempt.call
            attempt.replaces = None
            call.resumer.release()
        with self._lock:
            permit.attempts.discard(attempt)
            if not permit.attempts:
                del self._connections[permit.key]

    def _look_later(self, connection: _Connection) -> None:
        _threads.later(_LOOK_EVERY, partial(connection.soon, partial(self._look, connection)))

    def _look(self, connection: _Connection) -> None:
        if not connection.attempts:
            return
        self._look_later(connection)
        now = monotonic()
        if now >= connection.moves_end_at and connection.should_be_left(now):
            connection.moves_end_at = now + _SPREAD
            with self._lock:
                attempts: list[Any] = list(connection.attempts)
            for attempt in attempts:
                resumer = attempt.call.resumer
                _threads.later(
                    _SPREAD * random.random(), partial(resumer.soon, partial(resumer.move, attempt))
                )
