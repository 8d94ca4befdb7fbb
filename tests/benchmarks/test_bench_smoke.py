"""The harness runs from its command line. What it measures is not judged here."""

import re
import subprocess
import sys

import pytest

from benchmarks.page import PAGE
from tests.support.components import ROOT


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "only", "row"),
    [
        ("overload", r"aio, constant Bulkhead\(4\) 2x", r"aio, constant \| `Bulkhead\(4\)` \| - \| [\d.]+%"),
        ("cost", "^sync server default guards with", r"sync server \| default guards \| - \| [\d.]+x"),
    ],
)
def test_a_part_prints_its_table_and_verdict_and_leaves_the_page(suite, only, row):
    before = PAGE.read_bytes()
    run = bench(suite, "--only", only, "--rounds", "1")
    assert run.returncode == 0, run.stderr
    assert re.search(row, run.stdout)
    assert re.search(r"\| (met|\*\*missed\*\* in 1 of 1) \|", run.stdout)
    assert PAGE.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shed", "--only", "no such cell"], "No cell of shed matches"),
        (["shed", "--only", "("], "not a regular expression"),
        (["shed", "--only", "aio", "--save"], "cannot be saved"),
        (["shed", "--rounds", "0"], "1 or more"),
    ],
)
def test_a_wrong_command_says_why(arguments, message):
    run = bench(*arguments)
    assert run.returncode != 0
    assert message in run.stderr
