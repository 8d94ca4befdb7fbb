"""Each attempt has a tag of its own, though tags are made ahead of time."""

import re
import subprocess
import sys

from tests.support.components import ROOT

PROGRAM = """
import os, types
from interceptors._client.outgoing import add_tag

def tags(count):
    for _ in range(count):
        add_tag(attempt := types.SimpleNamespace(metadata=()))
        os.write(1, f"{attempt.metadata[0][1]}\\n".encode())

tags(1)
if child := os.fork():
    os.waitpid(child, 0)
tags(300)
"""


def test_no_tag_is_repeated_in_a_process_or_by_its_fork():
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True, check=True
    )
    tags = run.stdout.splitlines()
    assert len(tags) == len(set(tags)) == 601
    assert all(re.fullmatch("[0-9a-z]{1,32}", tag) for tag in tags)
