import asyncio
import json
import queue
import random
import threading

import grpc
import pytest

from interceptors import (
    Bulkhead,
    ClientPolicy,
    RateLimit,
    Refusal,
    Retry,
    RetryBudget,
    ServerPolicy,
    refusal,
)
from interceptors.testing import ManualClock
from tests.support.components import eventually
from tests.support.rig import WAIT, Abort, Code, Rig, failing


@pytest.fixture(params=[("sync", "sync"), ("interceptor", "sync"), ("aio", "aio")], ids="-".join)
def rig(request):
    with Rig(*request.param) as rig:
        yield rig


def retrying(**settings):
    settings = {"codes": ["UNAVAILABLE"], "initial_backoff": 0, **settings}
    return {"*": ClientPolicy(retry=Retry(**settings), breaker=None)}


def test_no_sleep_past_the_deadline(rig):
    """The backoff is one that the test would not live through."""
    server = rig.server(failing(Code.UNAVAILABLE))
    client = rig.client(server, retrying(max_attempts=10, initial_backoff=1000, max_backoff=1000))
    outcome = client.call(timeout=700)
    assert (outcome.code, outcome.details, len(server.visits)) == (Code.UNAVAILABLE, "failure 1", 1)


def test_one_deadline_covers_all_attempts(rig):
    """The second wait would end after the deadline."""

    def handler(visit):
        wait = "50" if visit.number == 1 else "699990"
        raise Abort(Code.UNAVAILABLE, f"failure {visit.number}", (("grpc-retry-pushback-ms", wait),))

    server = rig.server(handler)
    outcome = rig.client(server, retrying(max_attempts=10)).call(timeout=700)
    assert (outcome.details, len(server.visits)) == ("failure 2", 2)
    assert server.visits[1].remaining <= 700 - 0.05


@pytest.mark.parametrize("pushback", ["-1", "soon", "3000"])
def test_a_pushback_can_stop_retries(rig, pushback):
    server = rig.server(failing(Code.UNAVAILABLE, trailers=(("grpc-retry-pushback-ms", pushback),)))
    assert rig.client(server, retrying()).call().code is Code.UNAVAILABLE
    assert len(server.visits) == 1


def test_a_stream_is_retried_only_before_its_first_message(rig):

    def handler(visit):
        if visit.number > 1:
            yield from (b"1", b"2")
        raise Abort(Code.UNAVAILABLE)

    server = rig.server(handler)
    outcome = rig.client(server, retrying(max_attempts=5)).call("US")
    assert (outcome.messages, outcome.code, len(server.visits)) == ([b"1", b"2"], Code.UNAVAILABLE, 2)


def test_a_request_stream_has_one_reader_and_one_attempt(rig):
    waiting, readers = queue.SimpleQueue(), set()

    def requests():
        readers.add(threading.get_ident())
        yield waiting.get(timeout=WAIT)

    async def aio_requests():
        readers.add(asyncio.current_task())
        yield await asyncio.to_thread(waiting.get, timeout=WAIT)

    server = rig.server(failing(Code.UNAVAILABLE))
    client = rig.client(server, retrying())
    pending = client.start("SS", aio_requests() if rig.client_kind == "aio" else requests())
    server.visited(1)
    waiting.put(b"one")
    assert pending.result().code is Code.UNAVAILABLE
    assert ([visit.requests for visit in server.visits], len(readers)) == ([[b"one"]], 1)


def test_a_spent_budget_stops_retries_only_and_fills_again(rig):
    server = rig.server(failing(Code.UNAVAILABLE))
    client = rig.client(server, retrying(), clock=ManualClock())
    for _ in range(8):
        client.call()
    assert client.state()["retry_budget"] < 1
    before = len(server.visits)
    assert client.call().details == f"failure {len(server.visits)}" and len(server.visits) > before
    server.handler = lambda visit: b"ok"
    assert all(client.call().code is Code.OK for _ in range(500))
    server.handler = failing(Code.UNAVAILABLE, times=len(server.visits) + 1)
    assert client.call().code is Code.OK


@pytest.mark.parametrize("style", ["call", "start"])
def test_the_caller_sees_the_last_attempt(rig, style):

    def handler(visit):
        trailers = (("number", str(visit.number)),)
        if visit.number < 3:
            raise Abort(Code.UNAVAILABLE, trailers=trailers)
        visit.context.set_trailing_metadata(trailers)
        return b"ok"

    client = rig.client(rig.server(handler), retrying())
    outcome = client.call() if style == "call" else client.start().result()
    assert (outcome.messages, outcome.trailers) == ([b"ok"], {"number": "3"})


@pytest.mark.parametrize("kind", ["sync", "interceptor"])
def test_a_future_returns_at_once_and_calls_back_once(kind):
    with Rig(kind) as rig:
        go, calls = rig.event(), queue.SimpleQueue()
        server = rig.server(lambda visit: go.wait(WAIT) and failing(Code.UNAVAILABLE, times=2)(visit))
        stub = rig.client(server, retrying()).stub("UU")
        future = stub.future(b"")
        future.add_done_callback(calls.put)
        with pytest.raises(grpc.FutureTimeoutError):
            future.result(0)
        go.set()
        assert calls.get(timeout=WAIT).result() == future.result() == b"ok"
        assert (len(server.visits), future.exception(), calls.empty()) == (3, None, True)
        server.handler = failing(Code.UNAVAILABLE, times=5)
        assert (stub(b""), len(server.visits)) == (b"ok", 6)


def test_a_cancelled_call_is_not_retried_or_counted(rig):
    server = rig.server(rig.holding()[0])
    policy = ClientPolicy(
        retry=Retry(codes=["CANCELLED", "UNAVAILABLE"], initial_backoff=900, max_backoff=900)
    )
    client = rig.client(server, {"*": policy})
    pending = client.start()
    visit = server.visited(1)
    pending.cancel()
    assert pending.result().code is Code.CANCELLED and visit.ended.wait(WAIT)
    assert client.guard.breaker("rig.Service/UU").fail_counter == client.state()["retries"] == 0

    server.handler = failing(Code.UNAVAILABLE)
    pending = client.start()
    eventually(lambda: client.state()["retries"] == 1)
    pending.cancel()
    assert (pending.result().code, len(server.visits)) == (Code.CANCELLED, 2)


def test_a_slow_attempt_is_retried_where_unavailable_would_be(rig):
    hold = rig.holding()[0]
    server = rig.server(lambda visit: b"ok" if "x-request-attempt" in visit.metadata else hold(visit))
    client = rig.client(server, {"*": ClientPolicy(retry=Retry(10, attempt_timeout=0.2, initial_backoff=0))})
    assert client.call("rig.Reads/UU", timeout=100).code is Code.OK
    assert all(visit.remaining <= 0.2 for visit in server.visits)
    server.handler = hold
    assert client.call(timeout=100).code is Code.DEADLINE_EXCEEDED
    assert (
        sum(visit.method == "/rig.Service/UU" for visit in server.visits) <= 1
    )  # only refusals were retried


def test_a_refused_call_is_retried_by_default(rig):
    clock = ManualClock()
    server = rig.server(policies={"*": ServerPolicy(rate_limit=RateLimit(1000, 1))}, clock=clock)
    client = rig.client(server)
    assert client.call().code is Code.OK
    outcome = client.call()
    assert refusal(outcome.error) == Refusal("rate_limited", local=False, may_have_run=False)
    assert server.guard.snapshot()["methods"]["rig.Service/UU"]["refusals"] == {"rate_limited": 3}


def test_a_refusal_tells_of_an_earlier_attempt_that_ran(rig):
    policy = ServerPolicy(rate_limit=RateLimit(1000, 1))
    server = rig.server(failing(Code.UNAVAILABLE), {"*": policy}, clock=ManualClock())
    outcome = rig.client(server, retrying()).call()
    assert refusal(outcome.error) == Refusal("rate_limited", local=False, may_have_run=True)


@pytest.mark.parametrize("escapes", [True, False])
def test_a_refusal_further_down_is_never_safe_to_retry(rig, escapes):
    leaf = rig.server(rig.holding()[0], {"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))})
    onward = rig.client(leaf, {"*": ClientPolicy(retry=None)})
    onward.start()
    leaf.visited(1)

    def handler(visit):
        outcome = onward.call()
        raise outcome.error if escapes else Abort(outcome.code, trailers=tuple(outcome.trailers.items()))

    middle = rig.server(handler)
    client = rig.client(middle)
    outcomes = [client.call() for _ in range(25)]
    assert outcomes[-1].trailers == {"x-refused-downstream": "bulkhead_full", "grpc-retry-pushback-ms": "-1"}
    assert (refusal(outcomes[-1].error), len(middle.visits), client.state()["breaker"]) == (
        None,
        25,
        "closed",
    )


def chain(rig, handler, clock):
    def forward(server):
        client = rig.client(server, retrying(), clock=clock)

        def handler(visit):
            if (outcome := client.call()).error:
                raise Abort(outcome.code)
            return b"ok"

        return rig.server(handler)

    c = rig.server(handler)
    return rig.client(forward(forward(c)), retrying(), clock=clock), c


def test_retries_do_not_multiply_down_a_chain(rig):
    clock = ManualClock()
    client, c = chain(rig, failing(Code.UNAVAILABLE), clock)
    for _ in range(300):
        clock.advance(10 / 300)
        assert client.call().code is Code.UNAVAILABLE
    assert 330 <= len(c.visits) <= 1.2 * 300
    assert client.state()["retries"] == 0


def test_retries_hide_a_flaky_backend(rig):
    dice = random.Random(1)
    client, c = chain(
        rig, lambda visit: failing(Code.UNAVAILABLE)(visit) if dice.random() < 0.05 else b"ok", ManualClock()
    )
    assert sum(client.call().code is Code.OK for _ in range(400)) >= 0.995 * 400
    assert len(c.visits) > 410


def test_one_methods_outage_leaves_the_others_alone(rig):
    server = rig.server(failing(Code.UNAVAILABLE))
    retry = Retry(codes=["UNAVAILABLE"], initial_backoff=0, budget=RetryBudget(burst=3))
    client = rig.client(server, {"*": ClientPolicy(retry=retry)}, clock=ManualClock())
    for _ in range(15):
        client.call("DownUU")
    assert client.state("DownUU")["breaker"] == "open" and client.state("DownUU")["retry_budget"] < 2
    server.handler = failing(Code.UNAVAILABLE, times=len(server.visits) + 2)
    assert client.call("FineUU").code is Code.OK
    assert (client.state("FineUU")["breaker"], client.state("FineUU")["retry_budget"]) == ("closed", 1)


@pytest.mark.parametrize(("native_retries", "visits"), [(1, 9), (0, 3)])
def test_grpcs_own_retries_multiply_unless_switched_off(rig, native_retries, visits):
    """grpcio's own retries can hang with a backoff of a few milliseconds."""
    native = {"maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "0.1s", "backoffMultiplier": 1}
    method = {"name": [{}], "retryPolicy": {**native, "retryableStatusCodes": ["UNAVAILABLE"]}}
    config = json.dumps({"methodConfig": [method]})
    options = [("grpc.service_config", config), ("grpc.enable_retries", native_retries)]
    server = rig.server(failing(Code.UNAVAILABLE))
    rig.client(server, retrying(), options=options).call()
    assert len(server.visits) == visits
