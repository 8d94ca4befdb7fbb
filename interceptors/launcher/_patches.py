"""Replaces the functions that make grpcio's servers and channels with ones that add a guard.

Other tools wrap the same functions, before or after us, so any number of their frames may be on the stack.
A program may also go round the functions, to grpcio's classes. A server is then guarded, a channel reported.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import grpc
from grpc import aio

from .. import _checks as checks
from .._aio import spread as aio_spread
from .._guards import ClientGuard
from .._private import classes, grpcio
from .._sync import spread as sync_spread
from . import _notices
from ._channels import AioChannel, Channel, without_our_guard
from ._drain import Drainer
from ._registry import Registry
from ._settings import Settings
from ._wrapping import replace

_EXPORTERS = (  # only modules that export: a tracer's others are on the stack of the program's own code
    "opentelemetry.exporter.",
    "opencensus.ext.ocagent.",
    "opencensus.ext.stackdriver.",
    "newrelic.core.agent_streaming",
    "skywalking.agent.protocol.",
)
_PACKAGE = __name__.partition(".")[0]  # another name, if the program has an `interceptors` of its own
_GUARD_MODULES = (f"{_PACKAGE}._sync.", f"{_PACKAGE}._aio.")
_OUR_MAKERS = {  # of a guard's channels to its replicas, and of the status listener
    (sync_spread.__name__, "dial"),
    (aio_spread.__name__, "dial"),
    (f"{_PACKAGE}.launcher._listener", "open"),
}
_CHANNEL_ARGUMENTS = ("target", "credentials", "options", "compression", "interceptors")


def _stack() -> Iterator[tuple[str, str]]:
    """The module and name of each function that is running on this thread."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _left_alone() -> bool:
    """Whether it is we or a telemetry exporter who make this server or channel."""
    prefixes = (*_EXPORTERS, f"{_PACKAGE}._cli.")
    return any(each in _OUR_MAKERS or each[0].startswith(prefixes) for each in _stack())


def _guards_among(interceptors: Any) -> list[Any]:
    return [each for each in interceptors or () if type(each).__module__.startswith(_GUARD_MODULES)]


def _text(target: object) -> str:
    return target.decode(errors="replace") if isinstance(target, bytes) else str(target)


def guard_servers(registry: Registry, on_server: Callable[[], None], drainer: Drainer | None) -> None:
    def make(is_aio: bool, position: int, original: Any, /, *arguments: Any, **named: Any) -> Any:
        if _left_alone():
            return original(*arguments, **named)
        positional = len(arguments) > position
        interceptors = list((arguments[position] if positional else named.get("interceptors")) or ())
        if not _guards_among(interceptors):
            guard = registry.server()
            interceptors.insert(0, guard.aio_interceptor() if is_aio else guard.interceptor())
        if positional:
            arguments = (*arguments[:position], interceptors, *arguments[position + 1 :])
        else:
            named["interceptors"] = interceptors
        made = original(*arguments, **named)
        on_server()
        return made

    def start(original: Any, /, server: Any) -> Any:
        guards = _guards_among(grpcio.interceptors_of_server(server))
        if guards and drainer is not None:
            loop = asyncio.get_running_loop() if isinstance(server, aio.Server) else None
            drainer.started(server, guards[0]._plans, loop)
        return original(server)

    for is_aio, (module, kind) in enumerate(zip((grpc, aio), classes.servers(), strict=True)):
        if kind is None:
            replace(module, "server", functools.partial(make, bool(is_aio), 2))
        else:
            replace(kind, "__init__", functools.partial(make, bool(is_aio), 3))
            if drainer is not None:
                replace(kind, "start", start)


def guard_channels(settings: Settings, registry: Registry) -> None:
    intercept: Any = ClientGuard.intercept
    # Other tools wrap the channel that we return, so its replicas are dialled beneath those tools.
    makers = {
        module: SimpleNamespace(
            insecure_channel=module.insecure_channel, secure_channel=module.secure_channel
        )
        for module in (grpc, aio)
    }

    def make_channel(module: Any, secure: bool, original: Any, /, *arguments: Any, **named: Any) -> Any:
        if module is aio:  # its interceptors may be an iterator
            if len(arguments) > 3 + secure and arguments[-1] is not None:
                arguments = (*arguments[:-1], list(arguments[-1]))
            elif named.get("interceptors") is not None:
                named["interceptors"] = list(named["interceptors"])
        plain = original(*arguments, **named)
        names = [name for name in _CHANNEL_ARGUMENTS if secure or name != "credentials"]
        given = dict(zip(names, arguments, strict=False)) | named
        target = _text(given["target"])
        if _left_alone() or _guards_among(given.get("interceptors")) or not settings.covers(target):
            return plain
        guard = registry.client(target)
        wrapper = AioChannel if module is aio else Channel
        if settings.spreads(target) and (spread := open_replicas(module, guard, target, given)) is not None:
            return wrapper(plain, spread, spread=True)
        return wrapper(plain, intercept(guard, plain))

    def open_replicas(module: Any, guard: ClientGuard, target: str, given: dict[str, Any]) -> Any:
        names = _CHANNEL_ARGUMENTS[1:] if module is aio else _CHANNEL_ARGUMENTS[1:-1]
        spread: Any = aio_spread if module is aio else sync_spread
        arguments = guard._plans, guard._pools, target, *map(given.get, names), settings.connections
        try:
            return spread.open_channel(*arguments, makers=makers[module])
        except checks.PolicyError as error:
            _notices.once(f"a channel is guarded, but NOT spread over replicas: {error}")
            return None

    def construct(original: Any, /, self: Any, *arguments: Any, **named: Any) -> None:
        original(self, *arguments, **named)
        target = _text(arguments[0] if arguments else named.get("target"))
        if (__name__, "make_channel") not in _stack() and not _left_alone() and settings.covers(target):
            _notices.once(
                f"a channel to {registry.shown(target)} is NOT guarded: it was made with grpcio's class, "
                "or with a copy of its function that was taken before launcher.install()"
            )

    def intercept_channel(original: Any, /, channel: Any, *interceptors: Any) -> Any:
        return original(without_our_guard(channel) if _guards_among(interceptors) else channel, *interceptors)

    def own_intercept(original: Any, /, self: ClientGuard, channel: Any) -> Any:
        return original(self, without_our_guard(channel))

    for module in (grpc, aio):
        replace(module, "insecure_channel", functools.partial(make_channel, module, False))
        replace(module, "secure_channel", functools.partial(make_channel, module, True))
    for kind in classes.channels():
        replace(kind, "__init__", construct)
    replace(grpc, "intercept_channel", intercept_channel)
    replace(ClientGuard, "intercept", own_intercept)
