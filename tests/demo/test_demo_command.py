import os
import socket
import subprocess
import sys

import pytest

from demo_chain.cli import main
from demo_chain.scenarios import SCENARIOS
from tests.support.components import ROOT


def test_a_named_scenario_prints_figures_and_waterfalls_and_writes_the_report(demo, tmp_path):
    run = demo("deadline")
    output = run.finish()
    assert (run.process.returncode, run.errors) == (0, "")
    assert output.isascii()
    for expected in (
        "[1/1] deadline",
        "Wasted work at C",
        "Calls that reached C",
        "guards on (0 to",
        "ms left",
    ):
        assert expected in output
    report = tmp_path / "demo-report.html"
    assert report.as_uri() in output
    assert 'id="deadline"' in report.read_text("utf-8")


@pytest.mark.slow
def test_with_no_trace_sampled_the_figures_still_come(demo, tmp_path):
    run = demo("--report", "my report.html", "healthy", OTEL_TRACES_SAMPLER="always_off")
    assert "Answers in time" in run.finish()
    assert "No request was sampled" in (tmp_path / "my report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["spik"], f"must be one of {', '.join(SCENARIOS)}, not 'spik'"),
        (["--report", "no/such/folder/r.html"], "a folder that exists, not 'no/such/folder/r.html'"),
        (["--report", "."], "must be a writable file"),
        (["--kafka", "localhost"], "must be HOST:PORT, not 'localhost'"),
        (["serve", "--load", "0"], "from 1 to 3600, not '0'"),
        (["serve", "--port", "http"], "from 0 to 65535, not 'http'"),
    ],
)
def test_a_wrong_argument_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_a_broker_that_no_scenario_would_use_is_an_error(capsys):
    assert main(["healthy", "--kafka", "127.0.0.1:1"]) == 1
    assert "--kafka is for the outbox scenario" in capsys.readouterr().err


@pytest.mark.slow
def test_a_silent_broker_is_found_before_any_scenario_runs(demo):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        run = demo("--kafka", address)
        assert run.finish() == ""
    assert run.process.returncode == 1
    assert f"no Kafka broker answers at {address}" in run.errors


def test_an_unknown_otlp_protocol_is_named(capsys, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    assert main(["healthy"]) == 1
    assert "'http/json'; use grpc or http/protobuf" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["grpc_health", pytest.param("confluent_kafka", marks=pytest.mark.slow)])
def test_without_the_extra_the_command_says_what_to_install(missing, tmp_path):
    program = f"import sys; sys.modules[{missing!r}] = None; import demo_chain.__main__"
    run = subprocess.run(
        [sys.executable, "-c", program, "outbox"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1
    assert "pip install '.[demo]'" in run.stderr
    assert "Traceback" not in run.stderr


def test_the_page_lists_every_scenario():
    page = (ROOT / "docs/demo.md").read_text("utf-8")
    assert [name for name in SCENARIOS if f"| `{name}` |" not in page] == []
