"""Programs that know nothing of the guards, run as users run them."""

import contextlib
import dataclasses
import gc
import json
import os
import queue
import signal
import sys
import tomllib
from pathlib import Path

import grpc
import pytest
import requests
from google.protobuf.wrappers_pb2 import StringValue

from interceptors import PolicyError, launcher
from interceptors.__main__ import _main
from interceptors.launcher import _registry
from tests.launcher.apps import ASK, TIMEOUT
from tests.launcher.conftest import RUN, prepare
from tests.support.components import eventually, free_port, listening

SERVE = """
import asyncio, threading
from concurrent.futures import ThreadPoolExecutor
import grpc

def echo(request, context):
    return request

HANDLERS = [grpc.method_handlers_generic_handler("a.B", {"C": grpc.unary_unary_rpc_method_handler(echo)})]

def serve(server):
    server.add_generic_rpc_handlers(HANDLERS)
    return f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
"""


def codes(target, times):
    with grpc.insecure_channel(target) as channel:
        call = channel.unary_unary("/a.B/C")
        return [call.future(b"", timeout=30).code().name for _ in range(times)]


def test_every_kind_of_channel_is_guarded_once(launch, backend):
    source = """
import asyncio, warnings, grpc, grpc.experimental
from grpc import insecure_channel
from interceptors import ClientGuard, ClientPolicy

class Outer(grpc.UnaryUnaryClientInterceptor):
    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details, request)

target, own = sys.argv[1], ClientGuard({"*": ClientPolicy(timeout=200)})
shared, simple = insecure_channel(target=target), {"insecure": True, "timeout": None}
warnings.simplefilter("ignore", grpc.experimental.ExperimentalApiWarning)
found = {
    "plain": ask(shared),
    "private parts": shared._channel.target().decode().endswith(target),
    "intercepted": ask(grpc.intercept_channel(shared, Outer())),
    "own": ask(own.intercept(shared)),
    "own interceptor": ask(grpc.intercept_channel(shared, Outer(), own.interceptor())),
    "plain again": ask(shared),
    "own, above a wrapper": ask(own.intercept(grpc.intercept_channel(insecure_channel(target), Outer()))),
    "own replicas": ask(own.channel([target])),
    "excluded": ask(insecure_channel(target.replace("127.0.0.1", "dns:///localhost"))),
    "simple stub": json.loads(grpc.experimental.unary_unary(b"", target, "/rig.Service/UU", **simple))[0],
    "telemetry": ask(shared, "/opentelemetry.proto.collector.trace.v1.TraceService/UU"),
    "secure": type(grpc.secure_channel(target, grpc.local_channel_credentials())) is type(shared),
}

async def main():
    channels = {
        "aio": grpc.aio.insecure_channel(target),
        "aio own": own.intercept(grpc.aio.insecure_channel(target)),
        "aio own interceptors": grpc.aio.insecure_channel(target, None, None, own.aio_interceptors()),
        "aio own replicas": own.aio_channel([target]),
    }
    secure = grpc.aio.secure_channel(target, grpc.local_channel_credentials())
    found["aio secure"] = type(secure) is type(channels["aio"])
    for name, channel in channels.items():
        async with channel:
            await channel.channel_ready()
            found[name] = json.loads(await channel.unary_unary("/rig.Service/UU")(b""))[0]

asyncio.run(main())
say(found)
"""
    program = launch(ASK + source, TIMEOUT.format(100), backend.target, options=["--exclude", "LOCAL*"])
    for name, found in program.next().items():
        usual = 200 if "own" in name else None if name in ("excluded", "telemetry") else 100
        assert found == (True if name.endswith(("secure", "parts")) else usual), name
    assert (program.wait(), program.errors) == (0, "")


def test_replicas_are_guarded_once_beneath_another_tools_wrapper(launch, backend):
    source = """
import asyncio, functools, grpc
from interceptors import ClientGuard, ClientPolicy

def wrapped(make):
    return functools.wraps(make)(lambda *arguments, **named: make(*arguments, **named))

grpc.insecure_channel, grpc.aio.insecure_channel = map(
    wrapped, (grpc.insecure_channel, grpc.aio.insecure_channel)
)
target, own = sys.argv[1], ClientGuard({"*": ClientPolicy(timeout=200)})

async def ask_aio():
    async with own.aio_channel([target]) as channel:
        return json.loads(await channel.unary_unary("/rig.Service/UU")(b""))[0]

say([ask(own.channel([target])), asyncio.run(ask_aio()), ask(grpc.insecure_channel(target))])
"""
    assert launch(ASK + source, TIMEOUT.format(100), backend.target).next() == [200, 200, 100]


@pytest.mark.parametrize("observe", [False, True])
def test_every_kind_of_server_is_guarded_once(launch, status, observe):
    source = (
        """
import interceptors  # before grpc, which the launcher then sees half imported
"""
        + SERVE
        + """
async def main():
    own = interceptors.ServerGuard(name="own")
    servers = [
        grpc.server(ThreadPoolExecutor(1)),
        grpc.aio.server(None, None, []),
        grpc.server(ThreadPoolExecutor(1), None, iter([own.interceptor()])),
        grpc.aio.server(interceptors=[own.aio_interceptor()]),
    ]
    targets = list(map(serve, servers))
    for server in servers:
        await (server.start() or asyncio.sleep(0))
    say(targets)
    await asyncio.to_thread(input)

asyncio.run(main())
"""
    )
    policies = '[server."a.B"]\nenforce = true\nrate_limit = { per_second = 0.001, burst = 1 }'
    program = launch(source, policies, options=["--status", "localhost:0", *(["--observe"] * observe)])
    refused = "OK" if observe else "RESOURCE_EXHAUSTED"
    assert [codes(target, 2) for target in program.next()] == [
        ["OK", refused],
        [refused] * 2,
        *[["OK"] * 2] * 2,
    ]
    launched, own = status(program.listeners(1)[program.process.pid])["guards"]
    assert launched["methods"]["a.B/C"]["would_refuse" if observe else "refusals"] == {"rate_limited": 3}
    assert own["name"] == "own"


def test_the_program_keeps_its_arguments_path_signals_and_exit_code(launch, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("MINE = True")
    source = """
import os, signal, sitecustomize, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
loaded = [name for name in sys.modules if name.startswith(("grpc", "interceptors"))]
say([sys.argv[1:], os.getpid(), sitecustomize.MINE, loaded, [each for each in sys.path if "_boot" in each]])
while True:  # Python misses a signal that comes just before a blocking read
    time.sleep(0.05)
"""
    arguments = ["--observe", "--", "-h", "two words", ""]
    program = launch(source, TIMEOUT.format(100), *arguments, path=[site])
    assert program.next() == [arguments, program.process.pid, True, [], []]
    program.process.terminate()
    assert program.process.wait(20) == 42
    shell = launch("", TIMEOUT.format(100), command=[*RUN, "sh", "-c", "kill -PIPE $$"])
    assert shell.wait() == -signal.SIGPIPE


def test_edits_apply_while_running_and_a_bad_one_changes_nothing(launch, backend, tmp_path):
    """The file is laid out, and swapped, as Kubernetes does with a ConfigMap."""

    def swap(name, text):
        (tmp_path / name).mkdir()
        (tmp_path / name / "policies.toml").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(name)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    swap("..1", TIMEOUT.format(100))
    (tmp_path / "policies.toml").symlink_to("..data/policies.toml")
    source = """
import os, subprocess, grpc
app = os.path.abspath(__file__)
os.chdir("/")
channel = grpc.insecure_channel(sys.argv[1])
for line in sys.stdin:
    if line.strip() == "worker":
        subprocess.run([sys.executable, app, sys.argv[1]], input=b"\\n")
    else:
        say(ask(channel))
"""
    program = launch(ASK + source, None, backend.target)
    assert program.ask() == 100
    swap("..2", TIMEOUT.format(300) + 'retry = { codes = ["UNAVAILABLE"] }')
    eventually(lambda: "writes can be repeated" in program.errors)
    assert program.ask() == 300
    (tmp_path / "policies.toml").write_text(TIMEOUT.format("soon"))
    eventually(lambda: "The old policies stay in force" in program.errors)
    assert "policies.toml:2: client" in program.errors and program.ask() == 300
    assert program.ask("worker") == 100
    eventually(lambda: "has the policies of the launch" in program.errors)
    assert program.errors.count("The old policies stay") == 1


def test_half_a_file_and_a_missing_one_change_nothing(tmp_path, caplog):
    (file := tmp_path / "p.toml").write_text(TIMEOUT.format(100))
    registry = _registry.Registry(prepare(file)[0], lambda: None)
    guard = registry.client("a:1")
    for text, looks, timeout in [
        (TIMEOUT.format(5), 1, 100),
        ("", 2, 100),
        (None, 2, 100),
        ("[client]", 2, None),
    ]:
        file.unlink() if text is None else file.write_text(text)
        for _ in range(looks):
            registry.follow_file()
        assert guard._plans["/a.B/C"].timeout == timeout
    assert "there is no client section" in caplog.text and "cannot be read" in caplog.text


def test_a_new_worker_survives_an_edit_that_running_ones_would_refuse(tmp_path, monkeypatch, caplog):
    def worker(text):
        caplog.clear()
        file.write_text(text)
        plan = _registry.Registry(settings, lambda: None).server()._plans["/a.B/C"]
        assert "Until its policy file is mended" in caplog.text
        return plan.timeout, plan.enforce

    (file := tmp_path / "p.toml").write_text('[server."*"]\ntimeout = 100')
    settings = prepare(file)[0]
    monkeypatch.setitem(sys.modules, "redis", None)
    needs_redis = '[server."*"]\nrate_limit = { per_second = 5, redis = "redis://127.0.0.1:1" }'
    assert worker("") == worker(needs_redis) == (100, True)
    settings = dataclasses.replace(settings, started_with=tomllib.loads(needs_redis))
    assert worker(needs_redis) == (None, False)


def test_a_worker_forked_after_an_edit_has_it_from_its_first_call(launch, backend):
    source = """
import os, pathlib, grpc
pathlib.Path("policies.toml").write_text(sys.argv[2])
if os.fork() == 0:
    say(ask(grpc.insecure_channel(sys.argv[1])))
    os._exit(0)
os.wait()
"""
    assert launch(ASK + source, TIMEOUT.format(100), backend.target, TIMEOUT.format(300)).next() == 300


def test_a_program_with_its_own_package_called_interceptors(launch, backend, tmp_path):
    (tmp_path / "interceptors").mkdir()
    (tmp_path / "interceptors/__init__.py").write_text("from .channels import CHANNEL")
    (tmp_path / "interceptors/channels.py").write_text(
        "import sys, grpc\nCHANNEL = grpc.insecure_channel(sys.argv[1])"
    )
    command = [sys.executable, "-P", *RUN[1:], "--status", "127.0.0.1:0", sys.executable, "app.py"]
    source = "import interceptors\nsay(ask(interceptors.CHANNEL))\nsys.stdin.read()"
    program = launch(ASK + source, TIMEOUT.format(100), backend.target, command=command)
    assert program.next() == 100 and program.listeners(1) and program.wait() == 0


def test_policies_from_a_pipe_are_refused():
    """The launch would drain it, and the program would then run with no policies."""
    reading, writing = os.pipe()
    with open(reading), pytest.raises(PolicyError, match="not a pipe"):
        with open(writing, "w") as pipe:
            pipe.write(TIMEOUT.format(100))
        prepare(f"/dev/fd/{reading}")
    assert prepare(os.devnull)[0].started_with == {}


@pytest.mark.parametrize("how", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_each_worker_is_guarded_and_has_a_listener(launch, backend, status, how):
    source = """
import multiprocessing, os, threading, grpc

def work(target, asked, over):
    say([os.getpid(), ask(grpc.insecure_channel(target))])
    asked.release()
    over.acquire()

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[2])
    asked, over = context.Semaphore(0), context.Semaphore(0)
    with grpc.insecure_channel(sys.argv[1]) as channel:
        say(ask(channel))
    input()  # by now its own listener is open
    workers = [context.Process(target=work, args=(sys.argv[1], asked, over)) for _ in range(2)]
    for worker in workers:
        worker.start()
        asked.acquire()
    sys.stdin.read()
    over.release(), over.release()
"""
    options = ["--status", f"127.0.0.1:{0 if how == 'spawn' else free_port()}"]
    program = launch(ASK + source, TIMEOUT.format(100), backend.target, how, options=options)
    assert program.next() == 100 and program.listeners(1)
    workers = dict([program.ask(), program.next()])
    assert list(workers.values()) == [100, 100]

    def calls(pid):
        found = status(program.listeners(3)[pid])
        methods = found and found["pid"] == pid and found["guards"][0]["methods"]
        return methods and methods["rig.Service/UU"]["traffic"]["total"]["calls"]

    for pid in (*workers, program.process.pid):
        assert eventually(lambda pid=pid: calls(pid)) == 1
    with grpc.insecure_channel(program.listeners(3)[program.process.pid]) as channel:
        get = channel.unary_unary("/grpc_guards.v1.Status/Get", None, StringValue.FromString)
        listed = json.loads(get(b"", timeout=30).value)["workers"]
    assert {each["pid"]: f"127.0.0.1:{each['port']}" for each in listed} == program.listeners(3)
    assert program.wait() == 0 and "skipping fork" not in program.errors


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["--preload", "-kgevent"])
def test_gunicorn_workers(launch, backend, status, worker):
    source = """
import os, grpc
if "-kgevent" in sys.argv:
    import grpc.experimental.gevent
    grpc.experimental.gevent.init_gevent()
call = grpc.insecure_channel(os.environ["TARGET"]).unary_unary("/rig.Service/UU")

def app(environ, start_response):
    start_response("200 OK", [])
    return [call(b"")]
"""
    port = free_port()
    gunicorn = [
        sys.executable,
        "-m",
        "gunicorn",
        worker,
        "--no-control-socket",
        "-b",
        f"127.0.0.1:{port}",
    ]
    metrics = f"127.0.0.1:{free_port()}"
    command = [*RUN, "--status", "127.0.0.1:0", "--metrics", metrics, "--drain", *gunicorn, "app:app"]
    program = launch(source, TIMEOUT.format(100), command=command, TARGET=backend.target)
    eventually(lambda: listening(port))
    with requests.Session() as http:
        http.trust_env = False
        assert http.get(f"http://127.0.0.1:{port}", timeout=30).json()[0] == 100
        eventually(lambda: "serves the metrics" in program.errors)
        assert (
            "rpc_client_call_duration_seconds_count" in http.get(f"http://{metrics}/metrics", timeout=30).text
        )
    [(pid, address)] = program.listeners(1).items()
    assert pid != program.process.pid and status(address)["guards"][0]["name"] == backend.target
    program.process.terminate()
    assert program.wait() == 0 and "Traceback" not in program.errors and "SIGKILL" not in program.errors


def test_readers_that_withhold_their_requests_hold_up_neither_others_nor_the_exit(launch, status):
    source = SERVE + "grpc.server(ThreadPoolExecutor(1)); sys.stdin.read()"
    program = launch(source, "[server]", options=["--status", "127.0.0.1:0"])
    [address] = program.listeners(1).values()
    with grpc.insecure_channel(address) as channel, contextlib.ExitStack() as stack:
        withheld = queue.SimpleQueue()
        get = channel.stream_unary("/grpc_guards.v1.Status/Get")
        stalled = [get.future(iter(withheld.get, None)) for _ in range(3)]
        for _ in stalled:
            stack.callback(withheld.put, None)
        assert get(iter([b""]), timeout=30)
        assert status(address)["pid"] == program.process.pid
        assert program.wait() == 0


def test_the_listener_with_mutual_tls(launch, status, certificates):
    own, key, stranger = (certificates / name for name in ("own.pem", "own.key", "stranger.pem"))
    options = ["--status", "127.0.0.1:0", "--status-cert", own, "--status-key", key, "--status-ca", own]
    program = launch(SERVE + "grpc.server(ThreadPoolExecutor(1)); input()", "[server]", options=options)
    [address] = program.listeners(1).values()
    trusting = ["--ca", own, "--server-name", "shop.test"]
    assert status(address, *trusting, "--cert", own, "--key", key)["pid"] == program.process.pid
    assert status(address, *trusting, "--cert", stranger, "--key", certificates / "stranger.key") is None
    assert status(address, *trusting) is None and status(address) is None


@pytest.mark.slow
@pytest.mark.parametrize("order", ["launcher first", "opentelemetry first"])
def test_beside_opentelemetry_instrument(launch, order):
    source = """
import subprocess
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(exported := InMemorySpanExporter()))
server = grpc.server(pool := ThreadPoolExecutor(1))
target = serve(server)
server.start()
OTLPSpanExporter(target.replace("127.0.0.1", "localhost"), insecure=True)
grpc.insecure_channel(target).unary_unary("/a.B/C")(b"")
server.stop(5).wait()
pool.shutdown()
spans = exported.get_finished_spans()
from interceptors._guards import _GUARDS
say({
    "kinds": sorted(span.kind.name for span in spans if span.kind.name != "INTERNAL"),
    "official": sum("instrumentation" in span.instrumentation_scope.name for span in spans),
    "traces": len({span.context.trace_id for span in spans}),
    "sources": sorted(filter(None, (span.attributes.get("guard.deadline.source") for span in spans)))[-2:],
    "guards": len(_GUARDS),
})
if not sys.argv[1:]:
    subprocess.run([sys.executable, "app.py", "worker"])
"""
    instrument = [Path(sys.executable).with_name("opentelemetry-instrument")]
    command = [*RUN, "--", *instrument] if order == "launcher first" else [*instrument, *RUN, "--"]
    policies = TIMEOUT.format(100) + '[server."*"]\ntimeout = 50'
    program = launch(SERVE + source, policies, command=[*command, sys.executable, "app.py"])
    expected = {"kinds": ["CLIENT", "SERVER"], "official": 2, "traces": 1, "guards": 2}
    assert program.next() == program.next() == expected | {"sources": ["policy", "server_policy"]}
    assert (program.wait(), program.errors) == (0, "")


@pytest.mark.slow
def test_from_code(launch, backend):
    source = """
import subprocess, grpc
if len(sys.argv) == 2:
    from interceptors import launcher
    launcher.install("policies.toml", include=["127.0.0.1"])
    launcher.install("policies.toml", observe=True)
    subprocess.run([sys.executable, *sys.argv, "worker"])
targets = sys.argv[1], sys.argv[1].replace("127.0.0.1", "localhost")
say([ask(grpc.insecure_channel(target)) for target in targets])
"""
    program = launch(ASK + source, TIMEOUT.format(100), backend.target, command=[sys.executable, "app.py"])
    assert program.next() == program.next() == [100, None]
    assert program.wait() == 0 and "install() does nothing" in program.errors


@pytest.mark.slow
def test_a_python_without_the_package_says_so_and_runs(launch):
    source = "sys.modules['interceptors'] = None\nimport grpc\nsay('ran')"
    program = launch(source, "[client]")
    assert program.next() == "ran" and program.wait() == 0 and "is NOT guarded" in program.errors


@pytest.mark.parametrize(
    ("policies", "options", "code", "message"),
    [
        (TIMEOUT.format("soon"), ["true"], 1, 'error: p.toml:2: client."*".timeout: must be'),
        ("[client]", ["--"], 1, "give the command to run"),
        ("[client]", ["no-such-app.py"], 127, "Did you mean: python no-such-app.py"),
        ("[client]", ["p.toml", "--", "true"], 127, "Give each policy file a --policies of its own"),
        ("[client]", ["python app.py"], 127, "with no quotes around them"),
        ("[client]", ["TOKEN=s3cret", "python"], 127, "error: TOKEN=... is not a command"),
        ("[client]", ["./p.toml"], 126, "Permission denied"),
        ("", ["./p.toml"], 126, "warning: p.toml: there is no [server] or [client] section"),
        ("[client]", ["--exclude", "*.a.test,*.b.test", "true"], 1, "must be one gRPC target"),
        ("[client]", ["--exclude", "https://a.test", "true"], 1, "must be one gRPC target"),
        ("[client]", ["--include", "'*.a.test'", "true"], 1, "must be one gRPC target"),
        ("[client]", ["--status", "0.0.0.0:9000", "true"], 1, "must be on loopback"),
        ("[client]", ["--status", "[::]:9000", "true"], 1, "must be on loopback"),
        ("[client]", ["--status", "localhost.test:9000", "true"], 1, "must be on loopback"),
        (
            "[client]",
            ["--status", "0.0.0.0:1", "--status-cert", "a", "--status-key", "b", "true"],
            1,
            "mutual",
        ),
        ("[client]", ["--status", "9000", "true"], 1, "must be HOST:PORT"),
        ("[client]", ["--policies", "none.toml", "true"], 1, "none.toml: cannot be read"),
        ("[client]", ["--metrics", "9464", "true"], 1, "the metrics address must be HOST:PORT"),
        ("[client]", ["--connections", "4", "true"], 1, "needs a --replicas pattern"),
        ("[client]", ["--replicas", "*", "--connections", "0", "true"], 1, "connections must be a whole"),
        ("[client]", ["--replicas", "a,b", "true"], 1, "each pattern of replicas must be"),
        ("[client]", ["--drain-grace", "1s", "true"], 1, "need --drain"),
        ("[client]", ["--drain", "--drain-notice", "nan", "true"], 1, "the drain's notice must be"),
        ("[client]", ["--status-ca", "a", "true"], 1, "need a --status address"),
        ("[client]", ["--include", " ", "true"], 1, "include must be a list of patterns"),
        ('[client."*"]\nretry = { codes = ["ABORTED"] }', ["./p.toml"], 126, "warning: p.toml:2: client"),
    ],
)
def test_what_stops_a_launch(tmp_path, monkeypatch, capsys, policies, options, code, message):
    def execvpe(file, *_, real=os.execvpe):
        assert file != "true"
        real(file, *_)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "execvpe", execvpe)
    (tmp_path / "p.toml").write_text(policies)
    assert _main(["run", "--policies", "p.toml", *options]) == code
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "target", "covered"),
    [
        ("*.internal", "stock.internal:50051", True),
        ("*.internal", "dns:///stock.internal:50051", True),
        ("*.internal", "stock.internal.example.test", False),
        ("stock:1", "stock:12", False),
        ("[::1]", "ipv6:[::1]:50051", True),
        ("ipv4:127.0.0.1:1,*", "ipv4:127.0.0.1:1,127.0.0.2:1", True),
        ("unix:*", "unix:///run/stock.sock", True),
    ],
)
def test_patterns(tmp_path, pattern, target, covered):
    (file := tmp_path / "p.toml").write_text("[client]")
    assert prepare(file, include=[pattern])[0].covers(target) == covered
    assert prepare(file, exclude=[pattern])[0].covers(target) != covered
    with pytest.raises(PolicyError, match="exclude must be a list"):
        launcher.install(file, exclude=pattern)


def test_guards_names_and_secrets_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(_registry, "MOST_TARGETS", 4)
    (file := tmp_path / "p.toml").write_text(
        '[server."*"]\nrate_limit = { per_second = 5, redis = "redis://user:s3cret@127.0.0.1:1" }'
    )
    settings = prepare(file)[0]
    assert settings.started_with is None
    registry = _registry.Registry(settings, lambda: None)
    in_use = registry.client("dns://user:s3cret@resolver/stock?token=s3cret")
    names = {
        registry.client(f"host{number}:1")._plans.states.telemetry.labels["guard.name"]
        for number in range(50)
    }
    gc.collect()
    assert names == {"host0:1", "host1:1", "host2:1", "_OTHER"} and len(registry._clients) == 5
    assert registry.client("dns://user:s3cret@resolver/stock?token=s3cret") is in_use
    assert "s3cret" not in in_use._title
