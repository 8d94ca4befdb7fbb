"""Makes channels and servers on loopback, and ends them when their stack closes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from interceptors import ClientGuard, status

from . import plain
from .generated import shop_pb2_grpc as rpc
from .plan import CHANNEL_OPTIONS, RECONNECT_OPTIONS, DemoError, Hop, Plain

SERVER_OPTIONS = [("grpc.so_reuseport", 0)]
GRACE = 2.0
_CONNECT_TIME = 30.0


def stub(kind: Callable[[Any], Any], channel: object) -> Any:
    """Generated stubs have no annotations."""
    return kind(channel)


async def aio_channel(stack: AsyncExitStack, hop: Hop, target: str, backend: str) -> grpc.aio.Channel:
    if isinstance(hop, Plain):
        interceptors = [plain.AioClient(hop), plain.AioStreamClient()]
        channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS, interceptors=interceptors)
    else:
        guard = ClientGuard(hop.outbound, name=backend)
        channel = guard.intercept(grpc.aio.insecure_channel(target, CHANNEL_OPTIONS))
    await stack.enter_async_context(channel)
    await asyncio.wait_for(channel.channel_ready(), _CONNECT_TIME)
    return channel


def sync_channel(stack: AsyncExitStack, hop: Hop, addresses: Sequence[str], backend: str) -> grpc.Channel:
    options = [*CHANNEL_OPTIONS, *RECONNECT_OPTIONS]
    if not isinstance(hop, Plain):
        guard = ClientGuard(hop.outbound, name=backend)
        return stack.enter_context(guard.channel(list(addresses), options=options))
    target, balancing = f"ipv4:{','.join(addresses)}", ("grpc.lb_policy_name", "round_robin")
    channel = stack.enter_context(grpc.insecure_channel(target, [*options, balancing]))
    return grpc.intercept_channel(channel, plain.Client(hop))


def listen(server: Any, servicers: list[object], checker: Any, port: int, live_status: bool) -> str:
    """Adds the servicers, health and reflection. Returns the address."""
    names = [health.SERVICE_NAME, reflection.SERVICE_NAME]
    for servicer in servicers:
        name = type(servicer).__name__
        getattr(rpc, f"add_{name}Servicer_to_server")(servicer, server)
        names.append(f"demo.{name}")
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    if live_status:
        status.add_to_server(server)
    reflection.enable_server_reflection(names, server)
    try:
        return f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    except RuntimeError:
        raise DemoError(f"cannot listen on 127.0.0.1:{port}; is the port in use?") from None


class Serving(NamedTuple):
    address: str
    server: grpc.Server
    checker: health.HealthServicer


def sync_server(
    stack: AsyncExitStack,
    threads: int,
    interceptors: list[Any],
    *servicers: object,
    port: int = 0,
    live_status: bool = False,
) -> Serving:
    pool = stack.enter_context(ThreadPoolExecutor(threads))
    server = grpc.server(pool, interceptors=interceptors, options=SERVER_OPTIONS)
    checker = health.HealthServicer()
    for servicer in servicers:
        checker.set(f"demo.{type(servicer).__name__}", health_pb2.HealthCheckResponse.SERVING)
    address = listen(server, list(servicers), checker, port, live_status)
    server.start()
    stack.callback(lambda: server.stop(GRACE).wait())
    return Serving(address, server, checker)
