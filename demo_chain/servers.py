"""Builds A, B and C, with guards or without."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from interceptors import ServerGuard
from interceptors.idempotency import Deduplicator

from . import plain, services
from .generated import shop_pb2_grpc as rpc
from .plan import NOTICE, Hop, Place, Plain, Plan
from .wiring import GRACE, SERVER_OPTIONS, aio_channel, listen, stub, sync_channel, sync_server

_THREADS_AT_B = 200  # so that B is never the bottleneck


def _start_sync(
    stack: AsyncExitStack,
    plan: Plan,
    world: services.World,
    hop: Hop,
    threads: int,
    *servicers: object,
    outer: tuple[grpc.ServerInterceptor, ...] = (),
    port: int = 0,
) -> str:
    guard = None
    if isinstance(hop, Plain):
        interceptors: list[Any] = [*outer, plain.Server()]
    else:
        guard = ServerGuard(hop.inbound)
        interceptors = [*outer, guard.interceptor()]
        if hop.deduplicate:
            # A real service would give the caller's identity, as its authentication found it.
            interceptors.append(Deduplicator(hop.deduplicate, scope=lambda context: "demo").interceptor())
    address, server, checker = sync_server(
        stack, threads, interceptors, *servicers, port=port, live_status=plan.live_status
    )
    if guard is None:
        world.on_sigterm = partial(asyncio.to_thread, server.stop, None)
    else:
        world.on_sigterm = partial(asyncio.to_thread, guard.drain, server, NOTICE, GRACE, checker)
    return address


async def start_a(stack: AsyncExitStack, plan: Plan, world: services.World, place: Place) -> str:
    hop = plan.a
    orders = stub(rpc.OrdersStub, await aio_channel(stack, hop, place.backends[0], "B"))
    guard = None if isinstance(hop, Plain) else ServerGuard(hop.inbound)
    inbound = plain.AioServer() if guard is None else guard.aio_interceptor()
    server = grpc.aio.server(interceptors=[inbound], options=SERVER_OPTIONS)
    checker = health.aio.HealthServicer()
    await checker.set("demo.Gateway", health_pb2.HealthCheckResponse.SERVING)
    address = listen(server, [services.Gateway(orders)], checker, place.port, plan.live_status)
    await server.start()
    stack.push_async_callback(server.stop, GRACE)
    if guard is None:
        world.on_sigterm = partial(server.stop, None)
    else:
        world.on_sigterm = partial(guard.aio_drain, server, NOTICE, GRACE, checker)
    return address


async def start_b(stack: AsyncExitStack, plan: Plan, world: services.World, place: Place) -> str:
    channel = sync_channel(stack, plan.b, place.backends, "C")
    stubs = (stub(kind, channel) for kind in (rpc.InventoryStub, rpc.PaymentsStub, rpc.AssistantStub))
    orders = services.Orders(*stubs, checks=plan.checks)
    return _start_sync(stack, plan, world, plan.b, _THREADS_AT_B, orders)


class _Arrivals(grpc.ServerInterceptor):
    """Counts the calls that reach C, whether or not a handler runs for them."""

    def __init__(self, world: services.World, replica: int) -> None:
        self._world = world
        self._replica = replica

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if handler_call_details.method.startswith(("/demo.Inventory/", "/demo.Payments/")):
            self._world.note("arrival", self._replica)
        return continuation(handler_call_details)


async def start_c(stack: AsyncExitStack, plan: Plan, world: services.World, place: Place) -> str:
    record = None
    if plan.events is not None:
        from . import events  # SQLAlchemy and the Kafka client are slow to load

        assert world.folder is not None
        record = events.recorder(stack, plan.events, world.folder)
    servicers = (
        services.Inventory(world),
        services.Catalog(),
        services.Assistant(world),
        services.Payments(world, record),
    )
    counter = _Arrivals(world, place.replica)
    return _start_sync(
        stack, plan, world, plan.c, plan.threads, *servicers, outer=(counter,), port=place.port
    )
