"""A channel that was in use before a fork. The test runs this file as a program, which has no server."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from interceptors import ClientGuard, _threads
from interceptors._client.replicas import pool
from tests.support.components import ROOT, eventually


@pytest.mark.slow
def test_a_forked_child_sees_the_channel_connect_and_goes_on_following_the_addresses(rig):
    command = [sys.executable, "-m", __name__, rig.server().target, rig.server().target]
    forking = {**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "1"}
    run = subprocess.run(command, cwd=ROOT, env=forking, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


def test_a_fork_waits_for_our_threads_to_leave_grpc_and_keeps_them_out():
    forks, steps, inside, leave = _threads._Forks(), [], threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as others, ThreadPoolExecutor(1) as forking:
        others.submit(forks.between, lambda: (inside.set(), leave.wait(), steps.append("left")))
        inside.wait()
        fork = forking.submit(lambda: (forks.begin(), steps.append("forked"), forks.end()))
        eventually(lambda: forks._forking)
        others.submit(forks.between, lambda: steps.append("entered"))
        leave.set()
        fork.result()
    assert steps == ["left", "forked", "entered"]


def main(first, second):
    pool.LOOK_UP_EVERY, pool.LOOK_UP_GAP, pool.CHORES_EVERY = 0.2, 0.2, 0.2
    guard, addresses = ClientGuard(), [first]
    channel = guard.channel(lambda: addresses)
    channel.subscribe(lambda state: None)
    stub = channel.unary_unary("/rig.Service/UU")
    assert stub(b"") == b"ok"
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0 and stub(b"") == b"ok"
        return
    signal.alarm(60)
    grpc.channel_ready_future(channel).result()
    assert stub(b"") == b"ok"
    addresses = [second]
    eventually(lambda: [replica["address"] for replica in guard.snapshot()["replicas"]] == addresses)
    assert stub(b"") == b"ok"
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
