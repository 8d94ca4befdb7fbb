import subprocess

import pytest

from tests.support.components import ROOT, program


@pytest.mark.parametrize("command", ["check rules outbox-alerts.yml", "test rules outbox-alerts.test.yml"])
def test_the_alert_rules(command):
    run = subprocess.run(
        [program("promtool"), *command.split()], cwd=ROOT / "monitoring", capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
