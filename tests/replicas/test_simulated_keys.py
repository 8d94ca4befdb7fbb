"""Affinity over seeded workloads on a virtual clock, and the ranking that callers must agree on."""

import math
import random
from collections import Counter, OrderedDict, defaultdict

import pytest

from interceptors import ClientPolicy
from interceptors._policies.replicas.ranking import Ranking, key_of
from interceptors._policies.replicas.replica import READY, Replica
from tests.client.test_machine import Status
from tests.replicas.model import KEY, READ, STREAM, WRITE, Server, World, fails, slower
from tests.replicas.test_simulated import ONSET, fleet, over_seeds

KEYED = ClientPolicy(affinity=KEY)
KEYS = [key_of([(KEY, f"user-{n}")], KEY) for n in range(8000)]


def among(count, hot=0.0):
    return lambda rng: "hot" if rng.random() < hot else f"user-{rng.randrange(count)}"


def replica(address, process=None):
    made = Replica(address, lambda: READY, None, random.random)
    made.process = process
    return made


def homes(replicas):
    ranking = Ranking(replicas)
    return [(first.address, first.process) for first in map(ranking.first, KEYS)]


def hosts(count):
    return [replica(f"10.0.{n // 250}.{n % 250}:50051") for n in range(count)]


def workers(count):
    return [replica("10.0.0.1:50051", f"{n:016x}") for n in range(count)]


class Caches:
    """Each server remembers its last `size` keys, and takes `miss` times as long for any other."""

    def __init__(self, size, miss=10):
        self._size, self._miss, self._kept, self.hits = size, miss, defaultdict(OrderedDict), []

    def __call__(self, server, key):
        kept = self._kept[id(server)]
        self.hits.append(kept.pop(key, False))
        kept[key] = True
        if len(kept) > self._size:
            kept.popitem(last=False)
        return 1 if self.hits[-1] else self._miss


def test_the_ranking_is_the_same_in_every_release():
    assert [address[7] for address, _ in homes(hosts(5))[:24]] == list("320333013041024342101314")
    assert [process[-1] for _, process in homes(workers(5))[:24]] == list("123010330341031111004204")


@pytest.mark.parametrize("make", [hosts, workers])
@pytest.mark.parametrize("size", [2, 4, 16])
def test_keys_are_spread_evenly_whatever_the_order_of_the_list(make, size):
    found = homes(make(size))
    assert found == homes(make(size)[::-1])
    assert all(count == pytest.approx(len(KEYS) / size, rel=0.2) for count in Counter(found).values())


@pytest.mark.parametrize("make", [hosts, workers])
def test_a_fifth_replica_takes_a_fifth_of_the_keys_and_no_other_moves(make):
    moved = [after for before, after in zip(homes(make(4)), homes(make(5)), strict=True) if before != after]
    assert len(set(moved)) == 1 and len(moved) / len(KEYS) == pytest.approx(0.2, abs=0.03)


def test_the_keys_of_one_that_leaves_are_shared_by_all_the_others():
    ranking = Ranking(hosts(5))
    orders = [list(ranking.order(key)) for key in KEYS]
    seconds = Counter(order[1] for order in orders if order[0] is ranking.replicas[0])
    assert len(seconds) == 4 and max(seconds.values()) < 1.3 * min(seconds.values())
    assert [order[0] for order in orders] == [*map(ranking.first, KEYS)]


def test_the_processes_behind_an_address_move_no_key_to_another_address():
    with_workers = [replica(each.address, process) for each in hosts(3) for process in "ab"]
    assert [address for address, _ in homes(with_workers)] == [address for address, _ in homes(hosts(3))]


@pytest.mark.parametrize("method", [READ, STREAM])
@pytest.mark.parametrize("clients", [1, 8])
@over_seeds
def test_caches_that_hold_only_their_own_keys_are_hit(seed, clients, method):
    caches = Caches(60)
    settings = {"keys": among(160), "weigh": caches, "clients": clients, "methods": [method], "lasts": 0.2}
    world = World(seed, fleet(4), KEYED, **settings)
    assert sum(caches.hits[-1000:]) >= 970 and not any(client.changes for client in world.clients)


@over_seeds
def test_a_call_with_no_key_is_balanced_as_without_the_setting(seed):
    assert World(seed, fleet(3), KEYED, seconds=3).calls == World(seed, fleet(3), seconds=3).calls


@pytest.mark.parametrize("hot", [0.5, 1])
@over_seeds
def test_a_hot_key_overflows_and_costs_no_call(seed, hot):
    world = World(seed, fleet(4, workers=1), KEYED, keys=among(160, hot), rate=135)
    assert max(world.shares()) <= 1.5 and world.success() == 1


@over_seeds
def test_in_a_large_fleet_too(seed):
    world = World(seed, fleet(60, workers=1), KEYED, keys=among(5000, 0.5), rate=1500, seconds=3)
    assert world.success() == 1 and world.p99() < 0.3


@pytest.mark.parametrize("sick", [fails(), slower(10), slower(math.inf)])
@over_seeds
def test_a_sick_replica_loses_its_keys_and_gets_them_back(seed, sick):
    world = World(seed, fleet(3, sick, until=15), KEYED, keys=among(60), seconds=45, rate=60)
    first = world.servers[0]
    assert world.shares(8, 15)[0] < 0.1
    assert set(first.keys[:20]) <= set(first.keys[-150:])


@over_seeds
def test_a_new_replica_with_a_cold_cache_gets_its_keys(seed):
    caches = Caches(400)
    world = World(seed, fleet(4), KEYED, keys=among(400), weigh=caches, joins=15, seconds=40)
    assert world.shares(30)[0] > 0.7 and sum(caches.hits[-500:]) >= 485


@over_seeds
def test_a_heavy_key_shuns_no_replica(seed):
    def weigh(server, key):
        return 10 if key == "hot" else 1

    assert not World(seed, fleet(3), KEYED, keys=among(60, 0.2), weigh=weigh).clients[0].changes


@over_seeds
def test_a_key_that_fails_everywhere_costs_other_keys_few_hits(seed):
    def poisoned(server):
        return lambda rng, method, took: (0, Status("INTERNAL")) if server.keys[-1] == "hot" else (took, None)

    servers, caches = [Server(spell=(ONSET, math.inf)) for _ in range(4)], Caches(60, miss=1)
    for server in servers:
        server.sick = poisoned(server)
    policy = ClientPolicy(affinity=KEY, breaker=None)
    World(seed, servers, policy, keys=among(160, 0.1), weigh=caches, methods=[WRITE])
    assert sum(caches.hits[-1000:]) >= 950


@over_seeds
def test_nothing_is_kept_of_a_key_whose_calls_have_ended(seed):
    settings = {"keys": among(10**6), "methods": [READ, STREAM], "patience": 0.03, "seconds": 4}
    members = World(seed, fleet(3, fails(0.3)), KEYED, **settings).clients[0].members
    assert members.keys_in_flight == ({}, {})
