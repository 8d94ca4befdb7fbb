import asyncio
import gc
import threading

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from interceptors import Bulkhead, ClientPolicy, PolicyError, ServerGuard, ServerPolicy
from interceptors._private import grpcio
from tests.streams.tools import (
    BIG,
    IDLE,
    ROOMY,
    STREAMS,
    Rig,
    handlers,
    idle_timeouts,
    serve,
    silent_after,
    stalling,
    steady,
)
from tests.support.rig import WAIT, Code


def policies(idle=IDLE, **more):
    return {"*": ServerPolicy(idle_timeout=idle, bulkhead=Bulkhead(4), **more)}


@pytest.mark.parametrize("shape", STREAMS)
def test_a_stalled_handler_is_cut_and_holds_its_slot_only_while_it_blocks_a_thread(servers, shape, caplog):
    gc.collect()  # asyncio logs other tests' dropped futures when they are collected
    caplog.clear()
    handler, release = stalling(servers)
    server = servers.server(handler, policies())
    outcome = servers.client(server, guard=None).call(shape)
    assert (outcome.code, outcome.trailers) == (Code.DEADLINE_EXCEEDED, {"x-idle": "server"})
    assert "idle for 0.1 s, waiting for the" in outcome.details
    server.visited(1)
    server.reaches(0 if server.kind == "aio" else 1)
    release.set()
    server.reaches(0)
    assert idle_timeouts(server.guard, shape) == 1
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    if server.kind == "sync":  # it would wait for ever for a second status
        assert server.native.stop(WAIT).wait(WAIT / 2)


def test_messages_before_the_stall_arrive(servers):
    server = servers.server(stalling(servers, b"1", b"2")[0], policies(ROOMY))
    outcome = servers.client(server, guard=None).call("US")
    assert (outcome.messages, outcome.code) == ([b"1", b"2"], Code.DEADLINE_EXCEEDED)


@pytest.mark.parametrize("shape", ["SU", "SS"])
def test_a_silent_client_is_cut_and_its_upload_does_not_look_complete(servers, shape):
    completed = []
    server = servers.server(lambda visit: completed.append(visit) or b"ok", policies(0.4))
    outcome = servers.client(server, guard=None).start(shape, silent_after(servers, b"1")).result()
    assert (outcome.code, outcome.trailers) == (Code.DEADLINE_EXCEEDED, {"x-idle": "client"})
    assert "waiting for the client" in outcome.details
    server.reaches(0)
    assert not completed


def test_slow_streams_slow_readers_and_unary_calls_are_not_cut(servers):
    def handler(visit):
        if visit.method.endswith("UU"):
            return b"".join(steady())
        return {b"steady": steady(), b"big": [BIG] * 24}.get(visit.requests[0], b"ok")

    client = servers.client(servers.server(handler, policies(ROOMY)), guard=None)
    unread = client.stub("US")(b"big")
    calls = [client.start("US", b"steady"), client.start("SU", steady()), client.start("UU")]
    assert [call.result().code for call in calls] == [Code.OK] * 3
    assert len(list(unread)) == 24


def test_time_in_the_queue_is_not_idle_time(servers):
    limits = {"*": ServerPolicy(idle_timeout=ROOMY, bulkhead=Bulkhead(1, max_queue=1, max_wait=WAIT))}
    server = servers.server(lambda visit: steady() if visit.number == 1 else b"ok", limits)
    client = servers.client(server, guard=None)
    calls = [client.start("US"), client.start("US")]
    assert [call.result().code for call in calls] == [Code.OK] * 2


def test_read_and_write_count_as_messages_and_the_handler_is_cancelled():
    cancelled = threading.Event()

    async def echo(requests, context):
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(request)
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    with Rig("sync", "aio") as rig:
        _, target = serve(rig, ServerGuard(policies(ROOMY)), handlers(SS=echo))
        outcome = rig.client(target, guard=None).start("SS", steady()).result()
        assert (len(outcome.messages), outcome.trailers) == (12, {"x-idle": "server"})
        assert cancelled.wait(WAIT)


def test_observing_only_reports(servers, sdk):
    handler, release = stalling(servers)
    server = servers.server(handler, policies(enforce=False), **sdk.providers)
    call = servers.client(server, guard=None).start("US")
    assert sdk.point("guard.idle_timeouts", guard_enforced=False).value == 1
    release.set()
    assert call.result().messages == [b"late"]
    assert sdk.span("SERVER").attributes["rpc.status_code"] == "OK"


def test_the_span_and_the_metrics_tell_it_from_a_deadline(servers, sdk):
    handler, release = stalling(servers)
    server = servers.server(handler, policies(), **sdk.providers)
    servers.client(server, guard=None).call("US")
    release.set()
    attributes = sdk.span("SERVER").attributes
    assert (attributes["rpc.status_code"], attributes["guard.idle"]) == ("DEADLINE_EXCEEDED", "server")
    assert dict(sdk.point("guard.idle_timeouts").attributes) == {
        "rpc.system.name": "grpc",
        "rpc.method": "rig.Service/US",
        "guard.side": "server",
        "guard.idle": "server",
        "guard.enforced": True,
    }


@pytest.mark.parametrize(("key", "cut"), [("*", False), ("grpc.health.v1.Health", True)])
def test_a_health_watch_is_cut_only_by_a_key_that_names_it(rig, key, cut):
    def register(server):
        servicer = health.HealthServicer() if rig.server_kind == "sync" else health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)

    _, target = serve(rig, ServerGuard({key: ServerPolicy(idle_timeout=IDLE)}), register)
    channel = rig.client(target, {"*": ClientPolicy(idle_timeout=IDLE)}, kind="sync").channel
    watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=1)
    with pytest.raises(grpc.RpcError) as error:
        list(watch)
    assert ("idle" in error.value.details()) == cut


def test_without_grpcios_private_parts_a_sync_stream_is_cancelled(monkeypatch):
    monkeypatch.setattr(grpcio, "_server", None)
    monkeypatch.setattr(grpcio, "_KNOWS_STATE", False)
    with Rig() as rig:
        server = rig.server(stalling(rig)[0], {"*": ServerPolicy(idle_timeout=IDLE)})
        assert rig.client(server, guard=None).call("US").code == Code.CANCELLED


@pytest.mark.parametrize("found", [True, False])
def test_a_plain_handlers_stream_is_cut_with_or_without_its_async_context(monkeypatch, found):
    real, contexts = grpcio.async_context, []
    monkeypatch.setattr(
        grpcio,
        "async_context",
        lambda plain: contexts.append(real(plain)) or (contexts[0] if found else None),
    )
    with Rig("sync", "plain") as rig:
        server = rig.server(stalling(rig)[0], policies())
        assert rig.client(server, guard=None).call("US").trailers == {"x-idle": "server"}
        assert contexts[0] is not None


def test_it_comes_from_a_file_and_is_checked():
    guard = ServerGuard.from_dict({"server": {"*": {"idle_timeout": "100ms"}}})
    with Rig() as rig:
        server = rig.server(stalling(rig)[0], guard=guard)
        assert "idle for 0.1 s" in rig.client(server, guard=None).call("US").details
    with pytest.raises(PolicyError, match=r"ServerPolicy\.idle_timeout must be seconds .* not 0"):
        ServerPolicy(idle_timeout=0)
