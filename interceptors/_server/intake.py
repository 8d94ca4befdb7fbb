"""What a server can tell about its calls as a whole."""

from __future__ import annotations

import weakref
from typing import Protocol

from .. import _wire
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
