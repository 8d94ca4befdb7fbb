"""What outgoing calls inherit from the code around them: a deadline, a priority, an inbound call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Protocol

from . import _wire
from ._checks import wrong


class Inbound(Protocol):
    """The server call on whose behalf code runs."""

    def caller_left(self) -> bool: ...

    def blame_downstream(self, refusal: str | None) -> None: ...


class Scope:
    """Never changed once current: a nested block makes a new one."""

    __slots__ = ("at", "inbound", "priority", "source")

    def __init__(self, at: float | None, source: str, priority: int | None, inbound: Inbound | None) -> None:
        self.at = at  # on the clock of time.monotonic
        self.source = source  # who set `at`: relative, absolute, server_policy or local
        self.priority = priority
        self.inbound = inbound


EMPTY = Scope(None, "none", None, None)
CURRENT: ContextVar[Scope] = ContextVar("interceptors.scope", default=EMPTY)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    outer = CURRENT.get()
    CURRENT.set(scope)
    try:
        yield
    finally:
        # An abandoned generator is closed in some other context, whose scope is not ours to change.
        if CURRENT.get() is scope:
            CURRENT.set(outer)


@contextmanager
def priority(level: Literal["critical", "high", "normal", "low"]) -> Iterator[None]:
    """Gives guarded calls in the block this priority, all the way down the chain."""
    if level not in _wire.PRIORITIES:
        raise wrong("priority", level, f"one of {', '.join(_wire.PRIORITIES)}")
    outer = CURRENT.get()
    with entered(Scope(outer.at, outer.source, _wire.PRIORITIES.index(level), outer.inbound)):
        yield
