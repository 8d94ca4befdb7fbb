"""Guards with the official gRPC instrumentation on. test_official_instrumentation.py runs this file."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from opentelemetry import trace
from opentelemetry.instrumentation import grpc as official

from interceptors import (
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Retry,
    ServerGuard,
    ServerPolicy,
    refusal,
)
from interceptors.testing import ManualClock
from tests.interop.stack import StackedClient, StackedServer
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Code, Rig, failing
from tests.telemetry.observed import Sdk, events

SDK = Sdk()
trace.set_tracer_provider(SDK.tracers)
RETRY = {"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.001))}


@pytest.fixture(params=["sync-sync", "interceptor-sync", "aio-aio", "aio_interceptors-aio"])
def rig(request):
    with Rig(*request.param.split("-")) as rig:
        yield rig


@pytest.fixture(autouse=True)
def instrumented():
    SDK.clear()
    names = ("InstrumentorServer", "InstrumentorClient", "AioInstrumentorServer", "AioInstrumentorClient")
    instrumentors = [getattr(official, f"Grpc{name}")() for name in names]
    for instrumentor in instrumentors:
        instrumentor.instrument()
    yield
    for instrumentor in instrumentors:
        instrumentor.uninstrument()


def serve(rig, *handler, policies=None, **settings):
    guard = settings.pop("guard", None) or ServerGuard(policies, meter_provider=SDK.meters)
    return StackedServer(rig, [guard], *handler, guard=guard, **settings)


def dial(rig, server, policies=None):
    guard = ClientGuard(policies, name="stock")
    return StackedClient(rig, server.target, [guard], guard=guard)


def theirs(span):
    return span.instrumentation_scope.name.startswith(official.__name__)


def annotated(rig):
    """The client span that carries the guard's attributes."""
    return SDK.span("CLIENT" if rig.client_kind == "aio_interceptors" else "INTERNAL")


@pytest.mark.parametrize("shape", SHAPES)
def test_no_second_rpc_span(rig, shape):
    server = serve(rig)
    assert dial(rig, server).call(shape, timeout=30).messages == [b"ok"]

    SDK.spans(2 if rig.client_kind == "aio_interceptors" else 3)
    sent, served, call = SDK.span("CLIENT"), SDK.span("SERVER"), annotated(rig)
    assert theirs(sent) and theirs(served)
    assert served.parent.span_id == sent.context.span_id
    assert call is sent or sent.parent.span_id == call.context.span_id
    assert (call.attributes["guard.attempts"], call.attributes["guard.name"]) == (1, "stock")
    for span in (call, served):
        assert 0 < span.attributes["guard.time_left.exit"] < span.attributes["guard.time_left.entry"] < 30.1
    assert [key for key, _ in server.visits[0].pairs].count("traceparent") == 1
    assert SDK.point("rpc.server.call.duration", rpc_method=f"rig.Service/{shape}").count


@pytest.mark.parametrize("shape", ["UU", "US"])
def test_retries(rig, shape):
    assert dial(rig, serve(rig, failing(Code.UNAVAILABLE, 2)), RETRY).call(shape).messages == [b"ok"]
    call = annotated(rig)
    assert [event["guard.attempt"] for event in events(call, "guard.attempt")] == [1, 2, 3]
    assert [span.attributes["guard.attempt"] for span in SDK.spans(3, "SERVER")] == [1, 2, 3]
    if rig.client_kind != "aio_interceptors":
        assert {span.parent.span_id for span in SDK.spans(3, "CLIENT")} == {call.context.span_id}


def test_retries_of_a_future(rig):
    assert dial(rig, serve(rig, failing(Code.UNAVAILABLE, 2)), RETRY).start().result().messages == [b"ok"]
    assert annotated(rig).attributes["guard.attempts"] == 3
    SDK.spans(3, "SERVER")
    assert len({span.context.trace_id for span in SDK.ended()}) == 1


@pytest.mark.parametrize("shape", SHAPES)
def test_a_servers_refusal(rig, shape):
    server = serve(rig, policies={"*": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1))})
    client = dial(rig, server)
    client.call(shape)
    SDK.span("SERVER")
    assert refusal(client.call(shape).error).reason == "rate_limited"
    refused = SDK.spans(2, "SERVER")[1]
    assert theirs(refused) and refused.attributes["guard.refused"] == "rate_limited"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_local_refusal_ends_its_span(rig, shape):
    assert dial(rig, serve(rig)).call(shape, timeout=0).code is Code.DEADLINE_EXCEEDED
    assert SDK.spans(1)[0].attributes["guard.refused"] == "expired"


def test_a_chain_is_one_trace_with_a_shrinking_deadline(rig):
    onward = dial(rig, serve(rig), {"*": ClientPolicy(margin=2)})
    assert dial(rig, serve(rig, lambda visit: onward.call().unwrap())).call(timeout=30).code is Code.OK
    first, second = SDK.spans(2, "SERVER")
    assert first.attributes["guard.time_left.entry"] > second.attributes["guard.time_left.entry"] + 1.9
    assert {span.context.trace_id for span in SDK.spans(2, "CLIENT")} == {second.context.trace_id}


def test_a_guard_outside_their_server_interceptor_makes_an_internal_span(rig):
    official.GrpcInstrumentorServer().uninstrument()
    official.GrpcAioInstrumentorServer().uninstrument()
    guard = ServerGuard()
    inner = official.server_interceptor() if rig.server_kind == "sync" else official.aio_server_interceptor()
    assert dial(rig, StackedServer(rig, [guard, inner], guard=guard)).call().code is Code.OK
    assert theirs(SDK.span("SERVER"))
    eventually(lambda: any("guard.queue_wait" in span.attributes for span in SDK.ended("INTERNAL")))


def test_a_cancelled_stream_ends_its_spans_and_frees_its_slot(rig):
    def endless(visit):
        while not visit.ended.wait(0.005):
            yield b"more"

    server = serve(rig, endless, policies={"*": ServerPolicy(bulkhead=Bulkhead(1))})
    pending = dial(rig, server).start("US")
    eventually(lambda: pending.messages)
    pending.cancel()
    assert pending.result().code is Code.CANCELLED
    server.reaches(0)
    SDK.span("SERVER")
    SDK.span("CLIENT")


def crowd(rig, use_executor):
    """A service with one slot and three waiting calls, on a server with four threads."""
    release = rig.event()
    policies = {"rig.Service": ServerPolicy(bulkhead=Bulkhead(1, max_queue=3))}
    guard = ServerGuard(policies, clock=ManualClock())  # a queue that ages refuses its stalest call instead

    def handler(visit):
        return b"ok" if "Other" in visit.method or release.wait(3 * WAIT) else b""

    server = serve(
        rig, handler, guard=guard, pool=guard.executor(4) if use_executor else ThreadPoolExecutor(4)
    )
    client = dial(rig, server, {"*": ClientPolicy(retry=None)})
    calls = [client.start() for _ in range(4)]
    server.reaches(1, waiting=3)
    return server, client, calls, release


def test_isolation_holds(rig, caplog):
    server, client, calls, release = crowd(rig, use_executor=rig.server_kind == "sync")
    assert client.call("rig.Other/UU", timeout=WAIT).code is Code.OK
    assert refusal(client.call(timeout=WAIT).error).reason == "bulkhead_full"
    release.set()
    assert [call.result().code for call in calls] == [Code.OK] * 4
    server.reaches(0)
    assert all(map(theirs, SDK.spans(6, "SERVER")))
    assert "guard.executor" not in caplog.text


def test_without_the_guards_executor_the_cap_holds_and_one_warning_names_it(caplog):
    with Rig() as rig:
        server, _, calls, release = crowd(rig, use_executor=False)
        release.set()
        assert [call.result().code for call in calls] == [Code.OK] * 4
        assert server.most_inside == 1
        assert caplog.text.count("guard.executor(") == 1


def test_health_has_its_thread_with_the_guards_executor():
    def add(native):
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), native)

    with Rig() as rig:
        guard = ServerGuard()
        server = serve(rig, rig.holding()[0], guard=guard, pool=guard.executor(1), add=add)
        client = dial(rig, server)
        stub, ask = health_pb2_grpc.HealthStub(client.channel), health_pb2.HealthCheckRequest()
        client.start()
        server.visited(1)
        assert stub.Check(ask, timeout=WAIT).status == health_pb2.HealthCheckResponse.SERVING
