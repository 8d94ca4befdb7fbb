"""Under `Shed`, a handler that keeps the event loop from taking calls in pauses its compartment."""

import asyncio
import time

import grpc
import pytest

from interceptors import ServerGuard, ServerPolicy, Shed
from tests.support.rig import WAIT


async def blocks(request, context):
    time.sleep(0.1)
    return b"ok"


async def awaits_then_blocks(request, context):
    await asyncio.sleep(0)
    return await blocks(request, context)


async def awaits(request, context):
    await asyncio.sleep(0.2)
    return b"ok"


@pytest.mark.parametrize(("handler", "pauses"), [(blocks, True), (awaits_then_blocks, True), (awaits, False)])
def test_only_a_handler_that_holds_the_loop_pauses_its_compartment(handler, pauses, monkeypatch):
    taken = []
    monkeypatch.setattr("interceptors._aio.serving.sit_out", lambda pause: taken.append(type(pause)))
    guard = ServerGuard({"*": ServerPolicy(shed=Shed())})

    async def serve():
        methods = {"C": grpc.unary_unary_rpc_method_handler(handler)}
        service = grpc.method_handlers_generic_handler("a.B", methods)
        server = grpc.aio.server(handlers=[service], interceptors=[guard.aio_interceptor()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                calls = [channel.unary_unary("/a.B/C")(b"", timeout=WAIT) for _ in range(8)]
                return set(await asyncio.gather(*calls))
        finally:
            await server.stop(0)

    assert asyncio.run(serve()) == {b"ok"}
    assert bool(taken) == pauses
    assert bool(guard.snapshot()["compartments"]["a.B"]["method_limits"]) == pauses
