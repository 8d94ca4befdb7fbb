"""Builds A, B and C, with guards or without."""

from __future__ import annotations

from contextlib import AsyncExitStack
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from interceptors import ServerGuard
from interceptors.idempotency import Deduplicator

from . import plain, services
from .generated import shop_pb2_grpc as rpc
from .plan import WORKERS, Hop, Plain, Plan
from .wiring import GRACE, SERVER_OPTIONS, aio_channel, listen, stub, sync_channel, sync_server

_THREADS_AT_B = 200  # so that B is never the bottleneck


def _inbound(hop: Hop) -> list[Any]:
    if isinstance(hop, Plain):
        return [plain.Server()]
    interceptors = [ServerGuard(hop.inbound).interceptor()]
    if hop.deduplicate:
        # A real service would give the caller's identity, as its authentication found it.
        interceptors.append(Deduplicator(hop.deduplicate, scope=lambda context: "demo").interceptor())
    return interceptors


async def start_a(stack: AsyncExitStack, plan: Plan, world: services.World, b: str) -> str:
    hop = plan.a
    orders = stub(rpc.OrdersStub, await aio_channel(stack, hop, b, "B"))
    inbound = plain.AioServer() if isinstance(hop, Plain) else ServerGuard(hop.inbound).aio_interceptor()
    server = grpc.aio.server(interceptors=[inbound], options=SERVER_OPTIONS)
    checker = health.aio.HealthServicer()
    await checker.set("demo.Gateway", health_pb2.HealthCheckResponse.SERVING)
    address = listen(server, [services.Gateway(orders)], checker, plan.port)
    await server.start()
    stack.push_async_callback(server.stop, GRACE)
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
    record = None
    if plan.events is not None:
        from . import events  # SQLAlchemy and the Kafka client are slow to load

        assert world.folder is not None
        record = events.recorder(stack, plan.events, world.folder)
    servicers = services.Inventory(world), services.Catalog(), services.Payments(world, record)
    return sync_server(stack, WORKERS, interceptors, *servicers)
