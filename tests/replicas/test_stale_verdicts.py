"""What a client has learnt of a replica must not outlive its cause: an old process, or a copied mark."""

import pytest

from interceptors import ClientPolicy
from interceptors._policies.replicas import members
from tests.replicas.test_spread_calls import MARK, marking, until
from tests.replicas.test_spread_channel import native_server
from tests.support.components import eventually, free_port
from tests.support.rig import SHAPES, WAIT, Abort, Code, failing

ONCE = {"*": ClientPolicy(retry=None, breaker=None)}


def test_a_shunned_replica_that_restarts_is_in_service_with_no_probe(fleet, monkeypatch):
    monkeypatch.setattr("interceptors._policies.replicas.load._PENALTY_FADES", 0.02)
    monkeypatch.setattr("interceptors._policies.replicas.ejection._FIRST_PROBE", 10)
    (other,), address = fleet.servers(1), f"127.0.0.1:{free_port()}"
    old, _ = native_server(
        fleet.rig, address, handler=lambda _, context: context.abort(Code.INTERNAL, "sick")
    )
    client = fleet.open([other.target, address], ONCE).connected(2)
    until(client, lambda: client.replicas()[address] == "shunned")
    old.stop(0).wait()
    native_server(fleet.rig, address)
    eventually(lambda: client.connectivity() and client.replicas()[address] == "warming")


@pytest.mark.parametrize("shape", ["US", "SS"])
def test_streams_that_are_cut_together_count_as_one_failure(fleet, shape):
    cut = fleet.rig.event()

    def watch(visit):
        yield b"first"
        cut.wait(WAIT)
        if visit in sick.visits:
            raise Abort(Code.UNAVAILABLE)

    sick, well = fleet.servers(2, watch)
    client = fleet.client([sick, well], ONCE)
    calls = [client.start(shape) for _ in range(20)]
    eventually(lambda: all(call.messages for call in calls))
    cut.set()
    assert [call.result().code for call in calls].count(Code.UNAVAILABLE) == len(sick.visits) > 3
    assert client.replicas()[sick.target] == "ready"


@pytest.mark.parametrize("then", [lambda _: b"ok", failing(Code.NOT_FOUND)], ids=["ok", "not_found"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_drain_mark_that_a_probe_does_not_repeat_is_dropped(fleet, monkeypatch, shape, then):
    monkeypatch.setattr(members, "_MARK_CHECKED", 0.1)
    other, gateway = fleet.rig.server(), fleet.rig.server(failing(Code.NOT_FOUND, trailers=MARK), guard=None)
    client = fleet.client([other, gateway])
    until(client, lambda: client.replicas()[gateway.target] == "draining", shape)
    gateway.handler = then
    until(client, lambda: client.replicas()[gateway.target] == "ready", shape)


def test_one_that_is_repeated_stands(fleet, monkeypatch):
    monkeypatch.setattr(members, "_MARK_CHECKED", 0.01)
    other, leaving = fleet.rig.server(), fleet.rig.server(marking, guard=None)
    client = fleet.client([other, leaving])
    until(client, lambda: len(leaving.visits) > 2)
    assert client.replicas()[leaving.target] == "draining"


def test_one_that_no_call_checks_lapses(fleet, monkeypatch):
    monkeypatch.setattr(members, "_MARK_LAPSES", 0.2)
    gateway = fleet.rig.server(marking, guard=None)
    client = fleet.client([gateway])
    client.call()
    eventually(lambda: client.connectivity() and client.replicas() == {gateway.target: "ready"})
