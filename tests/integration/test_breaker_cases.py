import grpc
import pybreaker
import pytest

from interceptors import Breaker, ClientGuard, ClientPolicy, PolicyError, refusal
from interceptors.testing import ManualClock
from tests.support.components import eventually, free_port
from tests.support.rig import WAIT, Code, failing

METHOD = "rig.Service/UU"
SHED_BELOW = (("x-refused-downstream", "shed"),)


def tripping(**settings):
    return {"*": ClientPolicy(breaker=Breaker(**{"consecutive_failures": 2, **settings}))}


def test_one_probe_is_sent_and_an_old_result_changes_nothing(rig):
    clock, (old, release_old), (probe, release_probe) = ManualClock(), rig.holding(), rig.holding()
    server = rig.server(lambda visit: old(visit) if visit.number == 1 else probe(visit))
    client = rig.client(server, clock=clock)
    from_before = client.start()
    server.visited(1)
    breaker = client.guard.breaker(METHOD)
    breaker.open()
    clock.advance(5)
    calls = list(rig.threads.map(lambda _: client.start(), range(20)))
    eventually(lambda: sum(pending.done() for pending in calls) == 19)
    release_old.set()
    assert from_before.result().code is Code.OK and breaker.current_state == "half-open"
    release_probe.set()
    assert [pending.result().code for pending in calls].count(Code.OK) == 1
    assert (len(server.visits), breaker.current_state) == (2, "closed")


def test_a_cancelled_probe_settles_nothing(rig):
    clock, server = ManualClock(), rig.server(rig.holding()[0])
    client = rig.client(server, clock=clock)
    breaker = client.guard.breaker(METHOD)
    breaker.open()
    clock.advance(5)
    probe = client.start()
    server.visited(1)
    probe.cancel()
    assert probe.result().code is Code.CANCELLED and breaker.current_state == "half-open"
    server.handler = lambda visit: b"ok"
    assert client.call().code is Code.OK and breaker.current_state == "closed"


def test_a_streams_first_message_settles_its_probe(rig):
    clock, release = ManualClock(), rig.event()

    def handler(visit):
        yield b"first"
        release.wait(WAIT)

    client = rig.client(rig.server(handler), clock=clock)
    breaker = client.guard.breaker("rig.Service/US")
    breaker.open()
    clock.advance(5)
    stream = client.start("US")
    eventually(lambda: stream.messages)
    assert breaker.current_state == "closed" and not stream.done()


@pytest.mark.parametrize(
    ("code", "state"),
    [(Code.NOT_FOUND, "closed"), (Code.UNKNOWN, "closed"), (Code.DATA_LOSS, "open"), (Code.INTERNAL, "open")],
)
def test_which_codes_make_a_run_of_failures(rig, code, state):
    client = rig.client(rig.server(failing(code)), tripping())
    assert [client.call().code for _ in range(2)] == [code] * 2
    assert client.state()["breaker"] == state


def test_slow_calls_are_failures_but_still_answered(rig):
    client = rig.client(rig.server(), tripping(slow_call=1e-9))
    assert [client.call().code for _ in range(3)] == [Code.OK, Code.OK, Code.UNAVAILABLE]


def test_a_call_given_too_little_time_is_no_failure(rig):
    server = rig.server()
    client = rig.client(server, tripping())
    for _ in range(10):
        client.call()
    server.handler = rig.holding()[0]
    assert {client.call(timeout=0.00005).code for _ in range(10)} == {Code.DEADLINE_EXCEEDED}
    assert client.state()["breaker"] == "closed"


def test_timeouts_are_no_failures_while_the_server_sheds_load(rig):
    clock, server = ManualClock(), rig.server(failing(Code.UNKNOWN, trailers=SHED_BELOW), guard=None)
    client = rig.client(server, tripping(), clock=clock)
    client.call()
    server.handler = failing(Code.DEADLINE_EXCEEDED)
    for state in ("closed", "open"):
        client.call(), client.call()
        assert client.state()["breaker"] == state
        clock.advance(1)


def test_listeners_hear_of_changes_and_cannot_fail_a_call(rig, caplog):
    changes = []

    class Listener(pybreaker.CircuitBreakerListener):
        def state_change(self, cb, old_state, new_state):
            changes.append((old_state.name, new_state.name))
            raise RuntimeError("broken")

        def before_call(self, *arguments):
            raise RuntimeError("broken")

        success = failure = before_call

    clock = ManualClock()
    client = rig.client(rig.server(failing(Code.INTERNAL, times=2)), tripping(), clock=clock)
    client.guard.breaker(METHOD).add_listener(Listener())
    assert [client.call().code for _ in range(3)] == [Code.INTERNAL, Code.INTERNAL, Code.UNAVAILABLE]
    clock.advance(5)
    assert client.call().code is Code.OK
    assert changes == [("closed", "open"), ("open", "half-open"), ("half-open", "closed")]
    assert "listener's state_change failed" in caplog.text


def test_a_backend_that_is_not_there_opens_the_breaker():
    with ClientGuard().intercept(grpc.insecure_channel(f"127.0.0.1:{free_port()}")) as channel:
        errors = [channel.unary_unary(f"/{METHOD}").future(b"").exception() for _ in range(11)]
    assert {error.code() for error in errors} == {Code.UNAVAILABLE}
    assert [refusal(error) and refusal(error).reason for error in errors] == [None] * 10 + ["breaker_open"]


def test_asking_for_a_breaker_that_is_not_there_says_so():
    with pytest.raises(PolicyError, match="Service/Method"):
        ClientGuard().breaker("rig.Service")
    with pytest.raises(PolicyError, match="has a breaker"):
        ClientGuard({"*": ClientPolicy(breaker=None)}).breaker(METHOD)
