"""The default breaker through real servers. Its rule is tested in tests/policies and tests/simulator."""

import grpc
import pybreaker
import pytest

from interceptors import Breaker, Bulkhead, ClientGuard, ClientPolicy, Throttle, refusal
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


def test_a_probe_that_stays_open_after_quick_failures_closes_it(rig):
    client, server, clock = opened(rig, "UU")
    server.handler = rig.holding()[0]
    clock.advance(0.2)
    probe = client.start()
    server.visited(1)
    assert is_refused(client.call())
    clock.advance(1.9)  # far longer than a failure takes on a busy machine, and no pause in the calls
    for _ in range(15):
        client.start()
    server.visited(16)
    assert client.state()["breaker"] == "closed" and not probe.done()


@pytest.mark.parametrize("shape", SHAPES)
def test_one_tenants_internal_errors_cost_another_nothing(rig, shape):
    server = rig.server(failing(Code.INTERNAL))
    client = rig.client(server, clock=ManualClock())
    assert {client.call(shape).code for _ in range(40)} == {Code.INTERNAL}
    server.handler = lambda visit: b"ok"
    assert client.call(shape).code is Code.OK


def test_once_one_call_has_succeeded_among_many_failures_none_is_refused(rig):
    client, server, clock = opened(rig, "UU")
    server.handler = lambda visit: b"ok" if visit.number % 40 == 1 else failing(Code.UNAVAILABLE)(visit)
    clock.advance(0.2)
    assert [client.call().code for _ in range(121)].count(Code.OK) == 4


@pytest.mark.parametrize(
    "breaker",
    [Breaker(), Breaker(open_for=5), Breaker(consecutive_failures=5)],
    ids=["default", "wait", "run"],
)
def test_short_deadlines_cost_a_caller_with_more_time_nothing(rig, breaker):
    server = rig.server(rig.holding()[0], workers=64)
    client = rig.client(server, {"*": ClientPolicy(breaker=breaker)}, clock=ManualClock())
    eventually(lambda: is_refused(client.call(timeout=0.03)))
    server.handler, release = rig.holding()
    page = [client.start(timeout=WAIT) for _ in range(5)]
    release.set()
    assert [call.result().code for call in page] == [Code.OK] * 5


def test_refusals_for_short_deadlines_throttle_no_call_with_more_time(rig):
    refusing = failing(Code.DEADLINE_EXCEEDED, trailers=(("x-refused", f"cannot_finish {path('UU')}"),))
    server, policy = (
        rig.server(refusing, guard=None),
        ClientPolicy(throttle=Throttle(2, min_calls=0), retry=None),
    )
    client = rig.client(server, {"*": policy}, clock=ManualClock())
    reasons = [refusal(client.call(timeout=5).error).reason for _ in range(200)]
    server.handler = lambda visit: b"ok"
    assert "throttled" in reasons and {client.call(timeout=30).code for _ in range(10)} == {Code.OK}


def test_answers_that_are_too_large_throttle_nothing(rig):
    policies = {"*": ClientPolicy(throttle=Throttle(2, min_calls=0))}
    server, options = rig.server(lambda visit: bytes(1000)), [("grpc.max_receive_message_length", 100)]
    client = rig.client(server, policies, options=options, clock=ManualClock())
    outcomes = [client.call() for _ in range(20)]
    assert {(each.code, refusal(each.error)) for each in outcomes} == {(Code.RESOURCE_EXHAUSTED, None)}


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
