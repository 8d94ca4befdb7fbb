"""Judging replicas by the time to a stream's first message, over seeded workloads on a virtual clock."""

import math

import pytest

from tests.replicas.model import STREAM, Server, World, fails, refuses, slower, usual
from tests.replicas.test_simulated import fleet, over_seeds

TOKENS = {"methods": [STREAM], "rate": 20, "deadline": 60, "handler": lambda rng: 5 * usual(rng)}
WATCHES = {
    "at random": lambda rng: rng.expovariate(1 / 3),
    "on a timer": lambda rng: rng.uniform(0, 20),
    "with a long tail": lambda rng: rng.lognormvariate(-1, 2.5),
    "mostly at once": lambda rng: 0.002 if rng.random() < 0.9 else rng.uniform(1, 30),
    "at once or never": lambda rng: 0.002 if rng.random() < 0.5 else 1e4,
}


@pytest.mark.parametrize("onset", [0, 5])
@pytest.mark.parametrize("size", [3, 10])
@over_seeds
def test_one_that_is_slow_to_its_first_message_gets_few_streams(seed, size, onset):
    servers = [Server(slower(20), (onset, math.inf)), *fleet(size - 1)]
    world = World(seed, servers, seconds=30, **TOKENS)
    assert sum(took > 0.5 for _, took, _ in world.calls) / len(world.calls) < 0.03
    assert world.clients[0].changes == {"slow": 1}


@over_seeds
def test_it_has_its_share_back_within_30_seconds_of_recovering(seed):
    world = World(seed, fleet(3, slower(20), until=20), seconds=60, **TOKENS)
    assert world.shares(15, 20)[0] < 0.1 and world.shares(50)[0] > 0.75


@over_seeds
def test_one_that_never_speaks_is_shunned_though_callers_just_cancel(seed):
    world = World(seed, fleet(3, slower(math.inf)), seconds=30, patience=3, lasts=1, **TOKENS)
    assert world.shares(20)[0] < 0.1


@over_seeds
def test_when_all_turn_slow_they_keep_their_shares(seed):
    world = World(seed, fleet(3, slower(20), how_many=3), seconds=30, **TOKENS)
    assert not world.clients[0].changes and min(world.shares()) > 0.8


@pytest.mark.parametrize("patience", [None, 5])
@pytest.mark.parametrize("rate", [0.3, 5])
@pytest.mark.parametrize("kind", WATCHES)
@over_seeds
def test_watches_that_speak_when_they_like_shun_no_replica(seed, kind, rate, patience):
    settings = {"rate": rate, "seconds": 150 / rate, "deadline": 1e5, "lasts": 10, "patience": patience}
    world = World(seed, fleet(3), methods=[STREAM], handler=WATCHES[kind], **settings)
    assert not world.clients[0].changes


@pytest.mark.parametrize("fault", [fails(), refuses], ids=["fails", "refuses"])
@over_seeds
def test_a_stream_that_ends_unanswered_is_not_taken_to_be_still_waiting(seed, fault):
    faults = iter([fault])
    once = Server(lambda *attempt: next(faults, slower(1))(*attempt), (5, math.inf))
    world = World(seed, [once, *fleet(2)], seconds=10, **TOKENS | {"rate": 10}, lasts=0.5)
    assert world.shares(7, 10)[0] > 0.6
