"""Replicas and hedges in spans and metrics."""

import pytest

from interceptors import ClientGuard
from tests.replicas.test_hedging import HEDGED, READ, first_hangs
from tests.replicas.test_spread_calls import QUICK, marking, until
from tests.support.components import eventually, free_port
from tests.support.rig import Code, failing
from tests.telemetry.observed import Sdk, events


@pytest.fixture
def sdk():
    return Sdk()


def by_slot(sdk, gauge):
    points = sdk.points(f"guard.client.replica.{gauge}")
    assert all(set(point.attributes) == {"guard.replica.slot"} for point in points)
    return {point.attributes["guard.replica.slot"]: point.value for point in points}


def test_a_span_names_the_replica_of_each_attempt(fleet, sdk):
    servers = fleet.servers(3, failing(Code.UNAVAILABLE))
    fleet.client(servers, guard=ClientGuard(QUICK, **sdk.providers)).call(READ)
    span = sdk.span("CLIENT")
    used = [event["guard.replica"] for event in events(span, "guard.attempt")]
    assert sorted(used) == sorted(server.target for server in servers)
    assert span.attributes["guard.replica"] == used[-1]


def test_gauges_give_each_replicas_share_latency_and_state(fleet, sdk):
    staying, leaving = fleet.rig.server(), fleet.rig.server(marking, guard=None)
    addresses = [staying.target, leaving.target, f"127.0.0.1:{free_port()}"]
    client = fleet.open(addresses, guard=ClientGuard(**sdk.providers)).connected(2)
    until(client, lambda: staying.visits and leaving.visits)
    assert by_slot(sdk, "state") == {0: 0, 1: 3, 2: 4}
    assert sum(by_slot(sdk, "share").values()) == pytest.approx(1) and by_slot(sdk, "share")[2] == 0
    assert by_slot(sdk, "latency") == {
        0: client.replicas("latency")[staying.target],
        1: pytest.approx(1, abs=1),
    }


def test_series_stay_the_same_as_addresses_come_and_go(fleet, sdk, brisk):
    (server,) = fleet.servers(1)
    addresses = [server.target]
    client = fleet.open(lambda: addresses, guard=ClientGuard(**sdk.providers))
    client.call()
    for _ in range(5):
        addresses = [server.target, f"127.0.0.1:{free_port()}"]
        eventually(lambda now=addresses: list(client.replicas()) == now)
        assert set(by_slot(sdk, "state")) == {0, 1}


def test_a_hedge_is_counted_and_noted_on_the_span(fleet, sdk):
    servers = fleet.servers(2, first_hangs)
    fleet.client(servers, guard=ClientGuard(HEDGED, **sdk.providers)).call(READ)
    span, point = sdk.span("CLIENT"), sdk.point("guard.client.hedges")
    assert (span.attributes["guard.hedge"], span.attributes["guard.attempts"]) == ("won", 2)
    assert point.value == 1
    assert dict(point.attributes) == {"rpc.system.name": "grpc", "rpc.method": READ, "guard.outcome": "won"}
    assert not sdk.points("guard.client.retries")
