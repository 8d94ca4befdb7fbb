"""The demo exports by OTLP to the Collector's receiver, which a real Prometheus scrapes."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.interop.programs import Collector
from tests.support.components import ROOT, eventually, free_port, listening, program

MONITORING = ROOT / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


def test_promtool_accepts_the_alerts_and_their_cases():
    for arguments in (["check", "rules", "alerts.yml"], ["test", "rules", "alerts-test.yml"]):
        run = subprocess.run(
            [program("promtool"), *arguments], cwd=MONITORING, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr


def test_every_alert_has_a_case_that_fires():
    tests = yaml.safe_load((MONITORING / "alerts-test.yml").read_text())["tests"]
    fired = {
        case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")
    }
    assert fired == {rule["alert"] for rule in RULES}


def test_rate_panels_draw_when_metrics_come_once_a_minute(tmp_path):
    """As an SDK sends them. Grafana's window is four times a query's minimum step, 15 s by default."""
    [step] = [
        each["current"]["value"] for each in DASHBOARD["templating"]["list"] if "interval" in each["name"]
    ]
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    cases, names = [], set()
    for target in (each for each in targets if "$__rate_interval" in each["expr"]):
        window = 4 * (
            int(step.removesuffix("m")) * 60 if target.get("interval") == "$export_interval" else 15
        )
        for name in re.findall(r"rate\((\w+)", target["expr"]):
            names.add(name)
            drawn = {"expr": f"count(rate({name}[{window}s]))", "exp_samples": [{"labels": "{}", "value": 1}]}
            cases += [drawn | {"eval_time": f"{seconds}s"} for seconds in (600, 615, 645)]
    series = [{"series": name, "values": "0+10x20"} for name in names]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    run = subprocess.run(
        [program("promtool"), "test", "rules", "test.yml"], cwd=tmp_path, capture_output=True
    )
    assert cases and run.returncode == 0, run.stdout + run.stderr


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
    stack.callback(process.terminate)


def start_demo(stack, arguments=("demo_chain", "serve", "--load", "200"), **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-m", *arguments]
    start(stack, command, cwd=ROOT, env={**environment, **settings})


class Prometheus:
    def __init__(self, stack, folder, target):
        scrape = {"job_name": "collector", "honor_labels": True, "static_configs": [{"targets": [target]}]}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yml")],
            "scrape_configs": [scrape],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self._port = free_port()
        options = [f"--web.listen-address=127.0.0.1:{self._port}", "--log.level=error"]
        options += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        start(stack, [program("prometheus"), *options], cwd=folder)
        eventually(lambda: listening(self._port) and self._ready())

    def _ready(self):
        with contextlib.suppress(OSError):
            return self.get("labels") is not None

    def get(self, path, **parameters):
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as answer:
            return json.load(answer)["data"]

    def draws(self, target):
        """Whether a panel's query gives a number, in a series with every label that its legend shows."""
        query = target["expr"].replace("$job", ".+").replace("$__rate_interval", "5m")
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        return any(
            math.isfinite(float(series["value"][1])) and legend <= series["metric"].keys()
            for series in self.get("query", query=query)["result"]
        )


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_every_dashboard_query_draws_and_every_alert_reads_real_series(tmp_path):
    with contextlib.ExitStack() as stack:
        collector = Collector(stack)
        prometheus = Prometheus(stack, tmp_path, collector.scrape)
        endpoint = f"http://{collector.grpc}"
        export = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": endpoint, "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
        start_demo(stack, **export)
        start_demo(stack, ["tests.interop.busy_fleet"], **export)

        empty = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
        end = time.monotonic() + 200
        while empty := [target for target in empty if not prometheus.draws(target)]:
            assert time.monotonic() < end, empty
            time.sleep(0.5)

        selector, label = re.fullmatch(
            r"label_values\((.+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]
        ).groups()
        jobs = prometheus.get(f"label/{label}/values", **{"match[]": selector})
        assert jobs == ["demo-a", "demo-b", "demo-c", "demo-client", "fleet"]

        known = {*prometheus.get("labels"), *prometheus.get("label/__name__/values")}
        assert {name for rule in RULES for name in re.findall(r"\b(?:guard|rpc)_\w+", str(rule))} <= known
        assert [rule["health"] for rule in prometheus.get("rules")["groups"][0]["rules"]] == ["ok"] * len(
            RULES
        )

        def pending():
            return {
                (each["labels"]["alertname"], each["labels"]["job"])
                for each in prometheus.get("alerts")["alerts"]
            }

        eventually(lambda: ("GuardServerRefusingCalls", "demo-c") in pending(), timeout=60)


def plain(attributes):
    return {each["key"]: next(iter(each["value"].values())) for each in attributes}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_trace_of_the_whole_chain_reaches_an_otlp_receiver(protocol):
    spans = {}

    def ancestry(span):
        return [*ancestry(spans[span["parentSpanId"]]), span] if span.get("parentSpanId") in spans else [span]

    with contextlib.ExitStack() as stack:
        collector = Collector(stack)
        start_demo(
            stack,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{collector.grpc if protocol == 'grpc' else collector.http}",
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_BSP_SCHEDULE_DELAY="200",
        )
        chains = []
        while not chains:
            for batch in collector.next(timeout=90)["resourceSpans"]:
                service = plain(batch["resource"]["attributes"])["service.name"]
                for scope in batch["scopeSpans"]:
                    for span in scope["spans"] if scope["scope"]["name"] == "grpc-guards" else ():
                        spans[span["spanId"]] = {**span, **plain(span["attributes"]), "service": service}
            timed = [span for span in spans.values() if "guard.time_left.entry" in span]
            chains = [chain for chain in map(ancestry, timed) if len(chain) == 6]

    chain = chains[0]
    assert [span["service"].removeprefix("demo-") for span in chain] == ["client", "a", "a", "b", "b", "c"]
    a, b, c = [span["guard.time_left.entry"] for span in chain[1::2]]
    assert a > b > c
    assert all("guard.attempt" in [event["name"] for event in span["events"]] for span in chain[::2])
