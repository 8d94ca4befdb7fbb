"""Up to 100,000 made-up names each. They go straight to the interceptors: real calls would take minutes."""

import gc
import sys
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from interceptors import (
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Refusal,
    ServerGuard,
    ServerPolicy,
    refusal,
)
from interceptors._policies.rate_limit import Buckets
from interceptors._sync.outcomes import Ended
from tests.support.rig import Code

MANY = 100_000
METHODS = 2000
HANDLER = grpc.unary_unary_rpc_method_handler(lambda request, context: b"ok")


class Context:
    """Of a live call with no deadline."""

    def time_remaining(self):
        return None

    code = peer = trailing_metadata = time_remaining

    def add_callback(self, callback):
        return True

    def is_active(self):
        return True


class Backend:
    """A channel on which every call is refused for a reason never seen before."""

    calls = 0

    def unary_unary(self, method):
        def refuse(*arguments):
            self.calls += 1
            trailers = {"x-refused": f"r{self.calls} {method}", "x-refused-downstream": f"d{self.calls}"}
            raise Ended(Code.RESOURCE_EXHAUSTED, "", (*trailers.items(), ("grpc-retry-pushback-ms", "-1")))

        refuse.with_call = refuse
        return refuse


def serve(interceptor, method, *metadata):
    details = SimpleNamespace(method=method, invocation_metadata=metadata)
    assert interceptor.intercept_service(lambda _: HANDLER, details).unary_unary(b"", Context()) == b"ok"


class Meters:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader])

    def series(self):
        (resource,) = self._reader.get_metrics_data().resource_metrics
        return {
            each.name: len(each.data.data_points)
            for scope in resource.scope_metrics
            for each in scope.metrics
        }


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.fixture(params=[9000, pytest.param(MANY, marks=pytest.mark.slow)])
def count(request):
    return request.param


def assert_flat(call, settle_at, meters=None, count=MANY):
    """One kept object for each name would be 6,000 blocks or more."""
    for number in range(settle_at):
        call(number)
    series, before = meters and meters.series(), blocks()
    for number in range(settle_at, count):
        call(number)
    assert (meters and meters.series()) == series
    assert blocks() - before < 2000
    return series


@pytest.mark.parametrize(
    "name",
    ["/made.Up{}/Method", "/grpc.health.v1.Health/Check{}", "/grpc.health.v1.Health\0{}/Check"],
    ids=["services", "methods", "a known service, then a null"],
)
def test_made_up_methods_on_a_server(name, count):
    pytest.importorskip("grpc_health.v1.health_pb2")
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(4), rate_limit=RateLimit(1e9))})
    interceptor = guard.interceptor()
    assert_flat(lambda number: serve(interceptor, name.format(number)), 3000, count=min(count, MANY // 3))
    assert len(guard.snapshot()["methods"]) == METHODS + 1
    assert len(guard.snapshot()["compartments"]) <= METHODS + 1


@pytest.mark.slow
def test_made_up_methods_and_keys_add_no_metric_series():
    meters = Meters()
    policy = ServerPolicy(bulkhead=Bulkhead(4, per="who"))
    interceptor = ServerGuard({"*": policy}, meter_provider=meters.provider).interceptor()

    def call(number):
        keys = ("who", "x-request-priority", "x-request-attempt", "x-request-deadline")
        serve(interceptor, f"/made.Up{number}/Method", *((key, str(number)) for key in keys))

    assert max(assert_flat(call, 3000, meters).values()) == METHODS + 1


def test_a_long_name_is_not_kept():
    guard = ServerGuard()
    serve(guard.interceptor(), "/made.Up/" + "x" * 5000)
    assert list(guard.snapshot()["methods"]) == ["_OTHER/_OTHER"]


def test_a_configured_method_keeps_its_policy_after_a_flood(rig):
    server = rig.server(policies={"rig.Service/UU": ServerPolicy(rate_limit=RateLimit(1e-6, burst=1))})
    interceptor = server.guard.interceptor()
    for number in range(METHODS + 10):
        serve(interceptor, f"/made.Up{number}/Method")
    client = rig.client(server, guard=None)
    assert [client.call(method).code for method in ("UU", "UU", "US")] == [
        Code.OK,
        Code.RESOURCE_EXHAUSTED,
        Code.OK,
    ]


def test_made_up_bulkhead_callers(count):
    interceptor = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(4, per="who"))}).interceptor()
    assert_flat(lambda number: serve(interceptor, "/a.B/C", ("who", str(number))), 100, count=count)


@pytest.mark.slow
def test_made_up_rate_limit_keys_on_a_server():
    interceptor = ServerGuard(
        {"*": ServerPolicy(rate_limit=RateLimit(1e-3, burst=9, per="who"))}
    ).interceptor()
    assert_flat(lambda number: serve(interceptor, "/a.B/C", ("who", f"{number:1000}")), 61_000)


def test_rate_limit_keys_fill_two_tiers_and_no_more():
    buckets = Buckets(RateLimit(1, burst=2), lambda: 0.0)
    for number in range(MANY):
        buckets.take(f"light {number}")
        buckets.take(f"heavy {number}")
        buckets.take(f"heavy {number}")
    assert 2 * 60_000 - 1 <= len(buckets._busy) + len(buckets._others) <= 2 * 60_000


@pytest.mark.slow
def test_made_up_methods_and_refusals_on_a_client():
    meters, backend = Meters(), Backend()
    guard = ClientGuard({"*": ClientPolicy(timeout=600)}, meter_provider=meters.provider)
    channel = guard.intercept(backend)

    def call(number):
        try:
            channel.unary_unary(f"/made.Up{number}/Method")(b"")
        except grpc.RpcError as error:
            assert refusal(error) == Refusal(f"r{number + 1}", local=False, may_have_run=False)

    assert max(assert_flat(call, 3000, meters).values()) == METHODS + 1
    assert (backend.calls, len(guard.snapshot()["methods"])) == (MANY, METHODS + 1)
