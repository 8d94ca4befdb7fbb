"""Every metric, through real servers. Those that come with a span's facts are in test_spans.py."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from interceptors import Breaker, Bulkhead, ClientPolicy, Retry, RetryBudget, ServerPolicy
from interceptors._telemetry import metrics
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code, Rig, failing
from tests.telemetry.observed import METHOD

RPC = {"rpc.system.name": "grpc", "rpc.method": METHOD}


def test_durations_are_by_method_and_status(any_rig, sdk):
    def handler(visit):
        time.sleep(0.01)
        return failing(Code.INTERNAL, 1)(visit)

    server = any_rig.server(handler, meter_provider=sdk.meters)
    client = any_rig.client(server, name="stock", meter_provider=sdk.meters)
    for _ in range(3):
        client.call()

    for name, own in (
        ("rpc.server.call.duration", {}),
        ("rpc.client.call.duration", {"guard.name": "stock"}),
    ):
        eventually(lambda name=name: sum(point.count for point in sdk.points(name)) == 3)
        good, bad = sdk.point(name, rpc_status_code="OK"), sdk.point(name, rpc_status_code="INTERNAL")
        assert (good.count, bad.count) == (2, 1)
        assert good.attributes == {**RPC, **own, "rpc.status_code": "OK"}
        assert bad.attributes == {**RPC, **own, "rpc.status_code": "INTERNAL", "error.type": "INTERNAL"}
        assert 0.01 <= good.min <= good.max < WAIT
        assert {0.005, 0.25, 10} <= set(good.explicit_bounds)


def test_a_duration_links_to_its_span(rig, sdk):
    rig.client(rig.server(**sdk.providers), **sdk.providers).call()
    seen = {}

    def both_have_one():  # an SDK hands each exemplar out once
        for name, metric in sdk.metrics().items():
            if name.startswith("rpc.") and (exemplars := metric.data.data_points[0].exemplars):
                seen[name] = exemplars[0].span_id
        return len(seen) == 2

    eventually(both_have_one)
    for side in ("client", "server"):
        assert seen[f"rpc.{side}.call.duration"] == sdk.span(side.upper()).context.span_id


def test_deadlines_on_arrival(any_rig, sdk):
    server = any_rig.server(policies={"*": ServerPolicy(timeout=100)}, **sdk.providers)
    client = any_rig.client(server, guard=None)
    client.call(timeout=30)
    client.call()
    client.call(metadata=[("x-request-deadline", "1700000000")])

    left = sdk.point("guard.server.time_left")
    assert (left.count, left.attributes) == (1, RPC)
    assert 10 < left.sum < 32
    assert sdk.point("guard.server.no_deadline").value == 2
    assert sdk.point("guard.server.ignored_deadlines").value == 1


@pytest.mark.parametrize("side", ["server", "client"])
def test_slots_queue_and_refusals(rig, sdk, side):
    handler, release = rig.holding()
    bulkhead = Bulkhead(2, max_queue=1)
    inbound = {"*": ServerPolicy(bulkhead=bulkhead if side == "server" else None)}
    outbound = {"*": ClientPolicy(bulkhead=bulkhead if side == "client" else None, retry=None)}
    client = rig.client(rig.server(handler, inbound, **sdk.providers), outbound, **sdk.providers)

    def gauges():
        names = ("guard.slots.in_use", "guard.slots.limit", "guard.queue.length")
        return [sdk.point(name, guard_side=side, guard_compartment="rig.Service").value for name in names]

    calls = [client.start() for _ in range(4)]
    refusals = sdk.point("guard.refusals")
    labels = {"guard.side": side, "guard.reason": "bulkhead_full", "guard.enforced": True}
    assert (refusals.value, refusals.attributes) == (1, {**RPC, **labels})
    assert gauges() == [2, 2, 1]
    release.set()
    assert sorted(call.result().code.name for call in calls) == ["OK", "OK", "OK", "RESOURCE_EXHAUSTED"]
    eventually(lambda: gauges() == [0, 2, 0])
    assert sdk.point("guard.queue.wait", guard_side=side).count >= 3


@pytest.mark.parametrize("shape", SHAPES)
def test_handler_time_for_a_caller_that_left(rig, sdk, shape):
    server = rig.server(
        lambda visit: b"ok" if visit.number == 1 else visit.ended.wait(WAIT) and b"", **sdk.providers
    )
    client = rig.client(server)
    client.call(shape)
    sdk.span("SERVER")
    assert sdk.points("guard.server.abandoned_time") == []

    pending = client.start(shape)
    server.visited(2)
    time.sleep(0.02)
    pending.cancel()
    assert 0.02 <= sdk.point("guard.server.abandoned_time").value < WAIT


def test_a_call_that_expires_in_the_servers_own_pool_is_counted(sdk):
    with Rig() as rig:
        handler, release = rig.holding()
        server = rig.server(handler, workers=1, **sdk.providers)
        client = rig.client(server)
        client.start()
        server.visited(1)
        assert client.call(timeout=1.5).code is Code.DEADLINE_EXCEEDED
        release.set()
        eventually(lambda: gc.collect() >= 0 and sdk.points("guard.refusals"))
        assert sdk.point("guard.refusals", guard_reason="expired").value == 1
        assert sdk.point("rpc.server.call.duration", rpc_status_code="DEADLINE_EXCEEDED").count == 1


def test_retries_and_their_budget(rig, sdk):
    budget = RetryBudget(ratio=0.001, min_per_second=0, burst=10)
    retry = Retry(codes=["UNAVAILABLE"], initial_backoff=0.001, budget=budget)
    rig.client(
        rig.server(failing(Code.UNAVAILABLE, 2)), {"*": ClientPolicy(retry=retry)}, **sdk.providers
    ).call()
    assert sdk.point("guard.client.retries", guard_enforced=True).value == 2
    assert sdk.point("guard.client.retry_budget", rpc_method=METHOD).value == pytest.approx(8, abs=0.01)
    assert sdk.point("rpc.client.call.duration").count == 1


@pytest.mark.parametrize("enforce", [True, False])
def test_breaker_state(rig, sdk, enforce):
    client = rig.client(rig.server(), {"*": ClientPolicy(enforce=enforce)}, **sdk.providers)
    client.call()
    breaker = client.guard.breaker(METHOD)
    for change, value in ((breaker.open, 2), (breaker.half_open, 1), (breaker.close, 0)):
        change()
        point = sdk.point("guard.client.breaker.state", rpc_method=METHOD, guard_enforced=enforce)
        assert point.value == value


def test_clock_skew(rig, sdk):
    def five_seconds_ahead(visit):
        raise Abort(Code.NOT_FOUND, trailers=(("x-server-time", str(int((time.time() + 5) * 1e6))),))

    client = rig.client(rig.server(five_seconds_ahead, guard=None), name="stock", **sdk.providers)
    client.call(timeout=30)
    assert 4.99 < sdk.point("guard.client.clock_skew", guard_name="stock").value < 5 + WAIT


def test_guards_without_names_do_not_hide_each_other(rig, sdk):
    policies = {"*": ClientPolicy(bulkhead=Bulkhead(3), breaker=Breaker())}
    clients = [rig.client(rig.server(), policies, **sdk.providers) for _ in range(3)]
    for client in clients:
        client.call()
    clients[1].guard.breaker(METHOD).open()
    assert sdk.point("guard.client.breaker.state").value == 2
    assert sdk.point("guard.slots.limit").value == 9


def test_guards_that_start_together_share_the_instruments(sdk):
    barrier = threading.Barrier(8)
    get_meter = sdk.meters.get_meter
    sdk.meters.get_meter = lambda name: time.sleep(0.01) or get_meter(name)
    with ThreadPoolExecutor(8) as pool:
        made = set(
            pool.map(lambda _: barrier.wait(WAIT) >= 0 and metrics.instruments_of(sdk.meters), range(8))
        )
    assert len(made) == 1


def test_a_dropped_guard_is_not_kept_by_its_gauges(sdk):
    with Rig() as rig:
        rig.client(rig.server(), **sdk.providers).call()
        assert sdk.points("guard.client.breaker.state")
    del rig
    eventually(lambda: gc.collect() >= 0 and not sdk.points("guard.client.breaker.state"))
