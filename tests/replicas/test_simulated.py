"""Picking, ejection and hedging over seeded workloads on a virtual clock, beside plain round robin."""

import functools
import inspect
import itertools
import math

import pytest

from interceptors import Bulkhead, ClientPolicy, Hedge
from interceptors._client.call import ClientCall
from tests.replicas.model import READ, WRITE, Neighbour, Server, World, fails, refuses, slower, usual

HEDGED = ClientPolicy(hedge=Hedge())
NO_BREAKER = ClientPolicy(breaker=None)
ONSET = 2


def over_seeds(check, failure_rate=0.05):
    """Runs `check` with each seed, and asserts the share of them for which it fails: of 2 seeds, none."""

    @pytest.mark.parametrize("seeds", [2, pytest.param(20, marks=pytest.mark.slow)])
    @functools.wraps(check)
    def test(seeds, **arguments):
        failed = {}
        for seed in range(seeds):
            try:
                check(seed, **arguments)
            except AssertionError as error:
                failed[seed] = str(error).partition("\n")[0]
        assert len(failed) / seeds <= failure_rate, failed

    first, *rest = inspect.signature(check).parameters.values()
    test.__signature__ = inspect.Signature([first.replace(name="seeds"), *rest])
    return test


def over_seeds_at_capacity(check):
    """A queue at full load is a random walk, so two runs of the same work may end far apart."""
    return over_seeds(check, 0.2)


def fleet(size, sick=None, how_many=1, until=math.inf, **settings):
    return [Server(sick if n < how_many else None, (ONSET, until), **settings) for n in range(size)]


def with_a_tail(rng):
    return 0.4 if rng.random() < 0.025 else usual(rng)


@pytest.mark.parametrize("size", [2, 3, 10])
@pytest.mark.parametrize(("sick", "method"), [(fails(), READ), (refuses, WRITE)])
@over_seeds
def test_one_replica_that_fails_or_refuses_costs_no_call(seed, size, sick, method):
    world = World(seed, fleet(size, sick), methods=[method])
    assert world.success() >= 0.999 and world.extra() <= 0.05


@pytest.mark.parametrize("size", [2, 3, 10])
@over_seeds
def test_one_that_hangs_gets_next_to_no_calls_within_two_seconds(seed, size):
    world = World(seed, fleet(size, slower(math.inf)))
    assert world.shares(ONSET + 2)[0] < 0.05 and world.clients[0].changes == {"failing": 1}
    assert world.success() >= 0.99


@pytest.mark.parametrize("method", [READ, WRITE])
@pytest.mark.parametrize("sick", [fails(), slower(10), slower(math.inf)])
@over_seeds
def test_one_that_recovers_has_its_share_back_within_30_seconds(seed, sick, method):
    world = World(seed, fleet(3, sick, until=40), seconds=80, rate=30, methods=[method])
    assert world.shares(20, 40)[0] < 0.05 and world.shares(70)[0] > 0.75


@pytest.mark.parametrize(("rate", "seconds"), [(120, 20), (1000, 6)])
@over_seeds
def test_one_that_is_ten_times_slower_does_not_set_the_p99(seed, rate, seconds):
    world = World(seed, fleet(3, slower(10)), rate=rate, seconds=seconds)
    assert world.p99() <= 1.5 * World(seed, fleet(3), None).p99()


@over_seeds
def test_the_healthy_few_are_found_among_many_that_fail(seed):
    assert World(seed, fleet(10, fails(), how_many=8)).success() >= 0.98


@over_seeds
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
@over_seeds
def test_equal_replicas_get_even_shares_and_lose_nothing(seed, handler, clients):
    world = World(seed, fleet(3), handler=handler, clients=clients, deadline=60, seconds=30)
    assert world.success() == 1 and world.extra() == 0
    assert all(0.8 <= share <= 1.2 for share in world.shares())


@pytest.mark.parametrize(("clients", "rate"), [(1, 20), (8, 400)])
@over_seeds
def test_a_large_fleet_gets_even_shares_too(seed, clients, rate):
    world = World(seed, fleet(20), clients=clients, rate=rate, seconds=8000 / rate)
    assert all(0.8 <= share <= 1.2 for share in world.shares())


@over_seeds
def test_one_that_fails_in_a_large_fleet_costs_few_writes(seed):
    world = World(seed, fleet(20, fails()), methods=[WRITE], rate=30, seconds=60)
    assert 1 - world.success(ONSET) < 1 / 20 / 4


@pytest.mark.parametrize("share", [0.1, 0.3, 0.6])
@over_seeds
def test_when_all_fail_some_calls_as_many_are_answered_as_by_round_robin(seed, share):
    world = World(seed, fleet(3, fails(share), how_many=3), methods=[WRITE], seconds=30)
    assert world.success(ONSET) >= 0.95 * (1 - share)


@over_seeds
def test_an_outage_of_all_opens_the_breaker_and_shuns_nobody_for_long(seed):
    world = World(seed, fleet(3, fails(), how_many=3, until=4), seconds=8)
    assert world.clients[0].guard.snapshot()["methods"][READ[1:]]["refusals"]["breaker_open"] > 100
    assert world.success(5) == 1 and min(world.shares(5)) > 0.7


@pytest.mark.parametrize("clients", [1, 8])
@over_seeds
def test_a_queue_at_high_load_is_not_taken_for_a_slow_replica(seed, clients):
    assert World(seed, fleet(3, workers=1), rate=135, clients=clients).success() == 1


@over_seeds
def test_a_slow_replica_stays_in_service_when_the_others_cannot_do_without_it(seed):
    servers = [Server(slower(10), workers=30), Server(workers=1), Server(workers=1)]
    assert World(seed, servers, rate=130).success() == 1


@over_seeds
def test_hedging_cuts_the_tail_fourfold_within_its_budget(seed):
    world = World(seed, fleet(3), HEDGED, handler=with_a_tail)
    assert world.p99() <= World(seed, fleet(3), None, handler=with_a_tail).p99() / 4
    assert world.extra() <= 0.051


@over_seeds
def test_hedges_nearly_stop_when_everything_slows_and_start_again_later(seed):
    world = World(seed, fleet(3, slower(4), how_many=3), HEDGED, seconds=90, rate=60)

    def extra(start, end):
        sent = sum(start <= at < end for server in world.servers for at in server.arrivals)
        return sent / sum(start <= began < end for began, *_ in world.calls) - 1

    assert world.success() == 1 and extra(10, 25) < 0.01 < extra(70, 90) < 0.06


@pytest.mark.parametrize("rate", [138, 152, 220])
@over_seeds_at_capacity
def test_hedging_costs_an_overloaded_backend_no_goodput(seed, rate):
    hedged, unhedged = (
        World(seed, fleet(3, workers=1), each, rate=rate) for each in (HEDGED, ClientPolicy())
    )
    assert hedged.success() >= unhedged.success() - 0.03 and hedged.extra() <= 0.02


@over_seeds
def test_a_probe_that_the_clients_own_limit_holds_back_goes_with_a_later_call(seed):
    limited = ClientPolicy(bulkhead=Bulkhead(1, max_queue=0))
    world = World(seed, fleet(3, fails(), until=8), limited, seconds=20, rate=500)
    assert world.clients[0].changes["failing"] and world.shares(18)[0] > 0.5


@pytest.mark.parametrize("neighbour", [Neighbour(30, deadline=0.01), Neighbour(1, burst=20, deadline=0.022)])
@pytest.mark.parametrize("size", [3, 10])
@over_seeds
def test_one_callers_short_deadlines_shun_no_replica(seed, size, neighbour):
    world = World(seed, fleet(size), NO_BREAKER, neighbour=neighbour, seconds=10)
    assert world.success() == 1 and not world.clients[0].changes


@pytest.mark.parametrize(
    ("rate", "neighbour"),
    [
        (125, Neighbour(40, error="INTERNAL")),
        (125, Neighbour(1, 20, error="UNKNOWN")),
        (90, Neighbour(2, heavy=10)),
    ],
)
@over_seeds
def test_one_callers_bad_or_heavy_requests_cost_the_others_no_call(seed, rate, neighbour):
    guarded, plain = (
        World(seed, fleet(3, workers=1), each, rate=rate, neighbour=neighbour, deadline=0.5, methods=[WRITE])
        for each in (NO_BREAKER, None)
    )
    assert guarded.success() >= plain.success() - 0.01


@over_seeds
def test_one_that_hangs_is_shunned_under_tight_deadlines_too(seed):
    assert World(seed, fleet(3, slower(math.inf)), deadline=0.05, seconds=8).shares(ONSET + 1)[0] < 0.05


@pytest.mark.parametrize("hedge", [Hedge(), Hedge(delay=0.025)])
@over_seeds
def test_one_that_hangs_is_shunned_though_hedges_hide_it(seed, hedge):
    world = World(seed, fleet(3, slower(math.inf)), ClientPolicy(hedge=hedge), rate=10, deadline=30)
    assert world.shares(ONSET + 8)[0] < 0.15


@over_seeds
def test_one_pause_of_a_replica_does_not_shun_it(seed):
    world = World(seed, fleet(3, slower(10), until=ONSET + 0.1), rate=400, seconds=4)
    assert not world.clients[0].changes


@over_seeds
def test_reads_are_the_probes_where_there_are_any(seed):
    world = World(seed, fleet(3, fails()), methods=[READ, WRITE, WRITE], rate=40, seconds=60)
    assert world.success(ONSET + 1) == 1


@over_seeds
def test_one_that_fails_half_its_writes_stays_out_of_service(seed):
    world = World(seed, fleet(3, fails(0.5)), methods=[WRITE], rate=40, seconds=120)
    assert world.shares(30)[0] < 0.15


@over_seeds
def test_a_fault_is_not_hidden_by_being_spread_over_many_methods(seed):
    world = World(seed, fleet(3, fails()), methods=[f"/a.B/M{n}" for n in range(30)], rate=60, seconds=10)
    assert world.lost() < 12


@pytest.mark.parametrize("size", [3, 20])
@over_seeds
def test_a_new_replicas_share_grows_over_ten_seconds(seed, size):
    world = World(seed, fleet(size), joins=1, rate=40 * size, seconds=16)
    assert world.shares(1, 3)[0] < 0.6 and world.shares(11)[0] > 0.7


@over_seeds
def test_one_that_hangs_is_shunned_though_callers_cancel_before_any_deadline(seed):
    world = World(seed, fleet(3, slower(math.inf)), rate=10, deadline=30, patience=0.2)
    assert world.shares(ONSET + 8)[0] < 0.15


@over_seeds
def test_at_most_half_are_shunned_for_being_slow(seed):
    servers = [Server(slower(10), (ONSET + 2 * n, math.inf)) for n in range(4)]
    world = World(seed, [*servers, Server()], rate=100)
    assert sum(share < 0.15 for share in world.shares(15)) <= 2


@over_seeds
def test_an_outage_of_all_shuns_few_of_many(seed):
    world = World(seed, fleet(20, fails(), how_many=20, until=3), NO_BREAKER, rate=300, seconds=4)
    assert world.clients[0].changes["failing"] <= 2


@over_seeds
def test_one_that_has_recovered_is_restored_as_soon_as_the_others_fail(seed):
    servers = [Server(fails(), spell) for spell in [(ONSET, 20), (21, math.inf), (21, math.inf)]]
    assert World(seed, servers, NO_BREAKER, rate=50, methods=[WRITE], seconds=35).lost() < 50


@over_seeds_at_capacity
def test_one_that_fails_some_calls_stays_when_the_others_cannot_do_without_it(seed):
    guarded, plain = (
        World(seed, [Server(fails(0.3)), *fleet(2, workers=1)], each, rate=130, deadline=0.3, methods=[WRITE])
        for each in (NO_BREAKER, None)
    )
    assert guarded.success() >= plain.success() - 0.02


@over_seeds
def test_one_that_fails_every_call_is_shunned_though_the_others_slow_down(seed):
    servers = [Server(fails(), (ONSET, math.inf)), *(Server(slower(3), (4, math.inf)) for _ in range(2))]
    assert World(seed, servers, methods=[WRITE]).lost() < 25


@over_seeds
def test_each_of_several_brief_faults_costs_a_replica_only_seconds(seed):
    def now_and_then(rng, method, took):
        return fails(sick.arrivals[-1] % 40 < 1)(rng, method, took)

    sick = Server(now_and_then, (ONSET, math.inf))
    assert World(seed, [sick, *fleet(2)], rate=20, seconds=170).shares(165)[0] > 0.5


@over_seeds
def test_one_that_fails_a_rare_method_loses_few_of_its_calls(seed):
    assert World(seed, fleet(3, fails(only=WRITE)), methods=[READ] * 19 + [WRITE], seconds=40).lost() < 25


@over_seeds
def test_answers_that_were_already_in_flight_restore_no_replica(seed):
    slow = {"handler": lambda rng: 10 * usual(rng), "rate": 300, "seconds": 8}
    assert World(seed, fleet(3, fails(0.5)), methods=[WRITE], **slow).lost() < 20


@over_seeds_at_capacity
def test_timeouts_in_a_queue_are_not_taken_for_a_hang(seed):
    full = {"rate": 115, "deadline": 0.5, "neighbour": Neighbour(3, heavy=10)}
    guarded, plain = (World(seed, fleet(3, workers=1), each, **full) for each in (NO_BREAKER, None))
    assert guarded.success() >= plain.success() - 0.03


@pytest.mark.parametrize(("size", "rate"), [(20, 50), (100, 150), (100, 1000)])
def test_each_replica_of_a_large_fleet_is_called_often_enough_to_give_notice(size, rate):
    world = World(0, fleet(size, workers=10), rate=rate, seconds=6000 / rate, handler=lambda _: 0.001)
    gaps = [later - at for server in world.servers for at, later in itertools.pairwise(server.arrivals)]
    assert max(gaps) < 0.3 + 2 * size / rate


@pytest.mark.parametrize(("size", "rate"), [(20, 2), (100, 10)])
def test_where_calls_are_too_sparse_for_that_few_follow_a_silence(size, rate):
    world = World(0, fleet(size, workers=10), rate=rate, seconds=6000 / rate, handler=lambda _: 0.001)
    gaps = [later - at for server in world.servers for at, later in itertools.pairwise(server.arrivals)]
    assert sum(gap > 5 for gap in gaps) / len(gaps) < 0.1


@pytest.mark.parametrize("size", [3, 100])
def test_a_call_looks_for_the_drain_mark_as_often_in_a_large_fleet(size, monkeypatch):
    looks, succeeded = {}, ClientCall.succeeded

    def noting(call, attempt, *rest):
        if attempt.wants_trailers:
            looks[attempt.replica] = attempt.sent_at
        assert attempt.sent_at - looks[attempt.replica] < 0.1
        succeeded(call, attempt, *rest)

    monkeypatch.setattr(ClientCall, "succeeded", noting)
    monkeypatch.setattr("interceptors._client.outgoing.LISTEN_EVERY", math.inf)  # as with no deadline
    World(0, fleet(size, workers=10), rate=1000, seconds=3, handler=lambda _: 0.001)
    assert len(looks) == size
