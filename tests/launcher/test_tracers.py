"""Beside the real ddtrace-run and Sentry. All that they report goes to a stub on loopback, or is off.

They are not marked `slow`, since CI runs those only on the newest Python, which has no ddtrace.
"""

import http.server
import importlib.util
import sys
import threading
from pathlib import Path

import pytest

from tests.launcher.apps import HANDLERS
from tests.launcher.conftest import RUN
from tests.support.components import eventually, missing

POLICIES = """
[server."a.B/Once"]
rate_limit = { per_second = 0.001, burst = 2 }

[client."a.B/Fail"]
retry = { codes = ["UNAVAILABLE"], initial_backoff = "1ms" }
"""
APP = """
from interceptors import ClientGuard
runs = []

def fail(request, context):
    runs.append(1)
    context.abort(grpc.StatusCode.UNAVAILABLE, "")

def attempts(channel):
    runs.clear()
    try:
        channel.unary_unary("/a.B/Fail")(b"", timeout=30)
    except grpc.RpcError:
        return len(runs)

async def aio_attempts(target):
    runs.clear()
    async with grpc.aio.insecure_channel(target) as channel:
        try:
            await channel.unary_unary("/a.B/Fail")(b"", timeout=30)
        except grpc.RpcError:
            return len(runs)

def status(call):
    try:
        return call(b"", timeout=30) and "OK"
    except grpc.RpcError as error:
        return error.code().name

@traced
def view():
    server = grpc.server(ThreadPoolExecutor(2))
    plain = listen(server, Fail=fail, Once=lambda *_: b"ok")
    server.start()
    found = {"own replicas": attempts(ClientGuard.from_toml("policies.toml").channel(plain))}
    for name, target in ("plain", plain), ("replicas", f"ipv4:{plain}"):
        found[name] = attempts(grpc.insecure_channel(target))
        found[f"aio {name}"] = asyncio.run(aio_attempts(target))
    once = grpc.insecure_channel(plain).unary_unary("/a.B/Once")
    say([found, [status(once) for _ in range(3)]])
    server.stop(0).wait()

view()
"""
DATADOG = """
from ddtrace.trace import tracer
traced = tracer.wrap("view")
"""
SENTRY = """
import sentry_sdk
from sentry_sdk.integrations.grpc import GRPCIntegration
sentry_sdk.init(
    sys.argv[1], traces_sample_rate=1.0, integrations=[GRPCIntegration()], auto_enabling_integrations=False
)
def traced(view):
    def transaction():
        with getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)(name="view"):
            view()
    return transaction
"""
OFF = [
    "CRASHTRACKING",
    "CRASHTRACKING_ERRORS_INTAKE",
    "INSTRUMENTATION_TELEMETRY",
    "PROFILING",
    "REMOTE_CONFIGURATION",
    "RUNTIME_METRICS",
    "SYMBOL_DATABASE_UPLOAD",
    "TRACE_STATS_COMPUTATION",
]


@pytest.fixture
def stub():
    """Its `bodies` are those of the requests that it has had."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
            self.send_response(200)
            self.send_header("content-length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def needs(module):
    """It is not imported here, since ddtrace would start its reporting in the tests' own process."""
    if importlib.util.find_spec(module) is None:
        missing(module)


def check(program):
    attempts, statuses = program.next()
    assert set(attempts.values()) == {3}, attempts
    assert statuses == ["OK", "OK", "RESOURCE_EXHAUSTED"]
    assert program.wait() == 0 and "NOT" not in program.errors, program.errors


@pytest.mark.parametrize("order", ["launcher first", "ddtrace first"])
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="the test group has no ddtrace there")
def test_beside_ddtrace_run(launch, stub, order):
    needs("ddtrace")
    tracer, run = [Path(sys.executable).with_name("ddtrace-run")], [*RUN, "--replicas", "ipv4:*", "--"]
    command = [*run, *tracer] if order == "launcher first" else [*tracer, *run]
    variables = {f"DD_{name}_ENABLED": "false" for name in OFF}
    variables |= {"DD_TRACE_AGENT_URL": f"http://{stub.address}", "DD_DOGSTATSD_URL": f"udp://{stub.address}"}
    check(
        launch(DATADOG + HANDLERS + APP, POLICIES, command=[*command, sys.executable, "app.py"], **variables)
    )
    eventually(lambda: any(b"/a.B/Fail" in body for body in stub.bodies))


def test_beside_sentry(launch, stub):
    needs("sentry_sdk")
    address = f"http://key@{stub.address}/1"
    check(launch(SENTRY + HANDLERS + APP, POLICIES, address, options=["--replicas", "ipv4:*"], no_proxy="*"))
    eventually(lambda: stub.bodies)
