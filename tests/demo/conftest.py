import os
import re
import subprocess
import sys

import psutil
import pytest

from tests.support.components import ROOT


class Demo:
    """`demo-chain` in a process group of its own, as a shell would start it."""

    def __init__(self, folder, arguments, environment):
        self.temporary = folder / "tmp"
        self.temporary.mkdir(exist_ok=True)
        self._errors = folder / "stderr"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "demo_chain", *arguments],
                cwd=folder,
                env={**inherited, "PYTHONPATH": str(ROOT), "TMPDIR": str(self.temporary), **environment},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )

    @property
    def errors(self):
        return self._errors.read_text()

    def wait_for(self, pattern):
        for line in self.process.stdout:
            if found := re.search(pattern, line):
                return found
        raise AssertionError(f"the output ended without {pattern!r}: {self.errors}")

    def addresses(self):
        found = {hop: self.wait_for(rf"^{hop}  (127\.0\.0\.1:\d+) ")[1] for hop in "ABC"}
        self.wait_for("Ctrl-C")
        return found

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        return self.process.communicate()[0]


@pytest.fixture
def demo(tmp_path):
    started = []

    def start(*arguments, **environment):
        started.append(Demo(tmp_path, arguments, environment))
        return started[-1]

    yield start
    for each in started:
        each.process.terminate()
        each.process.wait()
        each.process.stdout.close()
