"""A fault in telemetry fails no call, and no fault floods the log."""

import gc
import logging
from types import SimpleNamespace

import pybreaker
import pytest
from opentelemetry import propagate
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk import trace as sdk_trace
from opentelemetry.sdk.metrics import Counter, Histogram, Meter, MeterProvider

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    Fallback,
    PolicyError,
    RateLimit,
    Retry,
    ServerGuard,
    ServerPolicy,
)
from interceptors import _log as log
from tests.support.rig import SHAPES, Code, failing
from tests.telemetry.observed import METHOD


def broken(*arguments, **named):
    raise RuntimeError("broken telemetry")


def exercise(rig, sdk):
    """Takes calls through every path that reports: retries, waits, refusals, a breaker and a fallback."""
    inbound = {
        "*": ServerPolicy(bulkhead=Bulkhead(8)),
        "rig.Limited": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1)),
    }
    outbound = {
        "*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.001), bulkhead=Bulkhead(8)),
        "rig.Limited": ClientPolicy(fallback=Fallback(lambda request, error: b"stale")),
    }
    server = rig.server(failing(Code.UNAVAILABLE, 1), inbound, **sdk.providers)
    client = rig.client(server, outbound, **sdk.providers)
    for shape in SHAPES:
        assert client.call(shape, timeout=30).messages == [b"ok"]
    assert [client.call("rig.Limited/UU").unwrap() for _ in range(2)] == [b"ok", b"stale"]
    assert client.call(metadata=[("x-request-deadline", "soon"), ("traceparent", "x")]).code is Code.OK
    client.guard.breaker(METHOD).open()
    assert client.call().code is Code.UNAVAILABLE
    server.reaches(0)
    assert client.guard.snapshot()["compartments"]["rig.Service"]["in_use"] == 0


def ours(caplog):
    return [record for record in caplog.records if record.name == "interceptors"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (sdk_trace.TracerProvider, "get_tracer"),
        (sdk_trace.Tracer, "start_span"),
        (sdk_trace.SynchronousMultiSpanProcessor, "on_start"),
        (sdk_trace.SynchronousMultiSpanProcessor, "on_end"),
        *[(sdk_trace.Span, name) for name in ("is_recording", "set_attributes", "add_event", "set_status")],
    ],
)
def test_a_broken_tracer_leaves_calls_and_metrics(rig, sdk, monkeypatch, caplog, owner, name):
    monkeypatch.setattr(owner, name, broken)
    exercise(rig, sdk)
    assert sdk.point("guard.refusals", guard_reason="rate_limited").value == 1
    assert sdk.point("rpc.client.call.duration", rpc_status_code="UNAVAILABLE").count == 1
    assert 1 <= caplog.text.count("the call goes on without it") <= 5


@pytest.mark.parametrize(
    ("owner", "name"),
    [(MeterProvider, "get_meter"), (Meter, "create_histogram"), (Histogram, "record"), (Counter, "add")],
)
def test_a_broken_meter_leaves_calls_and_spans(rig, sdk, monkeypatch, caplog, owner, name):
    monkeypatch.setattr(owner, name, broken)
    exercise(rig, sdk)
    sdk.spans(8, "CLIENT")
    assert 1 <= caplog.text.count("the call goes on without it") <= 10


class Raising(TextMapPropagator):
    extract = inject = broken
    fields = property(broken)


class Unsendable(TextMapPropagator):
    fields = frozenset({"x-trace"})

    def extract(self, carrier, context=None, getter=None):
        return context

    def inject(self, carrier, context=None, setter=None):
        carrier.update({"X-Trace": "1", "x-name": "Zoë", "x-line": "a\nb", "x trace": "1", "x-bin": "text"})


@pytest.mark.parametrize("propagator", [Raising, Unsendable])
def test_a_broken_propagator_leaves_calls_and_spans(rig, sdk, monkeypatch, caplog, propagator):
    monkeypatch.setattr(propagate, "_HTTP_TEXT_FORMAT", propagator())
    exercise(rig, sdk)
    sdk.spans(8, "CLIENT")
    assert 1 <= len(ours(caplog)) <= 6


def test_a_broken_log_handler_fails_no_call(rig, sdk, monkeypatch, caplog):
    handler = logging.Handler()
    reached = []
    handler.emit = lambda record: reached.append(record) or broken()
    caplog.set_level(logging.INFO, "interceptors")
    monkeypatch.setattr(log.LOGGER, "handlers", [handler])
    monkeypatch.setattr(sdk_trace.Tracer, "start_span", broken)
    exercise(rig, sdk)
    assert {record.levelname for record in reached} == {"INFO", "WARNING", "ERROR"}


def test_many_refusals_are_one_line_and_then_a_count(rig, caplog, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=lambda: now[0]))
    caplog.set_level(logging.INFO, "interceptors")
    server = rig.server(policies={"*": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1))})
    client = rig.client(server, guard=None)
    for _ in range(51):
        client.call()
    now[0] += 10
    client.call()

    first, second = [record.getMessage() for record in ours(caplog)]
    assert first.startswith(f"The server refused '{METHOD}' (rate_limited)")
    assert second.endswith("(and 49 more like it since the last report)")


def test_a_flapping_breaker_logs_each_state_once(rig, caplog, monkeypatch):
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=lambda: 0.0))
    caplog.set_level(logging.INFO, "interceptors")
    policies = {"*": ClientPolicy(breaker=Breaker(consecutive_failures=1))}
    client = rig.client(rig.server(failing(Code.INTERNAL)), policies, name="stock")
    for _ in range(20):
        client.call()
        client.guard.breaker(METHOD).close()
    assert [(record.levelname, record.getMessage()) for record in ours(caplog)] == [
        ("WARNING", f"The breaker of '{METHOD}' on stock is now open"),
        ("INFO", f"The breaker of '{METHOD}' on stock is now closed"),
    ]


def test_a_broken_breaker_listener_is_one_line(rig, caplog, monkeypatch):
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=lambda: 0.0))
    listener = pybreaker.CircuitBreakerListener()
    listener.success = broken
    client = rig.client(rig.server())
    client.guard.breaker(METHOD).add_listener(listener)
    assert {client.call().code for _ in range(20)} == {Code.OK}
    assert [record.getMessage() for record in ours(caplog)] == ["A breaker listener's success failed"]


def test_healthy_calls_log_nothing(rig, sdk, caplog):
    caplog.set_level(logging.DEBUG, "interceptors")
    client = rig.client(rig.server(**sdk.providers), **sdk.providers)
    assert {client.call(shape, timeout=30).code for shape in SHAPES} == {Code.OK}
    assert [record for record in caplog.records if record.name.startswith(("interceptors", "opentel"))] == []


def test_the_logs_memory_is_bounded():
    for topic in range(3 * log._MOST_TOPICS):
        log.sparingly(topic, logging.WARNING, "A line")
    assert 0 < len(log._topics) <= log._MOST_TOPICS


def test_a_provider_of_the_wrong_kind_is_refused_at_once(sdk):
    for setting, wrong in (("tracer_provider", sdk.tracer), ("meter_provider", sdk.tracers)):
        with pytest.raises(PolicyError, match=f"{setting} must be an OpenTelemetry"):
            ServerGuard(**{setting: wrong})


def test_a_new_guard_is_not_silenced_by_one_that_is_gone(own_log):
    for _ in range(20):
        ClientGuard().breaker(METHOD).open()
        gc.collect(0)  # frees its address for the next
    assert own_log.messages == [f"The breaker of {METHOD!r} is now open"] * 20
