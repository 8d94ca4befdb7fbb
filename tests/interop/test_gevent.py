"""The sync guards under real gevent, whether it patches before or after the library is imported."""

import subprocess
import sys

import pytest

from tests.support.components import ROOT

CHECKS = ["retries", "waits", "refusals", "deduplication", "thread_locals", "bindings", "exit"]


@pytest.mark.parametrize("before_the_patch", ["nothing", "imports", "guards"])
def test_sync_guards_work_under_gevent(before_the_patch):
    command = [sys.executable, "-m", "tests.interop.under_gevent", before_the_patch]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert (ended.returncode, ended.stdout.split()) == (0, CHECKS), ended.stderr
