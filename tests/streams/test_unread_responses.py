"""An aio server ends a stream whose caller is not reading. The caller gets the status once it does."""

import asyncio
import contextlib
import contextvars
import sys
import threading

import grpc
import pytest

from interceptors import Bulkhead, ServerGuard, ServerPolicy
from interceptors._private import grpcio
from tests.streams.tools import IDLE, Rig, handlers, idle_timeouts, serve
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, path

OVER_THE_WINDOW = b"x" * (12 << 20)
FIXED_WINDOW = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]


@pytest.fixture
def rig():
    with Rig("sync", "aio") as rig:
        yield rig


def call_to(rig, target):
    channel = rig.stack.enter_context(grpc.insecure_channel(target, FIXED_WINDOW))
    return channel.unary_stream(path("US"))(b"", timeout=2 * WAIT)


def start(rig, handler, **policy):
    guard = ServerGuard({"rig.Service/US": ServerPolicy(bulkhead=Bulkhead(1), **policy)})
    return guard, call_to(rig, serve(rig, guard, handlers(US=handler))[1])


def slot_returns(guard):
    eventually(lambda: not any(slots["in_use"] for slots in guard.snapshot()["compartments"].values()))


def timed_out(seconds):
    return f"{path('US')} ran out of time (the deadline was set by ServerPolicy.timeout = {seconds} s)"


def read_to_the_end(call):
    sizes = []
    with pytest.raises(grpc.RpcError):
        sizes.extend(map(len, call))
    return sizes, call.code(), call.details()


@pytest.mark.parametrize("before", [[], [b"small"]], ids=["first", "later"])
@pytest.mark.parametrize("kind", ["writer", "generator"])
def test_a_policy_timeout_frees_the_handler_and_its_status_follows_the_responses(rig, kind, before):
    cleaned_up, responses = threading.Event(), [*before, OVER_THE_WINDOW]

    async def writer(request, context):
        try:
            for response in responses:
                await context.write(response)
            await asyncio.Event().wait()
        finally:
            cleaned_up.set()

    async def generator(request, context):
        try:
            for response in responses:
                yield response
            await asyncio.Event().wait()
        finally:
            cleaned_up.set()

    guard, call = start(rig, writer if kind == "writer" else generator, timeout=0.5)
    assert cleaned_up.wait(WAIT)
    slot_returns(guard)
    expected = [*map(len, responses)], Code.DEADLINE_EXCEEDED, timed_out(0.5)
    assert read_to_the_end(call) == expected


@pytest.mark.parametrize("before", [[], [b"small"]], ids=["first", "later"])
@pytest.mark.parametrize(
    ("reaction", "code"),
    [
        ("returns", Code.OK),
        ("raises", Code.UNKNOWN),
        ("aborts", Code.ABORTED),
        ("writes", Code.DEADLINE_EXCEEDED),
    ],
)
def test_a_handler_that_catches_the_timeout_in_a_write_still_sends_a_status(rig, before, reaction, code):
    cancelled, responses = threading.Event(), [*before, OVER_THE_WINDOW]

    async def handler(request, context):
        with contextlib.suppress(asyncio.CancelledError):
            for response in responses:
                await context.write(response)
        cancelled.set()
        if reaction == "raises":
            raise RuntimeError("the clean-up failed")
        if reaction == "aborts":
            await context.abort(Code.ABORTED, "gave up")
        if reaction == "writes":
            await context.write(b"bye")

    guard, call = start(rig, handler, timeout=0.5)
    assert cancelled.wait(WAIT)
    if reaction != "aborts":  # that handler is still running, inside `abort`
        slot_returns(guard)
    sizes = []
    with contextlib.suppress(grpc.RpcError):
        sizes.extend(map(len, call))
    assert (sizes, call.code()) == ([*map(len, responses)], code)
    assert call.time_remaining() > 0, "the status is the server's"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="a task does not give its context")
def test_a_generator_that_times_out_at_a_yield_cleans_up_in_its_own_context(rig):
    variable, cleaned_up = contextvars.ContextVar("variable"), threading.Event()

    async def handler(request, context):
        token = variable.set(1)
        try:
            yield OVER_THE_WINDOW
        finally:
            variable.reset(token)
            cleaned_up.set()

    call = start(rig, handler, timeout=0.2)[1]
    assert cleaned_up.wait(WAIT)
    assert read_to_the_end(call)[1] == Code.DEADLINE_EXCEEDED


@pytest.mark.parametrize("policy", [{}, {"timeout": 3 * WAIT}], ids=["default", "timeout"])
@pytest.mark.parametrize("kind", ["writer", "generator"])
def test_a_drain_marks_a_stream_that_it_cuts_during_the_first_response(rig, monkeypatch, kind, policy):
    monkeypatch.setattr("interceptors._server.drain._FLUSH", WAIT)
    sending, cutting, headers_sent = threading.Event(), threading.Event(), grpcio.headers_sent
    monkeypatch.setattr(grpcio, "headers_sent", lambda context: cutting.set() or headers_sent(context))

    async def writer(request, context):
        sending.set()
        await context.write(OVER_THE_WINDOW)
        await asyncio.Event().wait()

    async def generator(request, context):
        sending.set()
        yield OVER_THE_WINDOW
        await asyncio.Event().wait()

    guard = ServerGuard({"rig.Service/US": ServerPolicy(**policy)})
    server, target = serve(rig, guard, handlers(US=writer if kind == "writer" else generator))
    call = call_to(rig, target)
    assert sending.wait(WAIT)
    drain = asyncio.run_coroutine_threadsafe(guard.aio_drain(server, notice=0, grace=0), rig.loop)
    assert cutting.wait(WAIT)
    assert read_to_the_end(call)[:2] == ([len(OVER_THE_WINDOW)], Code.UNAVAILABLE)
    assert ("x-draining", "1") in call.trailing_metadata()
    assert drain.result(WAIT) == 1


@pytest.mark.parametrize("send", ["headers", "response", "headers from a thread"])
def test_an_idle_timeout_after_a_first_send_that_failed(rig, send):
    release = rig.event()

    async def handler(request, context):
        with pytest.raises((TypeError, ValueError)):
            await (context.write(5) if send == "response" else context.send_initial_metadata([("x-own", 5)]))
        await asyncio.Event().wait()

    def threaded(request, context):
        with pytest.raises((TypeError, ValueError)):
            context.send_initial_metadata([("x-own", 5)])
        release.wait(3 * WAIT)
        yield from ()

    call = start(rig, threaded if "thread" in send else handler, idle_timeout=IDLE)[1]
    assert "was idle" in read_to_the_end(call)[2]


def test_the_context_takes_grpcios_keywords(rig):
    async def handler(request, context):
        await context.send_initial_metadata(metadata=[("x-own", "1")])
        await context.write(message=b"a")
        context.set_trailing_metadata(metadata=[("x-own", "2")])
        await context.abort(code=Code.NOT_FOUND, details="none")

    call = start(rig, handler)[1]
    assert read_to_the_end(call) == ([1], Code.NOT_FOUND, "none")
    assert ("x-own", "1") in call.initial_metadata()


def test_a_policy_timeout_during_the_handlers_own_headers(rig):
    async def handler(request, context):
        threading.Event().wait(timeout)  # holds the loop, so the timer is due as the send begins
        await context.send_initial_metadata([("x-own", "1")])
        await asyncio.Event().wait()

    timeout = 0.2
    call = start(rig, handler, timeout=timeout)[1]
    assert read_to_the_end(call) == ([], Code.DEADLINE_EXCEEDED, timed_out(0.2))


def test_an_idle_timeout_while_a_threads_first_response_is_unread(rig):
    release = rig.event()

    def handler(request, context):
        yield OVER_THE_WINDOW
        release.wait(3 * WAIT)

    guard, call = start(rig, handler, idle_timeout=5 * IDLE)
    eventually(lambda: "rig.Service/US" in guard.snapshot()["methods"] and idle_timeouts(guard, "US"))
    sizes, code, details = read_to_the_end(call)
    assert (sizes, code) == ([len(OVER_THE_WINDOW)], Code.DEADLINE_EXCEEDED)
    assert "was idle" in details
