"""The chooser and the hedger over seeded workloads on a virtual clock, beside plain round robin."""

import math

import pytest

from interceptors import Bulkhead, ClientPolicy, Hedge
from tests.replicas.model import READ, WRITE, Server, World, fails, refuses, slower, usual

HEDGED = ClientPolicy(hedge=Hedge())
ONSET = 2


@pytest.fixture(params=[0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def seed(request):
    return request.param


def fleet(size, sick=None, how_many=1, until=math.inf, **settings):
    return [Server(sick if n < how_many else None, (ONSET, until), **settings) for n in range(size)]


def with_a_tail(rng):
    return 0.4 if rng.random() < 0.025 else usual(rng)


@pytest.mark.parametrize("size", [2, 3, 10])
@pytest.mark.parametrize(("sick", "method"), [(fails(), READ), (refuses, WRITE)])
def test_one_replica_that_fails_or_refuses_costs_no_call(seed, size, sick, method):
    world = World(seed, fleet(size, sick), methods=[method])
    assert world.success() >= 0.999 and world.extra() <= 0.05


@pytest.mark.parametrize("size", [2, 3, 10])
def test_one_that_hangs_gets_next_to_no_calls_within_two_seconds(seed, size):
    world = World(seed, fleet(size, slower(math.inf)))
    assert world.shares(ONSET + 2)[0] < 0.05 and world.clients[0].changes == {"failing": 1}
    assert world.success() >= 0.99


@pytest.mark.parametrize("method", [READ, WRITE])
@pytest.mark.parametrize("sick", [fails(), slower(10), slower(math.inf)])
def test_one_that_recovers_has_its_share_back_within_30_seconds(seed, sick, method):
    world = World(seed, fleet(3, sick, until=40), seconds=80, rate=30, methods=[method])
    assert world.shares(20, 40)[0] < 0.05 and world.shares(70)[0] > 0.75


@pytest.mark.parametrize(("rate", "seconds"), [(120, 20), (1000, 6)])
def test_one_that_is_ten_times_slower_does_not_set_the_p99(seed, rate, seconds):
    world = World(seed, fleet(3, slower(10)), rate=rate, seconds=seconds)
    assert world.p99() <= 1.5 * World(seed, fleet(3), None).p99()


def test_the_healthy_few_are_found_among_many_that_fail(seed):
    assert World(seed, fleet(10, fails(), how_many=8)).success() >= 0.98


def test_a_fault_in_one_rare_method_is_not_hidden_by_the_others(seed):
    world = World(seed, fleet(3, fails(only=WRITE)), methods=[READ] * 19 + [WRITE])
    plain = World(seed, fleet(3, fails(only=WRITE)), None, methods=[READ] * 19 + [WRITE])
    assert 1 - world.success() < (1 - plain.success()) / 2


@pytest.mark.parametrize(
    "handler",
    [
        usual,
        with_a_tail,
        lambda rng: 0.002 if rng.random() < 0.7 else 0.4,
        lambda rng: rng.lognormvariate(-4, 1.5),
    ],
)
@pytest.mark.parametrize("clients", [1, 8])
def test_equal_replicas_get_even_shares_and_lose_nothing(seed, handler, clients):
    world = World(seed, fleet(3), handler=handler, clients=clients, deadline=60, seconds=30)
    assert world.success() == 1 and world.extra() == 0
    assert all(0.8 <= share <= 1.2 for share in world.shares())


@pytest.mark.parametrize(("clients", "rate"), [(1, 20), (8, 400)])
def test_a_large_fleet_gets_even_shares_too(seed, clients, rate):
    world = World(seed, fleet(20), clients=clients, rate=rate, seconds=8000 / rate)
    assert all(0.8 <= share <= 1.2 for share in world.shares())


def test_one_that_fails_in_a_large_fleet_costs_few_writes(seed):
    world = World(seed, fleet(20, fails()), methods=[WRITE], rate=30, seconds=60)
    assert 1 - world.success(ONSET) < 1 / 20 / 4


@pytest.mark.parametrize("share", [0.1, 0.3, 0.6])
def test_when_all_fail_some_calls_as_many_are_answered_as_by_round_robin(seed, share):
    world = World(seed, fleet(3, fails(share), how_many=3), methods=[WRITE], seconds=30)
    assert world.success(ONSET) >= 0.95 * (1 - share)


def test_an_outage_of_all_opens_the_breaker_and_shuns_nobody_for_long(seed):
    world = World(seed, fleet(3, fails(), how_many=3, until=4), seconds=8)
    assert world.clients[0].guard.snapshot()["methods"][READ[1:]]["refusals"]["breaker_open"] > 100
    assert world.success(5) == 1 and min(world.shares(5)) > 0.7


@pytest.mark.parametrize("clients", [1, 8])
def test_a_queue_at_high_load_is_not_taken_for_a_slow_replica(seed, clients):
    assert World(seed, fleet(3, workers=1), rate=135, clients=clients).success() == 1


def test_a_slow_replica_stays_in_service_when_the_others_cannot_do_without_it(seed):
    servers = [Server(slower(10), workers=30), Server(workers=1), Server(workers=1)]
    assert World(seed, servers, rate=130).success() == 1


def test_hedging_cuts_the_tail_fourfold_within_its_budget(seed):
    world = World(seed, fleet(3), HEDGED, handler=with_a_tail)
    assert world.p99() <= World(seed, fleet(3), None, handler=with_a_tail).p99() / 4
    assert world.extra() <= 0.051


def test_hedges_nearly_stop_when_everything_slows_and_start_again_later(seed):
    world = World(seed, fleet(3, slower(4), how_many=3), HEDGED, seconds=90, rate=60)

    def extra(start, end):
        sent = sum(start <= at < end for server in world.servers for at in server.arrivals)
        return sent / sum(start <= began < end for began, *_ in world.calls) - 1

    assert world.success() == 1 and extra(10, 25) < 0.01 < extra(70, 90) < 0.06


@pytest.mark.parametrize("rate", [138, 152, 220])
def test_hedging_costs_an_overloaded_backend_no_goodput(seed, rate):
    hedged, unhedged = (
        World(seed, fleet(3, workers=1), each, rate=rate) for each in (HEDGED, ClientPolicy())
    )
    assert hedged.success() >= unhedged.success() - 0.03 and hedged.extra() <= 0.02


def test_a_probe_that_the_clients_own_limit_holds_back_goes_with_a_later_call(seed):
    limited = ClientPolicy(bulkhead=Bulkhead(1, max_queue=0))
    world = World(seed, fleet(3, fails(), until=8), limited, seconds=20, rate=500)
    assert world.clients[0].changes["failing"] and world.shares(18)[0] > 0.5
