import threading

import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientPolicy,
    RateLimit,
    Refusal,
    Retry,
    ServerPolicy,
    Shed,
    Throttle,
    priority,
    refusal,
)
from interceptors.testing import ManualClock
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code, failing

NO_RETRY = {"*": ClientPolicy(retry=None)}


def bulkhead(*arguments, **named):
    return {"*": ServerPolicy(bulkhead=Bulkhead(*arguments, **named))}


def test_a_retry_needs_a_safe_code_and_a_unary_request(rig, shape):
    def attempts(method, retry):
        server = rig.server(failing(Code.UNAVAILABLE, times=2))
        outcome = rig.client(server, {"*": ClientPolicy(retry=retry)}).call(method)
        assert outcome.code is (Code.OK if len(server.visits) == 3 else Code.UNAVAILABLE)
        return [visit.metadata.get("x-request-attempt") for visit in server.visits]

    retried = [None, "1", "2"] if shape[0] == "U" else [None]
    assert attempts(shape, Retry(5, initial_backoff=0)) == [None]
    assert attempts(f"rig.Reads/{shape}", Retry(initial_backoff=0)) == retried
    assert attempts(shape, Retry(codes=["unavailable"], initial_backoff=0)) == retried


def test_a_handler_cannot_claim_that_it_did_not_run(rig, shape):
    forged = (("x-refused", f"shed /rig.Service/{shape}"), ("mine", "1"))
    server = rig.server(failing(Code.RESOURCE_EXHAUSTED, trailers=forged))
    outcome = rig.client(server).call(shape)
    assert (outcome.code, refusal(outcome.error), len(server.visits)) == (Code.RESOURCE_EXHAUSTED, None, 1)
    assert outcome.trailers == {"mine": "1"}


def test_a_breaker_opens_refuses_and_closes(rig, shape):
    """A policy that ran twice for a call would open the breaker early."""
    clock, server = ManualClock(), rig.server(failing(Code.INTERNAL, times=2))
    client = rig.client(server, {"*": ClientPolicy(breaker=Breaker(consecutive_failures=2))}, clock=clock)
    assert [client.call(shape).code for _ in range(2)] == [Code.INTERNAL] * 2
    refused = client.call(shape)
    assert refused.code is Code.UNAVAILABLE and "breaker" in refused.details and len(server.visits) == 2
    assert refusal(refused.error) == Refusal("breaker_open", local=True, may_have_run=False)
    clock.advance(5)
    assert client.call(shape).code is Code.OK
    assert client.guard.breaker(f"rig.Service/{shape}").current_state == "closed"


def test_a_bulkhead_queues_refuses_and_isolates(rig, shape):
    hold, release = rig.holding()
    server = rig.server(
        lambda visit: b"ok" if "Other" in visit.method else hold(visit),
        {"rig.Service": ServerPolicy(bulkhead=Bulkhead(2, max_queue=1), trust_priority=True)},
        workers=3 if rig.server_kind == "plain" else 1,  # plain handlers of an aio server share its pool
    )
    client = rig.client(server, NO_RETRY)
    held = [client.start(shape) for _ in range(2)]
    server.reaches(2)
    with priority("high"):
        held.append(client.start(shape))
    server.reaches(2, waiting=1)
    refused = client.call(shape)
    assert refused.code is Code.RESOURCE_EXHAUSTED and "2 of 2 slots of rig.Service" in refused.details
    assert refusal(refused.error) == Refusal("bulkhead_full", local=False, may_have_run=False)
    assert client.call(f"rig.Other/{shape}").code is Code.OK
    release.set()
    assert [pending.result().code for pending in held] == [Code.OK] * 3
    server.reaches(0)


def test_the_lowest_priority_is_refused_first(rig, shape):
    hold, release = rig.holding()
    server = rig.server(hold, bulkhead(1, max_queue=1))
    client = rig.client(server, NO_RETRY)
    first = client.start(shape)
    server.reaches(1)
    with priority("low"):
        low = client.start(shape)
    server.reaches(1, waiting=1)
    with priority("critical"):
        critical = client.start(shape)
    assert refusal(low.result().error).reason == "bulkhead_full"
    release.set()
    assert first.result().code is critical.result().code is Code.OK


def test_a_wait_ends_at_max_wait(rig, shape):
    server = rig.server(rig.holding()[0], bulkhead(1, max_wait=0.01))
    client = rig.client(server, NO_RETRY)
    client.start(shape)
    server.visited(1)
    assert refusal(client.call(shape).error).reason == "bulkhead_full"
    server.reaches(1)


def test_shed_refuses_beyond_its_limit(rig, shape):
    hold, release = rig.holding()
    policy = ServerPolicy(shed=Shed(max_limit=1), bulkhead=Bulkhead(5, max_queue=0))
    server = rig.server(hold, {"*": policy})
    client = rig.client(server, NO_RETRY)
    first = client.start(shape)
    server.visited(1)
    assert client.call(shape).trailers["x-refused"] == f"shed /rig.Service/{shape}"
    release.set()
    assert first.result().code is Code.OK
    server.reaches(0)


@pytest.mark.parametrize("per", [None, "peer", "x-client-id"])
def test_a_rate_limit_says_how_long_to_wait(rig, shape, per):
    clock = ManualClock()
    server = rig.server(policies={"*": ServerPolicy(rate_limit=RateLimit(0.5, 2, per=per))}, clock=clock)
    client = rig.client(server, NO_RETRY)
    outcomes = [client.call(shape, metadata=[("x-client-id", "a")]) for _ in range(3)]
    assert [outcome.code for outcome in outcomes] == [Code.OK, Code.OK, Code.RESOURCE_EXHAUSTED]
    assert outcomes[2].trailers["grpc-retry-pushback-ms"] == "2000"
    # Another connection, from the same address.
    other = rig.client(server, NO_RETRY, options=[("grpc.use_local_subchannel_pool", 1)])
    assert (other.call(shape, metadata=[("x-client-id", "b")]).code is Code.OK) == (per == "x-client-id")
    clock.advance(2)
    assert client.call(shape, metadata=[("x-client-id", "a")]).code is Code.OK


def test_a_client_bulkhead_caps_calls_in_flight(rig, shape):
    hold, release = rig.holding()
    server = rig.server(hold)
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(1, max_queue=1))})

    def state():
        return client.guard.snapshot()["compartments"]["rig.Service"]

    held = [client.start(shape)]
    server.visited(1)
    with priority("high"):
        held.append(client.start(shape))
    eventually(lambda: state()["waiting"] == 1)
    assert refusal(client.call(shape).error) == Refusal("bulkhead_full", local=True, may_have_run=False)
    release.set()
    assert [pending.result().code for pending in held] == [Code.OK] * 2
    assert (server.most_inside, state()["in_use"]) == (1, 0)


def test_a_client_rate_limit_waits_only_for_a_token_that_comes_in_time(rig, shape):
    clock, server = ManualClock(), rig.server()
    client = rig.client(server, {"*": ClientPolicy(rate_limit=RateLimit(0.001, 1))}, clock=clock)
    assert client.call(shape).code is Code.OK
    refused = client.call(shape, timeout=500)
    assert refusal(refused.error) == Refusal("rate_limited", local=True, may_have_run=False)
    clock.advance(999.99)  # the refused call took no token, so the next is 10 ms away
    assert client.call(shape, timeout=500).code is Code.OK
    waiting = client.start(shape)  # returns although its token is 1,000 s away
    waiting.cancel()
    assert waiting.result().code is Code.CANCELLED and len(server.visits) == 2


def test_a_throttle_holds_back_what_would_be_refused(rig, shape):
    server = rig.server(failing(Code.RESOURCE_EXHAUSTED))
    client = rig.client(
        server, {"*": ClientPolicy(throttle=Throttle(ratio=2, min_calls=0))}, clock=ManualClock()
    )
    outcomes = [client.call(shape) for _ in range(60)]
    assert {outcome.code for outcome in outcomes} == {Code.RESOURCE_EXHAUSTED}
    assert client.state(shape)["refusals"] == {"throttled": 60 - len(server.visits)}
    assert len(server.visits) < 30


def test_calls_through_one_breaker_run_together(rig, shape):
    barrier = threading.Barrier(8)
    client = rig.client(rig.server(lambda visit: b"%d" % barrier.wait(WAIT)))
    outcomes = rig.threads.map(lambda _: client.call(shape), range(8))
    assert sorted(outcome.unwrap() for outcome in outcomes) == [b"%d" % n for n in range(8)]


def test_every_slot_comes_back(rig, shape):
    hold, release = rig.holding()

    def handler(visit):
        if visit.requests == [b"abort"]:
            raise Abort(Code.NOT_FOUND)
        return hold(visit)

    def silent():
        release.wait(WAIT)
        yield b"late"

    server = rig.server(handler, bulkhead(2, max_queue=6))
    client = rig.client(server, {"*": ClientPolicy(retry=None, breaker=None)})
    for wave in range(1, 4):
        release.clear()
        mute = silent if shape[0] == "S" and not rig.client_kind.startswith("aio") else lambda: b"hello"
        calls = [client.start(shape, body) for body in (b"a", mute(), b"garbage", b"abort", mute())]
        calls += [client.start(shape, body) for body in (b"b", b"garbage", b"c", b"d", b"e")]
        for pending in calls[1:5:3] + calls[-wave:]:
            pending.cancel()
        release.set()
        assert all(pending.result().code is not None for pending in calls)
        server.reaches(0)
    assert 1 <= server.most_inside <= 2
    release.clear()
    before, both = len(server.visits), [client.start(shape) for _ in range(2)]
    server.visited(before + 2)
    release.set()
    assert [pending.result().code for pending in both] == [Code.OK] * 2
