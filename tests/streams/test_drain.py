import asyncio
import signal
import socket
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from interceptors import Breaker, Bulkhead, ClientPolicy, PolicyError, RateLimit, ServerGuard, ServerPolicy
from tests.streams.tools import BIG, STREAMS, Rig, serve, silent_after, stalling
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code, path

LONG = 3 * WAIT  # a test that waits this out fails
MARK = {"x-draining": "1"}
Status = health_pb2.HealthCheckResponse


def draining(rig, server, guard=None, **settings):
    """Begins a drain, and returns its future."""
    native, guard = getattr(server, "native", server), guard or server.guard
    if isinstance(native, grpc.Server):
        future = rig.threads.submit(guard.drain, native, **settings)
        rig.stack.callback(guard.drain, native, 0, 0)
    else:
        future = asyncio.run_coroutine_threadsafe(guard.aio_drain(native, **settings), rig.loop)
        rig.stack.callback(lambda: rig.run(guard.aio_drain(native, 0, 0)))
    return future


def marked(client):
    eventually(lambda: "x-draining" in client.call().trailers)


@pytest.mark.parametrize("enforce", [True, False])
def test_during_the_notice_every_answer_is_served_and_marked(servers, enforce):
    def handler(visit):
        if visit.requests == [b"fail"]:
            raise Abort(Code.NOT_FOUND, trailers=(("own", "1"),))
        return b"ok"

    server = servers.server(handler, {"*": ServerPolicy(enforce=enforce)})
    client = servers.client(server, guard=None)
    assert client.call().trailers == {}
    drain = draining(servers, server, notice=LONG)
    marked(client)
    for shape in SHAPES:
        good, bad = client.call(shape), client.call(shape, b"fail")
        assert (good.messages, good.trailers) == ([b"ok"], MARK)
        assert (bad.code, bad.trailers) == (Code.NOT_FOUND, {"own": "1", **MARK})
    assert servers.client(server).call().messages == [b"ok"], "a new connection, from a guarded caller"
    assert not drain.done()


def test_refusals_are_marked_and_a_relayed_mark_is_dropped(servers):
    def relay(visit):
        raise Abort(Code.NOT_FOUND, trailers=(("x-draining", "1"), ("x-idle", "server")))

    server = servers.server(relay, {"*": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1))})
    client = servers.client(server, guard=None)
    assert client.call().trailers == {}
    draining(servers, server, notice=LONG)
    marked(client)
    assert client.call().code == Code.RESOURCE_EXHAUSTED


def test_it_lasts_the_whole_notice_and_then_no_longer_than_the_work(servers):
    handler, release = servers.holding()
    server = servers.server(handler, {"*": ServerPolicy(bulkhead=Bulkhead(2, max_queue=4, max_wait=LONG))})
    client = servers.client(server, guard=None)
    calls = [client.start(shape) for shape in SHAPES]
    server.reaches(2, waiting=2)
    began, drain = time.monotonic(), draining(servers, server, notice=0.2, grace=LONG)
    # grpcio may never answer a call that arrives just as it stops, so each has a timeout.
    eventually(lambda: client.call("rig.Other/UU", b"garbage", timeout=1).code == Code.UNAVAILABLE)
    assert time.monotonic() - began >= 0.2
    assert not drain.done()
    release.set()
    assert [call.result().code for call in calls] == [Code.OK] * 4
    assert drain.result(WAIT) == 0


def test_what_is_left_at_the_end_of_the_grace_is_cut_and_counted(servers):
    server = servers.server(stalling(servers)[0])
    client = servers.client(server, guard=None)
    streams = [client.start(shape) for shape in STREAMS] + [client.start("SS", silent_after(servers, b"1"))]
    unary = client.start("UU")
    server.visited(5)
    assert draining(servers, server, notice=0, grace=0.05).result(WAIT) == 5
    assert [(call.result().code, call.result().trailers) for call in streams] == [
        (Code.UNAVAILABLE, MARK)
    ] * 4
    assert unary.result().code == Code.UNAVAILABLE
    assert draining(servers, server).result(2) == 5, "a second call returns at once"


def test_an_upload_that_is_cut_does_not_look_complete(servers):
    completed = []
    server = servers.server(lambda visit: completed.append(visit) or b"ok")
    servers.client(server, guard=None).start("SU", silent_after(servers, b"1"))
    server.visited(1)
    assert draining(servers, server, notice=0, grace=0).result(WAIT) == 1
    eventually(lambda: server.inside == 0)
    assert not completed


def test_a_caller_that_does_not_read_cannot_hold_it_up(servers):
    server = servers.server(lambda visit: [BIG] * 64)
    unread = servers.client(server, guard=None).stub("US")(b"")
    next(unread)
    assert draining(servers, server, notice=0, grace=0.2).result(WAIT) == 1
    with pytest.raises(grpc.RpcError) as error:
        list(unread)
    assert error.value.code() == Code.UNAVAILABLE


def test_a_silent_connection_does_not_hold_it_up(rig):
    server = rig.server()
    host, port = server.target.split(":")
    with socket.create_connection((host, int(port))):
        rig.client(server, guard=None).call()
        assert draining(rig, server, notice=0, grace=LONG).result(WAIT / 2) == 0


def test_a_response_that_is_still_being_sent_gets_the_grace(rig):
    server = rig.server(lambda visit: BIG * 3)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    channel = rig.client(server, guard=None, kind="sync", options=options).channel
    unread = channel.unary_stream(path("UU"))(b"")
    server.visited(1)
    drain = draining(rig, server, notice=0, grace=LONG)
    with pytest.raises(TimeoutError):
        drain.result(1.5)
    assert list(unread) == [BIG * 3]
    assert drain.result(WAIT) == 0


@pytest.mark.parametrize("kind", ["sync", "plain"])
def test_a_handler_that_outlasts_its_caller_gets_the_grace(kind):
    with Rig("sync", kind) as rig:
        handler, release = rig.holding()
        server = rig.server(handler)
        call = rig.client(server, guard=None).start()
        server.visited(1)
        call.cancel()
        drain = draining(rig, server, notice=0, grace=LONG)
        with pytest.raises(TimeoutError):
            drain.result(0.3)
        release.set()
        assert drain.result(WAIT) == 0


def serve_health(rig, guard):
    async def make():
        return health.aio.HealthServicer()

    servicer = health.HealthServicer() if rig.server_kind == "sync" else rig.run(make())
    server, target = serve(rig, guard, lambda to: health_pb2_grpc.add_HealthServicer_to_server(servicer, to))
    return servicer, server, health_pb2_grpc.HealthStub(rig.client(target, guard=None, kind="sync").channel)


def test_health_watches_hear_of_it_and_do_not_hold_it_up(rig):
    servicer, server, stub = serve_health(rig, guard := ServerGuard())
    watch = stub.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == Status.SERVING
    assert draining(rig, server, guard, notice=0, grace=LONG, health=servicer).result(WAIT) == 0
    assert next(watch).status == Status.NOT_SERVING
    assert watch.code() == Code.UNAVAILABLE


def test_watchers_that_leave_on_not_serving_do_not_freeze_the_server(rig):
    servicer, server, stub = serve_health(rig, guard := ServerGuard())
    watches = [stub.Watch(health_pb2.HealthCheckRequest()) for _ in range(30)]
    assert all(next(watch).status == Status.SERVING for watch in watches)
    leaving = [rig.threads.submit(lambda each=watch: next(each) and each.cancel()) for watch in watches]
    draining(rig, server, guard, notice=LONG, health=servicer)
    assert all(each.result(WAIT) for each in leaving)
    assert stub.Check(health_pb2.HealthCheckRequest(), timeout=WAIT).status == Status.NOT_SERVING


def test_a_second_call_can_hurry_the_first(servers):
    server = servers.server(stalling(servers)[0])
    servers.client(server, guard=None).start("US")
    server.visited(1)
    first, second = draining(servers, server, notice=LONG), draining(servers, server, notice=0, grace=0)
    assert (first.result(WAIT), second.result(WAIT)) == (1, 1)


def test_a_signal_may_begin_a_drain_in_the_middle_of_one():
    with Rig() as rig:
        server, inner = rig.server(), []
        client, main = rig.client(server, guard=None), threading.get_ident()
        old = signal.signal(
            signal.SIGUSR1, lambda *_: inner.append(server.guard.drain(server.native, 0, WAIT))
        )
        rig.stack.callback(signal.signal, signal.SIGUSR1, old)
        rig.threads.submit(lambda: marked(client) or signal.pthread_kill(main, signal.SIGUSR1))
        assert (server.guard.drain(server.native, notice=LONG), inner) == (0, [0])


def test_a_signal_that_finds_wait_for_termination_holding_its_lock_does_not_hang_the_drain():
    with Rig() as rig:
        server = rig.server()
        with server.native._state.termination_event._cond:  # which it takes ten times a second
            assert rig.threads.submit(server.guard.drain, server.native, 0, 0.1).result(WAIT) == 0
        assert not server.native.wait_for_termination(WAIT), "it did not time out"


def test_an_aio_drain_goes_on_when_its_caller_is_cancelled():
    with Rig("sync", "aio") as rig:
        server = rig.server()
        drain = draining(rig, server, notice=0.3)
        eventually(lambda: rig.client(server, guard=None).call().trailers or drain.done())
        drain.cancel()
        rig.run(asyncio.wait_for(server.native.wait_for_termination(), WAIT))


def test_the_guards_other_servers_are_left_alone(servers):
    handler, release = stalling(servers)
    old = servers.server(handler)
    new = servers.server(handler, guard=old.guard)
    call = servers.client(new, guard=None).start("US")
    new.visited(1)
    assert draining(servers, old, notice=0, grace=0).result(WAIT) == 0
    release.set()
    assert (call.result().code, call.result().trailers) == (Code.OK, {})


def test_mistakes_are_named_before_anything_stops():
    with Rig() as rig:
        sync, aio = rig.server(), rig.server(kind="aio")
        for settings, message in [
            ({"notice": -1}, "drain: notice must be seconds .* not -1"),
            ({"grace": None}, "drain: grace must be seconds .* not None"),
            ({"health": True}, "drain: health must be the server's HealthServicer"),
            ({"health": health.aio.HealthServicer()}, "not one from health.aio"),
        ]:
            with pytest.raises(PolicyError, match=message):
                sync.guard.drain(sync.native, **settings)
        with pytest.raises(PolicyError, match="takes aio_drain"):
            aio.guard.drain(aio.native)
        with pytest.raises(PolicyError, match="takes drain"):
            rig.run(sync.guard.aio_drain(sync.native))
        assert rig.client(sync, guard=None).call().trailers == {}


@pytest.mark.parametrize(
    "breaker", [Breaker(), Breaker(consecutive_failures=1)], ids=["default", "thresholds"]
)
def test_streams_that_are_cut_do_not_count_against_the_callers_breaker(rig, breaker):
    server = rig.server(stalling(rig)[0])
    client = rig.client(server, {"*": ClientPolicy(breaker=breaker)})
    calls = [client.start("US") for _ in range(12)]
    server.visited(12)
    assert draining(rig, server, notice=0, grace=0).result(WAIT) == 12
    assert {call.result().code for call in calls} == {Code.UNAVAILABLE}
    assert client.state("US")["breaker"] == "closed"
