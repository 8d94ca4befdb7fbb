"""A guard leaves a program alone: it stores the same rows, gives the same answers and exits in the same way.

Each scenario is a program of `apps/`, what its callers do, and what that should come to with no guard.
"""

import functools
import signal
import time

import pytest

from tests.programs.harness import Outcome, answer, run

SYNC, AIO, AIO_DEF = "sync", "aio", "aio-def"  # the last has plain handlers and a migration_thread_pool
GUARDS = ["bare", "shed", "launcher"]
SHORT = 1.5  # a deadline that soon passes, and that a busy machine still meets
ROWS = ["a", "b", "c", "d"]
CASES = []

# A call waits on the loop and not in the pool, so a pool that is shut down before its server never gets it.
KNOWN_DIFFERENCES = {"shutdown_with_calls_queued-aio-def-shed", "shutdown_with_calls_queued-aio-def-launcher"}


def scenario(command, servers, expected, *, quick=("shed",), bulkhead=False):
    """`quick` names the guards that are most likely to disturb it. With the others it is a slow test."""

    def register(callers):
        for server in servers:
            name = f"{callers.__name__}-{server}"
            for guards in GUARDS + ["bulkhead"] * bulkhead:
                marks = [pytest.mark.xdist_group(name)]  # they share the run with no guard
                marks += [] if guards in quick else [pytest.mark.slow]
                if f"{name}-{guards}" in KNOWN_DIFFERENCES:
                    marks.append(pytest.mark.xfail(strict=True, reason="a known difference"))
                values = command, callers, server, guards, expected
                CASES.append(pytest.param(*values, id=f"{name}-{guards}", marks=marks))
        return callers

    return register


def answers(calls):
    return [answer(call) for call in calls]


# The program's executor


@scenario("serial_pool.py", [SYNC, AIO_DEF], Outcome(["ok"] * 20, ["balance 20"]), quick=["launcher"])
def one_thread_for_two_services(program):
    return answers([program.send(f"shop.{name}/Add") for name in ["Till", "Web"] * 10])


@scenario(
    "thread_connections.py",
    [SYNC, AIO_DEF],
    Outcome([*ROWS, "4 rows"], ROWS),
    quick=["shed", "bulkhead"],
    bulkhead=True,
)
def a_connection_for_each_thread(program):
    stored = answers([program.send("shop.Orders/Add", row) for row in ROWS])
    return [*stored, program.call("grpc.health.v1.Health/Check")]


@scenario("thread_context.py", [AIO_DEF], Outcome(["0.667"], ["0.667"]), quick=["bare"])
def a_decimal_context_for_each_thread(program):
    return [program.call("shop.Prices/Divide", "2 3")]


@scenario("job_transactions.py", [SYNC, AIO_DEF], Outcome(ROWS, ROWS))
def a_transaction_round_each_job(program):
    return answers([program.send("shop.Orders/Add", row) for row in ROWS])


@scenario("job_transactions.py shutdown", [SYNC], Outcome(["a", "UNKNOWN", "c"], ["a", "c"]))
def a_transaction_round_each_job_that_is_queued_at_shutdown(program):
    calls = program.queue_up("shop.Orders/Add", ["a", "bad", "c"])
    program.tell()
    return answers(calls)


@scenario("bounded_pool.py", [AIO_DEF], Outcome(ROWS * 3, sorted(ROWS * 3)))
def a_pool_whose_submit_waits_for_a_thread(program):
    """On a sync server, such a pool deadlocks grpcio itself."""
    return answers([program.send("shop.Orders/Add", row) for row in ROWS * 3])


@scenario(
    "daemon_threads.py", [SYNC], Outcome(["first"], ["opened"]), quick=["shed", "bulkhead"], bulkhead=True
)
def daemon_threads_with_a_stream_left_open(program):
    program.stream = program.channel().unary_stream("/shop.Orders/Watch")(b"")
    return [next(program.stream).decode()]


@scenario("shutdown.py", [SYNC, AIO_DEF], Outcome(ROWS, [*ROWS, "shut down after 4"]))
def shutdown_with_calls_queued(program):
    calls = program.queue_up("shop.Orders/Add", ROWS)
    program.tell()
    return answers(calls)


@scenario(
    "shutdown.py cancel", [SYNC, AIO_DEF], Outcome(["a", False, False, False], ["a", "shut down after 1"])
)
def shutdown_that_cancels_queued_calls(program):
    """grpcio leaves a cancelled job's caller waiting, and a guard may tell it at once. Neither answers OK."""
    first, *queued = program.queue_up("shop.Orders/Add", ROWS)
    program.tell()
    answered = answer(first)
    program.wait_for("down")
    program.exit_code()
    return [answered, *(call.exception() is None for call in queued)]


# Exits, signals and forks


@scenario(
    "exits.py", [SYNC], Outcome(ROWS, [*ROWS, "exit after 4"], 3), quick=["shed", "bulkhead"], bulkhead=True
)
def exit_with_calls_queued(program):
    calls = program.queue_up("shop.Orders/Add", ROWS)
    program.tell()
    return answers(calls)


@scenario(
    "exits.py",
    [SYNC],
    Outcome(ROWS, [*ROWS, "exit after 4"], -signal.SIGINT),
    quick=["launcher"],
    bulkhead=True,
)
def sigint_with_calls_queued(program):
    calls = program.queue_up("shop.Orders/Add", ROWS)
    program.process.send_signal(signal.SIGINT)
    return answers(calls)


@scenario("interrupted.py", [AIO], Outcome([False], ["rolled back"], -signal.SIGINT), quick=["launcher"])
def sigint_with_a_call_running(program):
    (call,) = program.queue_up("shop.Orders/Add", ["a"])
    program.process.send_signal(signal.SIGINT)
    return [call.exception() is None]


@scenario("graceful.py", [SYNC, AIO, AIO_DEF], Outcome(ROWS, [*ROWS, "stopped after 4"]), bulkhead=True)
def sigterm_with_calls_queued(program):
    calls = program.queue_up("shop.Orders/Add", ROWS)
    program.process.terminate()
    return answers(calls)


@scenario("prefork.py", [SYNC, AIO_DEF], Outcome(ROWS, [*ROWS, "exits [0, 0]"]), quick=["launcher"])
def workers_that_are_forked_first(program):
    return answers([program.send("shop.Orders/Add", row, worker=1 + i % 2) for i, row in enumerate(ROWS)])


# Work that outlives a call


@scenario("writer_thread.py", [SYNC, AIO_DEF], Outcome(ROWS, ROWS), quick=["bare"])
@scenario("writer_task.py", [AIO], Outcome(ROWS, ROWS), quick=["bare"])
def a_writer_that_the_first_call_starts(program):
    first = program.call("shop.Orders/Add", ROWS[0], timeout=SHORT)
    time.sleep(SHORT)
    return [first, *(program.call("shop.Orders/Add", row) for row in ROWS[1:])]


BATCHED = Outcome(["DEADLINE_EXCEEDED", *ROWS[1:]], ["a b c d"])


@scenario("batcher_thread.py", [SYNC, AIO_DEF], BATCHED, quick=[])
@scenario("batcher_task.py", [AIO], BATCHED, quick=["bare"])
def a_batch_whose_first_caller_gives_up(program):
    first = program.call("shop.Orders/Add", ROWS[0], timeout=SHORT)
    program.wait_for("gone")
    return [first, *answers([program.send("shop.Orders/Add", row) for row in ROWS[1:]])]


@scenario("shielded.py", [AIO], Outcome(["CANCELLED"], ["credit", "slow debit"]), quick=["bare"])
def a_shielded_transfer_whose_caller_leaves(program):
    call = program.send("shop.Bank/Transfer")
    program.wait_for("held")
    call.cancel()
    program.wait_for("gone")
    program.backend.go.set()
    return [answer(call)]


# Fan-out

FANNED = Outcome(["a b", "INVALID_ARGUMENT", "c"], ["a", "b", "c"])


@scenario("task_group.py", [AIO], FANNED, quick=["bare"])
def a_task_group_with_a_task_that_fails(program):
    return [program.call("shop.Orders/Add", rows) for rows in ("a b", "bad slow", "c")]


@scenario(
    "fan_out.py",
    [SYNC, AIO_DEF],
    Outcome(["a b", "c INVALID_ARGUMENT"], ["a", "audit a b", "audit c bad", "b", "c"]),
    quick=["launcher"],
)
def fan_out_through_a_pool(program):
    answered = [program.call("shop.Orders/Add", "a b", timeout=SHORT)]
    answered.append(program.call("shop.Orders/Add", "c bad"))
    time.sleep(SHORT)  # the audit rows are written after that
    return answered


@functools.cache
def with_no_guard(command, callers, server):
    return run(command, callers, server, "none")


@pytest.mark.parametrize(("command", "callers", "server", "guards", "expected"), CASES)
def test_a_program_does_the_same_with_guards(command, callers, server, guards, expected):
    plain = with_no_guard(command, callers, server)
    assert plain == expected
    assert run(command, callers, server, guards) == plain
