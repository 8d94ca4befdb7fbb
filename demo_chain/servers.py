"""Builds the servers and channels of A, B and C, with guards or without."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from interceptors import ClientGuard, ServerGuard

from . import plain, services
from .generated import shop_pb2_grpc as rpc
from .plan import CHANNEL_OPTIONS, WORKERS, DemoError, Hop, Plain, Plan

_SERVER_OPTIONS = [("grpc.so_reuseport", 0)]
_THREADS_AT_B = 200  # so that B is never the bottleneck
_GRACE = 2.0
_CONNECT_TIME = 30.0


def stub(kind: Callable[[Any], Any], channel: object) -> Any:
    """Generated stubs have no annotations."""
    return kind(channel)


async def aio_channel(stack: AsyncExitStack, hop: Hop, target: str, backend: str) -> grpc.aio.Channel:
    interceptors: list[Any]
    if isinstance(hop, Plain):
        interceptors = [plain.AioClient(hop)]
    else:
        interceptors = ClientGuard(hop.outbound, name=backend).aio_interceptors()
    channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS, interceptors=interceptors)
    await stack.enter_async_context(channel)
    await asyncio.wait_for(channel.channel_ready(), _CONNECT_TIME)
    return channel


def sync_channel(stack: AsyncExitStack, hop: Hop, target: str, backend: str) -> grpc.Channel:
    channel = stack.enter_context(grpc.insecure_channel(target, CHANNEL_OPTIONS))
    if isinstance(hop, Plain):
        return grpc.intercept_channel(channel, plain.Client(hop))
    return ClientGuard(hop.outbound, name=backend).intercept(channel)


def _listen(server: Any, servicers: list[object], checker: Any, port: int = 0) -> str:
    """Adds the servicers, health and reflection. Returns the address."""
    names = [health.SERVICE_NAME, reflection.SERVICE_NAME]
    for servicer in servicers:
        name = type(servicer).__name__
        getattr(rpc, f"add_{name}Servicer_to_server")(servicer, server)
        names.append(f"demo.{name}")
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection(names, server)
    try:
        return f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    except RuntimeError:
        raise DemoError(f"cannot listen on 127.0.0.1:{port}; is the port in use?") from None


def sync_server(stack: AsyncExitStack, threads: int, interceptors: list[Any], *servicers: object) -> str:
    pool = stack.enter_context(ThreadPoolExecutor(threads))
    server = grpc.server(pool, interceptors=interceptors, options=_SERVER_OPTIONS)
    checker = health.HealthServicer()
    for servicer in servicers:
        checker.set(f"demo.{type(servicer).__name__}", health_pb2.HealthCheckResponse.SERVING)
    address = _listen(server, list(servicers), checker)
    server.start()
    stack.callback(lambda: server.stop(_GRACE).wait())
    return address


def _inbound(hop: Hop) -> list[Any]:
    return [plain.Server() if isinstance(hop, Plain) else ServerGuard(hop.inbound).interceptor()]


async def start_a(stack: AsyncExitStack, plan: Plan, world: services.World, b: str) -> str:
    hop = plan.a
    orders = stub(rpc.OrdersStub, await aio_channel(stack, hop, b, "B"))
    inbound = plain.AioServer() if isinstance(hop, Plain) else ServerGuard(hop.inbound).aio_interceptor()
    server = grpc.aio.server(interceptors=[inbound], options=_SERVER_OPTIONS)
    checker = health.aio.HealthServicer()
    await checker.set("demo.Gateway", health_pb2.HealthCheckResponse.SERVING)
    address = _listen(server, [services.Gateway(orders)], checker, plan.port)
    await server.start()
    stack.push_async_callback(server.stop, _GRACE)
    return address


async def start_b(stack: AsyncExitStack, plan: Plan, world: services.World, c: str) -> str:
    channel = sync_channel(stack, plan.b, c, "C")
    orders = services.Orders(stub(rpc.InventoryStub, channel), stub(rpc.PaymentsStub, channel))
    return sync_server(stack, _THREADS_AT_B, _inbound(plan.b), orders)


class _Arrivals(grpc.ServerInterceptor):
    """Counts the calls that reach C, whether or not a handler runs for them."""

    def __init__(self, world: services.World) -> None:
        self._world = world

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if handler_call_details.method.startswith(("/demo.Inventory/", "/demo.Payments/")):
            self._world.note("arrival", 0)
        return continuation(handler_call_details)


async def start_c(stack: AsyncExitStack, plan: Plan, world: services.World, _: str) -> str:
    interceptors = [_Arrivals(world), *_inbound(plan.c)]
    servicers = services.Inventory(world), services.Catalog(), services.Payments(world)
    return sync_server(stack, WORKERS, interceptors, *servicers)
