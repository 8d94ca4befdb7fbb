"""What is made in an unusual way is guarded, or the launcher says that it is not."""

import sys

import pytest

from interceptors.launcher._notices import why_skipped
from tests.launcher.apps import ASK, HANDLERS, TIMEOUT
from tests.launcher.conftest import RUN
from tests.launcher.test_launch import codes


def test_subclasses_of_grpcios_servers_are_guarded_once(launch):
    source = """
import grpc._server, grpc.aio._server

class Sync(grpc._server._Server):
    def __init__(self):
        super().__init__(ThreadPoolExecutor(1), (), (), (), None, None, False)

class Aio(grpc.aio._server.Server):  # as Ray Serve's
    def __init__(self):
        super().__init__(thread_pool=None, generic_handlers=(), interceptors=(), options=[],
                         maximum_concurrent_rpcs=None, compression=None)

async def main():
    servers = Sync(), Aio()
    targets = [listen(server, C=lambda *_: b"") for server in servers]
    servers[0].start(), await servers[1].start()
    say(targets)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
    program = launch(HANDLERS + source, '[server."*"]\nrate_limit = { per_second = 0.001, burst = 3 }')
    assert [codes(target, 2) for target in program.next()] == [["OK", "OK"], ["OK", "RESOURCE_EXHAUSTED"]]


def test_what_cannot_be_guarded_is_reported_once(launch, backend):
    source = """
import logging, subprocess, grpc
from concurrent.futures import ThreadPoolExecutor
from grpc import insecure_channel as early
from interceptors import launcher
logging.disable()
kept = grpc.server(ThreadPoolExecutor(1)), early(sys.argv[1])
launcher.install("policies.toml", exclude=["localhost"])
early(sys.argv[1]), early(sys.argv[1]), early("localhost:1"), grpc.insecure_channel("127.0.0.1:1")
subprocess.run([sys.executable, "-c", ""])
subprocess.run([sys.executable, "-Ic", ""])
subprocess.run([sys.executable, "-c", ""], env={})
"""
    program = launch(source, "[client]", backend.target, command=[sys.executable, "app.py"])
    assert program.wait() == 0
    expected = ["_Server is NOT", "Channel is NOT", f"to {backend.target} is NOT", "-I skips", "PYTHONPATH"]
    assert [program.errors.count(each) for each in expected] == [1] * 5, program.errors
    assert len(program.errors.splitlines()) == 5


def test_a_command_that_skips_the_launcher_is_reported_and_runs(launch):
    program = launch("say(1)", "[client]", command=[*RUN, sys.executable, "-E", "app.py"])
    assert (program.next(), program.wait()) == (1, 0)
    assert "will NOT be guarded: Python's -E" in program.errors


@pytest.mark.parametrize(
    ("command", "script", "reason"),
    [
        (["python3.12", "-uI", "app.py"], "", "-I"),
        (["nice", "python", "-X", "dev", "-S", "-m", "app"], "", "-S"),
        (["sh", "-c", "cd src && python -E app.py"], "", "-E"),
        (["python", "app.py", "-I"], "", None),
        (["python", "-m", "app", "-E"], "", None),
        (["python", "-WError", "-sP", "app.py"], "", None),
        (["env", "PYTHONPATH=src", "python"], "", "PYTHONPATH"),
        (["sh", "-c", 'PYTHONPATH="src:${PYTHONPATH}" python'], "", None),
        (["env", "-i", "python"], "", "environment"),
        (["./app"], "#!/opt/venv/bin/python -E\n", "-E"),
        (["./app"], "#!/bin/bash\nexport PYTHONPATH=/app\nexec python app.py", "PYTHONPATH"),
        (["./app"], "#!/bin/sh\n# PYTHONPATH=/app\nPYTHONPATH=$PYTHONPATH:/app python app.py", None),
    ],
)
def test_commands_that_skip_the_launcher(tmp_path, monkeypatch, command, script, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").write_text(script)
    found = why_skipped(command)
    assert found is None if reason is None else reason in found


def test_only_a_tracers_exporter_is_left_alone(launch, backend):
    source = """
import grpc

def guarded_beneath(module):
    channel = eval("lambda make: make()", {"__name__": module})(lambda: grpc.insecure_channel(sys.argv[1]))
    return ask(channel) is not None

say(list(map(guarded_beneath, sys.argv[2:])))
"""
    tracers = ["ddtrace.contrib.flask", "newrelic.hooks.grpc", "opencensus.ext.grpc", "skywalking.plugins.a"]
    exporters = ["newrelic.core.agent_streaming", "opentelemetry.exporter.cloud_trace"]
    program = launch(ASK + source, TIMEOUT.format(100), backend.target, *tracers, *exporters)
    assert program.next() == [True] * 4 + [False] * 2
