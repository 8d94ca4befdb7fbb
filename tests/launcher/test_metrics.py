"""`--metrics`, read as Prometheus reads it."""

import contextlib
import os
import signal
import socket
import sys
import urllib.request
from collections import Counter

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from interceptors import PolicyError
from interceptors.launcher import _ledger
from interceptors.launcher._ledger import Ledger
from tests.interop.test_monitoring import DASHBOARD, RULES, Prometheus
from tests.launcher.apps import HANDLERS
from tests.launcher.conftest import prepare
from tests.launcher.test_launch import codes
from tests.support.components import eventually, free_port, freeze
from tests.support.rig import WAIT

CALLS = "rpc_server_call_duration_seconds_count"
LIMITED = (
    '[server."*"]\nrate_limit = {{ per_second = 0.001, burst = {} }}\nbulkhead = {{ max_concurrent = 4 }}\n'
)
WORKERS = """
import multiprocessing

def work():
    server = grpc.server(ThreadPoolExecutor(4))
    fail = lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, "")
    target = listen(server, C=lambda *_: b"", Missing=fail)
    server.start()
    os.write(1, f'[{os.getpid()}, "{target}"]\\n'.encode())
    server.wait_for_termination()

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for how in sys.stdin:
        multiprocessing.get_context(how.strip()).Process(target=work, daemon=True).start()
"""


def scrape(address):
    """Nothing, while nothing listens."""
    with contextlib.suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics", timeout=WAIT) as answer:
            families = text_string_to_metric_families(answer.read().decode())
            return [sample for family in families for sample in family.samples]
    return []


def by_worker(address, name=CALLS):
    found = Counter()
    for sample in scrape(address):
        if sample.name == name:
            found[sample.labels["worker"]] += sample.value
    return dict(found)


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


def test_the_port_and_a_workers_number_and_totals_outlive_the_worker(launch, address):
    program = launch(HANDLERS + WORKERS, "[server]", options=["--metrics", address])
    first, target = program.ask("fork")
    eventually(lambda: by_worker(address, "guard_server_utilization_ratio") == {"0": 0})
    codes(target, 3)
    codes(program.ask("fork")[1], 5)
    eventually(lambda: by_worker(address) == {"0": 3, "1": 5})
    os.kill(first, signal.SIGKILL)
    eventually(lambda: by_worker(address, "guard_server_utilization_ratio").keys() == {"1"})
    assert by_worker(address) == {"0": 3, "1": 5}
    codes(program.ask("spawn")[1], 1)
    eventually(lambda: by_worker(address) == {"0": 4, "1": 5})
    assert program.errors.count("serves the metrics") == len(program.errors.splitlines()) == 2


@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_workers_that_no_scrape_ever_saw_are_counted(launch, address, how):
    """Their parent serves nothing, and each is gone before the next begins."""
    source = """
import multiprocessing

def work(end):
    server = grpc.server(ThreadPoolExecutor(1))
    target = listen(server, C=lambda *_: b"")
    server.start()
    with grpc.insecure_channel(target) as channel:
        channel.unary_unary("/a.B/C")(b""), channel.unary_unary("/a.B/C")(b"")
    if end == "returns":
        return server.stop(5).wait()
    if end == "is drained":
        os.kill(os.getpid(), signal.SIGTERM)
    server.wait_for_termination()

if __name__ == "__main__":
    for end in "returns", "is drained", "returns", "stays":
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[end], daemon=True)
        worker.start()
        if end == "stays":
            say("the last"), sys.stdin.read()
        else:
            worker.join()
"""
    options = ["--metrics", address, "--drain", "--drain-notice", "0"]
    program = launch(HANDLERS + source, "[server]", how, options=options)
    assert program.next() == "the last"
    eventually(lambda: by_worker(address) == {"0": 8})
    assert by_worker(address, "guard_server_no_deadline_total") == {"0": 8}
    assert program.wait() == 0 and "NO" not in program.errors


def test_a_record_that_is_half_written_or_too_long_is_not_read():
    ledger = Ledger(place := _ledger.create())
    try:
        assert all(ledger.write(3, record) for record in (b"first", b"second", b"third"))
        assert ledger.read([2, 3, 4]) == {3: b"third"}
        os.pwrite(place[1], b"?", 7 * _ledger._PLACE + _ledger._HEADER.size)
        assert ledger.read([3]) == {3: b"second"}
        assert not ledger.write(3, bytes(_ledger._PLACE)) and ledger.read([3]) == {}
    finally:
        os.close(place[1])


def test_a_file_of_the_programs_that_takes_the_ledgers_descriptor_is_left_alone(launch, address, tmp_path):
    source = """
mine = open("mine", "wb")
os.dup2(mine.fileno(), json.loads(os.environ["GRPC_GUARDS_LAUNCH"])["ledger"][1])
server = grpc.server(ThreadPoolExecutor(1))
target = listen(server, C=lambda *_: b"")
server.start(), say(target), sys.stdin.read()
"""
    program = launch(HANDLERS + source, "[server]", options=["--metrics", address])
    codes(program.next(), 2)
    eventually(lambda: by_worker(address) == {"0": 2})
    assert program.wait() == 0 and program.errors.count("will NOT outlive") == 1
    assert (tmp_path / "mine").stat().st_size == 0


def test_a_child_does_not_repeat_its_parents_counts(launch, address, backend):
    source = """
import os, grpc
def call():
    with grpc.insecure_channel(sys.argv[1]) as channel:
        channel.unary_unary("/rig.Service/UU")(b"")
call(), call(), input()
if child := os.fork():
    os.wait()
else:
    call(), sys.stdin.read(), os._exit(0)
"""
    program = launch(source, "[client]", backend.target, options=["--metrics", address])
    made = "rpc_client_call_duration_seconds_count"
    eventually(lambda: by_worker(address, made) == {"0": 2})
    print(file=program.process.stdin, flush=True)
    eventually(lambda: by_worker(address, made) == {"0": 2, "1": 1})
    assert program.wait() == 0


@pytest.mark.parametrize("disabled", ["false", "true"])
def test_the_programs_own_telemetry_is_left_alone(launch, address, disabled):
    source = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
server = grpc.server(ThreadPoolExecutor(1))
target = listen(server, C=lambda *_: b"")
server.start()
assert "prometheus_client" not in sys.modules
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
metrics.get_meter("shop").create_counter("orders").add(1)
import prometheus_client
prometheus_client.Counter("visits", "").inc()
say(target)
input()
data = reader.get_metrics_data()
scopes = data.resource_metrics[0].scope_metrics if data else ()
say([each.name for scope in scopes for each in scope.metrics])
say(prometheus_client.generate_latest().decode())
"""
    program = launch(
        HANDLERS + source, "[server]", options=["--metrics", address], OTEL_SDK_DISABLED=disabled
    )
    codes(program.next(), 2)
    eventually(lambda: by_worker(address) == {"0": 2})
    assert all(sample.name.startswith(("guard_", "rpc_")) for sample in scrape(address))
    expected = {"orders", "rpc.server.call.duration", "guard.server.utilization"}
    assert expected & set(program.ask()) == (expected if disabled == "false" else set())
    assert "visits_total 1.0" in (own := program.next()) and "guard_" not in own
    assert program.wait() == 0


def test_a_taken_port_is_reported_and_stalled_readers_hold_up_nothing(launch, address):
    source = "server = grpc.server(ThreadPoolExecutor(1)); sys.stdin.read()"
    host, port = address.split(":")
    with socket.create_server((host, int(port))):
        program = launch(HANDLERS + source, "[server]", options=["--metrics", address])
        eventually(lambda: f"NO metrics at {address}" in program.errors)
    eventually(lambda: scrape(address))
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection((host, int(port))))
        assert scrape(address) and program.wait() == 0


def test_without_the_extra_the_launch_stops(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.prometheus", None)
    with pytest.raises(PolicyError, match="needs the metrics extra"):
        prepare(os.devnull, metrics="127.0.0.1:0")


@pytest.mark.slow
def test_a_frozen_worker_keeps_its_totals(launch, address):
    program = launch(HANDLERS + WORKERS, "[server]", options=["--metrics", address])
    workers = []
    for count in (1, 2, 3):
        workers.append(program.ask("fork"))
        codes(workers[-1][1], 1)
        eventually(lambda count=count: len(by_worker(address)) == count)
    freeze(workers[1][0])
    try:
        assert by_worker(address) == {"0": 1, "1": 1, "2": 1}
    finally:
        os.kill(workers[1][0], signal.SIGCONT)


@pytest.mark.slow
def test_prometheus_totals_for_four_workers_match_what_the_callers_saw(launch, address, tmp_path):
    def total(query, label):
        series = prometheus.get("query", query=f"sum by ({label}) ({query})")["result"]
        return {each["metric"].get(label): float(each["value"][1]) for each in series}

    program = launch(HANDLERS + WORKERS, LIMITED.format(300), options=["--metrics", address])
    targets = [program.ask(how)[1] for how in ("fork", "fork", "spawn", "spawn")]
    with contextlib.ExitStack() as stack:
        prometheus, seen = Prometheus(stack, tmp_path, address), Counter()
        for number, target in enumerate(targets, 1):
            missing = stack.enter_context(grpc.insecure_channel(target)).unary_unary("/a.B/Missing")
            seen.update(missing.future(b"", timeout=WAIT).code().name for _ in range(25))
            seen.update(codes(target, 150 * number))
        eventually(lambda: total(CALLS, "rpc_status_code") == seen, 60)
        print("the callers and Prometheus both count", dict(seen))
        assert sorted(total(CALLS, "worker").values()) == [175, 325, 475, 625] and len(seen) == 3
        assert total("guard_refusals_total", "guard_reason") == {"rate_limited": seen["RESOURCE_EXHAUSTED"]}

        shown = ("Calls by status", "Duration", "Refusals by reason", "Utilization", "Slots", "Queue wait")
        panels = [each for each in DASHBOARD["panels"] if each["title"] in shown]
        assert len(panels) == len(shown)
        codes(targets[0], 5)
        for query in (query for panel in panels for query in panel["targets"]):
            eventually(lambda query=query: prometheus.draws(query))
        [refusing] = [rule["expr"] for rule in RULES if rule["alert"] == "GuardServerRefusingCalls"]
        eventually(lambda: codes(targets[3], 50) and prometheus.get("query", query=refusing)["result"])
