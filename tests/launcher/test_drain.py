"""`--drain`, on programs that stop in each of the usual ways."""

import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.launcher.apps import HANDLERS
from tests.support.components import eventually
from tests.support.rig import WAIT

SYNC = """
from grpc_health.v1 import health, health_pb2_grpc
how = sys.argv[1]

def hold(request, context):
    say("held")
    input()
    say("answered")
    return b"done"

def stop(number, frame):
    say("own handler")
    if how == "exits":
        sys.exit(7)
    server.stop(0).wait()

def serve():
    global server
    server = grpc.server(ThreadPoolExecutor(4))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    target = listen(server, C=hold)
    server.start()
    if how in ("stops", "exits"):
        assert signal.signal(signal.SIGTERM, stop) is signal.SIG_DFL
    assert signal.getsignal(signal.SIGTERM) is (signal.SIG_DFL if how in ("default", "thread") else stop)
    say(target)
    server.wait_for_termination()
    say("ended")

if how == "thread":
    (thread := threading.Thread(target=serve)).start(), thread.join()
else:
    serve()
"""
EARLY = """
import signal
signal.signal(signal.SIGTERM, lambda *_: (say("own handler"), sys.exit(7)))
"""
AIO = """
from grpc_health.v1 import health, health_pb2_grpc
how = sys.argv[1]

async def hold(request, context):
    say("held")
    await asyncio.to_thread(input)
    say("answered")
    return b"done"

async def main():
    async def stop():
        await asyncio.sleep(0.1)  # as to leave a registry, which the program must live to finish
        say("own handler")
        await server.stop(0)

    server = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    target = listen(server, C=hold)
    await server.start()
    if how != "aio default":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: asyncio.create_task(stop()))
    say(target)
    await server.wait_for_termination()
    say("ended")

(__import__("uvloop") if how == "uvloop" else asyncio).run(main())
"""
DRAIN = ["--drain", "--drain-notice", "1s", "--drain-grace", "60"]
KILLED = -signal.SIGTERM


@pytest.mark.parametrize(
    ("how", "said", "code"),
    [
        ("default", [], KILLED),
        ("thread", [], KILLED),
        ("stops", ["own handler", "ended"], 0),
        ("exits", ["own handler"], 7),
        ("aio default", [], KILLED),
        ("aio loop", ["own handler", "ended"], 0),
        ("uvloop", ["own handler", "ended"], 0),
    ],
)
def test_calls_finish_and_then_the_program_gets_its_signal(launch, how, said, code):
    source = AIO if how.startswith(("aio", "uvloop")) else SYNC
    program = launch(HANDLERS + source, "[server]", how, options=DRAIN)
    with grpc.insecure_channel(program.next()) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=WAIT)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        held = channel.unary_unary("/a.B/C").future(b"", timeout=WAIT)
        assert program.next() == "held"
        program.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        program.process.terminate()  # a second one changes nothing
        other = channel.unary_unary("/a.B/Other")
        eventually(lambda: other.future(b"", timeout=WAIT).code() != grpc.StatusCode.UNIMPLEMENTED)
        assert program.ask() == "answered" and held.result() == b"done"
    assert [program.next() for _ in said] == said
    assert (program.wait(), program.errors, program._lines.get()) == (code, "", None)


def test_a_handler_from_before_grpc_was_imported_runs_at_once_with_no_server(launch):
    source = """
server = grpc.server(ThreadPoolExecutor(1))
server.start(), server.stop(0).wait()
say("idle")
while True:
    time.sleep(0.1)  # a signal that comes just before a sleep is handled only after it
"""
    program = launch(EARLY + HANDLERS + source, "[server]", options=["--drain", "--drain-notice", "100"])
    assert program.next() == "idle"
    program.process.terminate()
    assert (program.next(), program.wait()) == ("own handler", 7)


def test_a_forked_worker_with_a_guard_of_its_own_drains(launch):
    source = """
from interceptors import ServerGuard

def terminate(request, context):
    os.kill(os.getpid(), signal.SIGTERM)
    while not own._intake.draining and context.is_active():
        time.sleep(0.01)
    return b"done"

if (child := os.fork()) == 0:
    server = grpc.server(ThreadPoolExecutor(2), interceptors=[own := ServerGuard().interceptor()])
    target = listen(server, C=terminate)
    server.start()
    say(target)
    server.wait_for_termination()
say(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    program = launch(HANDLERS + source, "[server]", options=DRAIN)
    with grpc.insecure_channel(program.next()) as channel:
        answer, call = channel.unary_unary("/a.B/C").with_call(b"", timeout=WAIT)
    assert answer == b"done" and "x-draining" in dict(call.trailing_metadata())
    assert program.next() == KILLED


def test_a_process_that_cannot_hold_the_signal_says_so(launch):
    source = """
import threading
def serve():
    import grpc, concurrent.futures
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    server.start(), server.stop(0).wait()
(thread := threading.Thread(target=serve)).start(), thread.join()
"""
    program = launch(source, "[server]", options=DRAIN)
    assert program.wait() == 0 and "will NOT drain" in program.errors


@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_a_process_with_no_server_ends_at_once_as_it_always_did(launch, how):
    """A handler in Python would wait for native code, and would miss a signal that comes during a fork."""
    source = """
import ctypes, multiprocessing
def compute(began):
    began.send(1)
    ctypes.PyDLL(None).sigwait(ctypes.create_string_buffer(128), ctypes.byref(ctypes.c_int()))  # for ever

def ended(worker):
    worker.terminate(), worker.join(10)
    code = worker.exitcode
    worker.kill()
    return code

if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(1))
    server.start()
    context, codes = multiprocessing.get_context(sys.argv[1]), set()
    ours, theirs = context.Pipe()
    (worker := context.Process(target=compute, args=[theirs])).start()
    ours.recv(), time.sleep(0.1)
    codes.add(ended(worker))
    for _ in range(10 if None not in codes else 0):
        (worker := context.Process(target=time.sleep, args=[100])).start()
        codes.add(ended(worker))
    say(list(codes))
    server.stop(0).wait()
"""
    program = launch(HANDLERS + source, "[server]", how, options=DRAIN, GRPC_ENABLE_FORK_SUPPORT="0")
    assert (program.next(), program.wait()) == ([KILLED], 0)


@pytest.mark.parametrize("when", ["before the import", "after it"])
def test_a_handler_in_c_is_kept_and_reported(launch, when):
    handler = "\nimport faulthandler, signal\nfaulthandler.register(signal.SIGTERM, all_threads=False)\n"
    source = """
server = grpc.server(ThreadPoolExecutor(1))
server.start(), signal.raise_signal(signal.SIGTERM), server.stop(0).wait()
"""
    start = handler + HANDLERS if when == "before the import" else HANDLERS + handler
    program = launch(start + source, "[server]", options=DRAIN)
    assert program.wait() == 0 and "most recent call first" in program.errors
    assert "will NOT drain" in program.errors
