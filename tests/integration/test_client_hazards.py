"""What callers and listeners do to a guarded call while it waits, retries or is collected."""

import asyncio
import contextlib
import copy
import pickle
import threading
import time

import grpc
import pybreaker
import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Refusal,
    Retry,
    refusal,
)
from interceptors._policies.pacer import Pacer
from interceptors._policies.rate_limit import Buckets
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code, Rig, path

METHOD = "rig.Service/UU"


@pytest.fixture
def rig():
    with Rig() as made:
        yield made


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


class OnChange(pybreaker.CircuitBreakerListener):
    def __init__(self, act):
        self.act = act

    def state_change(self, cb, old_state, new_state):
        self.act(new_state.name)


def slots(guard):
    return guard.snapshot()["compartments"]["rig.Service"]


@pytest.mark.parametrize("kind", ["sync", "interceptor"])
@pytest.mark.parametrize("shape", ["UU", "US"])
def test_a_retry_sends_the_request_as_it_was_when_the_call_began(rig, kind, shape):
    changed = rig.event()

    def refuse_once(visit):
        if visit.number == 1 and changed.wait(WAIT):
            raise Abort(Code.RESOURCE_EXHAUSTED, trailers=(("x-refused", f"shed {path(shape)}"),))
        return visit.requests[0]

    channel = rig.client(rig.server(refuse_once, guard=None), kind=kind).channel
    request = bytearray(b"pay 1")
    if shape == "UU":
        call = channel.unary_unary(path(shape), request_serializer=bytes).future(request)
    else:
        call = channel.unary_stream(path(shape), request_serializer=bytes)(request)
    request[:] = b"pay 2"
    changed.set()
    assert (call.result() if shape == "UU" else next(call)) == b"pay 1"


def test_a_queued_future_sends_the_request_as_it_was_when_the_call_began(rig):
    handler, release = rig.holding()
    server = rig.server(handler)
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(max_concurrent=1))})
    stub = client.channel.unary_unary(path("UU"), request_serializer=bytes)
    request, calls = bytearray(b"0"), []
    for number in b"123":
        request[0] = number
        calls.append(stub.future(request))
    release.set()
    assert [call.result(WAIT) for call in calls] == [b"ok"] * 3
    assert sorted(visit.requests[0] for visit in server.visits) == [b"1", b"2", b"3"]


def test_a_request_that_cannot_be_copied_is_still_sent(rig):
    stub = rig.client(rig.server()).channel.unary_unary(path("UU"), request_serializer=lambda _: b"hello")
    assert stub.future(threading.Lock()).result(WAIT) == b"ok"


@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_a_call_cancelled_while_it_waits_for_a_token_passes_its_turn_on(rig, kind):
    policy = ClientPolicy(rate_limit=RateLimit(per_second=0.01, burst=1))
    client = rig.client(rig.server(), {"*": policy}, kind=kind, clock=(clock := Clock()))
    assert client.call().code is Code.OK
    for _ in range(3):
        waiting = client.start()
        rig.run(asyncio.sleep(0))
        waiting.cancel()
        assert waiting.result().code is Code.CANCELLED
    clock.now += 99.99
    assert client.call(timeout=WAIT).code is Code.OK
    assert refusal(client.call(timeout=WAIT).error).reason == "rate_limited"


def test_a_turn_that_is_passed_on_is_shared_with_no_other_call():
    clock = Clock()
    pacer = Pacer(Buckets(RateLimit(per_second=1, burst=1), clock), clock)
    turns = [pacer.book(60)[0] for _ in range(5)]
    pacer.vacate(turns[3])
    pacer.vacate(turns[1])
    assert pacer.book(0.5) == (None, 1.0)
    clock.now += 2
    assert [pacer.book(60) for _ in range(2)] == [(turns[3], 1.0), (turns[4] + 1, 3.0)]


def test_a_future_that_waits_while_its_channel_closes_is_cancelled(rig):
    handler, _ = rig.holding()
    server = rig.server(handler)
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(max_concurrent=1))})
    calls = [client.start(), client.start()]
    server.visited(1)
    client.close()
    assert [call.result().code for call in calls] == [Code.CANCELLED] * 2
    assert slots(client.guard)["in_use"] == 0


def test_a_stream_that_is_read_late_is_not_a_slow_call(rig):
    sent, end = rig.event(), rig.event()

    def prompt(visit):
        yield b"first"
        sent.set()
        end.wait(WAIT)

    policy = ClientPolicy(breaker=Breaker(slow_call=1.0, consecutive_failures=1))
    client = rig.client(rig.server(prompt), {"*": policy})
    call = client.stub("US")(b"hello")
    assert sent.wait(WAIT)
    time.sleep(1.05)  # the caller is busy with something else
    assert next(call) == b"first"
    end.set()
    assert list(call) == []
    assert client.state("US")["breaker"] == "closed"


def test_an_aio_stream_cancelled_inside_the_bulkheads_lock_does_not_deadlock(rig):
    """On grpcio 1.66 the collector cancels a dropped stream, and any allocation may start the collector."""
    end, done, dropped = rig.event(), rig.event(), []

    def endless(visit):
        yield b"first"
        end.wait(2 * WAIT)

    def clock():  # it is read under that lock
        if dropped:
            dropped.pop().cancel()
        return 0.0

    server = rig.server(endless)
    guard = ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(max_concurrent=2), breaker=None)}, clock=clock)

    async def drop_one_and_start_another():
        async with grpc.aio.insecure_channel(server.target, interceptors=guard.aio_interceptors()) as channel:
            watch = channel.unary_stream(path("US"))
            await (first := watch(b"hello")).read()
            dropped.append(first)
            if await watch(b"hello").read() == b"first" and slots(guard)["in_use"] == 1:
                done.set()

    thread = threading.Thread(target=asyncio.run, args=(drop_one_and_start_another(),), daemon=True)
    thread.start()
    assert done.wait(WAIT)
    thread.join(WAIT)
    eventually(lambda: slots(guard)["in_use"] == 0)


@pytest.mark.parametrize("kind", ["sync", "interceptor", "aio"])
def test_a_callers_own_mistake_does_not_open_the_breaker(rig, kind):
    def broken():
        yield b"hello"
        raise OSError("the file to upload is gone")

    policy = ClientPolicy(breaker=Breaker(min_calls=1))
    client = rig.client(rig.server(), {"*": policy}, kind=kind)
    with contextlib.suppress(ValueError, TypeError, grpc.aio.InternalError):  # it depends on the version
        assert client.call(metadata=[("x-user", "two\nlines")]).code is not Code.OK
    assert client.start("SU", broken()).result().code is not Code.OK
    assert [client.state(shape)["breaker"] for shape in ("UU", "SU")] == ["closed"] * 2


COPIES = [copy.copy, copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))]


@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_a_copy_of_a_local_refusal_is_still_local(rig, kind):
    error = rig.client(rig.server(), kind=kind).call(timeout=0).error
    for copied in COPIES:
        assert refusal(copied(copied(error))) == Refusal("expired", local=True, may_have_run=False)


def test_a_copy_of_an_aio_refusal_still_says_that_an_attempt_may_have_run(rig):
    def fail_then_refuse(visit):
        trailers = (("x-refused", f"shed /{METHOD}"),) if visit.number > 1 else ()
        raise Abort(Code.UNAVAILABLE, trailers=trailers)

    policy = ClientPolicy(retry=Retry(max_attempts=2, codes=["UNAVAILABLE"], initial_backoff=0))
    error = rig.client(rig.server(fail_then_refuse, guard=None), {"*": policy}, kind="aio").call().error
    for copied in COPIES:
        assert refusal(copied(error)) == Refusal("shed", local=False, may_have_run=True)


def test_a_listener_may_use_the_guard_while_its_policies_change():
    guard, seen = ClientGuard(), []
    update = threading.Thread(
        target=guard.update, args=({"*": ClientPolicy(breaker=Breaker(open_for=1))},), daemon=True
    )

    def act(state):
        update.start()
        update.join(WAIT / 4)  # it holds the guard's lock, and needs the breaker's
        seen.append(update.is_alive() or guard.breaker("rig.Service/US").current_state)

    guard.breaker(METHOD).add_listener(OnChange(act))
    guard.breaker(METHOD).open()
    assert seen == ["closed"]


def test_a_listener_may_close_the_breaker_that_has_just_opened(rig):
    client, states = rig.client(rig.server()), []
    breaker = client.guard.breaker(METHOD)
    breaker.add_listener(OnChange(lambda state: state == "open" and breaker.close()))
    breaker.add_listener(OnChange(states.append))
    breaker.open()
    assert states == ["open", "closed"]
    assert breaker.current_state == "closed"
    assert client.call().code is Code.OK


def test_a_breaker_that_is_opened_again_by_hand_probes_after_open_for(rig):
    client = rig.client(rig.server(), clock=(clock := Clock()))
    for _ in range(4):
        client.guard.breaker(METHOD).open()
    clock.now += 5  # the default `open_for`
    assert client.call().code is Code.OK
