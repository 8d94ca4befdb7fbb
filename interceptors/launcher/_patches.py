"""Replaces the functions that make grpcio's servers and channels with ones that add a guard."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc import aio

from .._guards import ClientGuard
from ._channels import AioChannel, Channel, without_our_guard
from ._registry import Registry
from ._settings import Settings

_EXPORTERS = ("opentelemetry.exporter.", "opencensus.", "ddtrace.", "newrelic.", "skywalking.")
_PACKAGE = __name__.partition(".")[0]  # another name, if the program has an `interceptors` of its own
_GUARD_MODULES = (f"{_PACKAGE}._sync.", f"{_PACKAGE}._aio.")
_OUR_MAKERS = {  # of a guard's channels to its replicas, the status listener and the status command's channel
    (f"{_PACKAGE}._sync.spread", "dial"),
    (f"{_PACKAGE}._aio.spread", "dial"),
    (f"{_PACKAGE}.launcher._listener", "open"),
    (f"{_PACKAGE}._cli.status", "_channel"),
}


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` is given the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replaced(*arguments: Any, **named: Any) -> Any:
        return replacement(original, *arguments, **named)

    # Guards take a function with `__wrapped__` for a sign of OpenTelemetry's instrumentation.
    vars(replaced)["__signature__"] = inspect.signature(original)
    if not hasattr(original, "__wrapped__"):
        del replaced.__wrapped__
    setattr(owner, name, replaced)


def _stack() -> Iterator[tuple[str, str]]:
    """The module and name of each function that is running on this thread."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _made_by_us() -> bool:
    """Any number of other tools' wrappers may stand between our function and the launcher's."""
    return not _OUR_MAKERS.isdisjoint(_stack())


def _has_guard(interceptors: Any) -> bool:
    return any(type(each).__module__.startswith(_GUARD_MODULES) for each in interceptors or ())


def _interceptors(arguments: tuple[Any, ...], named: dict[str, Any], position: int) -> list[Any]:
    return list((arguments[position] if len(arguments) > position else named.get("interceptors")) or ())


def _with_interceptors(
    arguments: tuple[Any, ...], named: dict[str, Any], position: int, interceptors: list[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if len(arguments) > position:
        return (*arguments[:position], interceptors, *arguments[position + 1 :]), named
    return arguments, {**named, "interceptors": interceptors}


def apply(settings: Settings, registry: Registry, on_server: Callable[[], None]) -> None:
    def server(is_aio: bool, make: Any, /, *arguments: Any, **named: Any) -> Any:
        if _made_by_us():
            return make(*arguments, **named)
        if not _has_guard(interceptors := _interceptors(arguments, named, 2)):
            guard = registry.server()
            interceptors.insert(0, guard.aio_interceptor() if is_aio else guard.interceptor())
        arguments, named = _with_interceptors(arguments, named, 2, interceptors)
        made = make(*arguments, **named)
        on_server()
        return made

    def channel(position: int | None, make: Any, /, *arguments: Any, **named: Any) -> Any:
        """`position` is that of an aio channel's interceptors."""
        own = [] if position is None else _interceptors(arguments, named, position)
        if position is not None and own:  # they may have been an iterator
            arguments, named = _with_interceptors(arguments, named, position, own)
        plain = make(*arguments, **named)
        target = arguments[0] if arguments else named["target"]
        target = target.decode(errors="replace") if isinstance(target, bytes) else str(target)
        exporting = any(module.startswith(_EXPORTERS) for module, _ in _stack())
        if exporting or _made_by_us() or _has_guard(own) or not settings.covers(target):
            return plain
        guarded = intercept(registry.client(target), plain)
        return Channel(plain, guarded) if position is None else AioChannel(plain, guarded)

    def intercept_channel(original: Any, /, channel: Any, *interceptors: Any) -> Any:
        return original(without_our_guard(channel) if _has_guard(interceptors) else channel, *interceptors)

    def own_intercept(original: Any, /, self: ClientGuard, channel: Any) -> Any:
        return original(self, without_our_guard(channel))

    intercept: Any = ClientGuard.intercept
    _replace(grpc, "server", functools.partial(server, False))
    _replace(aio, "server", functools.partial(server, True))
    _replace(grpc, "insecure_channel", functools.partial(channel, None))
    _replace(grpc, "secure_channel", functools.partial(channel, None))
    _replace(aio, "insecure_channel", functools.partial(channel, 3))
    _replace(aio, "secure_channel", functools.partial(channel, 4))
    _replace(grpc, "intercept_channel", intercept_channel)
    _replace(ClientGuard, "intercept", own_intercept)
