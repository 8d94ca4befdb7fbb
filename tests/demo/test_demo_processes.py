import os
import signal
import time

import psutil
import pytest


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan, which a container's init may never reap
    except psutil.NoSuchProcess:
        return True


def assert_all_end(processes):
    until = time.monotonic() + 60
    while not all(map(ended, processes)) and time.monotonic() < until:
        time.sleep(0.05)
    left = [process for process in processes if not ended(process)]
    for process in left:
        process.kill()
    assert not left


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda n: n.name,
)
@pytest.mark.parametrize(
    ("arguments", "moment"),
    [
        (["spike"], r"\[1/1\]"),
        pytest.param(["healthy", "spike"], r"\[2/2\]", marks=pytest.mark.slow),
        pytest.param(["serve", "--load"], "load: healthy", marks=pytest.mark.slow),
    ],
    ids=["starting", "running", "serving"],
)
def test_a_signal_leaves_nothing_behind(demo, arguments, moment, number):
    run = demo(*arguments)
    run.wait_for(moment)
    children = run.children()
    assert len(children) == 3

    send = os.killpg if number == signal.SIGINT else os.kill  # a terminal signals the whole group
    send(run.process.pid, number)

    assert run.process.wait() == (-number if number == signal.SIGKILL else 128 + number)
    assert_all_end(children)
    assert not list(run.temporary.iterdir())
    assert "Traceback" not in run.errors


@pytest.mark.parametrize(
    ("arguments", "moment"),
    [(["serve"], "Ctrl-C"), pytest.param(["healthy"], r"\[1/1\]", marks=pytest.mark.slow)],
)
def test_the_loss_of_a_hop_is_named_and_ends_the_rest(demo, arguments, moment):
    run = demo(*arguments)
    run.wait_for(moment)
    children = sorted(run.children(), key=lambda child: child.cmdline())
    children[1].kill()

    assert run.process.wait() == 1
    assert f"process B (pid {children[1].pid}) ended unexpectedly" in run.errors
    assert_all_end(children)
