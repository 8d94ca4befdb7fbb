"""The Deduplicator and its two interceptors."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from .. import _checks as checks
from .. import _wire
from .._config import protos
from .._private import grpcio
from .._server.call import MADE, ServerCall
from .._server.handlers import behavior_of, with_behavior
from ._adapters import on_loop, on_thread
from ._answer import Seen
from ._call import KeyedCall, Settings
from ._claims import ClaimQueue
from ._leases import UnsureClaims
from ._memory import MemoryStore
from ._shield import shielding
from ._store import Store

_NAME = re.compile(r"[A-Za-z_][\w.-]*(/[A-Za-z_][\w.-]*)?", re.ASCII)


class Deduplicator:
    """Runs the unary `methods` once for each `idempotency-key`, and replays the outcome for `ttl` seconds.

    `scope(context)` gives the caller's identity, so that no caller gets another's answer. Register the
    interceptor after authentication. A process that is silent for `lease` seconds is taken to be dead.
    """

    def __init__(
        self,
        methods: Iterable[str],
        store: Store | None = None,
        *,
        scope: Callable[[Any], object],
        ttl: checks.Duration = 86_400.0,
        lease: checks.Duration = 60.0,
        require_key: bool = False,
    ) -> None:
        listed = isinstance(methods, Iterable) and not isinstance(methods, str | bytes)
        self._methods = frozenset(map(_checked_name, methods if listed else ()))
        if not self._methods:
            raise checks.wrong("Deduplicator.methods", methods, 'a list such as ["pkg.Service/Method"]')
        if store is not None and not isinstance(store, Store):
            raise checks.wrong("Deduplicator.store", store, "MemoryStore(), RedisStore(...) or SqlStore(...)")
        if not callable(scope):
            allowed = "a function from the servicer context to the caller's identity"
            raise checks.wrong("Deduplicator.scope", scope, allowed)
        store = store or MemoryStore()
        self._settings = Settings(
            store,
            scope,
            checks.seconds("Deduplicator.ttl", ttl),
            checks.seconds("Deduplicator.lease", lease),
            checks.flag("Deduplicator.require_key", require_key),
            UnsureClaims(store),
            ClaimQueue(),
            log_owner=object(),
        )

    def interceptor(self) -> grpc.ServerInterceptor:
        return _Interceptor(self)

    def aio_interceptor(self) -> grpc.aio.ServerInterceptor:
        return _AioInterceptor(self)

    def _wrap(
        self, handler: Any, details: Any, task: asyncio.Task[Any] | None, seen: Seen, later: list[ServerCall]
    ) -> Any:
        """`later` has the calls of the guards that come after the deduplicator."""
        if handler is None:
            return None
        name, streams = details.method[1:], handler.request_streaming or handler.response_streaming
        if name not in self._methods and (streams or name.partition("/")[0] not in self._methods):
            return handler
        keys = {value for key, value in details.invocation_metadata or () if key == _wire.IDEMPOTENCY_KEY}
        if not keys and not self._settings.require_key:
            return handler
        call = KeyedCall(self._settings, details.method, keys, handler, task, seen)
        behavior = behavior_of(handler)
        guard = None if streams else _guard_of(behavior)
        call.inner_guards = [each for each in later if each is not guard and not streams]
        for each in call.inner_guards:
            each.behavior = shielding(each.behavior)
        call.behavior = behavior if guard is None else guard.behavior
        if task is not None and (streams or inspect.iscoroutinefunction(call.behavior)):
            wrapper = on_loop(call)
        else:
            wrapper = on_thread(call, aio=task is not None)
        if guard is not None:
            guard.behavior, wrapper = wrapper, behavior
        elif not streams:
            grpcio.direct(wrapper, behavior, None)
        return with_behavior(handler, wrapper)._replace(
            request_deserializer=call.deserialize, response_serializer=call.answer.serialize
        )


@contextmanager
def _later_guards() -> Iterator[list[ServerCall]]:
    outer = MADE.get()  # another Deduplicator's
    MADE.set(calls := list[ServerCall]())
    try:
        yield calls
    finally:
        MADE.set(outer)
        if outer is not None:
            outer += calls


def _guard_of(behavior: Any) -> ServerCall | None:
    """The call of a ServerGuard that comes next in the list.

    The deduplicator moves inside that guard, so that both orders do the same: the guard's refusal or timeout
    is not stored as the handler's outcome, and the guard limits and reports replays like any other call.
    """
    call = getattr(getattr(behavior, "__self__", behavior), "call", None)
    return call if isinstance(call, ServerCall) else None


def _checked_name(written: object) -> str:
    """A misspelt method would go unprotected, so a name is checked against its proto if that is loaded."""
    setting = "each of Deduplicator.methods"
    name = written.removeprefix("/") if isinstance(written, str) else ""
    if not _NAME.fullmatch(name):
        raise checks.wrong(setting, written, '"pkg.Service" or "pkg.Service/Method"')
    service, _, method = name.partition("/")
    if (known := protos.find_service(service)) is None:
        return name
    unary = [each.name for each in known.methods if protos.is_unary(each)]
    if method and method not in unary:
        raise checks.wrong(setting, written, f"a unary method; {service} has {', '.join(unary) or 'none'}")
    return name


class _Interceptor(grpc.ServerInterceptor):
    def __init__(self, deduplicator: Deduplicator) -> None:
        self._deduplicator = deduplicator
        self._seen = Seen()

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        with _later_guards() as later:
            handler = continuation(handler_call_details)
        return self._deduplicator._wrap(handler, handler_call_details, None, self._seen, later)


class _AioInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, deduplicator: Deduplicator) -> None:
        self._deduplicator = deduplicator
        self._seen = Seen()

    async def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        with _later_guards() as later:
            handler = await continuation(handler_call_details)
        return self._deduplicator._wrap(
            handler, handler_call_details, asyncio.current_task(), self._seen, later
        )
