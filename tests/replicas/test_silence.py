"""A connection that has gone silent is replaced. Asking whether it has costs a healthy one nothing."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

from interceptors import ClientGuard, ClientPolicy, _threads
from interceptors._client.replicas import address, hello
from tests.replicas.test_connections import after_chores, dials, members, named
from tests.replicas.workers import Wire, Workers
from tests.support.components import eventually, freeze
from tests.support.rig import Code

NO_BREAKER = {"*": ClientPolicy(breaker=None)}


@pytest.fixture
def impatient(monkeypatch, brisk):
    monkeypatch.setattr(hello, "PATIENCE", 0.3)
    monkeypatch.setattr(address, "HELLO_EVERY", 0.05)


def heard(monkeypatch, step):
    done, run = [], getattr(address.Address, step)
    monkeypatch.setattr(address.Address, step, lambda *given, **named: done.append(run(*given, **named)))
    return done


def time_out(client, times=2):
    assert {client.call(timeout=0.05).code for _ in range(times)} == {Code.DEADLINE_EXCEEDED}


def unguarded(rig, behavior, threads, **settings):
    """It serves health checks, and every other method with `behavior`."""

    class Rig(grpc.GenericRpcHandler):
        def service(self, details):
            return (
                grpc.unary_unary_rpc_method_handler(behavior) if details.method.startswith("/rig") else None
            )

    server = grpc.server(ThreadPoolExecutor(threads), [Rig()], **settings)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    rig.stack.callback(lambda: server.stop(0).wait())
    return f"127.0.0.1:{port}"


@pytest.mark.parametrize("connections", [1, 2])
def test_a_connection_that_goes_silent_is_replaced(fleet, impatient, connections):
    wire = Wire(fleet.rig.stack, fleet.rig.server().target)
    client = fleet.open(wire.target, NO_BREAKER, connections=connections)
    assert client.call().code is Code.OK
    wire.silence()
    eventually(lambda: client.call(timeout=0.2).code is Code.OK)
    assert len(members(client)) == 1


def test_one_call_that_times_out_brings_no_ping(fleet, monkeypatch, brisk):
    replies = heard(monkeypatch, "_greeted")
    client = fleet.client([fleet.rig.server(fleet.rig.holding()[0])])
    time_out(client, 1)
    after_chores(monkeypatch, 20)
    assert not replies
    time_out(client, 1)
    eventually(lambda: replies)


def test_a_ping_takes_no_thread_or_slot_of_a_busy_server(fleet, monkeypatch, brisk):
    replies, made, release = heard(monkeypatch, "_greeted"), dials(monkeypatch), threading.Event()
    target = unguarded(fleet.rig, lambda *_: b"%d" % release.wait(), 1, maximum_concurrent_rpcs=3)
    fleet.rig.stack.callback(release.set)
    client = fleet.open(target, NO_BREAKER).connected(1)
    time_out(client)
    eventually(lambda: replies)
    time_out(client, 1)  # in the last slot
    assert len(made) == 1


def test_a_connection_to_a_server_that_was_paused_is_kept(fleet, monkeypatch, impatient):
    workers, compared = Workers(fleet.rig.stack).start(1, "unguarded"), heard(monkeypatch, "_take")
    client, compare = fleet.open(workers.target, NO_BREAKER).connected(1), address.Address._compare
    before, (process,) = members(client), workers.running

    def wake_and_compare(*given):
        monkeypatch.setattr(hello, "PATIENCE", 30)
        compare(*given)
        process.send_signal(signal.SIGCONT)

    monkeypatch.setattr(address.Address, "_compare", wake_and_compare)
    freeze(process.pid)
    time_out(client)
    eventually(lambda: compared)
    assert members(client) == before


def test_a_call_in_flight_outlives_the_replacing_of_its_connection(fleet, monkeypatch, impatient):
    """The connection has room for one call, so it seems silent."""
    began, release = threading.Event(), threading.Event()

    def behavior(request, context):
        return b"%d" % (request != b"long" or began.set() or release.wait())

    target = unguarded(fleet.rig, behavior, 2, options=[("grpc.max_concurrent_streams", 1)])
    fleet.rig.stack.callback(release.set)
    client = fleet.open(target, NO_BREAKER)
    before, long = members(client.connected(1)), client.start(request=b"long")
    assert began.wait(30)
    eventually(lambda: client.call(timeout=0.2).code is Code.OK)
    after_chores(monkeypatch, 5)
    release.set()
    assert members(client) != before and long.result().code is Code.OK


def test_a_fork_does_not_wait_for_a_ping(rig, monkeypatch, brisk):
    monkeypatch.setattr(hello, "PATIENCE", 60)
    server, forks, sent = Wire(rig.stack, rig.server().target), _threads._FORKS, threading.Event()
    stub = rig.stack.enter_context(ClientGuard(NO_BREAKER).channel(server.target)).unary_unary(
        "/rig.Service/UU"
    )
    assert stub(b"") == b"ok"
    server.silence()
    monkeypatch.setattr(_threads, "is_forking", lambda: sent.set() or forks.is_forking())
    for _ in range(2):
        assert stub.future(b"", timeout=0.05).code() is Code.DEADLINE_EXCEEDED
    assert sent.wait(30)
    forks.begin()
    try:
        eventually(lambda: not forks._inside)
        sent.clear()
    finally:
        forks.end()
    assert sent.wait(30)  # again


def test_a_worker_that_has_hung_gets_no_new_connection_until_it_answers(fleet, monkeypatch, impatient):
    """gRPC's own threads still accept its connections. Two servers of this process stand for the workers."""
    awake, asked = threading.Event(), []

    def serve(target, process, behavior):
        def answer(request, context):
            behavior()
            context.set_trailing_metadata([("x-server-id", process)])
            return b""

        check = {"Check": grpc.unary_unary_rpc_method_handler(answer)}
        server = grpc.server(
            ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("grpc.health.v1.Health", check)]
        )
        port = server.add_insecure_port(target)
        server.start()
        fleet.rig.stack.callback(lambda: (awake.set(), server.stop(0).wait()))
        return f"127.0.0.1:{port}"

    target = serve("127.0.0.1:0", "aa", lambda: None)
    client, dialled = named(fleet.open(target, connections=4), 1), address.Address._dialled

    def note(self, replica, owner, replies):
        dialled(self, replica, owner, replies)
        if replies.timed_out:
            asked.append(replica in self.replicas)

    monkeypatch.setattr(address.Address, "_dialled", note)
    monkeypatch.setattr(address.Search, "update", lambda self, *_: setattr(self, "dials", 1))
    serve(target, "bb", awake.wait)
    eventually(lambda: len(asked) >= 2)
    assert not any(asked)
    awake.set()
    named(client, 2)
