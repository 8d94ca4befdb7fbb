"""Calls with a key, through real servers."""

import os
import subprocess
import sys
import threading

import pytest

from interceptors import ClientPolicy, Hedge, Retry
from interceptors._client.replicas import pool, stage
from tests.replicas.test_hedging import first_hangs
from tests.replicas.test_spread_calls import READ, marking
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Code, failing

KEY = "x-user"
KEYED = {"*": ClientPolicy(affinity=KEY, retry=Retry(initial_backoff=0.001))}
USERS = [f"user-{n}" for n in range(24)]


@pytest.fixture(autouse=True)
def _unhurried(monkeypatch):
    """A busy test machine must neither get a replica shunned nor end the wait for a connection."""
    monkeypatch.setattr("interceptors._policies.replicas.evidence._SLOW_MARGIN", WAIT)
    monkeypatch.setattr("interceptors._policies.replicas.first_messages._MARGIN", WAIT)
    monkeypatch.setattr(stage, "_CONNECTING", WAIT)


def named(fleet, count):
    """Servers that answer with their own address."""
    servers = fleet.servers(count, guard=None)
    for server in servers:
        server.handler = lambda _, name=server.target: name.encode()
    return {server.target: server for server in servers}


def home(client, user, method="UU", key=KEY):
    return client.call(method, metadata=[(key, user)]).unwrap().decode()


def homes(client, method="UU"):
    return [home(client, user, method) for user in USERS]


def test_a_key_has_one_replica_for_every_shape_from_the_first_call_on(fleet):
    servers = named(fleet, 3)
    client = fleet.open(list(servers), KEYED)
    first = homes(client)
    assert len(set(first)) > 1 and all(homes(client, shape) == first for shape in SHAPES)


def test_a_binary_key_counts_as_its_bytes(fleet):
    servers = named(fleet, 3)
    binary = fleet.open(list(servers), {"*": ClientPolicy(affinity="x-user-bin")})
    found = [home(binary, user.encode(), key="x-user-bin") for user in USERS]
    assert found == homes(fleet.open(list(servers), KEYED))


@pytest.mark.parametrize("metadata", [None, [(KEY, "")], [("x-other", "1")]])
def test_a_call_with_no_key_goes_anywhere(fleet, metadata):
    servers = fleet.servers(3)
    client = fleet.client(servers, KEYED)
    eventually(lambda: client.call(metadata=metadata) and all(server.visits for server in servers))


def test_another_process_agrees_on_every_key(fleet):
    servers = named(fleet, 4)
    code = f"""if True:
        from interceptors import ClientGuard, ClientPolicy
        with ClientGuard({{"*": ClientPolicy(affinity={KEY!r})}}).channel({list(servers)[::-1]}) as channel:
            for user in {USERS}:
                print(channel.unary_unary("/rig.Service/UU")(b"", metadata=[({KEY!r}, user)]).decode())
    """
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == homes(fleet.open(list(servers), KEYED)), run.stderr


@pytest.mark.parametrize("connected_first", [False, True])
def test_callers_agree_where_each_would_have_had_a_subset_of_its_own(fleet, monkeypatch, connected_first):
    servers = named(fleet, 6)
    expected = homes(fleet.open(list(servers), KEYED))
    monkeypatch.setattr(pool, "MOST_REPLICAS", 2)
    client = fleet.open(list(servers), KEYED)
    assert homes(client.connected(2) if connected_first else client) == expected


def test_they_agree_too_past_the_most_addresses_that_a_channel_uses(fleet, monkeypatch):
    monkeypatch.setattr(pool, "MOST_REPLICAS", 2)
    monkeypatch.setattr(pool, "MOST_WITH_KEYS", 3)
    addresses = list(named(fleet, 6))
    one, other = fleet.open(addresses, KEYED), fleet.open(addresses[::-1], KEYED)
    assert homes(one) == homes(other) and len(one.replicas()) == 3


@pytest.mark.parametrize("method", [READ, "rig.Reads/US"])
def test_a_retry_goes_to_the_replica_that_would_take_the_key_over(fleet, method):
    servers = named(fleet, 4)
    first = home(fleet.open(list(servers), KEYED), "ann")
    second = home(fleet.open([each for each in servers if each != first], KEYED), "ann")
    servers[first].handler = failing(Code.UNAVAILABLE)
    assert home(fleet.client(servers.values(), KEYED), "ann", method) == second


def test_so_does_a_hedge(fleet):
    servers = named(fleet, 4)
    first = home(fleet.open(list(servers), KEYED), "ann")
    second = home(fleet.open([each for each in servers if each != first], KEYED), "ann")
    servers[first].handler = first_hangs
    hedged = {"*": ClientPolicy(affinity=KEY, hedge=Hedge(max_extra=1, delay=0.01))}
    assert home(fleet.client(servers.values(), hedged), "ann", READ) == second


@pytest.mark.parametrize("how", ["stops", "drains"])
def test_only_the_keys_of_a_replica_that_leaves_move(fleet, how):
    servers = named(fleet, 3)
    client = fleet.client(servers.values(), KEYED)
    before = homes(client)
    leaving = servers[before[0]]
    if how == "stops":
        leaving.stop()
        client.connected(2)
    else:
        leaving.handler = marking
        eventually(lambda: home(client, USERS[0]) and client.replicas()[leaving.target] == "draining")
    after = homes(client)
    assert set(after) <= set(servers) - {leaving.target}
    assert all(old in (new, leaving.target) for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("shape", ["UU", "US"])
def test_a_hot_key_overflows_and_then_comes_back(fleet, shape):
    servers, release = named(fleet, 4), threading.Event()
    client = fleet.client(servers.values(), KEYED)
    first = home(client, "hot")
    for server in servers.values():
        server.handler = lambda visit, answer=server.handler: release.wait(WAIT) and answer(visit)
    calls = [client.start(shape, metadata=[(KEY, "hot")]) for _ in range(24)]
    eventually(lambda: sum(client.replicas("in_flight").values()) == 24)
    assert max(client.replicas("in_flight").values()) == 8  # 1.25 times the mean, rounded up
    release.set()
    assert {call.result().code for call in calls} == {Code.OK}
    eventually(lambda: not any(client.replicas("in_flight").values()))
    assert home(client, "hot", shape) == first
