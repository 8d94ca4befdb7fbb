"""With enforce=False, a guard records what it would have done, and each call is as it is with no guard."""

import threading
import time

import grpc
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from interceptors import ClientGuard, ServerGuard, deadline
from interceptors.testing import ManualClock
from tests.operations.echo import CLIENTS, SERVERS, SERVICE
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT

UNARY = f"{SERVICE}/UU"
REQUESTS = (b"hi", b"UNAVAILABLE", b"hi", b"NOT_FOUND", b"INTERNAL", b"hi")
LIMITS = {"rate_limit": {"per_second": 0.001, "burst": 1}, "bulkhead": {"max_concurrent": 1, "max_queue": 0}}


def observing(kind, shape="UU", meter_provider=None, **fields):
    policies = {"*": {"enforce": False}, f"{SERVICE}/{shape}": fields}
    return kind.from_dict(policies, clock=ManualClock(), meter_provider=meter_provider)


def counts(guard, shape="UU"):
    return guard.snapshot()["methods"][f"{SERVICE}/{shape}"]


def same_as_bare(ops, bare, guarded, shape):
    expected = [bare(request, shape) for request in REQUESTS]
    seen, ops.seen = ops.seen, []
    assert [guarded(request, shape) for request in REQUESTS] == expected
    assert ops.seen == seen


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_changes_no_call(ops, kind, shape):
    guard = observing(ServerGuard, shape, timeout="1us", shed=True, **LIMITS)
    same_as_bare(ops, ops.connect(ops.serve(kind)), ops.connect(ops.serve(kind, guard)), shape)
    assert sum(counts(guard, shape)["would_refuse"].values()) == len(REQUESTS)
    assert counts(guard, shape)["refusals"] == {}


@pytest.mark.parametrize("timeout", ["1us", "1m"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", CLIENTS)
def test_a_client_changes_no_call(ops, kind, shape, timeout):
    guard = observing(
        ClientGuard,
        shape,
        timeout=timeout,
        retry={"codes": ["UNAVAILABLE"], "attempt_timeout": "1us"},
        breaker={"consecutive_failures": 1},
        throttle=True,
        fallback={"function": lambda request, error: b"stale"},
        idempotency_key=True,
        **LIMITS,
    )
    target = ops.serve("sync")
    same_as_bare(ops, ops.connect(target, None, kind), ops.connect(target, guard, kind), shape)
    found = counts(guard, shape)
    assert found["would_refuse"]
    assert (found["refusals"], found["retries"]) == ({}, 0)


@pytest.fixture(params=[(ServerGuard, k) for k in SERVERS] + [(ClientGuard, k) for k in CLIENTS], ids=str)
def watch(ops, request):
    side, kind = request.param

    def watch(**fields):
        guard = observing(side, **fields)
        if side is ServerGuard:
            return guard, ops.connect(ops.serve(kind, guard))
        return guard, ops.connect(ops.serve("sync"), guard, kind)

    return watch


def test_calls_over_a_bulkhead_run_at_once_and_are_counted(ops, watch):
    guard, call = watch(bulkhead={"max_concurrent": 2, "max_queue": 1})
    held = [ops.pool.submit(call, b"hold") for _ in range(5)]
    eventually(lambda: len(ops.seen) == 5)
    assert guard.snapshot()["compartments"][UNARY] == {"in_use": 2, "limit": 2, "waiting": 1}
    ops.release.set()
    assert [each.result().code for each in held] == ["OK"] * 5
    eventually(lambda: guard.snapshot()["compartments"][UNARY] == {"in_use": 0, "limit": 2, "waiting": 0})
    assert counts(guard)["would_refuse"] == {"bulkhead_full": 2}


def test_calls_over_a_rate_are_counted_and_reach_the_metrics(watch):
    reader = InMemoryMetricReader()
    guard, call = watch(rate_limit={"per_second": 0.001, "burst": 2}, meter_provider=MeterProvider([reader]))
    assert [call(timeout=30).code for _ in range(5)] == ["OK"] * 5
    assert counts(guard)["would_refuse"] == {"rate_limited": 3}
    [point] = [
        point
        for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics
        for metric in scope.metrics
        for point in metric.data.data_points
        if "rate_limited" in point.attributes.values()
    ]
    assert (point.value, point.attributes["guard.enforced"]) == (3, False)


def test_a_call_that_outlasts_the_timeout_is_answered_and_counted(ops, watch):
    guard, call = watch(timeout="100ms")
    ops.act = lambda context: time.sleep(0.11)
    assert call().code == "OK"
    eventually(lambda: counts(guard)["would_refuse"])
    assert counts(guard)["would_refuse"] == {"expired": 1}


@pytest.mark.parametrize("kind", CLIENTS)
def test_retries_and_an_open_breaker_are_counted(ops, kind):
    guard = observing(ClientGuard, retry={"codes": ["UNAVAILABLE"]}, breaker={"consecutive_failures": 2})
    call = ops.connect(ops.serve("sync"), guard, kind)
    assert [call(each).code for each in (b"UNAVAILABLE", b"INTERNAL", b"hi")] == [
        "UNAVAILABLE",
        "INTERNAL",
        "OK",
    ]
    found = counts(guard)
    assert (found["would_retry"], found["breaker"]) == (1, "open")
    assert (found["would_refuse"], len(ops.seen)) == ({"breaker_open": 1}, 3)


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_client_sends_the_callers_timeout_and_no_inherited_one(ops, kind):
    call = ops.connect(ops.serve("sync"), observing(ClientGuard, timeout=1), kind)
    with deadline.after(0):
        assert call().code == call(timeout=90).code == "OK"
    assert ops.seen[0].time_left is None
    assert ops.seen[1].time_left > 50
    assert "x-request-deadline" not in ops.seen[1].metadata


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_shortens_no_deadline(ops, kind):
    target, left = ops.serve(kind, observing(ServerGuard, timeout=1)), []
    ops.act = lambda context: left.append(deadline.remaining())
    past = (("x-request-deadline", str(int((time.time() - 1) * 1e6))),)
    with grpc.insecure_channel(target) as channel:
        method = channel.unary_unary(f"/{UNARY}")
        assert method(b"hi") == b"hi"
        _, ended = method.with_call(b"hi", timeout=50, metadata=past)
    assert left[0] is None
    assert left[1] > 20
    assert [key for key, _ in ended.trailing_metadata()] == ["x-own"]


@pytest.mark.parametrize("kind", SERVERS)
def test_a_downstream_failure_leaves_a_handler_as_it_would_unguarded(ops, kind):
    guard = ClientGuard()
    guard.breaker(UNARY).open()
    target = ops.serve(kind)
    below = guard.intercept(ops.rig.stack.enter_context(grpc.insecure_channel(target))).unary_unary(
        f"/{UNARY}"
    )
    ops.act = lambda context: below(b"hi")
    bare, observed = ops.connect(target)(), ops.connect(ops.serve(kind, observing(ServerGuard)))()
    assert (observed.code, observed.trailers) == (bare.code, bare.trailers)
    assert observed.details[:30] == bare.details[:30]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", CLIENTS)
def test_a_call_that_would_have_waited_is_sent_once(ops, kind, shape):
    guard = observing(ClientGuard, shape, bulkhead={"max_concurrent": 1})
    call, second_may_end = ops.connect(ops.serve("sync"), guard, kind), threading.Event()
    arrived = []

    def act(context):
        before = len(arrived)
        arrived.append(context)
        if before == 1:
            second_may_end.wait(WAIT)

    ops.act = act
    first = ops.pool.submit(call, b"hold", shape)
    eventually(lambda: len(arrived) == 1)
    second = ops.pool.submit(call, b"hi", shape)
    eventually(lambda: len(arrived) == 2)
    ops.release.set()
    assert first.result().code == call(b"hi", shape).code == "OK"
    second_may_end.set()
    assert second.result(WAIT).code == "OK"
    assert len(ops.seen) == 3
