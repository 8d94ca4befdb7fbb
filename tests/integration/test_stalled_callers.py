"""Callers that open a unary call and hold back its request, and loops that end before their guard."""

import asyncio
import time

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from interceptors import Bulkhead, ServerGuard, ServerPolicy, Shed
from interceptors._policies.shed.limiter import ShedLimiter
from tests.support.rig import WAIT, Code, Rig

CHECK = "/grpc.health.v1.Health/Check"
SERVING = health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def stall(rig, client, method, count):
    """On the wire a unary call is a stream of one message, and these never send theirs."""
    never = rig.event()

    def requests():
        never.wait(3 * WAIT)
        yield b"late"

    return [client.channel.stream_unary(method).future(requests()) for _ in range(count)]


def test_refusals_do_not_wait_for_stalled_callers(rig):
    handler, _ = rig.holding()
    server = rig.server(handler, {"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))})
    client = rig.client(server, guard=None)
    client.start()
    server.visited(1)
    stalled = stall(rig, client, "/rig.Service/UU", 40)
    assert client.call(timeout=WAIT).code is Code.RESOURCE_EXHAUSTED
    assert {call.code() for call in stalled} == {Code.RESOURCE_EXHAUSTED}  # with no request sent


def test_health_checks_do_not_wait_for_stalled_callers(rig):
    server = rig.server()
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server.native)
    client = rig.client(server, guard=None)
    stalled = stall(rig, client, CHECK, 20)
    assert client.channel.unary_unary(CHECK)(b"", timeout=WAIT) == SERVING.SerializeToString()
    assert not any(call.done() for call in stalled)


def test_stalled_callers_take_only_the_threads_that_they_would_with_no_guard(rig):
    server = rig.server(policies={"*": ServerPolicy(shed=Shed())}, workers=5)
    client = rig.client(server, guard=None)
    stalled = stall(rig, client, "/rig.Service/UU", 4)
    server.reaches(4)
    assert client.call(timeout=WAIT).code is Code.OK
    assert not any(call.done() for call in stalled)


def test_stalled_callers_do_not_shut_plain_handlers_on_aio(rig):
    server = rig.server(policies={"*": ServerPolicy(shed=Shed())}, kind="plain", workers=4)
    client = rig.client(server, guard=None)
    stalled = stall(rig, client, "/rig.Service/UU", 20)
    server.reaches(20)
    assert client.call(timeout=WAIT).code is Code.OK
    assert not any(call.done() for call in stalled)


def burn(request, context):
    until = time.thread_time() + 0.03
    while time.thread_time() < until:
        pass
    return b"ok"


async def burn_on_the_loop(request, context):
    return burn(request, context)


@pytest.mark.parametrize("handler", [burn, burn_on_the_loop])
def test_a_guard_serves_on_after_its_loop_closed_during_a_pause(handler, monkeypatch):
    guard = ServerGuard({"*": ServerPolicy(shed=Shed())})

    async def serve_one_call():
        methods = {"UU": grpc.unary_unary_rpc_method_handler(handler)}
        service = grpc.method_handlers_generic_handler("rig.Service", methods)
        server = grpc.aio.server(handlers=[service], interceptors=[guard.aio_interceptor()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                return await channel.unary_unary("/rig.Service/UU")(b"", timeout=WAIT)
        finally:
            await server.stop(0)

    with monkeypatch.context() as patch:
        patch.setattr(ShedLimiter, "calls_for_pause", lambda *_: True)
        patch.setattr("interceptors._server.pause.Pause.TICK", 3 * WAIT)  # the pause outlasts the loop
        assert asyncio.run(serve_one_call()) == b"ok"
    assert asyncio.run(serve_one_call()) == b"ok"
