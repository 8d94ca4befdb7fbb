"""What work inherits when a handler gives it to a ThreadPoolExecutor."""

import json

import grpc
import pytest

from tests.launcher.apps import HANDLERS
from tests.support.rig import WAIT, Rig

APP = """
import contextvars
MINE = contextvars.ContextVar("mine", default="unset")
pool, later = ThreadPoolExecutor(1), threading.Event()
below = grpc.insecure_channel(sys.argv[1]).unary_unary("/rig.Service/UU")

def work(fn=b""):
    assert MINE.get() == "unset"
    return below(fn)

def fan_out(request, context):
    MINE.set("set")
    return [pool.submit(work, fn=b"").result() for _ in range(2)][1]

async def aio_fan_out(request, context):
    return [await asyncio.get_running_loop().run_in_executor(pool, work) for _ in range(2)][1]

def leave_work(request, context):
    pool.submit(lambda: later.wait() and say(json.loads(work())))
    return b""

async def main():
    servers = grpc.server(ThreadPoolExecutor(2)), grpc.aio.server()
    targets = [listen(servers[0], C=fan_out, Leave=leave_work), listen(servers[1], C=aio_fan_out)]
    servers[0].start(), await servers[1].start()
    say(targets)
    await asyncio.to_thread(input)
    later.set()
    pool.submit(lambda: say(json.loads(work())))
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
INHERITED = ["x-request-priority", "x-request-rank", "x-request-tenant"]


@pytest.mark.parametrize("deadlines", [False, True])
def test_work_inherits_while_its_handler_runs(launch, deadlines):
    def answer(visit):
        keys = sorted(set(INHERITED) & set(visit.metadata))
        return json.dumps([visit.native_remaining < 1e6, keys]).encode()

    def call(target, method):
        with grpc.insecure_channel(target) as channel:
            metadata = [("x-request-priority", "low"), ("x-tenant", "acme")]
            return channel.unary_unary(method)(b"", timeout=WAIT, metadata=metadata)

    with Rig() as rig:
        policies = '[server."*"]\ntenant = "x-tenant"\nshed = true'
        options = ["--executor-deadlines"] * deadlines
        program = launch(HANDLERS + APP, policies, rig.server(answer).target, options=options)
        targets = program.next()
        assert [json.loads(call(target, "/a.B/C")) for target in targets] == [[deadlines, INHERITED]] * 2
        call(targets[0], "/a.B/Leave")
        assert [program.ask(), program.next()] == [[False, []]] * 2


def test_with_the_option_work_stops_when_the_caller_leaves(launch, backend):
    source = """
below = grpc.insecure_channel(sys.argv[1]).unary_unary("/rig.Service/UU")
pool = ThreadPoolExecutor(1)

def work():
    say("working")
    while True:
        below(b"")
        time.sleep(0.01)

server = grpc.server(ThreadPoolExecutor(1))
say(listen(server, C=lambda *_: say(pool.submit(work).exception().code().name) or b""))
server.start()
sys.stdin.read()
"""
    program = launch(HANDLERS + source, "[server]", backend.target, options=["--executor-deadlines"])
    with grpc.insecure_channel(program.next()) as channel:
        call = channel.unary_unary("/a.B/C").future(b"", wait_for_ready=True)
        assert program.next() == "working"
        call.cancel()
        assert program.next() == "CANCELLED"
