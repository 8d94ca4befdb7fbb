"""What a server can tell about its calls as a whole."""

from __future__ import annotations

import weakref
from time import monotonic
from typing import Protocol

from .. import _threads, _wire
from .._policies.gate import Gate
from .stream import Stream

MARK = (_wire.DRAINING, "1")


class OpenCall(Protocol):
    method: str
    started: float | None
    stream: Stream | None

    def caller_left(self) -> bool: ...


class Intake:
    """Numbers the calls of one server. gRPC hands them to its pool in this order."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner  # the same for all interceptors of one guard
        self.calls: set[OpenCall] = set()  # queued or running
        self.draining = False
        self.arrived = 0  # by all methods
        self.pooled = 0  # those that wait for the server's own pool
        self.warned_of_pool = False
        _ALL.add(self)


_ALL: weakref.WeakSet[Intake] = weakref.WeakSet()


def intakes_of(owner: object, interceptors: list[object]) -> list[Intake]:
    """Those of a guard on the server with these interceptors. If that cannot be told, on all its servers."""
    owned = [intake for intake in _ALL if intake.owner is owner]
    found = [getattr(interceptor, "_intake", None) for interceptor in interceptors]
    return [intake for intake in owned if any(intake is each for each in found)] or owned


class Pause:
    """Keeps a compartment shut, after a handler that burnt CPU, until the server has taken in its backlog.

    While handlers hold the interpreter or the event loop, new calls pile up inside gRPC, where no limit can
    see them, and come out stale. The server has caught up when a short sleep ends on time (no lag) and no
    call arrived during it.
    """

    TICK = 0.0003  # about what one call takes to come in; the server idles this long after each pause
    _LAG = 0.002
    _done = False

    def __init__(self, intake: Intake, gate: Gate, burnt: float) -> None:
        gate.pause()
        self._gate = gate
        self._intake = intake
        self._seen = intake.arrived
        self._ticked = monotonic()
        self._until = self._ticked + min(4 * burnt, 0.25)

    def caught_up(self) -> bool:
        """To be asked after each sleep of TICK, until it says yes and opens the compartment."""
        now, arrived = monotonic(), self._intake.arrived
        calm = arrived == self._seen and now - self._ticked < self.TICK + self._LAG
        self._seen, self._ticked = arrived, now
        self._done = calm or now >= self._until
        if self._done:
            self._gate.resume()
        return self._done

    def __del__(self) -> None:
        """A loop that closes drops its timers, and the guard may go on to serve on another."""
        if not self._done:
            _threads.later(0, self._gate.resume)
