"""The tutorial's files and commands, run in one shell as a reader would. Only the ports are replaced."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.components import ROOT, free_port, program


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for port in set(re.findall(r"127\.0\.0\.1:\d+", page)):
        page = page.replace(port, f"127.0.0.1:port{free_port()}")
    page = page.replace(":port", ":")
    for name, text in re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', page, re.S | re.M):
        (tmp_path / name).write_text(text)
    steps = "echo STEP\n".join(re.findall(r"^```sh\n(.*?)^```", page, re.S | re.M))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with subprocess.Popen(
        [program("bash"), "-ec", steps],
        cwd=tmp_path,
        env=environment | {"PATH": path, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            print(output := shell.communicate(timeout=100)[0])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0
    *loads, status, trace = output.split("STEP\n")

    (plain_light, plain), (light, guarded) = (
        [Counter(ast.literal_eval(each)) for each in re.findall(r"second: (.*)", load)] for load in loads
    )
    # How many calls the guards save depends on the machine's spare CPU, and is for the benchmarks to say.
    assert min(plain_light["OK"], light["OK"], guarded["OK"]) > 0 and plain["OK"] < 200
    assert "RESOURCE_EXHAUSTED" not in loads[0] and "UNKNOWN" not in loads[0]

    # Either service may be the first to set a limit, and Stock's refusals reach the customers as UNKNOWN.
    assert guarded["RESOURCE_EXHAUSTED"] + guarded["UNKNOWN"] > 0
    ((answered, rest),) = re.findall(r"^  shop\.Orders/Place +\d+ +(\d+) (.*)", status, re.M)
    assert int(answered) >= light["OK"] + guarded["OK"]
    assert sum(map(int, re.findall(r" [a-z_]+ (\d+)", rest))) >= guarded["RESOURCE_EXHAUSTED"]
    assert re.search(r"A timeout is never reached\n  shop\.Orders has timeout = 2s", status)
    assert re.search(r"client guard 127\.0\.0\.1:\d+\n.*BREAKER.*\n  shop\.Stock/Get ", status)

    spans = re.findall(r"trace (\w+)  (\w+)  (\S+) +(\d+) ms left \((\w+)\)", trace)
    left = {(kind, name): int(milliseconds) for _, kind, name, milliseconds, _ in spans}
    assert len(spans) == 3 and len({span[0] for span in spans}) == 1 and "(inherited)" in trace
    hops = [("SERVER", "shop.Orders/Place"), ("CLIENT", "shop.Stock/Get"), ("SERVER", "shop.Stock/Get")]
    assert left[hops[0]] > max(left[hops[1]], left[hops[2]])
    assert left[hops[2]] <= left[hops[1]] + 2  # gRPC rounds a timeout up to whole milliseconds at each end
