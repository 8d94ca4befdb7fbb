"""A refusal is the same whichever way it takes, and the cheap ways use no worker and wait for no request."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from interceptors import Bulkhead, RateLimit, ServerGuard, ServerPolicy, Shed, refusal
from interceptors._policies.compartment import full
from interceptors._private import grpcio
from interceptors._server.handlers import behavior_of, with_behavior
from interceptors._sync import admitting
from tests.support.rig import SHAPES, WAIT, Code, Rig

POLICIES = {
    "bulkhead": ("bulkhead_full", ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))),
    "shed": ("shed", ServerPolicy(shed=Shed(max_limit=1), bulkhead=Bulkhead(5, max_queue=0))),
    "rate": ("rate_limited", ServerPolicy(rate_limit=RateLimit(0.001, burst=1))),
    "rate for each peer": ("rate_limited", ServerPolicy(rate_limit=RateLimit(0.001, burst=1, per="peer"))),
}


@pytest.fixture(autouse=True)
def a_full_queue_stays_known(monkeypatch):
    monkeypatch.setattr(full, "_FULL_FOR", 3 * WAIT)


def refuse_thrice(rig, name, shape):
    reason, policy = POLICIES[name]
    server = rig.server(rig.holding()[0], {"*": policy})
    client = rig.client(server, guard=None)
    client.start(shape)
    server.visited(1)
    for _ in range(3):  # the first finds the limit reached, and the others are refused at first sight
        outcome = client.call(shape, timeout=WAIT)
        assert outcome.code is Code.RESOURCE_EXHAUSTED and not outcome.messages
        assert outcome.details.startswith(f"/rig.Service/{shape} refused ({reason}): ")
        assert outcome.trailers["x-refused"] == f"{reason} /rig.Service/{shape}"
        assert ("grpc-retry-pushback-ms" in outcome.trailers) == (reason == "rate_limited")
    assert server.guard.snapshot()["methods"][f"rig.Service/{shape}"]["refusals"] == {reason: 3}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", POLICIES)
def test_a_sync_refusal_needs_no_thread(name, shape, monkeypatch):
    monkeypatch.setattr(admitting, "_REFUSERS", None)
    with Rig() as rig:
        refuse_thrice(rig, name, shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", POLICIES)
def test_an_aio_refusal_at_first_sight_is_like_any_other(name, shape):
    with Rig("sync", "aio") as rig:
        refuse_thrice(rig, name, shape)


@pytest.mark.parametrize("broken", ["sync_call", "abort"])
@pytest.mark.parametrize("name", POLICIES)
def test_a_sync_refusal_survives_a_change_in_grpcio(name, broken, monkeypatch):
    if broken == "abort":
        monkeypatch.setattr(grpcio.SyncCall, "abort", lambda *arguments: False)
    else:
        monkeypatch.setattr(grpcio, "_KNOWS_STATE", False)
    with Rig() as rig:
        refuse_thrice(rig, name, "UU")


def _service(behavior):
    return grpc.method_handlers_generic_handler("a.B", {"C": grpc.unary_unary_rpc_method_handler(behavior)})


def test_an_outer_sync_interceptor_sees_every_refused_call():
    seen, guard = [], ServerGuard({"*": POLICIES["rate"][1]})

    class Outer(grpc.ServerInterceptor):
        def intercept_service(self, continuation, details):
            inner = continuation(details)
            return with_behavior(inner, lambda *both: seen.append(both[0]) or behavior_of(inner)(*both))

    server = grpc.server(guard.executor(2), [_service(lambda *_: b"ok")], [Outer(), guard.interceptor()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        errors = [channel.unary_unary("/a.B/C").future(b"x", WAIT).exception() for _ in range(3)]
    server.stop(0).wait()
    assert [error and refusal(error).reason for error in errors] == [None, "rate_limited", "rate_limited"]
    assert seen == [b"x"] * 3


def test_an_outer_aio_interceptor_gets_handlers_of_the_methods_own_shape():
    shapes, guard = [], ServerGuard({"*": POLICIES["rate"][1]})

    class Outer(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            inner = await continuation(details)
            shapes.append(inner.unary_unary is not None)
            return inner

    async def answer(request, context):
        return b"ok"

    async def serve():
        server = grpc.aio.server(None, [_service(answer)], [Outer(), guard.aio_interceptor()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            codes = [await channel.unary_unary("/a.B/C")(b"", timeout=WAIT).code() for _ in range(3)]
        await server.stop(0)
        return codes

    assert asyncio.run(serve()) == [Code.OK, Code.RESOURCE_EXHAUSTED, Code.RESOURCE_EXHAUSTED]
    assert shapes == [True] * 3


def test_an_aio_refusal_at_first_sight_does_not_wait_for_the_request():
    with Rig("sync", "aio") as rig:
        server, never = rig.server(policies={"*": POLICIES["rate"][1]}), rig.event()
        client = rig.client(server, guard=None)
        assert [client.call().code for _ in range(2)] == [Code.OK, Code.RESOURCE_EXHAUSTED]
        stalled = client.channel.stream_unary("/rig.Service/UU").future(iter(never.wait, True), WAIT)
        assert stalled.code() is Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("policy", [ServerPolicy(), ServerPolicy(shed=Shed())], ids=["bare", "shed"])
def test_a_hand_made_handler_whose_streaming_flags_are_none(rig, policy):
    async def later(request, context):
        return b"served"

    server = rig.server(policies={"*": policy})
    unset = dict.fromkeys(
        ["request_streaming", "response_streaming", "request_deserializer", "response_serializer"]
    )
    handler = SimpleNamespace(**unset, unary_unary=later if server.kind == "aio" else lambda *_: b"served")
    server.service = lambda details: handler
    assert rig.client(server).call(timeout=WAIT).messages == [b"served"]
