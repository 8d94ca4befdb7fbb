"""An aio server ends a stream whose caller is not reading. The caller gets the status once it does."""

import asyncio
import threading

import grpc
import pytest

from interceptors import Bulkhead, ServerGuard, ServerPolicy
from tests.streams.tools import IDLE, Rig, handlers, idle_timeouts, serve
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, path

OVER_THE_WINDOW = b"x" * (12 << 20)
FIXED_WINDOW = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]


@pytest.fixture
def rig():
    with Rig("sync", "aio") as rig:
        yield rig


def start(rig, handler, **policy):
    guard = ServerGuard({"rig.Service/US": ServerPolicy(bulkhead=Bulkhead(1), **policy)})
    channel = rig.stack.enter_context(
        grpc.insecure_channel(serve(rig, guard, handlers(US=handler))[1], FIXED_WINDOW)
    )
    call = channel.unary_stream(path("US"))(b"", timeout=2 * WAIT)
    return guard, call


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
    eventually(lambda: not any(slots["in_use"] for slots in guard.snapshot()["compartments"].values()))
    expected = [*map(len, responses)], Code.DEADLINE_EXCEEDED, f"{path('US')} ran out of time"
    assert read_to_the_end(call) == expected


def test_a_policy_timeout_during_the_handlers_own_headers(rig):
    async def handler(request, context):
        threading.Event().wait(timeout)  # holds the loop, so the timer is due as the send begins
        await context.send_initial_metadata([("x-own", "1")])
        await asyncio.Event().wait()

    timeout = 0.2
    call = start(rig, handler, timeout=timeout)[1]
    assert read_to_the_end(call) == ([], Code.DEADLINE_EXCEEDED, f"{path('US')} ran out of time")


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
