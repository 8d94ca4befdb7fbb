"""`connections=`: each process behind an address is a replica."""

import itertools
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from interceptors import ClientPolicy, ServerGuard
from interceptors._client.replicas import hello, pool
from interceptors._client.replicas.search import Search
from interceptors._server.intake import intakes_of
from tests.replicas.test_spread_calls import until
from tests.replicas.workers import Wire, Workers
from tests.support.components import eventually
from tests.support.rig import Code, aio_interceptors


@pytest.fixture
def workers(rig):
    return Workers(rig.stack)


def members(client):
    return [replica for each in client.guard._pools._open() for replica in each.members.replicas]


def named(client, count):
    """Waits until its connections lead to this many different processes, and it has no other."""

    def are_found():
        client.connectivity()
        names = [replica.process for replica in members(client)]
        return len(set(names) - {None}) == len(names) == count

    eventually(are_found)
    return client


def reaches(client, workers):
    seen = set()
    eventually(lambda: seen.add(int(client.call().unwrap())) or seen >= workers.pids)
    return seen == workers.pids


def dials(monkeypatch):
    made, dial = [], pool.Pool.dial
    monkeypatch.setattr(pool.Pool, "dial", lambda *given, **named: made.append(1) or dial(*given, **named))
    return made


def after_chores(monkeypatch, count):
    done, chores = [], pool.Pool._chores
    monkeypatch.setattr(pool.Pool, "_chores", lambda self: done.append(chores(self)))
    eventually(lambda: len(done) >= count)


def test_every_worker_on_a_port_gets_a_share_and_callers_agree_on_keys(fleet, workers):
    workers.start(4, fleet.rig.server_kind)
    policies = {"*": ClientPolicy(affinity="x-user")}
    one, other = (named(fleet.open(workers.target, policies, connections=most), 4) for most in (4, 8))
    assert reaches(one, workers)
    assert set(one.replicas()) == {workers.target}
    assert sorted(replica.slot for replica in members(other)) == [0, 1, 2, 3]
    homes = [
        [client.call(metadata=[("x-user", f"u{n}")]).unwrap() for n in range(60)] for client in (one, other)
    ]
    assert homes[0] == homes[1] and len(set(homes[0])) > 1


@pytest.mark.slow
def test_workers_that_die_restart_or_are_added_are_found(fleet, workers):
    client = named(fleet.open(workers.start(2).target, connections=4), 2)
    workers.end(workers.running[0], signal.SIGKILL)
    named(client, 1)
    workers.start(2)
    assert reaches(named(client, 3), workers)
    for process in list(workers.running):
        workers.end(process, signal.SIGKILL)
    eventually(lambda: [replica.link for replica in members(client)] == ["failed"])
    assert client.call().code is Code.UNAVAILABLE
    workers.start(2)
    assert reaches(named(client, 2), workers)


@pytest.mark.slow
def test_restarting_workers_one_by_one_with_a_drain_fails_no_call(fleet, workers):
    kind, over = fleet.rig.server_kind, threading.Event()
    client = named(fleet.open(workers.start(3, kind).target, connections=3), 3)

    def load():
        codes = Counter()
        while not over.wait(0.002):
            codes[client.call().code] += 1
        return codes

    with ThreadPoolExecutor(1) as thread:
        codes = thread.submit(load)
        try:
            for process in list(workers.running):
                workers.end(process, signal.SIGTERM)
                workers.start(1, kind)
        finally:
            over.set()
    assert set(codes.result()) == {Code.OK}
    assert reaches(named(client, 3), workers)


@pytest.mark.slow
def test_workers_behind_a_tcp_proxy_are_all_reached(fleet, workers, tmp_path):
    client = fleet.open(workers.behind_haproxy(3, "tcp", tmp_path / "config"), connections=3)
    assert reaches(named(client, 3), workers)


def test_behind_an_http2_proxy_the_connections_are_just_kept(fleet, workers, tmp_path, monkeypatch, brisk):
    made = dials(monkeypatch)
    client = fleet.open(workers.behind_haproxy(2, "http", tmp_path / "config"), connections=4).connected(4)
    assert reaches(client, workers)
    after_chores(monkeypatch, 100)
    assert len(made) == 4 and {replica.process for replica in members(client)} == {None}


def test_with_an_unguarded_server_the_connections_are_just_kept(fleet, workers, monkeypatch, brisk):
    wire = Wire(fleet.rig.stack, workers.start(1, "unguarded").target)
    client = fleet.open(wire.target, connections=3).connected(3)
    until(client, lambda: all(replica.attempts for replica in members(client)))
    after_chores(monkeypatch, 100)
    assert wire.accepted == 3


def test_one_process_keeps_one_connection_and_no_handler_or_policy_sees_a_hello(fleet, monkeypatch):
    made, server = dials(monkeypatch), fleet.rig.server()
    client = named(fleet.open(server.target, connections=8), 1)
    eventually(lambda: len(made) > 10)
    assert len(members(client)) == 1 and not server.visits
    assert not server.guard.snapshot()["methods"] and not client.guard.snapshot()["methods"]


def test_a_server_that_denies_hellos_still_gets_the_connections_and_is_named(fleet, caplog):
    class Denying(grpc.ServerInterceptor):
        def intercept_service(self, continuation, details):
            return grpc.unary_unary_rpc_method_handler(lambda _, call: call.abort(Code.UNAUTHENTICATED, ""))

    server = grpc.server(ThreadPoolExecutor(1), interceptors=[Denying(), ServerGuard().interceptor()])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    fleet.rig.stack.callback(lambda: server.stop(0).wait())
    fleet.open(target, connections=3).connected(3)
    eventually(lambda: f"{target} denies health checks" in caplog.text)


def test_a_hello_waits_for_none_of_the_servers_threads(fleet):
    server = grpc.server(threads := ThreadPoolExecutor(1), interceptors=[ServerGuard().interceptor()])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    threads.submit((release := threading.Event()).wait)
    fleet.rig.stack.callback(lambda: (release.set(), server.stop(0).wait()))
    named(fleet.open(target, connections=2), 1)


def test_hellos_pass_through_none_of_the_programs_interceptors(fleet, monkeypatch):
    seen, plain = [], grpc.insecure_channel

    class Noting(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            seen.append(details.method)
            return continuation(details, request)

    async def noting(continuation, details, request):
        return await Noting().intercept_unary_unary(continuation, details, request)

    monkeypatch.setattr(
        grpc, "insecure_channel", lambda *given: grpc.intercept_channel(plain(*given), Noting())
    )
    own = {"interceptors": aio_interceptors(noting)} if fleet.rig.client_kind == "aio" else {}
    client = named(fleet.open(fleet.rig.server().target, connections=2, **own), 1)
    assert client.call().code is Code.OK and len(seen) == 1


@pytest.mark.parametrize(
    ("ids", "process"), [("aaa", "a"), ("abbbbbbb", "b"), ("aabbbbbbb", "b"), ("aba", None), ("abbc", None)]
)
def test_an_id_that_changes_once_is_a_new_connection_and_twice_a_proxy(ids, process):
    replies = hello.Replies(3)
    for each in ids:
        assert replies.wanted
        replies.add("OK", [("x-server-id", each)])
    assert (replies.wanted, replies.answered, replies.process) == (0, True, process)


def searched(workers, seconds, seed, calls=0, failures=0):
    """The times of the dials, and of each worker's finding. `workers` gives those that run at a time.

    The calls and failures are a second's.
    """
    draw = random.Random(seed)
    search, dialled, found, now = Search(draw.random), [], {}, 0.0
    while now < seconds:
        found = {name: at for name, at in found.items() if name in workers(now)}
        search.update(frozenset(found), now, int(calls * now), int(failures * now))
        if search.dials:
            search.dials -= 1
            dialled.append(now)
            found.setdefault(draw.choice(workers(now)), now)
        now += 0.01 if search.dials else 0.25
    return dialled, found


@pytest.mark.parametrize("seed", range(5))
def test_with_one_process_dialling_falls_under_one_a_minute(seed):
    dialled, _ = searched(lambda now: "a", 1000, seed, calls=1000)
    late = [at for at in dialled if at > 50]
    assert len(dialled) - len(late) < 40 and late
    assert all(after - before > 60 for before, after in itertools.pairwise(late))


def found_by(workers, seconds, **traffic):
    """Of 100 searches, how many have found them all."""
    ends = (searched(workers, seconds, seed, **traffic)[1] for seed in range(100))
    return sum(len(found) == len(workers(seconds)) for found in ends)


def test_traffic_pays_for_finding_an_added_worker_in_seconds():
    assert found_by(lambda now: "abcd" if now < 200 else "abcde", 215, calls=200) >= 95
    assert found_by(lambda now: "a" if now < 200 else "ab", 215, calls=200, failures=5) >= 95
    for calls in (10, 100, 10_000):
        dialled, _ = searched(lambda now: "abcd", 1100, 0, calls=calls)
        assert sum(at > 100 for at in dialled) <= min(10 * calls + 70, 1700)


def test_a_search_finds_workers_at_once_a_successor_soon_and_an_added_one_in_minutes():
    assert found_by(lambda now: "abcd", 2) == 100
    assert found_by(lambda now: "abcd" if now < 100 else "abc" if now < 105 else "abce", 112) >= 98
    assert found_by(lambda now: "abcd" if now < 100 else "abcde", 520) >= 95


def test_a_draining_worker_is_checked_by_hellos_and_never_by_a_call(fleet, monkeypatch, brisk):
    monkeypatch.setattr("interceptors._policies.replicas.members._MARK_CHECKED", 0.01)
    monkeypatch.setattr("interceptors._policies.replicas.ejection._RAREST_PROBE", 0.01)
    monkeypatch.setattr("interceptors._client.replicas.address.HELLO_EVERY", 0.05)
    monkeypatch.setattr(hello, "PATIENCE", 30)
    leaving, other = fleet.servers(2)
    client = fleet.client([leaving, other], connections=2)
    eventually(lambda: [bool(each.process) for each in members(client)] == [True, True])
    (replica,) = (each for each in members(client) if each.address == leaving.target)
    (intake,) = intakes_of(leaving.guard._plans, [])
    intake.draining = True
    until(client, lambda: replica.draining_since is not None)
    visits, due = len(leaving.visits), set()
    until(client, lambda: due.add(replica.probe_at) or len(due) > 3)
    assert len(leaving.visits) == visits
    intake.draining = False
    eventually(lambda: replica.draining_since is None)
