"""The timetable of a server's drain, and what it does to the open calls. An adapter sleeps between steps.

It takes no lock and every step may be repeated, since a signal handler can begin a second drain in the middle
of the first, on the same thread.
"""

from __future__ import annotations

import logging
import math
import weakref
from time import monotonic
from typing import Any

import grpc

from .. import _checks as checks
from .. import _log as log
from .._private import grpcio
from .intake import MARK, Intake, OpenCall, intakes_of
from .stream import Stream

HEALTH_WATCH = "/grpc.health.v1.Health/Watch"
NOTICE, GRACE = 5.0, 20.0  # the defaults, in seconds
TICK = 0.02
STOP_PATIENCE = 1.0  # for grpcio to finish once it has been told to cancel everything

_FLUSH = 0.25  # for the statuses of streams that were cut to reach the network
_LINGER = 1.0  # for connections with no call to close. grpcio would wait 20 s or more for a silent peer
_DRAINS: weakref.WeakKeyDictionary[object, Drain] = weakref.WeakKeyDictionary()


class Drain:
    cut: int | None = None  # how many calls were cut; None until the drain is over
    task: Any = None  # runs the drain of an aio server

    def __init__(self, intakes: list[Intake]) -> None:
        self._intakes = intakes
        self._notice_ends = self._grace_ends = math.inf
        self._flushed_at: float | None = None
        self._streams_cut: set[Stream] = set()  # a set, since two threads may drain at once
        self._busy_at: float | None = None

    @classmethod
    def begin(
        cls, owner: object, server: object, notice: checks.Duration, grace: checks.Duration, health: object
    ) -> Drain:
        """Starts this server's drain. If one has begun already, each phase keeps its earlier end."""
        notice_ends = monotonic() + checks.seconds("drain: notice", notice, zero=True)
        grace_ends = notice_ends + checks.seconds("drain: grace", grace, zero=True)
        if health is not None and (
            isinstance(health, type) or not hasattr(health, "enter_graceful_shutdown")
        ):
            raise checks.wrong("drain: health", health, "the server's HealthServicer, or None")
        drain = _DRAINS.setdefault(server, cls(intakes_of(owner, grpcio.interceptors_of_server(server))))
        drain._notice_ends = min(drain._notice_ends, notice_ends)
        drain._grace_ends = min(drain._grace_ends, grace_ends)
        if drain.cut is None:
            for intake in drain._intakes:
                intake.draining = True
        return drain

    def in_notice(self) -> bool:
        return self.cut is None and monotonic() < self._notice_ends

    def native_grace(self) -> float:
        """For `server.stop`. It outlasts ours, so that streams get our status and not grpcio's."""
        return max(0.0, self._grace_ends - monotonic()) + _FLUSH + STOP_PATIENCE

    def in_grace(self, server: object, *, stopped: bool) -> bool:
        """Ends the streams that are due, and says whether to wait on. `stopped`: grpcio has finished."""
        calls, now = self._open_calls(), monotonic()
        if self.cut is not None:
            return False
        late = now >= self._grace_ends
        for call in calls:
            if late or call.method == HEALTH_WATCH:
                self._end_stream(call)
        if not late:
            # A handler may outlast its caller, and grpcio does not wait for that one.
            running = any(call.started is not None for call in _without_watches(calls))
            if running or self._busy_at is None or grpcio.has_open_rpcs(server):
                self._busy_at = now
            return running or (not stopped and now < self._busy_at + _LINGER)
        if self._flushed_at is None:
            self._flushed_at = monotonic() + (_FLUSH if self._streams_cut else 0)
        return not stopped and now < self._flushed_at

    def count(self, *, stopped: bool) -> int:
        """Settles how many calls are cut. The adapter then has grpcio cancel those that are left."""
        if self.cut is None:
            left = [] if stopped else _without_watches(self._open_calls())
            self.cut = cut = len(self._streams_cut) + sum(map(_is_awaited, left))
            for intake in self._intakes:  # a later server may be given the same interceptor
                intake.draining = False
            level = logging.WARNING if cut else logging.INFO
            log.sparingly(
                object(), level, "The server has drained. Calls cut at the end of its grace: %d", cut
            )
        return self.cut

    def _end_stream(self, call: OpenCall) -> None:
        if (stream := call.stream) is not None and _is_awaited(call):
            if call.method != HEALTH_WATCH:
                self._streams_cut.add(stream)
            details = f"{call.method} was ended because the server is shutting down"
            stream.cut(grpc.StatusCode.UNAVAILABLE, details, (MARK,))

    def _open_calls(self) -> list[OpenCall]:
        return [call for intake in self._intakes for call in intake.calls.copy()]


def _without_watches(calls: list[OpenCall]) -> list[OpenCall]:
    return [call for call in calls if call.method != HEALTH_WATCH]


def _is_awaited(call: OpenCall) -> bool:
    """Whether its caller is still there, and has no status."""
    stream = call.stream
    return not call.caller_left() if stream is None else stream.cut_with is None and stream.is_open()
