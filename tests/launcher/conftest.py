import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest

from interceptors.__main__ import _main
from interceptors.launcher import _prepare, install
from tests.support.certificates import certificates  # noqa: F401
from tests.support.components import ROOT, eventually
from tests.support.rig import WAIT, Rig

RUN = [sys.executable, "-m", "interceptors", "run", "--policies", "policies.toml"]
_TRACERS = ("OTEL_", "DD_", "SENTRY_")
PRELUDE = """
import json, sys

def say(value):
    print(json.dumps(value), flush=True)
"""


def prepare(policies, **options):
    return _prepare.prepare(SimpleNamespace(policies=policies, **install.__kwdefaults__ | options))


class Program:
    """It prints lines of JSON. `errors` is all that it has written to stderr."""

    def __init__(self, command, folder, environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)
        self.errors, self._lines = "", queue.SimpleQueue()
        self._readers = [threading.Thread(target=read, daemon=True) for read in (self._out, self._error)]
        for reader in self._readers:
            reader.start()

    def _out(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def _error(self):
        for line in self.process.stderr:
            self.errors += line

    def next(self):
        line = self._lines.get(timeout=3 * WAIT)
        assert line is not None, (self.wait(), self.errors)
        return json.loads(line)

    def ask(self, line=""):
        print(line, file=self.process.stdin, flush=True)
        return self.next()

    def listeners(self, count):
        """The status addresses that its processes have announced, by process id."""
        pattern = r"status of process (\d+) is at (\S+)"
        eventually(lambda: len(dict(re.findall(pattern, self.errors))) >= count)
        return {int(pid): address for pid, address in re.findall(pattern, self.errors)}

    def wait(self):
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        code = self.process.wait(WAIT)
        for reader in self._readers:
            reader.join(WAIT)
        return code

    def stop(self):
        self.process.terminate()
        self.wait()


@pytest.fixture
def launch(tmp_path):
    """Runs `source` as app.py under `policies`. `command` replaces the whole command line."""
    with contextlib.ExitStack() as stack:

        def launch(source, policies, *arguments, options=(), command=None, path=(), **variables):
            (tmp_path / "app.py").write_text(PRELUDE + textwrap.dedent(source))
            if policies is not None:
                (tmp_path / "policies.toml").write_text(textwrap.dedent(policies))
            command = command or [*RUN, *options, "--", sys.executable, "app.py"]
            environment = {name: value for name, value in os.environ.items() if not name.startswith(_TRACERS)}
            environment |= {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT])), **variables}
            program = Program([*map(str, command), *map(str, arguments)], tmp_path, environment)
            stack.callback(program.stop)
            return program

        yield launch


@pytest.fixture
def backend():
    """An unguarded server. It answers with the time left, to the nearest 100 s, and the metadata's keys."""

    def answer(visit):
        left = visit.native_remaining
        return json.dumps([round(left, -2) if left < 1e6 else None, sorted(visit.metadata)]).encode()

    with Rig() as rig:
        yield rig.server(answer, guard=None)


@pytest.fixture
def status(capsys):
    def status(address, *options):
        code = _main(["status", address, "--json", *map(str, options)])
        out = capsys.readouterr().out
        return json.loads(out) if code == 0 else None

    return status
