"""`guard.channel` as a channel: targets, addresses that change, connectivity, TLS and closing."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import os
import queue
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from interceptors import ClientGuard, PolicyError, _threads, deadline, refusal
from interceptors._client.replicas import pool, stage, targets
from interceptors._policies.replicas.replica import READY
from interceptors._sync import spread
from tests.replicas.test_spread_calls import until
from tests.support.components import eventually, free_port, program
from tests.support.rig import SHAPES, WAIT, Code, aio_interceptors

State = grpc.ChannelConnectivity


def native_server(rig, address, credentials=None, handler=lambda request, context: b"ok"):
    server = grpc.server(ThreadPoolExecutor(2))
    methods = {"UU": grpc.unary_unary_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("rig.Service", methods)])
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    server.start()
    rig.stack.callback(lambda: server.stop(0).wait())
    return server, port


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("stock.internal:50051", "stock.internal:50051"),
        ("dns:///stock.internal.:50051", "stock.internal.:50051"),
        ("dns:stock:1", "stock:1"),
        ("dns:53", "dns:53"),
        ("stock", "stock"),
        ("stock:https", "stock:https"),
        ("DNS:///stock:1", "stock:1"),
        ("dns:/stock:1", "stock:1"),
        ("dns:///stock%2Einternal%3A1", "stock.internal:1"),
        ("IPv6:%5B::1%5D:1", ["[::1]:1"]),
        ("[fe80::1%25lo]:1", ["[fe80::1%lo]:1"]),
        ("[fe80::1%10]:1", ["[fe80::1%10]:1"]),
        ("::1", ["::1"]),
        ("UNIX:/run/a", None),
        ("127.0.0.1:1", ["127.0.0.1:1"]),
        ("[::1]:1", ["[::1]:1"]),
        ("ipv4:127.0.0.1:1,127.0.0.2:1", ["127.0.0.1:1", "127.0.0.2:1"]),
        (("a:1", "unix:/run/a", "a:1"), ["a:1", "unix:/run/a"]),
        ("unix:/run/a", None),
        ("unix:a.sock", None),
        ("unix-abstract:a", None),
        ("xds:///stock", None),
        ("dns://127.0.0.1:53/stock:1", None),
    ],
)
def test_a_target_is_a_name_or_addresses_or_left_to_grpc(given, expected):
    target = targets.parse(given)
    assert (target and (target.find() if target.fixed else target.authority)) == expected


async def asynchronous():
    return []


@pytest.mark.parametrize(
    "target",
    ["", "http://a:1", "a:1,b:1", "a:0", "a:65536", "a:grpc", "a b:1", "a:1\n", ":::1", "[a]:1", "ipv4:",
     [], ["a:1", 5], [("a", 1)], None, 50051, b"a:1", asynchronous],
)  # fmt: skip
def test_a_bad_target_gets_a_clear_error(target):
    for make in (ClientGuard().channel, ClientGuard().aio_channel):
        with pytest.raises(PolicyError, match=r"target must be .*, not "):
            make(target)


def test_a_unix_socket_gets_one_ordinary_guarded_channel(fleet, tmp_path):
    native_server(fleet.rig, f"unix:{tmp_path}/s")
    client = fleet.open(f"unix:{tmp_path}/s")
    assert client.call().code is Code.OK
    assert client.replicas() == {} and client.state()["breaker"] == "closed"


def test_addresses_are_read_off_the_callers_thread_and_only_once_used(fleet):
    (server,), threads = fleet.servers(1), []

    def find():
        threads.append(threading.current_thread().name)
        return [server.target]

    client = fleet.open(find)
    client.stub("UU")
    assert threads == []
    assert client.call().code is Code.OK
    assert set(threads) == {"guard-background"}


def test_a_new_replica_warms_up_and_a_removed_one_finishes_its_calls(fleet, brisk):
    hold, release = fleet.rig.holding()
    old, new = fleet.rig.server(hold), fleet.rig.server()
    addresses = [old.target]
    client = fleet.open(lambda: addresses)
    running = [client.start(shape) for shape in SHAPES]
    old.visited(4)
    (replica,) = next(iter(client.guard._pools._open())).members.replicas
    addresses = [old.target, new.target]
    eventually(lambda: client.replicas() == {old.target: "ready", new.target: "warming"})
    addresses = [new.target]
    eventually(lambda: list(client.replicas()) == [new.target])
    assert client.call().code is Code.OK and len(old.visits) == 4
    release.set()
    assert {call.result().code for call in running} == {Code.OK}

    def is_closed():
        try:
            return replica.ask_link() != READY
        except ValueError:
            return True

    eventually(is_closed)


@pytest.mark.parametrize("answer", [[], OSError("no answer"), "a:1", None, ["not an address"]])
def test_a_failed_or_empty_answer_keeps_the_last_list(fleet, brisk, caplog, answer):
    (server,) = fleet.servers(1)
    answers = iter([[server.target]])

    def find():
        if isinstance(found := next(answers, answer), Exception):
            raise found
        return found

    client = fleet.open(find).connected(1)
    eventually(lambda: "Found no addresses for find()" in caplog.text)
    assert client.call().code is Code.OK


def test_addresses_are_read_again_when_a_replica_is_lost(fleet, brisk, monkeypatch):
    monkeypatch.setattr(pool, "LOOK_UP_EVERY", 600)
    staying, old, new = fleet.servers(3)
    addresses = [staying.target, old.target]
    client = fleet.open(lambda: addresses).connected(2)
    addresses = [staying.target, new.target]
    old.stop()
    eventually(lambda: client.replicas("slot") == {staying.target: 0, new.target: 1})


def test_with_no_address_a_call_fails_with_the_cause_or_waits_if_asked_to(fleet, brisk):
    (server,), addresses = fleet.servers(1), {}
    client = fleet.open(lambda: addresses["stock"])
    outcome = client.call()
    assert outcome.code is Code.UNAVAILABLE and "KeyError: 'stock'" in outcome.details
    assert (refusal(outcome.error).reason, refusal(outcome.error).may_have_run) == ("no_replica", False)
    assert client.connectivity() is State.TRANSIENT_FAILURE
    waiting = client.start(wait_for_ready=True)
    addresses["stock"] = [server.target]
    assert waiting.result().code is Code.OK


def test_with_every_replica_down_a_call_gets_grpcs_error_or_waits_if_asked_to(fleet):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    client = fleet.open(addresses)
    outcome = client.call()
    assert outcome.code is Code.UNAVAILABLE and "127.0.0.1" in outcome.details
    assert refusal(outcome.error) is None
    assert client.call(wait_for_ready=True, timeout=0.03).code is Code.DEADLINE_EXCEEDED
    waiting = client.start(wait_for_ready=True)
    native_server(fleet.rig, addresses[1])
    assert waiting.result().code is Code.OK


def test_a_drained_replica_is_used_again_once_it_reconnects(fleet):
    def marking(request, context):
        context.set_trailing_metadata([("x-draining", "1")])
        return b"old"

    (other,), address = fleet.servers(1), f"127.0.0.1:{free_port()}"
    old, _ = native_server(fleet.rig, address, handler=marking)
    client = fleet.open([other.target, address]).connected(2)
    until(client, lambda: client.replicas()[address] == "draining")
    old.stop(0).wait()
    native_server(fleet.rig, address)
    assert set(until(client, lambda: client.replicas("attempts")[address] > 1)) == {Code.OK}


def test_a_large_fleet_gets_a_bounded_subset_that_leaves_out_the_dead(fleet, brisk, monkeypatch):
    monkeypatch.setattr(pool, "MOST_REPLICAS", 3)
    servers = fleet.servers(3)
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(12)] + [server.target for server in servers]
    client = fleet.open(addresses).connected(3)
    assert set(client.replicas()) == {server.target for server in servers}
    assert sorted(client.replicas("slot").values()) == [0, 1, 2]


def test_500_addresses_take_100_channels_and_no_thread_each(fleet):
    port, threads = free_port(), threading.active_count()
    client = fleet.open([f"127.0.{1 + n // 250}.{1 + n % 250}:{port}" for n in range(500)])
    assert client.call().code is Code.UNAVAILABLE
    assert len(client.replicas()) == 100 and threading.active_count() < threads + 10


def test_a_sync_channel_connects_in_a_process_where_nothing_else_polls(rig):
    """An older grpcio leaves that to a timer of 5 s, which is switched off here."""
    channel = f"ClientGuard().channel([{rig.server().target!r}])"
    code = f"from interceptors import ClientGuard; {channel}.unary_unary('/rig.Service/UU')(b'', {WAIT})"
    environment = {**os.environ, "GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "0"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_closing_cancels_calls_that_run_or_wait_and_refuses_new_ones(fleet):
    hold, _ = fleet.rig.holding()
    server = fleet.rig.server(hold)
    served, unserved = fleet.client([server]), fleet.open([f"127.0.0.1:{free_port()}"])
    calls = [served.start(), served.start("SS"), unserved.start(wait_for_ready=True)]
    server.visited(2)
    served.close()
    unserved.close()
    assert {call.result().code for call in calls} == {Code.CANCELLED}
    assert served.replicas() == {}
    with pytest.raises((ValueError, grpc.aio.UsageError), match="closed"):
        served.call()


def test_a_channel_that_is_dropped_is_collected(rig):
    server, guard = rig.server(), ClientGuard()
    stub = guard.channel([server.target]).unary_unary("/rig.Service/UU")
    gc.collect()
    assert stub(b"") == b"ok"
    (kept,) = map(weakref.ref, guard._pools._open())
    del stub
    eventually(lambda: gc.collect() is None or kept() is None)


def test_a_hello_under_way_does_not_keep_a_dropped_channel_dialling(rig, monkeypatch):
    server, guard, unanswered = rig.server(), ClientGuard(), queue.SimpleQueue()
    monkeypatch.setattr(spread._Transport, "greet", lambda self, channel, replies, then: unanswered.put(then))
    channel = guard.channel([server.target], connections=2)
    assert channel.unary_unary("/rig.Service/UU")(b"") == b"ok"
    then, (kept,) = unanswered.get(timeout=WAIT), map(weakref.ref, guard._pools._open())
    del channel
    eventually(lambda: gc.collect() is None or kept() is None)
    then()


def test_the_slots_of_a_closed_or_dropped_channel_are_used_again(rig):
    server, guard = rig.server(), ClientGuard()
    channels = [guard.channel([server.target]) for _ in range(3)]
    assert [channel.unary_unary("/rig.Service/UU")(b"") for channel in channels] == [b"ok"] * 3
    channels.pop(0).close()
    del channels[0]
    eventually(lambda: gc.collect() is None or len(guard._pools.returned) == 2)
    with guard.channel([server.target, f"127.0.0.1:{free_port()}"]) as channel:
        channel.unary_unary("/rig.Service/UU")(b"")
        assert [replica["slot"] for replica in guard.snapshot()["replicas"]] == [2, 0, 1]


def test_a_sync_channel_tells_its_subscribers_and_takes_interceptors(rig):
    class Tagging(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            return continuation(details._replace(metadata=[("tag", "1")]), request)

    server, states = rig.server(), queue.Queue()
    with ClientGuard().channel([server.target]) as channel:
        channel.subscribe(states.put)
        assert states.get(timeout=WAIT) is State.IDLE
        grpc.channel_ready_future(channel).result(WAIT)
        grpc.intercept_channel(channel, Tagging()).unary_unary("/rig.Service/UU")(b"")
        server.stop()
        seen = list(iter(lambda: states.get(timeout=WAIT), State.TRANSIENT_FAILURE))
    assert server.visits[0].metadata["tag"] == "1"
    assert all(one is not other for one, other in itertools.pairwise(seen))


def test_an_aio_channel_has_states_interceptors_and_grace(rig):
    hold, release = rig.holding()
    server, seen = rig.server(hold), []

    async def note(continuation, details, request):
        seen.append(request)
        return await continuation(details, request)

    async def main():
        channel = ClientGuard().aio_channel([server.target], interceptors=aio_interceptors(note))
        assert channel.get_state() is State.IDLE
        await channel.channel_ready()
        assert channel.get_state() is State.READY
        call = channel.unary_unary("/rig.Service/UU")(b"request")
        await asyncio.to_thread(server.visited, 1)
        asyncio.get_running_loop().call_later(0.02, release.set)
        await asyncio.gather(channel.wait_for_state_change(State.READY), channel.close(WAIT))
        assert channel.get_state() is State.SHUTDOWN
        return await call

    assert (rig.run(main()), seen) == (b"ok", [b"request"])


def test_options_and_compression_reach_each_replica(fleet):
    options = [("grpc.max_send_message_length", 1000), ("grpc.primary_user_agent", "shop")]
    (server,) = fleet.servers(1)
    plain = fleet.client([server], options=options)
    assert plain.call(request=bytes(5000)).code is Code.RESOURCE_EXHAUSTED
    assert plain.call().code is Code.OK and server.visits[-1].metadata["user-agent"].startswith("shop")
    assert plain.replicas("failures") == {server.target: 0}

    no_gzip = {"options": [("grpc.compression_enabled_algorithms_bitset", 1)]}
    zipped = fleet.client([fleet.rig.server(native=no_gzip)], compression=grpc.Compression.Gzip)
    assert "gzip" in zipped.call(request=bytes(5000)).details


def self_signed(folder, name):
    """A key and its certificate, for a name such as DNS:localhost."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout key -out cert"
    names = f"-subj /CN={name.partition(':')[2]} -addext subjectAltName={name}"
    command = [program("openssl"), *f"{request} {names}".split()]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return (folder / "key").read_bytes(), (folder / "cert").read_bytes()


def tls_server(rig, keys, clients=None):
    def who(request, context):
        names = context.auth_context().get("x509_subject_alternative_name", [b"nobody"])
        return names[0] + b" " + dict(context.invocation_metadata()).get("authorization", "").encode()

    credentials = grpc.ssl_server_credentials([keys], clients, clients is not None)
    return native_server(rig, "127.0.0.1:0", credentials, who)[1]


@pytest.mark.parametrize(("name", "code"), [("DNS:localhost", Code.OK), ("IP:127.0.0.1", Code.UNAVAILABLE)])
def test_tls_checks_the_name_that_was_given_and_not_the_address(fleet, tmp_path, name, code):
    keys = self_signed(tmp_path, name)
    port = tls_server(fleet.rig, keys)
    client = fleet.open(f"localhost:{port}", credentials=grpc.ssl_channel_credentials(keys[1]))
    assert client.call().code is code
    assert f"127.0.0.1:{port}" in client.replicas()


def test_mutual_tls_and_call_credentials_over_a_list_of_addresses(fleet, tmp_path):
    stock, shop = self_signed(tmp_path, "DNS:stock.test"), self_signed(tmp_path, "DNS:shop.test")
    addresses = [f"127.0.0.1:{tls_server(fleet.rig, stock, shop[1])}" for _ in range(2)]
    mutual, named = grpc.ssl_channel_credentials(stock[1], *shop), [("grpc.default_authority", "stock.test")]
    client = fleet.open(addresses, credentials=mutual, options=named).connected(2)
    outcome = client.call(credentials=grpc.access_token_call_credentials("token"))
    assert outcome.messages == [b"shop.test Bearer token"]
    assert fleet.open(addresses, credentials=mutual).call().code is Code.UNAVAILABLE
    anonymous = fleet.open(addresses, credentials=grpc.ssl_channel_credentials(stock[1]), options=named)
    assert anonymous.call().code is Code.UNAVAILABLE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"credentials": [("grpc.primary_user_agent", "shop")]}, "credentials must be .*, not of type list"),
        ({"credentials": "secret"}, "not of type str$"),
        ({"options": {"grpc.primary_user_agent": "shop"}}, r"options must be a list of \(name, value\)"),
        ({"options": ("grpc.primary_user_agent", "shop")}, "options must be"),
    ],
)
def test_bad_credentials_or_options_get_a_clear_error(settings, message):
    for make in (ClientGuard().channel, ClientGuard().aio_channel):
        with pytest.raises(PolicyError, match=message):
            make("127.0.0.1:1", **settings)


def test_replicas_get_the_interceptors_as_they_were_given(rig):
    server, seen = rig.server(), []

    async def note(continuation, details, request):
        seen.append(request)
        return await continuation(details, request)

    async def main():
        interceptors = aio_interceptors(note)
        async with ClientGuard().aio_channel([server.target], interceptors=interceptors) as channel:
            interceptors.clear()
            await channel.unary_unary("/rig.Service/UU")(b"request")

    rig.run(main())
    assert seen == [b"request"]


def test_calls_that_wait_for_a_connection_share_one_poll(fleet, monkeypatch):
    monkeypatch.setattr(stage, "_FIRST_CHECK", 600)
    address = f"127.0.0.1:{free_port()}"
    client = fleet.open([address])
    assert client.call().code is Code.UNAVAILABLE
    (own,), picks, polls = client.guard._pools._open(), [], []
    pick, wake = own.picker.pick, own._waiters.wake
    own.picker.pick = lambda *arguments: picks.append(1) or pick(*arguments)
    own._waiters.wake = lambda state: polls.append(1) or wake(state)
    waiting = [client.start(wait_for_ready=True) for _ in range(5)]
    eventually(lambda: len(polls) > 15)
    assert len(picks) <= 2 * len(waiting)
    native_server(fleet.rig, address)
    assert {call.result().code for call in waiting} == {Code.OK}


def test_a_loop_that_is_not_running_collects_no_work(rig, brisk):
    async def connect():
        channel = ClientGuard().aio_channel([f"127.0.0.1:{free_port()}"])
        channel.get_state(True)
        return channel

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        channel, later = loop.run_until_complete(connect()), threading.Event()
        _threads.later(10 * pool.CHORES_EVERY, later.set)
        later.wait(WAIT)
        queued = len(loop._ready)
        loop.run_until_complete(channel.close())
    assert queued <= 2


def test_upkeep_inherits_nothing_from_the_call_that_began_it(fleet, brisk, monkeypatch):
    """From Python 3.14 a thread may inherit its starter's context, and a loop's callbacks always do."""
    start, seen, request = threading.Thread.start, {}, contextvars.ContextVar("request", default=None)

    def inheriting(thread):
        thread.run = functools.partial(contextvars.copy_context().run, thread.run)
        start(thread)

    def noting(name, job):
        def noted(*arguments):
            seen.setdefault(name, []).append((deadline.remaining(), request.get()))
            return job(*arguments)

        return noted

    (server,) = fleet.servers(1)
    monkeypatch.setattr(threading.Thread, "start", inheriting)
    monkeypatch.setattr(_threads, "BACKGROUND", _threads.Workers("guard-background", daemon=True))
    monkeypatch.setattr(_threads, "later", _threads._Timers().later)  # their threads have yet to start
    for name in ("_found", "_chores", "_poll"):
        monkeypatch.setattr(pool.Pool, name, noting(name, getattr(pool.Pool, name)))
    client = fleet.open(noting("find", lambda: [server.target]))

    def first_call():
        request.set("the first")
        with deadline.after(WAIT):
            return client.stub("UU")(b"")

    async def on_the_loop():
        return await first_call()

    aio = client.kind == "aio"
    assert (fleet.rig.run(on_the_loop()) if aio else contextvars.Context().run(first_call)) == b"ok"
    eventually(lambda: len(seen) == 4 and len(seen["find"]) >= 3)
    assert {each for noted in seen.values() for each in noted} == {(None, None)}
