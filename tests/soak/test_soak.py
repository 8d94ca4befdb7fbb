import subprocess
import sys

import pytest

from tests.support.components import ROOT, missing

from .chain import libfaketime
from .run import FAULTS


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_soak():
    if libfaketime() is None:
        missing("libfaketime")
    command = [sys.executable, "-m", "tests.soak", "--seconds", "10", "--seed", "1"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-5000:]
    assert all(fault in run.stdout for fault in (*FAULTS, "policy update"))
