"""The official gRPC instrumentation patches the grpc module, so its cases run in a process of their own."""

import subprocess
import sys

import pytest

from tests.support.components import ROOT


@pytest.mark.timeout(300)
@pytest.mark.parametrize("cases", ["not aio", "aio"])
def test_beside_the_official_instrumentation(cases):
    command = [sys.executable, "-m", "pytest", "-q", "tests/interop/official_cases.py", "-k", cases]
    run = subprocess.run([*command, "-p", "no:cacheprovider"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
