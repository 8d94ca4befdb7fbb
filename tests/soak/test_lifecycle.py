"""Stopping, exiting and forking with the guards in use."""

import asyncio
import subprocess
import sys

import pytest

from interceptors import Bulkhead, ServerPolicy
from tests.support.components import ROOT
from tests.support.rig import SHAPES, WAIT, Code, Rig

KINDS = ["sync", "aio", "plain"]
on_each_limit = pytest.mark.parametrize("limit", ["bulkhead", "shed"])
starts_threads_at_exit = pytest.mark.skipif(
    sys.version_info[:2] == (3, 12), reason="Python 3.12 starts no thread during an exit"
)


def queue_up(rig):
    handler, release = rig.holding()
    server = rig.server(handler, {"*": ServerPolicy(bulkhead=Bulkhead(1))})
    client = rig.client(server, guard=None)
    calls = [client.start()]
    server.visited(1)
    calls += [client.start(shape) for shape in SHAPES]
    server.reaches(1, waiting=4)
    return server, calls, release


def stop(rig, server, grace):
    """Begins the stop, and returns a function that waits for its end."""
    if server.kind == "sync":
        stopped = server.native.stop(grace)
        return lambda: stopped.wait(WAIT)
    stopping = asyncio.run_coroutine_threadsafe(server.native.stop(grace), rig.loop)
    rig.run(asyncio.sleep(0))
    return lambda: stopping.result(WAIT) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_graceful_stop_serves_the_queue(kind):
    with Rig("sync", kind) as rig:
        server, calls, release = queue_up(rig)
        stopped = stop(rig, server, 600)
        release.set()
        assert [call.result().code for call in calls] == [Code.OK] * 5
        assert stopped()
        server.reaches(0)
        assert server.most_inside == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_without_grace_ends_the_queue(kind):
    with Rig("sync", kind) as rig:
        server, calls, release = queue_up(rig)
        stopped = stop(rig, server, 0)
        assert {call.result().code for call in calls} <= {Code.UNAVAILABLE, Code.CANCELLED}
        release.set()
        assert stopped()
        server.reaches(0)


def launch(program, *arguments):
    """The guards' idle threads live for 60 s, so an exit that waited for them would not be in time."""
    command = [sys.executable, "-m", f"tests.soak.programs.{program}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=45)


def output(program, *arguments):
    ended = launch(program, *arguments)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stdout.split()


def run(program, *arguments):
    assert output(program, *arguments) == ["done"]


@pytest.mark.parametrize("left", ["idle_threads", "open_stream", "backoff", "queued_calls"])
def test_the_interpreter_exits_with_guards_never_closed(left):
    run("exiting", left)


@pytest.mark.parametrize("threads", ["bulkhead", "shed", "health"])
def test_a_running_handler_finishes_before_the_atexit_functions(threads):
    assert output("finishing", threads) == ["finished", "atexit"]


@starts_threads_at_exit
@on_each_limit
def test_endless_traffic_does_not_hold_up_the_exit_and_no_handler_runs_beside_the_atexit_functions(limit):
    lines = output("finishing", "traffic", limit)
    assert 0 < lines.count("began") == lines.count("ended")
    assert lines[-1] == "atexit"


@starts_threads_at_exit
@on_each_limit
@pytest.mark.parametrize("case", ["queue", "queue_and_thread"])
def test_an_exit_serves_the_queue_before_the_atexit_functions_and_refuses_later_calls(case, limit):
    served, answers = ["began", "ended"] * 6, ["OK"] * 6 + ["RESOURCE_EXHAUSTED"]
    assert output("finishing", case, limit) == [*served, *answers, "atexit"]


@starts_threads_at_exit
@on_each_limit
@pytest.mark.parametrize("case", ["late_calls", "late_calls_and_process_pool"])
def test_while_an_exit_serves_the_queue_its_service_refuses(case, limit):
    served = ["began", "ended"] * 6
    assert output("finishing", case, limit) == [*served[:2], "RESOURCE_EXHAUSTED", *served[2:], "atexit"]


@on_each_limit
def test_a_forked_multiprocessing_child_serves_its_queue(limit):
    assert output("finishing", "forked", limit) == [*["began", "ended"] * 6, "atexit"]


def test_one_ctrl_c_ends_the_wait_for_a_stuck_handler():
    ended = launch("finishing", "interrupted")
    assert ended.stdout.split() == ["began", "ended", "atexit"]
    assert "KeyboardInterrupt" in ended.stderr


def test_a_stuck_fallback_does_not_hold_up_the_exit():
    assert output("finishing", "client_callback") == ["atexit"]


def test_a_client_exits_with_a_call_under_way():
    run("exiting_client")


def test_an_exit_does_not_wait_for_grpcios_aio_poller():
    """The thread may have been killed by then."""
    run("exiting_aio_client")


@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_guards_made_and_used_before_a_fork_work_in_the_child(kind):
    run("forking", kind)
