"""Whole requests and tenants under overload, on seeded random call graphs. No seed is exempt."""

import statistics

import pytest

from interceptors import Bulkhead, Shed
from tests.simulator import chain_workloads
from tests.simulator.chain_model import Chain, Graph, Tenant

TRUSTING = {"backend": {"shed": Shed(), "trusts": True}}
EVERYWHERE = {"backend": {"shed": Shed()}, "gateway": {"shed": Shed()}}
on_each_setup = pytest.mark.parametrize("setup", [TRUSTING, EVERYWHERE], ids=["trusting", "everywhere"])
on_each_kind = pytest.mark.parametrize("kind", ["sync", "aio"])


def graph(stages, rate, kind="aio", **shape):
    """Each replica serves 100 calls a second."""
    return Graph(stages, (Tenant(None, rate, 0.04),), 1.5, 14.5, kind, **shape)


@on_each_setup
@on_each_kind
@pytest.mark.parametrize("load", [2, 4])
@pytest.mark.parametrize("stages", [(1,) * 8, (1, 6, 1), (8,)], ids=str)
def test_requests_of_eight_calls_finish(setup, kind, load, stages):
    workload = graph(stages, 12.5 * load, kind)
    assert Chain(workload, 0, **setup).used() >= (0.9 if setup is TRUSTING else 0.85)
    assert Chain(workload, 0).used() < 0.5


@pytest.mark.parametrize("stages", [(1,) * 8, (1, 6, 1), (8,)], ids=str)
def test_they_finish_under_a_bulkhead_whose_queue_can_hold_them(stages):
    assert Chain(graph(stages, 50), 0, {"bulkhead": Bulkhead(4, 40), "trusts": True}).used() >= 0.9


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("setup", "target", "misses", "mean"),
    [(TRUSTING, 0.9, 0.15, 0.92), (EVERYWHERE, 0.85, 0.2, 0.9)],
    ids=["trusting", "everywhere"],
)
def test_requests_finish_on_random_graphs(setup, target, misses, mean):
    shares = [
        Chain(chain_workloads.requests(seed, load), seed, **setup).used()
        for seed in range(100, 130)
        for load in (2, 4)
    ]
    missed = sum(share < target for share in shares) / len(shares)
    print(f"mean {statistics.fmean(shares):.1%}, worst {min(shares):.1%}, {missed:.0%} under {target:.0%}")
    assert missed <= misses and statistics.fmean(shares) >= mean


@on_each_setup
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(100, 120), marks=pytest.mark.slow)], ids=str)
def test_healthy_graphs_lose_nothing(setup, seeds):
    for seed in seeds:
        workload = chain_workloads.requests(seed, 0.7)
        plain = Chain(workload, seed).success()
        assert plain < 0.99 or Chain(workload, seed, **setup).success() >= 0.99 * plain


@on_each_kind
def test_a_request_of_one_call_is_answered_as_quickly_as_with_no_trust(kind):
    workload = graph((1,), 300, kind)
    assert Chain(workload, 0, **TRUSTING).median() == Chain(workload, 0, {"shed": Shed()}).median()


@on_each_kind
@pytest.mark.parametrize("stages", [(1,), (1,) * 4, (8,)], ids=str)
def test_an_answer_from_another_backend_lets_no_request_past_this_ones_door(kind, stages):
    assert Chain(graph(stages, 300 / sum(stages), kind, logs_in="other"), 0, **TRUSTING).used() >= 0.9


@on_each_kind
@pytest.mark.parametrize("stages", [(1,), (8,)], ids=str)
def test_if_every_request_has_begun_they_fare_nearly_as_with_no_trust(kind, stages):
    workload = graph(stages, 300 / sum(stages), kind, logs_in=0)
    assert Chain(workload, 0, **TRUSTING).used() >= 0.85 * Chain(workload, 0, {"shed": Shed()}).used()


@on_each_kind
@pytest.mark.parametrize("deadline", [3, 10, 30, 1e6])
def test_a_noisy_tenant_gains_nothing_from_a_long_deadline(kind, deadline):
    quiet = Tenant("quiet", 12, 0.1)
    workload = Graph((), (quiet, Tenant("noisy", 80, 0.1, deadline)), 1.0, 20, kind)
    assert Chain(workload, 0, **TRUSTING).success(quiet, 5) >= 0.99


@pytest.mark.parametrize("limit", [{"shed": Shed()}, {"bulkhead": Bulkhead(4)}], ids=["shed", "bulkhead"])
def test_a_quiet_tenant_is_not_overcharged_when_calls_of_one_length_run_in_step(limit):
    quiet = Tenant("quiet", 39, 0.04)
    workload = Graph((), (quiet, Tenant("noisy", 194, 0.04)), 1.5, 14.5, "aio")
    assert statistics.fmean(Chain(workload, seed, limit).success(quiet, 4.5) for seed in range(4)) >= 0.99


def is_fair(chain):
    quiet, *noisy = chain.graph.tenants
    shares = [chain.used(tenant) for tenant in noisy]
    even = max(abs(share / statistics.fmean(shares) - 1) for share in shares) <= 0.15
    return chain.success(quiet, 3 * chain.graph.deadline) >= 0.99 and even and chain.used() >= 0.9


@on_each_kind
@pytest.mark.parametrize("stages", [(), (1,)], ids=["direct", "behind a gateway"])
@pytest.mark.parametrize("limit", [{"shed": Shed()}, {"bulkhead": Bulkhead(4)}], ids=["shed", "bulkhead"])
def test_tenants_share_by_time_whatever_their_calls_cost(kind, stages, limit):
    noisy = [Tenant(f"noisy {seconds}", 3 / seconds, seconds) for seconds in (0.02, 0.04, 0.16)]
    workload = Graph(stages, (Tenant("quiet", 20, 0.04), *noisy), 1.5, 20, kind)
    assert sum(is_fair(Chain(workload, seed, limit)) for seed in range(4)) >= 3


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_tenants_share_in_random_crowds():
    fair = [is_fair(Chain(chain_workloads.tenants(seed), seed, **TRUSTING)) for seed in range(200, 230)]
    print(f"{fair.count(False)} of {len(fair)} miss a target")
    assert fair.count(False) <= 0.2 * len(fair)


@on_each_kind
def test_a_tenant_that_is_alone_gets_the_whole_server(kind):
    assert Chain(Graph((), (Tenant("alone", 200, 0.04),), 1.5, 12, kind), 0, **TRUSTING).used() >= 0.95


def test_a_swarm_of_tenants_is_served_like_one():
    swarm = tuple(Tenant(str(number), 0.1, 0.04) for number in range(3000))
    assert Chain(Graph((), swarm, 0.5, 8), 0, **TRUSTING).used() >= 0.9
