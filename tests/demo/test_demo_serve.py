import queue
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from demo_chain.generated import shop_pb2, shop_pb2_grpc
from demo_chain.telemetry import otlp_protocol
from tests.support.components import ROOT

SERVICES = {"A": ["Gateway"], "B": ["Orders"], "C": ["Inventory", "Catalog", "Payments"]}


def browse(address):
    with grpc.insecure_channel(address) as channel:
        return shop_pb2_grpc.GatewayStub(channel).Browse(shop_pb2.Item(), timeout=30)


def test_the_chain_answers_with_reflection_and_health_on_loopback_only(demo):
    run = demo("serve")
    addresses = run.addresses()

    for hop, names in SERVICES.items():
        with grpc.insecure_channel(addresses[hop]) as channel:
            reflected = ProtoReflectionDescriptorDatabase(channel)
            for name in (f"demo.{name}" for name in names):
                assert name in reflected.get_services()
                assert reflected.FindFileContainingSymbol(name).package == "demo"
                health = health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(service=name)
                )
                assert health.status == health.SERVING

    a, b, c = browse(addresses["A"]).time_left
    assert (a.hop, b.hop, c.hop) == ("A", "B", "C")
    assert a.ms > b.ms > c.ms > 0
    sockets = [each for child in run.children() for each in child.net_connections()]
    listening = [
        each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] * 3

    command = [sys.executable, "-m", "interceptors", "status", addresses["B"], "--json"]
    assert "demo.Inventory/Check" in subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.mark.slow
def test_sigterm_drains_the_chain(demo):
    run = demo("serve")
    with grpc.insecure_channel(run.addresses()["A"]) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        slow = shop_pb2.Item(trouble=shop_pb2.Trouble(delay_at_c_ms=1000))
        call = shop_pb2_grpc.GatewayStub(channel).Browse.future(slow, timeout=30)
        run.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert call.result().count
        assert ("x-draining", "1") in call.trailing_metadata()
    assert run.process.wait() == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_port_in_use_is_named(demo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = demo("serve", "--port", str(port))
        assert run.process.wait() == 1
    assert f"cannot listen on 127.0.0.1:{port}" in run.errors


class Collector:
    """Takes OTLP on loopback, and keeps the names of spans and metrics with their services."""

    def __init__(self, protocol):
        self._arrivals = queue.Queue()
        self.seen = set()
        if protocol == "grpc":
            server = grpc.server(ThreadPoolExecutor(2), [self])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            self.stop = lambda: server.stop(0).wait()
        else:
            take = self._take

            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    take(self.path, self.rfile.read(int(self.headers["Content-Length"])))
                    self.send_response(200)
                    self.end_headers()

            server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
            port = server.server_port
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self.stop = lambda: (server.shutdown(), server.server_close())
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda body, _: self._take(details.method, body))

    def _take(self, path, body):
        if "trace" in path:
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                self._note(each.resource, [span for scope in each.scope_spans for span in scope.spans])
        else:
            for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self._note(each.resource, [one for scope in each.scope_metrics for one in scope.metrics])
        return b""

    def _note(self, resource, items):
        service = next(pair.value.string_value for pair in resource.attributes if pair.key == "service.name")
        self._arrivals.put({(service, item.name) for item in items})

    def expect(self, *wanted):
        while missing := set(wanted) - self.seen:
            try:
                self.seen |= self._arrivals.get(timeout=30)
            except queue.Empty:
                raise AssertionError(f"never exported: {sorted(missing)}") from None


@pytest.fixture
def collector(protocol):
    made = Collector(protocol)
    yield made
    made.stop()


@pytest.mark.parametrize("protocol", ["grpc", pytest.param("http/protobuf", marks=pytest.mark.slow)])
def test_every_hop_exports_spans_and_metrics(demo, collector):
    run = demo(
        "serve", OTEL_METRIC_EXPORT_INTERVAL="200", OTEL_BSP_SCHEDULE_DELAY="200", **collector.environment
    )
    browse(run.addresses()["A"])
    collector.expect(
        ("demo-a", "demo.Gateway/Browse"),
        ("demo-b", "demo.Orders/Quote"),
        ("demo-c", "demo.Inventory/Check"),
        *((f"demo-{hop}", "rpc.server.call.duration") for hop in "abc"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf"])
def test_the_load_moves_the_metrics_and_then_ends(demo, collector):
    run = demo("serve", "--load", "16", OTEL_TRACES_EXPORTER="none", **collector.environment)
    run.wait_for("load: finished")
    assert run.process.poll() is None
    collector.expect(
        ("demo-client", "guard.client.fallbacks"),
        ("demo-a", "guard.server.no_deadline"),
        ("demo-a", "guard.server.ignored_deadlines"),
        ("demo-b", "guard.client.retries_withheld"),
        ("demo-b", "guard.client.breaker.state"),
        ("demo-c", "guard.refusals"),
        ("demo-c", "guard.queue.length"),
        ("demo-c", "guard.outbox.events"),
    )
    assert ("demo-a", "demo.Gateway/Browse") not in collector.seen


@pytest.mark.parametrize(
    ("environment", "traces", "metrics"),
    [
        ({}, None, None),
        ({"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_ENDPOINT": ""}, None, None),
        ({"EXPORTER_OTLP_ENDPOINT": "x"}, "grpc", "grpc"),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, None, "grpc"),
        ({"TRACES_EXPORTER": "console, OTLP"}, "grpc", None),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "METRICS_EXPORTER": "none"}, "grpc", None),
        (
            {"EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            "http/protobuf",
            "grpc",
        ),
    ],
)
def test_only_the_standard_variables_turn_export_on(monkeypatch, environment, traces, metrics):
    monkeypatch.setattr("os.environ", {f"OTEL_{name}": value for name, value in environment.items()})
    assert (otlp_protocol("TRACES"), otlp_protocol("METRICS")) == (traces, metrics)
