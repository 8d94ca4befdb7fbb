import asyncio
import threading

import grpc
import pytest

from interceptors import Breaker, Bulkhead, ClientPolicy, ServerGuard, ServerPolicy
from tests.replicas.fleet import Fleet
from tests.streams.tools import BIG, IDLE, ROOMY, STREAMS, handlers, idle_timeouts, serve, stalling, steady
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, Rig, path


def policies(idle=IDLE, **more):
    return {"*": ClientPolicy(idle_timeout=idle, bulkhead=Bulkhead(4), **more)}


def paced(rig, messages, *, then_stall=False):
    """Requests of the kind that the rig's client takes."""
    never = rig.event()

    def plain():
        yield from messages
        if then_stall:
            never.wait(3 * WAIT)

    async def on_the_loop():
        each = plain()
        while (message := await asyncio.to_thread(next, each, None)) is not None:
            yield message

    return on_the_loop() if rig.client_kind.startswith("aio") else plain()


def slots(client):
    return client.guard.snapshot()["compartments"]["rig.Service"]["in_use"]


@pytest.mark.parametrize("shape", STREAMS)
def test_a_stalled_server_is_cancelled_and_the_slot_returns(clients, shape):
    server = clients.server(stalling(clients)[0], guard=None)
    client = clients.client(server, policies(0.3))
    outcome = client.start(shape).result()
    assert (outcome.code, outcome.trailers) == (Code.DEADLINE_EXCEEDED, {"x-idle": "server"})
    assert outcome.error.code() == Code.DEADLINE_EXCEEDED
    assert "idle for 0.3 s, waiting for the server" in outcome.details
    assert server.visited(1).ended.wait(WAIT)
    eventually(lambda: slots(client) == 0)
    assert idle_timeouts(client.guard, shape) == 1


def test_a_blocking_upload_is_watched_too():
    with Rig() as rig:
        assert rig.client(rig.server(), policies(ROOMY)).call("SU").messages == [b"ok"]
        outcome = rig.client(rig.server(stalling(rig)[0]), policies()).call("SU")
        assert (outcome.code, outcome.trailers) == (Code.DEADLINE_EXCEEDED, {"x-idle": "server"})


def test_requests_are_not_compared_with_anything(clients):
    class Array(bytes):
        def __eq__(self, other):
            raise ValueError("The truth value of an array is ambiguous")

    client = clients.client(clients.server(guard=None), policies(WAIT))

    async def upload():
        return await client.channel.stream_unary(path("SU"), bytes)([Array(b"1")])

    if clients.client_kind.startswith("aio"):
        assert clients.run(upload()) == b"ok"
    else:
        assert client.channel.stream_unary(path("SU"), bytes)(iter([Array(b"1")])) == b"ok"


def test_a_stalled_upload_blames_the_client_and_not_the_server(clients):
    breaker = Breaker(consecutive_failures=1)
    client = clients.client(clients.server(guard=None), policies(breaker=breaker))
    outcome = client.start("SU", paced(clients, [b"1"], then_stall=True)).result()
    assert (outcome.code, outcome.trailers) == (Code.DEADLINE_EXCEEDED, {"x-idle": "client"})
    assert client.state("SU")["breaker"] == "closed"


def test_slow_streams_and_unary_calls_are_not_cut(clients):
    def handler(visit):
        if visit.method.endswith("UU"):
            return b"".join(steady())
        return steady() if visit.requests == [b"steady"] else b"ok"

    client = clients.client(clients.server(handler, guard=None), policies(ROOMY))
    calls = [client.start("US", b"steady"), client.start("UU")]
    calls += [client.start(shape, paced(clients, steady())) for shape in ("SU", "SS")]
    assert [call.result().code for call in calls] == [Code.OK] * 4


@pytest.mark.parametrize("shape", ["US", "SS"])
def test_a_slow_reader_is_not_cut(rig, shape):
    client = rig.client(rig.server(lambda visit: [BIG] * 16, guard=None), policies(0.4))
    request = b"" if shape == "US" else iter([b""])

    async def read_slowly():
        call = client.stub(shape)(request)
        await call.read()
        await asyncio.sleep(0.6)
        return [await call.read() for _ in range(15)]

    if client.kind == "aio":
        assert rig.run(read_slowly()) == [BIG] * 15
    else:
        call = client.stub(shape)(request)
        next(call)
        threading.Event().wait(0.6)
        assert list(call) == [BIG] * 15


def test_waiting_for_headers_counts(rig):
    client = rig.client(rig.server(stalling(rig)[0], guard=None), policies())

    async def code():
        call = client.stub("US")(b"")
        await call.initial_metadata()
        return await call.code()

    if client.kind == "sync":
        (call := client.stub("US")(b"")).initial_metadata()
    assert (call.code() if client.kind == "sync" else rig.run(code())) == Code.DEADLINE_EXCEEDED


@pytest.mark.parametrize("shape", ["SU", "SS"])
def test_a_write_that_the_server_never_takes_is_cut(shape):
    with Rig("aio", "sync") as rig:
        never = rig.event()
        _, target = serve(rig, ServerGuard(), handlers(**{shape: lambda *_: never.wait(3 * WAIT)}))
        client = rig.client(target, policies())

        async def write():
            call = client.stub(shape)()
            for _ in range(64):
                await call.write(BIG)

        with pytest.raises(grpc.aio.AioRpcError, match="waiting for the server"):
            rig.run(write())


def test_the_callers_own_cancelling_stands(clients):
    server = clients.server(stalling(clients)[0], guard=None)
    call = clients.client(server, policies(WAIT)).start("US")
    server.visited(1)
    call.cancel()
    assert call.result().code == Code.CANCELLED


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_stall_before_the_first_message_is_retried_on_another_replica(rig, side):
    never, visits = rig.event(), []

    def handler(visit):
        visits.append(visit)
        return b"ok" if len(visits) > 1 or never.wait(3 * WAIT) else b""

    fleet = Fleet(rig)
    servers = fleet.servers(2, handler, {"*": ServerPolicy(idle_timeout=0.4 if side == "server" else None)})
    client = fleet.client(servers, policies(0.4 if side == "client" else None))
    assert client.call("rig.Reads/US").messages == [b"ok"]
    assert [len(server.visits) for server in servers] == [1, 1]


@pytest.mark.parametrize(("method", "first"), [("US", ()), ("rig.Reads/US", (b"1",))])
def test_a_write_or_a_stream_that_has_begun_is_not_retried(rig, method, first):
    server = rig.server(stalling(rig, *first)[0])
    outcome = rig.client(server, policies(0.4)).call(method)
    assert (outcome.messages, outcome.code, len(server.visits)) == ([*first], Code.DEADLINE_EXCEEDED, 1)


@pytest.mark.parametrize("enforce", [True, False])
def test_it_is_reported_and_observing_does_no_more(rig, sdk, enforce):
    handler, release = stalling(rig)
    call = rig.client(rig.server(handler), policies(enforce=enforce), **sdk.providers).start("US")
    assert sdk.point("guard.idle_timeouts", guard_side="client", guard_enforced=enforce).value == 1
    if not enforce:
        release.set()
    assert call.result().code == (Code.DEADLINE_EXCEEDED if enforce else Code.OK)
    assert sdk.span("CLIENT").attributes["guard.idle"] == "server"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_ten_thousand_open_streams_add_no_thread_each(kind):
    async def one_and_no_more(request, context):
        yield b"1"
        await asyncio.Event().wait()

    def open_sync():
        batch = [client.stub("US")(b"") for _ in range(100)]
        return batch, [next(call) for call in batch]

    async def open_aio():
        batch = [client.stub("US")(b"") for _ in range(100)]
        return batch, await asyncio.gather(*(call.read() for call in batch))

    async def cancel():
        for call in calls:
            call.cancel()

    with Rig(kind, "aio") as rig:
        _, target = serve(
            rig, ServerGuard({"*": ServerPolicy(idle_timeout=600)}), handlers(US=one_and_no_more)
        )
        client, before = rig.client(target, {"*": ClientPolicy(idle_timeout=600)}), threading.active_count()
        calls = []
        for _ in range(100):
            batch, messages = open_sync() if kind == "sync" else rig.run(open_aio())
            assert messages == [b"1"] * 100
            calls += batch
        threads = threading.active_count()
        rig.run(cancel())
        assert threads <= before + 2
