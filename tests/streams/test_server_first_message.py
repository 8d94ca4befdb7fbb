"""`ServerPolicy.first_message_timeout`, on each kind of server."""

import gc
import time

import pytest

from interceptors import Bulkhead, ServerGuard, ServerPolicy, Shed, refusal
from tests.streams.tools import IDLE, ROOMY, Rig, handlers, serve, stalling
from tests.support.components import eventually
from tests.support.rig import WAIT, Code

WHY = "no message within ServerPolicy.first_message_timeout = 0.1 s"
responding = pytest.mark.parametrize("shape", ["US", "SS"])


def policies(shape, seconds=IDLE, **more):
    return {f"rig.Service/{shape}": ServerPolicy(first_message_timeout=seconds, **more)}


def slow(visit):
    time.sleep(3 * IDLE)
    return b"ok"


@responding
@pytest.mark.parametrize("more", [{}, {"shed": Shed()}, {"bulkhead": Bulkhead(2), "idle_timeout": WAIT}])
def test_a_stream_that_has_sent_nothing_is_ended(servers, shape, more, caplog):
    gc.collect()  # asyncio logs other tests' dropped futures when they are collected
    caplog.clear()
    handler, release = stalling(servers)
    server = servers.server(handler, policies(shape, **more))
    outcome = servers.client(server, guard=None).call(shape)
    assert (outcome.code, outcome.messages) == (Code.DEADLINE_EXCEEDED, [])
    assert WHY in outcome.details or "too little time is left" in outcome.details
    release.set()
    server.reaches(0) if not more else eventually(
        lambda: not server.compartment(f"rig.Service/{shape}")["in_use"]
    )
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    if server.kind == "sync":  # it would wait for ever for a second status
        assert server.native.stop(WAIT).wait(WAIT / 2)


@responding
def test_after_its_first_message_a_stream_may_be_quiet(servers, shape):
    def handler(visit):
        yield b"1"
        time.sleep(1.2 * ROOMY)
        yield b"2"

    server = servers.server(handler, policies(shape, ROOMY))
    outcome = servers.client(server, guard=None).call(shape)
    assert (outcome.code, outcome.messages) == (Code.OK, [b"1", b"2"])
    assert server.visits[0].remaining is None  # the handler's own calls may take as long as the stream


def test_headers_are_no_message():
    async def handler(request, context):
        await context.send_initial_metadata((("open", "yes"),))
        await context.read()
        await context.read()

    with Rig("sync", "aio") as rig:
        _, target = serve(rig, ServerGuard(policies("SS")), handlers(SS=handler))
        never = rig.event()
        outcome = rig.client(target, guard=None).start("SS", iter(never.wait, True)).result()
    assert outcome.code == Code.DEADLINE_EXCEEDED and WHY in outcome.details


@pytest.mark.parametrize("key", ["*", "rig.Service"])
def test_it_applies_only_under_the_methods_own_key(servers, key):
    server = servers.server(slow, {key: ServerPolicy(first_message_timeout=IDLE)})
    assert servers.client(server, guard=None).call("US").code == Code.OK


@pytest.mark.parametrize("shape", ["UU", "SU"])
def test_it_covers_only_response_streams(servers, shape):
    assert servers.client(servers.server(slow, policies(shape)), guard=None).call(shape).code == Code.OK


@responding
@pytest.mark.parametrize("more", [{"shed": Shed(max_limit=1)}, {"bulkhead": Bulkhead(1)}])
def test_it_counts_from_arrival_and_ends_a_wait_in_the_queue(servers, shape, more):
    server = servers.server(stalling(servers, b"1")[0], policies(shape, ROOMY, **more))
    client = servers.client(server, guard=None)
    holder = client.start(shape)
    eventually(lambda: holder.messages)
    outcome = client.call(shape)
    assert (outcome.code, refusal(outcome.error).reason) == (Code.DEADLINE_EXCEEDED, "cannot_finish")
    assert len(server.visits) == 1 and not holder.done()


@responding
@pytest.mark.parametrize("kind", ["sync", "plain"])
def test_it_ends_a_wait_for_a_thread(kind, shape):
    with Rig("sync", kind) as rig:
        handler, release = rig.holding()
        server = rig.server(handler, policies(shape), workers=1)
        client = rig.client(server, guard=None)
        holder = client.start("UU")
        server.visited(1)
        outcome = client.call(shape)
        assert outcome.code == Code.DEADLINE_EXCEEDED and WHY in outcome.details
        release.set()
        assert holder.result().code == client.call("UU").code == Code.OK
        assert [visit.method[-2:] for visit in server.visits] == ["UU", "UU"]


def test_a_guard_that_only_observes_counts_the_stream_and_lets_it_run(servers):
    server = servers.server(slow, policies("US", enforce=False))
    assert servers.client(server, guard=None).call("US").messages == [b"ok"]
    eventually(lambda: server.guard.snapshot()["methods"]["rig.Service/US"]["would_refuse"] == {"expired": 1})


def test_it_covers_a_handler_that_sends_from_elsewhere():
    def handler(request, context, send):
        if request == b"speak":
            send(b"1")

    handler.experimental_non_blocking = True
    with Rig("sync", "sync") as rig:
        _, target = serve(rig, ServerGuard(policies("US", ROOMY)), handlers(US=handler))
        client = rig.client(target, guard=None)
        speaking = client.start("US", b"speak")
        eventually(lambda: speaking.messages)
        assert client.call("US").code == Code.DEADLINE_EXCEEDED and not speaking.done()
