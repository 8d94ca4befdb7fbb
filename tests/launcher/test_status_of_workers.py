"""`status` reaches a whole launch from the address of any of its processes."""

import os
import signal

from interceptors.__main__ import _main
from tests.support.components import eventually, freeze

WORKERS = """
import grpc, subprocess
from concurrent.futures import ThreadPoolExecutor

(server := grpc.server(ThreadPoolExecutor(1))).start()
workers = [subprocess.Popen([sys.executable, "app.py", "worker"]) for _ in range(0 if sys.argv[1:] else 2)]
sys.stdin.read()
"""


def test_all_workers_are_asked_and_a_frozen_one_is_named(launch, status, capsys, tmp_path):
    program = launch(WORKERS, '[server."*"]\nshed = true\n', options=["--status", "127.0.0.1:0"])
    listeners = program.listeners(3)
    address = listeners.pop(program.process.pid)
    assert _main(["status", address]) == 0 and "Its launch has 3 processes" in capsys.readouterr().out
    assert {each["pid"] for each in status(address, "--workers")["processes"]} == {
        program.process.pid,
        *listeners,
    }

    (tmp_path / "policies.toml").write_text('[server."*"]\nsehd = true\n')
    eventually(lambda: len(status(address, "--workers")["differences"]) == 3)
    found = status(address, "--workers")
    assert "sehd" in found["differences"][address][0]
    assert found["guards"][0]["policies"]["in_force"]["*"].keys() == {"shed"}

    frozen, its_address = listeners.popitem()
    freeze(frozen)
    try:
        found = status(address, "--workers", "--timeout", 2)
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert len(found["processes"]) == 2 and list(found["unanswered"]) == [its_address]
