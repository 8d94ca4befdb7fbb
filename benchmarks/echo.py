"""Servers and clients of empty messages, set up as generated code would, for measuring CPU time.

Everything here runs in a `Host`. Contenders stay open side by side there and take turns.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from interceptors import ClientGuard, ClientPolicy, ServerGuard, ServerPolicy

from . import clients
from .host import on_loop
from .tables import HAND, PLAIN

DEFAULTS, AS_INTERCEPTOR = "default guards", "default guards, `interceptor()`"
AS_AIO_INTERCEPTORS = "default guards, `aio_interceptors()`"
SDK, EMPTY = "default guards, SDK on", "one empty interceptor"
TRACING, OFFICIAL = "default guards, tracing only", "official instrumentation"
WATCHED = "default guards, `idle_timeout`"
FLOOR = "the same metadata by hand"
UNARY, TIMED, DOWN, UP = "no deadline", "with a deadline", "response stream", "request stream"
MESSAGES = 150  # of a stream

_SERVICE, _TIMEOUT = "bench.Echo", 10.0
_MESSAGE = Empty()
_TRACE_PARENT = ("traceparent", f"00-{'5e' * 16}-{'7a' * 8}-01")
_servers: list[object] = []
_stubs: dict[tuple[str, int], _Stub] = {}


def _providers(contender: str) -> dict[str, Any]:
    """They record every span, and for `SDK` every metric too. They export nothing."""
    if contender not in (SDK, TRACING, OFFICIAL):
        return {}
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider

    meters = {"meter_provider": MeterProvider([InMemoryMetricReader()])} if contender == SDK else {}
    return {"tracer_provider": TracerProvider(), **meters}


def _official(factory: str) -> Any:
    """Interceptors of opentelemetry-instrumentation-grpc, which makes spans and no metrics."""
    package = importlib.import_module("opentelemetry.instrumentation.grpc")
    return getattr(package, factory)(**_providers(OFFICIAL))


def _settings(contender: str, policy: type[ClientPolicy | ServerPolicy], methods: int) -> dict[str, Any]:
    """With many methods, each has a key and a policy of its own."""
    policies = {f"{_SERVICE}/M{n}": policy(timeout=60 + n) for n in range(methods)} if methods > 1 else None
    if contender == WATCHED:
        policies = {"*": policy(idle_timeout=30)}
    return {"policies": policies, **_providers(contender)}


def _unary(request: Empty, context: Any) -> Empty:
    return _MESSAGE


def _down(request: Empty, context: Any) -> Iterator[Empty]:
    yield from itertools.repeat(_MESSAGE, MESSAGES)


def _up(requests: Iterator[Empty], context: Any) -> Empty:
    return [*requests][-1]


async def _aio_unary(request: Empty, context: Any) -> Empty:
    return _MESSAGE


async def _aio_down(request: Empty, context: Any) -> AsyncIterator[Empty]:
    for _ in range(MESSAGES):
        yield _MESSAGE


async def _aio_up(requests: AsyncIterator[Empty], context: Any) -> Empty:
    return [request async for request in requests][-1]


def _register(server: Any, methods: int, unary: Any, down: Any, up: Any) -> int:
    coding: Any = (Empty.FromString, Empty.SerializeToString)
    handlers = {f"M{n}": grpc.unary_unary_rpc_method_handler(unary, *coding) for n in range(methods)}
    handlers["Down"] = grpc.unary_stream_rpc_method_handler(down, *coding)
    handlers["Up"] = grpc.stream_unary_rpc_method_handler(up, *coding)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    server.add_registered_method_handlers(_SERVICE, handlers)
    _servers.append(server)
    return int(server.add_insecure_port(clients.address(0)))


def serve(kind: str, contender: str, methods: int = 1) -> int:
    interceptors: list[Any] = []
    if contender in (DEFAULTS, WATCHED, SDK, TRACING):
        guard = ServerGuard(**_settings(contender, ServerPolicy, methods))
        interceptors = [guard.interceptor() if kind == "sync" else guard.aio_interceptor()]
    elif contender == OFFICIAL:
        interceptors = [_official("server_interceptor" if kind == "sync" else "aio_server_interceptor")]
    elif contender == HAND:
        from . import hand

        interceptors = [hand.SyncServer(16) if kind == "sync" else hand.AioServer(16)]

    async def serve_aio() -> int:
        server = grpc.aio.server(interceptors=interceptors)
        port = _register(server, methods, _aio_unary, _aio_down, _aio_up)
        await server.start()
        return port

    if kind == "aio":
        return on_loop(serve_aio())
    server = grpc.server(ThreadPoolExecutor(4), interceptors=interceptors)
    port = _register(server, methods, _unary, _down, _up)
    server.start()
    return port


class _PassOn(grpc.UnaryUnaryClientInterceptor):
    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return continuation(client_call_details, request)


class _AioPassOn(grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await continuation(client_call_details, request)


def _channel(kind: str, contender: str, port: int, methods: int) -> Any:
    guard = ClientGuard(**_settings(contender, ClientPolicy, methods))
    if contender in (DEFAULTS, WATCHED, SDK, TRACING):
        channel: Any = _channel(kind, PLAIN, port, methods)
        return guard.intercept(channel)
    if contender not in (AS_INTERCEPTOR, AS_AIO_INTERCEPTORS, OFFICIAL, EMPTY):
        return (clients.sync_channel if kind == "sync" else clients.aio_channel)(
            PLAIN if contender == FLOOR else contender, port
        )
    if kind == "aio":
        interceptors: Any = [_AioPassOn()] if contender == EMPTY else guard.aio_interceptors()
        if contender == OFFICIAL:
            interceptors = _official("aio_client_interceptors")
        return grpc.aio.insecure_channel(clients.address(port), interceptors=interceptors)
    channel = grpc.insecure_channel(clients.address(port))
    if contender == OFFICIAL:
        grpcext = importlib.import_module("opentelemetry.instrumentation.grpc.grpcext")
        return grpcext.intercept_channel(channel, _official("client_interceptor"))
    return grpc.intercept_channel(channel, _PassOn() if contender == EMPTY else guard.interceptor())


class _Stub:
    def __init__(self, channel: Any, methods: int) -> None:
        def method(shape: Any, name: str) -> Any:
            coding = (Empty.SerializeToString, Empty.FromString)
            return shape(f"/{_SERVICE}/{name}", *coding, _registered_method=True)

        self.channel = channel
        self.unary = itertools.cycle([method(channel.unary_unary, f"M{n}") for n in range(methods)])
        self.down, self.up = method(channel.unary_stream, "Down"), method(channel.stream_unary, "Up")

    def turn(self, mode: str, count: int, options: Callable[[], dict[str, Any]]) -> None:
        if mode == DOWN:
            assert len([*self.down(_MESSAGE)]) == MESSAGES
        elif mode == UP:
            self.up(itertools.repeat(_MESSAGE, MESSAGES))
        else:
            for call in itertools.islice(self.unary, count):
                call(_MESSAGE, **options())

    async def aio_turn(self, mode: str, count: int, options: Callable[[], dict[str, Any]]) -> None:
        if mode == DOWN:
            assert len([message async for message in self.down(_MESSAGE)]) == MESSAGES
        elif mode == UP:
            await self.up(itertools.repeat(_MESSAGE, MESSAGES))
        else:
            for call in itertools.islice(self.unary, count):
                await call(_MESSAGE, **options())


def _options(mode: str, server: str | None) -> dict[str, Any]:
    """What a guarded client sends to a guarded `server`, or with None to a plain one."""
    timed = mode == TIMED
    if timed and server is not None:
        own = "x-request-deadline", str(int((time.time() + _TIMEOUT) * 1e6))
    else:
        own = "x-request-tag", f"{random.getrandbits(48):x}" + (f" {int(_TIMEOUT * 1e6)}" if timed else "")
    metadata = (own, _TRACE_PARENT) if server in (TRACING, OFFICIAL) else (own,)
    return {"timeout": _TIMEOUT if timed else None, "metadata": metadata}


def turn(
    kind: str, contender: str, port: int, methods: int, mode: str, count: int, server: str | None = None
) -> float:
    """Makes `count` calls one after another, or one stream. Gives this process's CPU time for them.

    `server` names the contender that answers, if that is the measured side. It is sent what a guarded client
    would send, and a trace context where tracing is compared.
    """

    async def open_aio() -> Any:
        return _channel(kind, contender, port, methods)

    if (stub := _stubs.get((contender, port))) is None:
        channel = on_loop(open_aio()) if kind == "aio" else _channel(kind, contender, port, methods)
        stub = _stubs[contender, port] = _Stub(channel, methods)
    options = {"timeout": _TIMEOUT if mode == TIMED else None}.copy
    if server or contender == FLOOR:
        options = functools.partial(_options, mode, server)
    began = time.process_time()
    if kind == "aio":
        on_loop(stub.aio_turn(mode, count, options))
    else:
        stub.turn(mode, count, options)
    return time.process_time() - began
