"""Hedges through real servers, on every way to guard a channel."""

import threading
import time

import grpc
import pytest

from interceptors import Bulkhead, ClientPolicy, Fallback, Hedge, PolicyError, Retry, RetryBudget, _wire
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code, Rig, failing

READ = "rig.Reads/UU"
SOON = Hedge(max_extra=1, delay=0.01)
HEDGED = {"*": ClientPolicy(hedge=SOON)}
SAFE = Retry(codes=["UNAVAILABLE"])


def is_hedge(visit):
    return _wire.ATTEMPT in visit.metadata


def first_hangs(visit):
    return b"hedge" if is_hedge(visit) else visit.ended.wait(WAIT) and b"first"


def overlapping(first, hedge, *, hedge_ends_first, pushback=None):
    """Ends the two attempts of one call in this order, with these codes."""
    visits, both = {}, threading.Barrier(2)

    def handler(visit):
        if visit.number > 2:
            return b"third"
        visits[is_hedge(visit)] = visit
        both.wait(WAIT)
        if is_hedge(visit) != hedge_ends_first:
            visits[hedge_ends_first].ended.wait(WAIT)
        elif pushback is not None:
            raise Abort(Code.UNAVAILABLE, trailers=((_wire.PUSHBACK, pushback),))
        if (code := hedge if is_hedge(visit) else first) is not Code.OK:
            raise Abort(code)
        return b"ok"

    return handler


def hedges(client, method=READ):
    return client.state(method).get("hedges")


@pytest.mark.parametrize("style", ["call", "start"])
@pytest.mark.parametrize("kind", ["sync", "aio", "aio_interceptors", "interceptor"])
def test_a_hedge_wins_and_the_first_attempt_is_cancelled(kind, style):
    with Rig(kind, "sync") as rig:
        server = rig.server(first_hangs)
        client = rig.client(server, {"*": ClientPolicy(hedge=SOON, bulkhead=Bulkhead(2))})
        if (kind, style) == ("interceptor", "call"):  # the interceptor itself is blocked
            assert client.call(READ, timeout=0.1).code is Code.DEADLINE_EXCEEDED and hedges(client) == {}
            return
        outcome = client.call(READ) if style == "call" else client.start(READ).result()
        assert (outcome.code, outcome.messages) == (Code.OK, [b"hedge"])
        server.visited(2)
        assert all(visit.ended.wait(WAIT) for visit in server.visits)
        assert {visit.metadata.get(_wire.PRIORITY) for visit in server.visits} == {None, "low"}
        assert hedges(client) == {"won": 1}
        assert client.guard.snapshot()["compartments"]["rig.Reads"]["in_use"] == 0


def test_a_hedge_goes_to_another_replica(fleet):
    servers = fleet.servers(2, first_hangs)
    client = fleet.client(servers, HEDGED)
    assert client.call(READ).messages == [b"hedge"]
    assert set(client.replicas("attempts").values()) == {1}
    assert set(client.replicas("in_flight").values()) == set(client.replicas("failures").values()) == {0}


@pytest.mark.parametrize("hedge_ends_first", [True, False])
@pytest.mark.parametrize(
    ("first", "hedge", "expected"),
    [
        (Code.OK, Code.INTERNAL, Code.OK),
        (Code.UNAVAILABLE, Code.OK, Code.OK),
        (Code.NOT_FOUND, Code.UNAVAILABLE, Code.NOT_FOUND),
        (Code.UNAVAILABLE, Code.NOT_FOUND, Code.NOT_FOUND),
        (Code.NOT_FOUND, Code.INTERNAL, Code.NOT_FOUND),
    ],
)
def test_an_error_waits_for_the_other_attempt_and_an_outage_hides_no_answer(
    rig, first, hedge, expected, hedge_ends_first
):
    server = rig.server(overlapping(first, hedge, hedge_ends_first=hedge_ends_first), kind="sync")
    assert rig.client(server, HEDGED).call(READ).code is expected
    assert len(server.visits) == 2


@pytest.mark.parametrize(
    ("key", "retry", "method", "hedged"),
    [
        ("*", None, READ, True),
        ("rig.Reads", Retry(), READ, True),
        ("*", SAFE, "UU", False),
        ("rig.Service", SAFE, "UU", False),
        ("rig.Service/UU", Retry(), "UU", False),
        ("rig.Service/UU", None, "UU", False),
        ("rig.Service/UU", Retry(1, ["UNAVAILABLE"]), "UU", False),
        ("rig.Service/UU", SAFE, "UU", True),
        ("*", Retry(), "rig.Reads/US", False),
        ("*", Retry(), "rig.Reads/SU", False),
    ],
)
def test_only_what_is_safe_to_run_twice_at_once_is_hedged(rig, key, retry, method, hedged):
    client = rig.client(rig.server(first_hangs), {key: ClientPolicy(hedge=SOON, retry=retry)})
    client.call(method, timeout=WAIT if hedged else 0.05)
    assert bool(hedges(client, method)) is hedged


def test_no_hedge_is_sent_without_history_and_then_one_is(rig):
    server = rig.server(first_hangs)
    client = rig.client(server, {"*": ClientPolicy(hedge=Hedge(), breaker=None)})
    assert client.call(READ, timeout=0.05).code is Code.DEADLINE_EXCEEDED and hedges(client) == {}
    server.handler = lambda visit: b"ok"
    eventually(lambda: client.call(READ) and client.state(READ)["hedge_delay"])
    server.handler = first_hangs
    assert client.call(READ).messages == [b"hedge"]


@pytest.mark.parametrize(
    "policy",
    [
        ClientPolicy(hedge=Hedge(0.001, delay=0)),
        ClientPolicy(hedge=SOON, retry=Retry(budget=RetryBudget(0, 0, burst=2))),
    ],
)
def test_hedges_stop_at_their_own_budget_and_at_half_of_the_retry_budget(rig, policy):
    client = rig.client(rig.server(first_hangs), {"*": policy})
    assert client.call(READ).messages == [b"hedge"]
    pending = client.start(READ)
    eventually(lambda: hedges(client) == {"won": 1, "budget": 1})
    pending.cancel()


def test_hedges_stop_when_the_backend_refuses(rig, monkeypatch):
    monkeypatch.setattr("interceptors._policies.hedge._PAUSE", WAIT)
    server = rig.server(failing(Code.RESOURCE_EXHAUSTED))
    client = rig.client(server, HEDGED)
    client.call(READ)
    server.handler = first_hangs
    client.start(READ)
    eventually(lambda: "overload" in hedges(client))


def test_a_hedge_does_not_queue_for_a_slot(rig):
    server = rig.server(first_hangs)
    client = rig.client(server, {"*": ClientPolicy(hedge=SOON, bulkhead=Bulkhead(1, max_wait=WAIT))})
    pending = client.start(READ, timeout=0.1)
    assert pending.result().code is Code.DEADLINE_EXCEEDED
    assert hedges(client) == {} and client.state(READ)["refusals"] == {}


def test_cancelling_a_call_cancels_both_attempts(rig):
    server = rig.server(lambda visit: visit.ended.wait(WAIT) and b"")
    pending = rig.client(server, HEDGED).start(READ)
    server.visited(2)
    pending.cancel()
    assert pending.result().code is Code.CANCELLED
    assert all(visit.ended.wait(WAIT) for visit in server.visits)


def test_closing_the_channel_ends_a_hedged_call(rig):
    server = rig.server(lambda visit: visit.ended.wait(WAIT) and b"")
    client = rig.client(server, HEDGED)
    outcome = rig.threads.submit(client.call, READ)
    server.visited(2)
    client.close()
    assert outcome.result(WAIT).code is Code.CANCELLED


def test_a_hedged_call_is_still_retried_and_falls_back(rig):
    server = rig.server(failing(Code.UNAVAILABLE))
    policy = ClientPolicy(
        hedge=Hedge(delay=WAIT), retry=Retry(initial_backoff=0), fallback=Fallback(lambda *_: b"stale")
    )
    assert rig.client(server, {"*": policy}).call(READ).messages == [b"stale"]
    assert len(server.visits) == 3


def test_observing_counts_the_hedge_and_sends_none(rig):
    server = rig.server(first_hangs)
    client = rig.client(server, {"*": ClientPolicy(hedge=SOON, enforce=False)})
    client.call(READ, timeout=0.05)
    assert hedges(client) == {"observed": 1} and not any(map(is_hedge, server.visits))


def test_the_hedge_carries_the_request_as_it_was_when_the_call_was_made():
    with Rig("aio", "sync") as rig:
        server = rig.server(first_hangs)
        channel = rig.client(server, HEDGED).channel

        async def main():
            request = bytearray(b"then")
            call = channel.unary_unary(f"/{READ}", request_serializer=bytes)(request)
            request[:] = b"now"
            return await call

        assert rig.run(main()) == b"hedge"
        assert next(filter(is_hedge, server.visits)).requests == [b"then"]


def test_a_blocking_call_from_a_done_callback_does_not_wait_for_its_own_thread():
    with Rig("sync", "sync") as rig:
        hold, release = rig.holding()
        stub, answers = rig.client(rig.server(hold), HEDGED).stub(READ), []
        future = stub.future(b"")
        future.add_done_callback(lambda _: answers.append(stub(b"")))
        release.set()
        assert eventually(lambda: answers) == [b"ok"]


def test_a_blocking_hedged_call_raises_an_error_with_a_status():
    with Rig("sync", "sync") as rig, pytest.raises(grpc.RpcError) as caught:
        rig.client(rig.server(failing(Code.NOT_FOUND)), HEDGED).stub(READ)(b"")
    assert caught.value.code() is Code.NOT_FOUND


@pytest.mark.parametrize("settings", [{"max_extra": 0}, {"max_extra": 5}, {"delay": -1}, {"delay": "soon"}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(PolicyError, match=f"Hedge.{next(iter(settings))} must be"):
        Hedge(**settings)


@pytest.mark.parametrize("hedge_ends_first", [True, False])
def test_the_pushback_of_either_attempt_holds_when_the_other_fails(rig, hedge_ends_first):
    def call(pushback):
        down = Code.UNAVAILABLE
        server = rig.server(overlapping(down, down, hedge_ends_first=hedge_ends_first, pushback=pushback))
        began = time.monotonic()
        outcome = rig.client(server, HEDGED).call(READ, timeout=WAIT)
        return outcome.code, len(server.visits), time.monotonic() - began

    assert call("-1")[:2] == (Code.UNAVAILABLE, 2)
    code, attempts, took = call("400")
    assert (code, attempts) == (Code.OK, 3) and took >= 0.4
