import asyncio
import contextlib
import gc
import logging
import queue

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from interceptors import (
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Resume,
    ServerGuard,
    ServerPolicy,
    refusal,
)
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code, Rig

LIMITED = {"*": ServerPolicy(bulkhead=Bulkhead(2))}


class Spans:
    def __init__(self):
        exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(exporter))
        self.ended = exporter.get_finished_spans

    def codes(self, count):
        eventually(lambda: len(self.ended()) >= count)
        return [span.attributes["rpc.status_code"] for span in self.ended()]


def endless(visit):
    yield b"first"
    visit.ended.wait(WAIT)
    yield b"unread"


class SyncWatcher(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self):
        self.ends = queue.SimpleQueue()

    def intercept_unary_unary(self, continuation, details, request):
        call = continuation(details, request)
        call.add_done_callback(self.ends.put)
        return call

    intercept_unary_stream = intercept_unary_unary


def aio_watchers(ends):
    async def watch(self, continuation, details, request):
        call = await continuation(details, request)
        call.add_done_callback(ends.put)
        return call

    return [
        type("Unary", (grpc.aio.UnaryUnaryClientInterceptor,), {"intercept_unary_unary": watch})(),
        type("Stream", (grpc.aio.UnaryStreamClientInterceptor,), {"intercept_unary_stream": watch})(),
    ]


@pytest.mark.parametrize("method", ["UU", "US"])
def test_other_interceptors_callbacks_fire_once(rig, method):
    server, outer, inner, guard = rig.server(), SyncWatcher(), SyncWatcher(), ClientGuard()
    clients = [rig.client(server, guard=None) for _ in range(1 if rig.client_kind == "aio" else 2)]
    if rig.client_kind == "aio":

        async def connect():
            stack = [*aio_watchers(outer.ends), *guard.aio_interceptors(), *aio_watchers(inner.ends)]
            await clients[0].channel.close()
            return grpc.aio.insecure_channel(server.target, interceptors=stack)

        clients[0].channel = rig.run(connect())
    else:
        clients[0].channel = grpc.intercept_channel(clients[0].channel, outer, guard.interceptor(), inner)
        beneath = grpc.intercept_channel(clients[1].channel, inner)
        clients[1].channel = grpc.intercept_channel(guard.intercept(beneath), outer)
    for client in clients:
        for outcome in (client.call(method), client.start(method).result()):
            assert outcome.messages == [b"ok"]
            assert outer.ends.get(timeout=WAIT).done() and inner.ends.get(timeout=WAIT).done()
    assert outer.ends.empty() and inner.ends.empty()


def test_an_endless_stream_can_be_cancelled(rig):
    ours, theirs = Spans(), Spans()
    server = rig.server(endless, LIMITED, tracer_provider=theirs.provider)
    stream = rig.client(server, tracer_provider=ours.provider).start("US")
    eventually(lambda: stream.messages)
    stream.cancel()
    outcome = stream.result()
    assert (outcome.code, outcome.messages, outcome.trailers) == (Code.CANCELLED, [b"first"], {})
    assert server.visits[0].ended.wait(WAIT)
    assert ours.codes(1) == theirs.codes(1) == ["CANCELLED"]
    server.reaches(0)


@pytest.mark.parametrize("policies", [None, {}, LIMITED], ids=["unguarded", "default", "bulkhead"])
def test_every_kind_of_aio_streaming_handler(policies):

    async def generates(request, context):
        yield b"1"
        yield b"2"
        context.set_code(Code.ABORTED)

    async def writes(request, context):
        await context.write(b"1")
        await context.write(b"2")
        context.set_code(Code.ABORTED)

    def plain(request, context):
        yield from (b"1", b"2")
        context.set_code(Code.ABORTED)

    with Rig("aio", "aio") as rig:
        handlers = {
            f"{f.__name__}US": grpc.unary_stream_rpc_method_handler(f) for f in (generates, writes, plain)
        }

        async def serve():
            server = grpc.aio.server(
                handlers=[grpc.method_handlers_generic_handler("rig.Service", handlers)],
                interceptors=[] if policies is None else [ServerGuard(policies).aio_interceptor()],
            )
            health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
            target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            await server.start()
            rig.stack.callback(lambda: rig.run(server.stop(0)))
            return target

        client = rig.client(rig.run(serve()))
        for method in handlers:
            outcome = client.call(method)
            assert (outcome.messages, outcome.code) == ([b"1", b"2"], Code.ABORTED)

        async def watch():
            return (
                await health_pb2_grpc.HealthStub(client.channel).Watch(health_pb2.HealthCheckRequest()).read()
            )

        assert rig.run(watch()).status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("method", ["UU", "US"])
@pytest.mark.parametrize("ending", ["abort", "set_code", "crash"])
def test_the_recorded_code_is_the_callers(rig, method, ending, own_log):

    def handler(visit):
        if ending == "abort":
            raise Abort(Code.NOT_FOUND, trailers=(("mine", "1"),))
        visit.context.set_trailing_metadata((("mine", "1"),))
        if ending == "crash":
            raise KeyError("a bug")
        visit.context.set_code(Code.NOT_FOUND)
        return b""

    spans = Spans()
    outcome = rig.client(rig.server(handler, tracer_provider=spans.provider)).call(method)
    assert outcome.code is (Code.UNKNOWN if ending == "crash" else Code.NOT_FOUND)
    assert (outcome.trailers, spans.codes(1)) == ({"mine": "1"}, [outcome.code.name])
    logged = [
        record for record in own_log.records if record.levelno >= logging.WARNING and record.name != "asyncio"
    ]
    assert len(logged) == (ending == "crash")


def test_streams_that_nobody_reads_hold_nothing(rig):
    ours, theirs = Spans(), Spans()
    server = rig.server(endless, LIMITED, tracer_provider=theirs.provider)
    client = rig.client(
        server, {"*": ClientPolicy(bulkhead=Bulkhead(2), retry=None)}, tracer_provider=ours.provider
    )

    async def begin(**options):
        return client.stub("US")(b"", **options)

    async def cancel(call):
        call.cancel()

    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        cancelled = rig.run(begin())
        server.visited(1)
        expired = rig.run(begin(timeout=0.2))
        rig.run(cancel(cancelled))
        assert sorted(ours.codes(2)) == ["CANCELLED", "DEADLINE_EXCEEDED"]
        server.reaches(0)
        theirs.codes(len(server.visits))
        assert client.guard.snapshot()["compartments"]["rig.Service"]["in_use"] == 0
        eventually(expired.done)


@pytest.mark.parametrize("kind", ["sync", "interceptor"])
@pytest.mark.parametrize("retried", [False, True])
def test_dropping_a_sync_stream_cancels_it(kind, retried):
    def handler(visit):
        if retried and visit.number == 1:
            visit.ended.wait(0.1)  # so that it is the reader who meets the error
            raise Abort(Code.UNAVAILABLE)
        yield b"first"
        never.wait(3 * WAIT)

    with Rig(kind) as rig:
        never = rig.event()
        server = rig.server(handler, LIMITED)
        assert next(rig.client(server).stub("rig.Reads/US")(b"")) == b"first"
        assert server.visits[-1].ended.wait(WAIT)
        never.set()
        eventually(lambda: server.compartment("rig.Reads")["in_use"] == 0)


@pytest.mark.parametrize(("method", "resume"), [("SU", None), ("SS", None), ("SS", Resume(lambda *_: None))])
def test_a_refusal_in_the_middle_of_an_aio_write_is_still_a_refusal(rig, method, resume):
    server = rig.server(policies={"*": ServerPolicy(rate_limit=RateLimit(0.001, 1))})
    client = rig.client(server, {"rig.Service/SS": ClientPolicy(resume=resume)}, kind="aio")
    client.call()
    outcomes = [client.start(method, iter([b"x"] * 1000)).result() for _ in range(40)]
    assert {(outcome.code, refusal(outcome.error).reason) for outcome in outcomes} == {
        (Code.RESOURCE_EXHAUSTED, "rate_limited")
    }


def test_an_aio_stream_can_be_written_and_read():
    async def talk(stub):
        call = stub()
        await call.write(b"a")
        await call.write(b"b")
        await call.done_writing()
        return [await call.read(), await call.read(), await call.read()], await call.code()

    with Rig("aio", "aio") as rig:
        stub = rig.client(rig.server(lambda visit: visit.requests)).stub("SS")
        assert rig.run(asyncio.wait_for(talk(stub), WAIT)) == ([b"a", b"b", grpc.aio.EOF], Code.OK)


def test_grpcio_loses_a_cancellation_that_comes_as_an_interceptor_returns():
    """No guard is involved. It is why the docs say to cancel an aio stream in a `finally`."""

    class CancelsTheReader(grpc.aio.UnaryStreamClientInterceptor):
        async def intercept_unary_stream(self, continuation, details, request):
            await asyncio.sleep(0)  # lets the reader begin
            asyncio.current_task().get_loop().call_soon(self.reader.cancel)
            return await continuation(details, request)

    async def read(target):
        interceptor = CancelsTheReader()
        async with grpc.aio.insecure_channel(target, interceptors=[interceptor]) as channel:
            call = channel.unary_stream("/rig.Service/US")(b"")
            interceptor.reader = asyncio.ensure_future(call.read())
            await asyncio.wait([interceptor.reader])
            return interceptor.reader.cancelled(), call.cancel()

    with Rig("aio", "aio") as rig:
        assert rig.run(read(rig.server(endless, guard=None).target)) == (True, True)
