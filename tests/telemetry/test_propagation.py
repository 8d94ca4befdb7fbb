"""Trace context and baggage pass through a guarded service, with or without an SDK."""

import subprocess
import sys

import pytest
from opentelemetry import baggage, context, metrics, trace

from tests.support.components import ROOT
from tests.support.rig import SHAPES, Code
from tests.telemetry.observed import Sdk

TRACE = "0af7651916cd43dd8448eb211c80319c"
SENT = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01", "tracestate": "vendor=1", "baggage": "tenant=acme"}


def chain(rig, forward_all=False, **providers):
    leaf = rig.server(guard=None)
    onward = rig.client(leaf, **providers)
    middle = rig.server(
        lambda visit: onward.call(metadata=visit.pairs if forward_all else None).unwrap(), **providers
    )
    return rig.client(middle, guard=None), leaf


@pytest.mark.parametrize("shape", SHAPES)
def test_they_pass_with_no_sdk(any_rig, shape):
    client, leaf = chain(any_rig)
    assert client.call(shape, metadata=list(SENT.items())).code is Code.OK
    assert SENT.items() <= leaf.visits[0].metadata.items()

    client.call(shape)
    assert not SENT.keys() & leaf.visits[1].metadata.keys()


def test_they_pass_with_metrics_alone(rig, sdk):
    client, leaf = chain(rig, meter_provider=sdk.meters)
    client.call(metadata=list(SENT.items()))
    assert SENT.items() <= leaf.visits[0].metadata.items()


def test_they_pass_a_guard_whose_telemetry_is_off(rig):
    client, leaf = chain(
        rig, tracer_provider=trace.NoOpTracerProvider(), meter_provider=metrics.NoOpMeterProvider()
    )
    client.call(metadata=list(SENT.items()))
    assert SENT.items() <= leaf.visits[0].metadata.items()


def test_they_pass_a_disabled_sdk(rig, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    client, leaf = chain(rig, **Sdk().providers)
    client.call(metadata=list(SENT.items()))
    assert SENT.items() <= leaf.visits[0].metadata.items()


def test_a_handler_that_forwards_its_metadata_sends_one_context(rig, sdk):
    client, leaf = chain(rig, forward_all=True, **sdk.providers)
    client.call(metadata=list(SENT.items()))
    parents = [value for key, value in leaf.visits[0].pairs if key == "traceparent"]
    assert parents == [f"00-{TRACE}-{sdk.span('CLIENT').context.span_id:016x}-01"]
    assert leaf.visits[0].metadata["baggage"] == "tenant=acme"


def test_lists_may_come_in_several_entries(rig):
    client, leaf = chain(rig)
    client.call(metadata=[*SENT.items(), ("tracestate", "other=2"), ("baggage", "user=7")])
    assert leaf.visits[0].metadata["tracestate"] == "vendor=1,other=2"
    assert leaf.visits[0].metadata["baggage"] == "tenant=acme,user=7"


@pytest.mark.parametrize("junk", ["", "00-xyz", "00-" + "0" * 32 + "-" + "0" * 16 + "-01", "=,;" * 500])
def test_a_malformed_context_starts_a_new_trace(rig, sdk, junk):
    client, _ = chain(rig, **sdk.providers)
    assert client.call(metadata=[*((key, junk) for key in SENT), ("x-bin", b"\xff")]).code is Code.OK
    assert sdk.span("SERVER").parent is None


def test_baggage_too_large_for_grpc_is_left_out(rig, sdk, caplog):
    server = rig.server(native={"options": [("grpc.absolute_max_metadata_size", 6000)]})
    large = None
    for number in range(7):
        large = baggage.set_baggage(f"key{number}", "x" * 1000, large)
    token = context.attach(large)
    try:
        assert rig.client(server, **sdk.providers).call().code is Code.OK
    finally:
        context.detach(token)
    assert "traceparent" in server.visits[0].metadata
    assert "'baggage' was not sent" in caplog.text


def test_the_handler_sees_the_callers_context(any_rig):
    def handler(visit):
        trace_id = trace.get_current_span().get_span_context().trace_id
        return f"{trace_id:032x} {baggage.get_baggage('tenant')}".encode()

    client = any_rig.client(any_rig.server(handler), guard=None)
    assert client.call(metadata=list(SENT.items())).messages == [f"{TRACE} acme".encode()]


LATE_SDK = """
from tests.support.components import eventually
from tests.support.rig import Rig

import sys
from opentelemetry import metrics, trace

proxies = {"tracer_provider": trace.get_tracer_provider(), "meter_provider": metrics.get_meter_provider()}
providers = proxies if sys.argv[1] == "passed" else {}

with Rig() as rig:
    client = rig.client(rig.server(**providers), **providers)
    client.call()

    from tests.telemetry.observed import Sdk

    sdk = Sdk()
    trace.set_tracer_provider(sdk.tracers)
    metrics.set_meter_provider(sdk.meters)
    eventually(lambda: client.call() and sdk.ended("CLIENT") and sdk.ended("SERVER"))
    sdk.point("rpc.server.call.duration")
"""


@pytest.mark.parametrize("proxies", ["left out", "passed"])
def test_global_providers_set_after_the_first_call_are_found(proxies):
    run = subprocess.run([sys.executable, "-c", LATE_SDK, proxies], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
