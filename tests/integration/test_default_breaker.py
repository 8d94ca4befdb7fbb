"""The default breaker through real servers. Its rule is tested in tests/policies and tests/simulator."""

import grpc
import pybreaker
import pytest

from interceptors import Breaker, Bulkhead, ClientGuard, ClientPolicy, refusal
from interceptors._policies.breaker import STAYS_OPEN
from interceptors.testing import ManualClock
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code, failing, path


def opened(rig, shape, policies=None):
    """A client whose breaker an outage has opened."""
    clock, server = ManualClock(), rig.server(failing(Code.UNAVAILABLE), workers=32)
    client = rig.client(server, policies, clock=clock)
    eventually(lambda: refusal(client.call(shape).error))
    server.visits.clear()
    return client, server, clock


def is_refused(outcome):
    return getattr(refusal(outcome.error), "reason", None) == "breaker_open"


@pytest.mark.parametrize("shape", SHAPES)
def test_calls_that_fail_together_cost_no_later_call(rig, shape):
    release = rig.event()

    def handler(visit):
        if visit.number > 25:
            return b"ok"
        release.wait(WAIT)
        raise Abort(Code.UNAVAILABLE)

    server = rig.server(handler, workers=32)
    client = rig.client(server)
    calls = [client.start(shape) for _ in range(25)]
    server.visited(25)
    release.set()
    assert {call.result().code for call in calls} == {Code.UNAVAILABLE}
    assert client.call(shape).code is Code.OK


def test_silence_leaves_a_unary_breaker_open_and_the_oldest_probes_answer_closes_it(rig):
    client, server, clock = opened(rig, "UU")
    slow, release = rig.holding()
    never = rig.holding()[0]
    server.handler = lambda visit: (slow if visit.number == 1 else never)(visit)
    clock.advance(0.2)
    probe = client.start()
    server.visited(1)
    clock.advance(60)
    assert not is_refused(client.call(timeout=0.05))
    clock.advance(0.25)  # past the calls that all go after a pause
    eventually(lambda: is_refused(client.call(timeout=0.05)))
    release.set()
    assert probe.result().code is Code.OK and client.state()["breaker"] == "closed"


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_a_quiet_stream_that_stays_open_lets_the_others_through(rig, shape):
    client, server, clock = opened(rig, shape)
    server.handler = rig.holding()[0]
    clock.advance(0.2)
    client.start(shape)
    server.visited(1)
    assert is_refused(client.call(shape))
    clock.advance(STAYS_OPEN)
    for _ in range(15):
        client.start(shape)
    server.visited(16)
    assert client.state(shape)["breaker"] == "closed"


def test_a_stream_that_waits_for_a_slot_has_not_stayed_open(rig):
    clock, server = ManualClock(), rig.server(rig.holding()[0])
    client = rig.client(
        server, {"rig.Service": ClientPolicy(bulkhead=Bulkhead(1, max_wait=WAIT))}, clock=clock
    )
    client.start("UU")
    server.visited(1)
    client.guard.breaker(path("US")).half_open()
    client.start("US")
    eventually(lambda: client.guard.snapshot()["compartments"]["rig.Service"]["waiting"])
    clock.advance(2 * STAYS_OPEN)
    assert is_refused(client.call("US"))


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_a_streams_headers_close_it(rig, shape):
    clock, hold = ManualClock(), rig.holding()[0]
    server = rig.server(failing(Code.UNAVAILABLE), kind="sync")
    client = rig.client(server, clock=clock)
    eventually(lambda: refusal(client.call(shape).error))
    server.handler = lambda visit: visit.context.send_initial_metadata(()) or hold(visit)
    clock.advance(0.2)
    stream = client.start(shape)
    eventually(lambda: client.state(shape)["breaker"] == "closed")
    assert not stream.done()


@pytest.mark.parametrize("breaker", [Breaker(), Breaker(failure_rate=0.5)], ids=repr)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_that_waits_for_ready_waits_for_the_breaker(rig, shape, breaker):
    client, server, clock = opened(rig, shape, {"*": ClientPolicy(breaker=breaker)})
    server.handler = lambda visit: b"ok"
    patient = [client.start(shape, timeout=30, wait_for_ready=True) for _ in range(2)]
    assert client.call(shape, timeout=0.05, wait_for_ready=True).code is Code.DEADLINE_EXCEEDED
    assert not server.visits and not any(call.done() for call in patient)
    clock.advance(5)
    assert [call.result().code for call in patient] == [Code.OK] * 2


def test_a_function_called_through_the_breaker_blocks_no_call(rig):
    inside, release, client = rig.event(), rig.event(), rig.client(rig.server())
    breaker = client.guard.breaker(path("UU"))
    slow = rig.threads.submit(breaker.call, lambda: inside.set() or release.wait(3 * WAIT))
    assert inside.wait(WAIT) and client.start().result().code is Code.OK and not slow.done()
    release.set()
    assert slow.result(WAIT) is True


def test_a_function_called_through_the_breaker_meets_pybreakers_rules():
    breaker = ClientGuard({"*": ClientPolicy(breaker=Breaker(consecutive_failures=2))}).breaker(path("UU"))
    for error in (grpc.RpcError, pybreaker.CircuitBreakerError):
        with pytest.raises(error), breaker.calling():
            raise grpc.RpcError
    with pytest.raises(pybreaker.CircuitBreakerError, match="still open"):
        breaker.call(pytest.fail)
