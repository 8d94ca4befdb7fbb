"""`--replicas`, and what it does together with `--drain` for programs that know of neither."""

import pytest

from tests.launcher.apps import ASK, HANDLERS, TIMEOUT
from tests.support.components import eventually, free_port
from tests.support.rig import Rig

RETRY = '[client."a.B"]\ntimeout = "10s"\nretry = { codes = ["UNAVAILABLE"] }'
SERVER = """
def answer(request, context):
    if sys.argv[2] == "failing":
        context.abort(grpc.StatusCode.UNAVAILABLE, "its database is down")
    time.sleep(0.01)
    return str(os.getpid()).encode()

server = grpc.server(ThreadPoolExecutor(8))
listen(server, sys.argv[1], C=answer)
server.start()
say("serving")
server.wait_for_termination()
"""
CALLER = """
import collections
seen, over = [], threading.Event()

def loop(call):
    while not over.is_set():
        try:
            seen.append(call(b"", timeout=10).decode())
        except grpc.RpcError as error:
            seen.append(error.code().name)

async def aio_loops():
    async def loop():
        while not over.is_set():
            try:
                seen.append((await call(b"", timeout=10)).decode())
            except grpc.RpcError as error:
                seen.append(error.code().name)

    async with grpc.aio.insecure_channel(sys.argv[1]) as channel:
        call = channel.unary_unary("/a.B/C")
        await asyncio.gather(*(loop() for _ in range(4)))

if sys.argv[2] == "aio":
    threads = [threading.Thread(target=lambda: asyncio.run(aio_loops()), daemon=True)]
else:
    call = grpc.insecure_channel(sys.argv[1]).unary_unary("/a.B/C")
    threads = [threading.Thread(target=loop, args=[call], daemon=True) for _ in range(4)]
for thread in threads:
    thread.start()
for line in sys.stdin:
    if line.strip() == "stop":
        over.set(), [thread.join() for thread in threads]
    say(collections.Counter(seen))
"""


def test_matching_targets_are_spread_and_other_tools_wrap_them_once(launch):
    source = """
import asyncio, functools, grpc
wrapped, options = [], [("grpc.primary_user_agent", "shop")]

def wrap(module):
    make = module.insecure_channel
    module.insecure_channel = lambda *given, **named: wrapped.append(1) or make(*given, **named)

def reach(answer):
    found = set()
    for _ in range(2000):
        found.add(answer())
        if len(found) == 2:
            break
    return len(found)

wrap(grpc), wrap(grpc.aio)
with grpc.insecure_channel(sys.argv[1], options) as channel:
    grpc.channel_ready_future(channel).result(30)
    found = [reach(lambda: channel.unary_unary("/rig.Service/UU")(b""))]

async def main():
    async with grpc.aio.insecure_channel(sys.argv[1], options=options) as channel:
        await channel.channel_ready()
        async def answer():
            return await channel.unary_unary("/rig.Service/UU")(b"")
        run = functools.partial(asyncio.run_coroutine_threadsafe, loop=asyncio.get_running_loop())
        found.append(await asyncio.to_thread(reach, lambda: run(answer()).result()))

asyncio.run(main())
say([found, len(wrapped)])
"""

    def answering(name):
        return lambda visit: name if visit.metadata["user-agent"].startswith("shop") else b"no options"

    with Rig() as rig:
        target = "ipv4:" + ",".join(rig.server(answering(name), guard=None).target for name in (b"a", b"b"))
        program = launch(source, "[client]", target, options=["--replicas", "ipv4:*"])
        assert program.next() == [[2, 2], 2]
    assert (program.wait(), program.errors) == (0, "")


def test_a_channel_that_cannot_be_spread_is_guarded_and_reported(launch, backend):
    source = """
import grpc
grpc.insecure_channel("no such target")
say(ask(grpc.insecure_channel(sys.argv[1])))
"""
    program = launch(ASK + source, TIMEOUT.format(100), backend.target, options=["--replicas", "*"])
    assert (program.next(), program.wait()) == (100, 0)
    assert program.errors.count("guarded, but NOT spread") == 1


def replica(launch, port, health="well", options=()):
    program = launch(HANDLERS + SERVER, None, port, health, options=options)
    assert program.next() == "serving"
    return program


def caller(launch, ports, kind, *options, spread=True):
    target = "ipv4:" + ",".join(f"127.0.0.1:{port}" for port in ports)
    return launch(
        HANDLERS + CALLER, None, target, kind, options=["--replicas", "ipv4:*"] * spread + [*options]
    )


def reaches(calling, server, times=100):
    eventually(lambda: calling.ask().get(str(server.process.pid), 0) >= times, 60)


def failed_share(calling):
    seen = calling.ask("stop")
    failures = sum(count for answer, count in seen.items() if not answer.isdigit())
    print(f"{failures} of {sum(seen.values())} calls failed: {seen}")
    return failures / sum(seen.values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "aio"])
@pytest.mark.parametrize("spread", [True, False], ids=["with the option", "control"])
def test_safe_calls_are_answered_with_one_replica_of_two_failing(launch, tmp_path, kind, spread):
    """Without the option, gRPC keeps to the first address. So of two callers, one has each replica."""
    (tmp_path / "policies.toml").write_text(RETRY)
    ports = free_port(), free_port()
    replica(launch, ports[0], "failing")
    replica(launch, ports[1])
    shares = []
    for order in (ports, ports[::-1]):
        calling = caller(launch, order, kind, spread=spread)
        eventually(lambda calling=calling: sum(calling.ask().values()) >= 2000, 60)
        shares.append(failed_share(calling))
    assert max(shares) <= 0.001 if spread else shares == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "aio"])
@pytest.mark.parametrize("options", [True, False], ids=["with the options", "control"])
def test_a_rolling_restart_loses_no_call_even_with_no_retries(launch, tmp_path, kind, options):
    (tmp_path / "policies.toml").write_text('[client."*"]\nretry = false')
    ports, drain = (free_port(), free_port()), ["--drain", "--drain-notice", "1s"] * options
    servers = [replica(launch, port, options=drain) for port in ports]
    calling = caller(launch, ports, kind, spread=options)
    for port, server in zip(ports, servers, strict=True):
        reaches(calling, server)
        server.stop()
        new = replica(launch, port, options=drain)
        if options:
            reaches(calling, new)
    eventually(lambda: sum(map(str.isdigit, calling.ask())) >= 3 + options, 60)
    assert (failed_share(calling) == 0) == options


@pytest.mark.slow
def test_connections_reach_the_workers_that_share_a_port(launch, tmp_path):
    (tmp_path / "policies.toml").write_text("[client]")
    port = free_port()
    workers = [replica(launch, port) for _ in range(3)]
    calling = caller(launch, [port], "sync", "--connections", "3")
    for worker in workers:
        reaches(calling, worker, 10)
