import contextlib
import re
import subprocess
import urllib.request

import pytest

from tests.interop.programs import Collector
from tests.outbox.tools import nobody, on_sqlite
from tests.support.components import ROOT, eventually, program


@pytest.mark.parametrize("command", ["check rules outbox-alerts.yml", "test rules outbox-alerts.test.yml"])
def test_the_alert_rules(command):
    run = subprocess.run(
        [program("promtool"), *command.split()], cwd=ROOT / "monitoring", capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@on_sqlite
def test_the_rules_name_what_a_collector_serves(outbox, url, commands):
    names = set(re.findall(r"guard_outbox_\w+", (ROOT / "monitoring/outbox-alerts.yml").read_text()))
    assert len(names) == 4
    with contextlib.ExitStack() as stack, nobody() as address:
        collector = Collector(stack)
        commands.start(
            *["relay", "--database", url, "--kafka", address, "--otlp"],
            OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"http://{collector.http}/v1/metrics",
            OTEL_METRIC_EXPORT_INTERVAL="200",
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def served():
            with opener.open(f"http://{collector.scrape}/metrics", timeout=20) as page:
                return set(re.findall(r"\w+", page.read().decode()))

        eventually(lambda: names <= served(), 60)
