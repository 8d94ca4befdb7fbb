"""Frees a keyed handler from its caller's deadline and cancellation.

The handler runs once. If its outgoing calls failed because the caller had left, it would stop between its
steps, and no repeat could finish them.

For those calls, the server policy's own timeout counts from the handler's start.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from .._scope import CURRENT, ENDED, Inbound, entered
from .._server.call import ServerCall


class _Shield:
    """Stands in for the guard's call, which may finish while the handler goes on."""

    finished = False

    def __init__(self, inbound: Inbound | None) -> None:
        self._inbound = inbound

    def caller_left(self) -> bool:
        return False

    def blame_downstream(self, refusal: str | None) -> None:
        if self._inbound is not None:
            self._inbound.blame_downstream(refusal)


@contextmanager
def shielded() -> Iterator[None]:
    """The priority stays, as do the deadlines that the server chose: its policy's and its own blocks'."""
    outer = CURRENT.get()
    if not isinstance(call := outer.owner, ServerCall):
        yield
        return
    shield, own = _Shield(outer.inbound), outer.afterwards or ENDED
    at, source = own.at, own.source
    if (
        call.plan.enforce
        and (cap := call.plan.timeout) is not None
        and (at is None or monotonic() + cap < at)
    ):
        at, source = monotonic() + cap, "server_policy"
    try:
        with entered(outer.replace(at=at, source=source, inbound=outer.inbound and shield, owner=shield)):
            yield
    finally:
        shield.finished = True


def shielding(behavior: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def plain(request: Any, context: Any) -> Any:
        with shielded():
            return behavior(request, context)

    async def awaited(request: Any, context: Any) -> Any:
        with shielded():
            return await behavior(request, context)

    return awaited if inspect.iscoroutinefunction(behavior) else plain
