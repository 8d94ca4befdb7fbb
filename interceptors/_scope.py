"""What outgoing calls inherit from the code around them: a deadline, a priority, a tenant, a request.

A task copies its creator's context, and may outlive the handler that started it. So a scope that comes from
an inbound call names its `owner`, and gives way to `afterwards` once that has finished. Read it with
`current`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Protocol

from . import _wire
from ._checks import wrong
from ._request import Request, Tenant


class Owner(Protocol):
    """A handler or an HTTP response, whose end is the end of what it passes on."""

    @property
    def finished(self) -> bool: ...


class Inbound(Protocol):
    """The server call on whose behalf code runs."""

    def caller_left(self) -> bool: ...

    def blame_downstream(self, refusal: str | None) -> None: ...


class Scope:
    """Never changed once current: a nested block makes a new one."""

    __slots__ = ("afterwards", "at", "inbound", "owner", "priority", "request", "source", "tenant")

    def __init__(
        self,
        at: float | None,
        source: str,
        priority: int | None,
        inbound: Inbound | None,
        owner: Owner | None = None,
        request: Request | None = None,
        tenant: Tenant | None = None,
    ) -> None:
        self.at = at  # on the clock of time.monotonic
        self.source = source  # who set `at`: relative, absolute, server_policy or local
        self.priority = priority
        self.inbound = inbound
        self.owner = owner
        self.request = request
        self.tenant = tenant
        self.afterwards: Scope | None = None  # what the user's own blocks have set, if anything

    def replace(self, **fields: object) -> Scope:
        new = Scope(self.at, self.source, self.priority, self.inbound, self.owner, self.request, self.tenant)
        new.afterwards = self.afterwards
        for name, value in fields.items():
            setattr(new, name, value)
        return new

    def now(self) -> Scope:
        """This scope, or what is left of it."""
        scope = self
        while (owner := scope.owner) is not None and owner.finished:
            scope = scope.afterwards or ENDED
        return scope

    def caller_left(self) -> bool:
        inbound = self.now().inbound
        return inbound is not None and inbound.caller_left()

    def changed(self, change: Callable[[Scope], Scope]) -> Scope:
        """What a nested block makes of this scope, both now and after its owner has finished."""
        new = change(self)
        return (
            new if self.owner is None else new.replace(afterwards=(self.afterwards or ENDED).changed(change))
        )

    def until(self, at: float, source: str) -> Scope:
        """With this deadline, unless it has an earlier one."""
        return self.changed(
            lambda each: each.replace(at=at, source=source) if each.at is None or at < each.at else each
        )

    def with_priority(self, priority: int) -> Scope:
        return self.changed(lambda each: each.replace(priority=priority))

    def pinned(self) -> Scope:
        """As it is now, whenever its owner finishes."""
        return self if self.owner is None else self.replace(owner=None, afterwards=None)


EMPTY = Scope(None, "none", None, None)
ENDED = Scope(None, "none", None, None)  # unlike EMPTY, its code may still hold a call's stale metadata
CURRENT: ContextVar[Scope] = ContextVar("interceptors.scope", default=EMPTY)


def current() -> Scope:
    return CURRENT.get().now()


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
    """Gives guarded calls in the block this priority. Servers heed a raised one only if they trust it."""
    if level not in _wire.PRIORITIES:
        raise wrong("priority", level, f"one of {', '.join(_wire.PRIORITIES)}")
    with entered(current().with_priority(_wire.PRIORITIES.index(level))):
        yield


@contextmanager
def tenant(name: str | bytes | None) -> Iterator[None]:
    """Makes guarded calls in the block this tenant's. Only a digest of the name leaves the process.

    None or an empty name means no tenant.
    """
    named = (
        Tenant.named(name if isinstance(name, bytes) else str(name)) if name not in (None, "", b"") else None
    )
    with entered(current().changed(lambda each: each.replace(tenant=named))):
        yield
