"""What catches a guard's errors, and what they say."""

import asyncio
import pickle
import subprocess
import sys

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue

from interceptors import Bulkhead, ClientPolicy, Retry, refusal
from tests.support.components import ROOT
from tests.support.rig import SHAPES, WAIT, Code, failing, path


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("style", ["call", "start"])
def test_a_refusal_is_caught_by_what_catches_grpcios_error(rig, style, shape):
    def error_of(client):
        outcome = getattr(client, style)(shape)
        return (outcome if style == "call" else outcome.result()).error

    server = rig.server(failing(Code.UNAVAILABLE))
    client = rig.client(server)
    client.guard.breaker(path(shape)).open()
    ours, theirs = error_of(client), error_of(rig.client(server, guard=None))
    assert isinstance(ours, type(theirs)) and "breaker_open" in repr(ours)
    assert refusal(pickle.loads(pickle.dumps(ours))).reason == "breaker_open"
    if client.kind != "aio":
        assert ours._state.code is theirs._state.code


@pytest.mark.parametrize("shape", SHAPES)
def test_a_timeout_names_the_clients_policy_only_if_that_set_it(rig, shape):
    server = rig.server(rig.holding()[0], guard=None)
    client = rig.client(server, {path(shape)[1:]: ClientPolicy(timeout=0.1)})
    for outcome in (client.call(shape, timeout=60), client.start(shape).result()):
        assert outcome.code is Code.DEADLINE_EXCEEDED
        assert outcome.details.count("ClientPolicy.timeout = 0.1 s") == 1
        assert outcome.error.details() == outcome.details and outcome.details in str(outcome.error)
    own = client.call(shape, timeout=0.02)
    assert own.code is Code.DEADLINE_EXCEEDED and "Policy" not in own.details


def test_a_timeout_names_the_attempts_limit(rig):
    policy = ClientPolicy(timeout=WAIT, retry=Retry(attempt_timeout=0.05))
    outcome = rig.client(rig.server(rig.holding()[0]), {"*": policy}).call()
    assert "Retry.attempt_timeout = 0.05 s" in outcome.details and "ClientPolicy" not in outcome.details


def test_a_handlers_own_early_timeout_is_left_as_it_is(rig):
    client = rig.client(rig.server(failing(Code.DEADLINE_EXCEEDED)), {"*": ClientPolicy(timeout=WAIT)})
    assert client.call().details == "failure 1"


def test_a_call_that_timed_out_unsent_names_the_policy(rig):
    outcome = rig.client(rig.server(), {"*": ClientPolicy(timeout=1e-6)}).call()
    assert refusal(outcome.error).local and "ClientPolicy.timeout = 1e-06 s" in outcome.details


@pytest.mark.parametrize("rig", ["aio"], indirect=True)
def test_a_retry_sends_an_aio_calls_request_as_it_was(rig):
    server = rig.server(failing(Code.UNAVAILABLE, times=1))
    client, request = rig.client(server), StringValue(value="first")

    async def main():
        call = client.channel.unary_unary("/rig.Reads/UU", StringValue.SerializeToString)(request)
        await asyncio.sleep(0)  # grpcio has now serialized it
        request.value = "second"
        await call

    rig.run(main())
    assert [StringValue.FromString(*visit.requests).value for visit in server.visits] == ["first", "first"]


@pytest.mark.parametrize("rig", ["sync"], indirect=True)
def test_a_stream_that_waited_reports_a_request_that_cannot_be_serialized(rig):
    handler, release = rig.holding()
    server = rig.server(handler)
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(1, max_wait=WAIT))})
    client.start("US")
    server.visited(1)
    stream = client.channel.unary_stream("/rig.Service/US", StringValue.SerializeToString)(7)
    release.set()
    with pytest.raises(grpc.RpcError) as raised:
        next(stream)
    assert raised.value.code() == stream.code() == Code.INTERNAL


def test_refusals_work_without_grpcios_private_classes():
    code = """
import grpc._channel
del grpc._channel._InactiveRpcError, grpc._channel._MultiThreadedRendezvous
from interceptors import ClientGuard, refusal
try:
    ClientGuard().intercept(grpc.insecure_channel("unix:absent.sock")).unary_unary("/a.B/C")(b"", timeout=0)
except grpc.RpcError as error:
    print(refusal(error).reason)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "expired\n"
