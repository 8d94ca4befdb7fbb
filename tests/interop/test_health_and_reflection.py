"""grpcio's health and reflection services behind a guard whose limits are all used up, and grpcurl."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from interceptors import Bulkhead, RateLimit, ServerGuard, ServerPolicy
from tests.interop.stack import StackedServer
from tests.support.components import eventually, program
from tests.support.rig import WAIT, Code, Rig

Response = health_pb2.HealthCheckResponse
ONE_CALL = RateLimit(per_second=0.001, burst=1)
TIGHT = {"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=0), rate_limit=ONE_CALL, timeout=60)}
ASK = health_pb2.HealthCheckRequest(service="")


def serve(rig, policies, *handler, pool=None):
    guard, made = ServerGuard(policies), []

    def add(native):
        made.append(health.HealthServicer() if rig.server_kind == "sync" else health.aio.HealthServicer())
        health_pb2_grpc.add_HealthServicer_to_server(made[0], native)
        reflection.enable_server_reflection(["rig.Reads", health.SERVICE_NAME], native)

    server = StackedServer(rig, [guard], *handler, guard=guard, add=add, pool=pool)
    server.health = made[0]
    return server


@pytest.fixture
def saturated(rig):
    server = serve(rig, TIGHT, rig.holding()[0])
    client = rig.client(server, guard=None)
    client.start()
    server.visited(1)
    assert client.call().code is Code.RESOURCE_EXHAUSTED
    return server


def test_check_answers(rig, saturated):
    client = rig.client(saturated, kind="sync")
    stub = health_pb2_grpc.HealthStub(client.channel)
    assert [stub.Check(ASK, timeout=WAIT).status for _ in range(3)] == [Response.SERVING] * 3
    unknown = stub.Check.future(health_pb2.HealthCheckRequest(service="nothing"), timeout=WAIT)
    assert unknown.code() is Code.NOT_FOUND


def test_check_answers_while_every_thread_of_a_sync_server_is_busy():
    with Rig() as rig:
        server = serve(rig, None, rig.holding()[0], pool=ThreadPoolExecutor(1))
        client = rig.client(server)
        client.start()
        server.visited(1)
        assert health_pb2_grpc.HealthStub(client.channel).Check(ASK, timeout=WAIT).status == Response.SERVING


def test_watch_follows_changes(rig, saturated):
    stub = health_pb2_grpc.HealthStub(rig.client(saturated).channel)

    async def watch():
        calls = [stub.Watch(ASK)]
        seen = [await calls[0].read()]
        await saturated.health.set("", Response.NOT_SERVING)
        seen.append(await calls[0].read())
        calls[0].cancel()
        return seen, await calls[0].code()

    if rig.server_kind == "aio":
        seen, code = rig.run(watch())
    else:
        call = stub.Watch(ASK)
        seen = [next(call)]
        saturated.health.set("", Response.NOT_SERVING)
        seen.append(next(call))
        call.cancel()
        code = call.code()
    assert [response.status for response in seen] == [Response.SERVING, Response.NOT_SERVING]
    assert code is Code.CANCELLED


def test_watchers_hold_no_thread_of_a_sync_server():
    with Rig() as rig:
        server = serve(rig, None, pool=ThreadPoolExecutor(1))
        client = rig.client(server)
        watches = [health_pb2_grpc.HealthStub(client.channel).Watch(ASK, timeout=WAIT) for _ in range(5)]
        assert [next(watch).status for watch in watches] == [Response.SERVING] * 5
        assert client.call(timeout=WAIT).code is Code.OK
        for watch in watches:
            watch.cancel()
        eventually(lambda: not server.health._send_response_callbacks[""])


def test_a_key_that_names_health_limits_it(rig):
    server = serve(rig, {health.SERVICE_NAME: ServerPolicy(rate_limit=ONE_CALL)})
    check = health_pb2_grpc.HealthStub(rig.client(server, kind="sync").channel).Check
    assert [check.future(ASK, timeout=WAIT).code() for _ in range(2)] == [Code.OK, Code.RESOURCE_EXHAUSTED]


def test_reflection_answers(rig, saturated):
    stub = reflection_pb2_grpc.ServerReflectionStub(rig.client(saturated, kind="sync").channel)
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    answers = list(stub.ServerReflectionInfo(iter([request] * 3), timeout=WAIT))
    assert [len(answer.list_services_response.service) for answer in answers] == [2] * 3


def grpcurl(server, *options, what):
    command = [program("grpcurl"), "-plaintext", *options, server.target, what]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_grpcurl_lists_checks_and_shows_a_refusal(saturated):
    assert grpcurl(saturated, what="list").stdout.split() == [health.SERVICE_NAME, "rig.Reads"]
    assert json.loads(grpcurl(saturated, what=f"{health.SERVICE_NAME}/Check").stdout) == {"status": "SERVING"}

    refused = grpcurl(saturated, "-v", what="rig.Reads/UU")
    assert "Code: ResourceExhausted" in refused.stderr
    assert "/rig.Reads/UU refused (rate_limited)" in refused.stderr
    assert "x-refused: rate_limited /rig.Reads/UU" in refused.stdout
    assert "grpc-retry-pushback-ms: " in refused.stdout


def test_grpcurl_sets_either_deadline(rig):
    server = serve(rig, None, lambda visit: b"")

    def stamped(seconds):
        header = f"x-request-deadline: {int((time.time() + seconds) * 1e6)}"
        return grpcurl(server, "-H", header, what="rig.Reads/UU")

    assert grpcurl(server, "-max-time", "30", what="rig.Reads/UU").returncode == 0
    assert stamped(30).returncode == 0
    assert "refused (expired)" in stamped(-1).stderr
    assert [0 < visit.remaining < 30.1 for visit in server.visits] == [True, True]
