import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from interceptors import Bulkhead, ClientPolicy, RateLimit, ServerGuard, ServerPolicy, Shed, priority, refusal
from interceptors.testing import ManualClock
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, Rig

NO_RETRY = {"*": ClientPolicy(retry=None, breaker=None)}


def limited(**fields):
    return {"*": ServerPolicy(**fields)}


def test_waiters_that_leave_take_no_capacity_with_them(rig):
    hold, release = rig.holding()
    server = rig.server(hold, limited(bulkhead=Bulkhead(1, max_queue=10)))
    client = rig.client(server, NO_RETRY)
    for _ in range(5):
        release.clear()
        first = client.start()
        server.reaches(1)
        timed_out = [client.start(timeout=0.03) for _ in range(5)]
        assert {pending.result().code for pending in timed_out} == {Code.DEADLINE_EXCEEDED}
        server.reaches(1)
        sixth, seventh = client.start(), client.start()
        server.reaches(1, waiting=2)
        release.set()
        sixth.cancel()
        assert first.result().code is seventh.result().code is Code.OK
        server.reaches(0)
    assert (server.most_inside, server.compartment()["limit"]) == (1, 1)


@pytest.mark.parametrize("kind", ["sync", "plain"])
def test_a_slot_is_held_until_the_handler_ends(kind):
    with Rig("sync", kind) as rig:
        hold, release = rig.holding()
        server = rig.server(hold, limited(bulkhead=Bulkhead(1, max_queue=0)))
        client = rig.client(server, NO_RETRY)
        gone = client.start()
        server.visited(1)
        gone.cancel()
        assert [client.call().code for _ in range(20)] == [Code.RESOURCE_EXHAUSTED] * 20
        release.set()
        server.reaches(0)


def test_no_caller_takes_more_than_its_share(rig):
    hold, release = rig.holding()
    server = rig.server(hold, limited(bulkhead=Bulkhead(4, max_queue=4, per="x-client-id", max_share=0.5)))
    client = rig.client(server, NO_RETRY)
    greedy = [client.start(metadata=[("x-client-id", "greedy")]) for _ in range(10)]
    eventually(lambda: sum(pending.done() for pending in greedy) == 6)
    server.reaches(2, waiting=2)
    modest = client.start(metadata=[("x-client-id", "modest")])
    server.reaches(3, waiting=2)
    release.set()
    assert modest.result().code is Code.OK
    assert [pending.result().code for pending in greedy].count(Code.OK) == 4


def test_a_method_key_makes_a_compartment_of_its_own(rig):
    hold, _ = rig.holding()
    full = ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))
    server = rig.server(hold, {"rig.Service": full, "rig.Service/US": full})
    client = rig.client(server, NO_RETRY)
    client.start("US")
    client.start("AUU")
    server.visited(2)
    assert refusal(client.call("BUU").error).reason == "bulkhead_full"
    assert set(server.guard.snapshot()["compartments"]) == {"rig.Service", "rig.Service/US"}


def test_a_rate_limit_is_one_bucket_for_its_key(rig):
    server = rig.server(policies=limited(rate_limit=RateLimit(1)), clock=ManualClock())
    client = rig.client(server, NO_RETRY)
    assert [client.call(method).code for method in ("UU", "rig.Other/US")] == [
        Code.OK,
        Code.RESOURCE_EXHAUSTED,
    ]


def test_health_checks_answer_when_every_worker_is_busy():
    release, entered = threading.Event(), threading.Event()

    def hold(request, context):
        entered.set()
        release.wait(3 * WAIT)

    handler = grpc.unary_unary_rpc_method_handler(hold)
    guard = ServerGuard(limited(rate_limit=RateLimit(0.001, 1)))
    service = grpc.method_handlers_generic_handler("rig.Service", {"UU": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service], [guard.interceptor()])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    with grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}") as channel:
        server.start()
        try:
            busy = channel.unary_unary("/rig.Service/UU").future(b"")
            assert entered.wait(WAIT)
            check = health_pb2_grpc.HealthStub(channel).Check
            assert [check(health_pb2.HealthCheckRequest(), timeout=WAIT).status for _ in range(3)] == [1] * 3
            assert not busy.done()
        finally:
            release.set()
            server.stop(0).wait()


def test_a_memory_ceiling_sheds_all_but_critical_calls(rig):
    hold, _ = rig.holding()
    server = rig.server(
        lambda visit: hold(visit) if visit.number == 1 else b"ok",
        limited(shed=Shed(max_memory=1e-9), trust_priority=True),
    )
    client = rig.client(server, NO_RETRY)
    client.start()
    server.visited(1)
    with priority("low"):
        refused = eventually(lambda: client.call().error)
    assert refusal(refused).reason == "shed" and "memory use" in refused.details()
    with priority("critical"):
        assert {client.call().code for _ in range(20)} == {Code.OK}


def answered(clients, rounds):
    return sum(client.call().code is Code.OK for _ in range(rounds) for client in clients)


def sharing(rig, redis_server, kinds, clock):
    policies = limited(rate_limit=RateLimit(0.01, 6, redis=redis_server.url))
    return [rig.client(rig.server(policies=policies, kind=kind, clock=clock), NO_RETRY) for kind in kinds]


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, a healthy Redis may miss the usual timeout."""
    monkeypatch.setattr("interceptors._shared_limit.TIMEOUT", WAIT)


def test_one_limit_holds_across_guards_through_redis(rig, redis_server, patient):
    clients = sharing(rig, redis_server, ("sync", "aio", "plain"), ManualClock())
    assert answered(clients, 5) == 6
    assert 0 < int(clients[0].call().trailers["grpc-retry-pushback-ms"]) <= 600_000


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_without_redis_the_local_limit_applies(rig, redis_server, fault, caplog):
    clock = ManualClock()
    (client,) = sharing(rig, redis_server, [rig.server_kind], clock)
    os.kill(redis_server.process.pid, fault)
    assert answered([client], 3) == 3
    clock.advance(2)
    assert answered([client], 7) == 3
    warnings = [
        record for record in caplog.records if record.name == "interceptors" and "Redis" in record.message
    ]
    assert [record.levelno for record in warnings] == [logging.WARNING]
