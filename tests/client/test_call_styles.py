"""What must be the same for blocking calls, futures, streams and aio, with wrappers and with interceptors."""

import asyncio
import json
import queue
import threading
import time

import grpc
import pytest
from google.protobuf import any_pb2, duration_pb2
from google.rpc import error_details_pb2, status_pb2

from interceptors import (
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    Refusal,
    Retry,
    RetryBudget,
    ServerPolicy,
    deadline,
    priority,
    refusal,
)
from interceptors._client.attempt import Stage
from interceptors._refusals import Failure
from interceptors._sync.outcomes import Ended
from tests.support.components import ROOT, eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code, Rig, aio_interceptors, failing, path
from tests.telemetry.observed import Sdk

RETRY = {"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0))}
each_style = pytest.mark.parametrize(("style", "shape"), [("call", "UU"), ("start", "UU"), ("start", "US")])
sync_only = pytest.mark.parametrize("rig", ["sync", "interceptor"], indirect=True)


def begin(rig, client, style, shape, **options):
    """Returns a function that waits for the outcome."""
    if style == "start":
        return client.start(shape, **options).result
    future = rig.threads.submit(client.call, shape, **options)
    return lambda: future.result(WAIT)


def slots(client):
    return client.guard.snapshot()["compartments"].get("rig.Service", {"in_use": 0, "waiting": 0})


def native_retries(**more):
    policy = {
        "maxAttempts": 2,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 1,
        **more,
    }
    return [("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]}))]


@pytest.mark.parametrize("kind", ["sync", "aio"])
@each_style
def test_a_refusal_after_grpcs_own_attempt_is_not_safe(rig, kind, style, shape):
    policies = {"*": ServerPolicy(rate_limit=RateLimit(per_second=0.5, burst=1))}
    server = rig.server(failing(Code.UNAVAILABLE), policies, kind=kind, clock=lambda: 0.0)
    client = rig.client(server, options=native_retries(retryableStatusCodes=["UNAVAILABLE"]))
    outcome = begin(rig, client, style, shape, timeout=WAIT)()
    assert refusal(outcome.error) == Refusal("rate_limited", local=False, may_have_run=True)
    assert "x-refused" not in outcome.trailers
    assert (len(server.visits), client.state(shape)["retries"]) == (1, 0)


@pytest.mark.parametrize(
    ("method", "count", "may_have_run", "retries"),
    [("UU", "1", False, 1), ("UU", "2", True, 0), ("UU", "many", True, 0), ("rig.Reads/UU", "2", True, 1)],
)
def test_a_refusal_after_a_proxys_attempt_is_retried_only_where_that_is_safe(
    rig, method, count, may_have_run, retries
):
    server = rig.server(policies={"*": ServerPolicy(rate_limit=RateLimit(1000, 1))}, clock=lambda: 0.0)
    client, bare = rig.client(server, {"*": ClientPolicy(retry=Retry(2))}), rig.client(server, guard=None)
    assert client.call(method).code is Code.OK
    for each in (client, bare):
        error = each.call(method, metadata=[("x-envoy-attempt-count", count)]).error
        assert refusal(error) == Refusal("rate_limited", local=False, may_have_run=may_have_run)
    assert client.state(method)["retries"] == retries


def test_a_callback_runs_in_the_context_that_added_it(rig):
    """The first call starts the channel's callback thread, under a deadline of its own."""
    handler, release = rig.holding()
    server = rig.server(lambda visit: handler(visit) if visit.number < 3 else b"ok")
    client, seen = rig.client(server), queue.SimpleQueue()

    async def start(callback):
        stub = client.stub("UU")
        call = stub(b"") if client.kind == "aio" else stub.future(b"")
        call.add_done_callback(callback)

    def onward(_):
        stub = client.stub("UU")
        seen.put(stub(b"") if client.kind == "aio" else stub.future(b""))

    with deadline.after(WAIT), priority("low"):
        rig.run(start(lambda _: None))
    with deadline.after(1000), priority("high"):
        rig.run(start(onward))
    server.visited(2)
    release.set()
    visit = server.visited(3)
    assert visit.remaining > 900 and visit.metadata["x-request-priority"] == "high"


@sync_only
@pytest.mark.parametrize("queued", [False, True])
def test_a_callback_may_take_a_lock_that_the_canceller_holds(rig, queued):
    client = rig.client(rig.server(rig.holding()[0]), {"*": ClientPolicy(bulkhead=Bulkhead(1))})
    calls, lock, got_it = [client.stub("UU").future(b"") for _ in range(2)], threading.Lock(), queue.Queue()
    calls[queued].add_done_callback(lambda _: got_it.put(lock.acquire(timeout=WAIT / 4)))
    with lock:
        assert calls[queued].cancel()
    assert got_it.get(timeout=WAIT)


@sync_only
def test_a_dropped_streams_slow_callback_holds_up_no_backoff(rig):
    entered, release = rig.event(), rig.event()
    stream = rig.client(rig.server(rig.holding()[0])).stub("US")(b"")
    stream.add_callback(lambda: (entered.set(), release.wait(3 * WAIT)))
    del stream
    assert entered.wait(WAIT)
    policy = ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.01))
    assert (
        rig.client(rig.server(failing(Code.UNAVAILABLE, 1)), {"*": policy}).start().result().code is Code.OK
    )


def headers_then_messages(rig, client):
    """Reads a stream's headers. Returns them, and a function that reads its messages."""
    if client.kind != "aio":
        call = client.stub("US")(b"")
        return dict(call.initial_metadata()), lambda: list(call)

    async def begin():
        call = client.stub("US")(b"")
        return call, dict(iter(await call.initial_metadata()))

    async def messages():
        return [message async for message in call]

    call, headers = rig.run(begin())
    return headers, lambda: rig.run(messages())


@pytest.mark.parametrize("first", [(("attempt", "1"),), ()], ids=["headers", "empty headers"])
def test_a_stream_whose_headers_were_read_is_not_retried(rig, first):
    read = rig.event()

    def handler(visit):
        visit.context.send_initial_metadata(first)
        read.wait(WAIT)
        raise Abort(Code.UNAVAILABLE)

    server = rig.server(handler)
    headers, messages = headers_then_messages(rig, rig.client(server, RETRY))
    read.set()
    with pytest.raises(grpc.RpcError):
        messages()
    assert (headers, len(server.visits)) == (dict(first), 1)


def test_a_caller_that_waits_for_headers_gets_those_of_the_retry(rig, monkeypatch):
    """A status that comes alone looks like empty headers at first."""
    monkeypatch.setattr("interceptors._private.grpcio.STATUS_LAG", WAIT)  # however busy the machine is

    def handler(visit):
        failing(Code.UNAVAILABLE, 1)(visit)
        visit.context.send_initial_metadata((("attempt", "2"),))
        return b"second"

    headers, messages = headers_then_messages(rig, rig.client(rig.server(handler), RETRY))
    assert (headers, messages()) == ({"attempt": "2"}, [b"second"])


@each_style
def test_closing_the_channel_during_a_backoff(rig, style, shape):
    policy = ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.3, max_attempts=100))
    client = rig.client(rig.server(failing(Code.UNAVAILABLE)), {"*": policy})
    outcome = begin(rig, client, style, shape)
    eventually(lambda: client.guard.snapshot()["methods"] and client.state(shape)["retries"])
    client.close()
    assert outcome().code in (Code.UNAVAILABLE, Code.CANCELLED)


@each_style
def test_closing_the_channel_during_a_wait_for_a_slot(rig, style, shape):
    server = rig.server(rig.holding()[0])
    client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(1))})
    client.start()
    server.visited(1)
    outcome = begin(rig, client, style, shape)
    eventually(lambda: slots(client)["waiting"])
    client.close()
    assert outcome().code is Code.CANCELLED
    eventually(lambda: slots(client)["in_use"] == 0)


@each_style
@pytest.mark.parametrize(
    "limit", [{"bulkhead": Bulkhead(1, 20)}, {"rate_limit": RateLimit(2, 1)}], ids=["bulkhead", "rate"]
)
def test_calls_that_wait_when_the_breaker_opens_are_refused(rig, style, shape, limit):
    handler, release = rig.holding()
    server, asked = rig.server(handler), []
    client = rig.client(server, {"*": ClientPolicy(**limit)}, clock=lambda: 0.0)
    first = client.start(shape)
    server.visited(1)

    class Witness(Stage):
        def admit(self, attempt, now):
            asked.append(attempt)

    plan = client.guard._plans[path(shape)]
    plan.stages = (plan.stages[0], Witness(), *plan.stages[1:])
    outcomes = [begin(rig, client, style, shape) for _ in range(2)]
    eventually(lambda: len(set(asked)) == 2)
    client.guard.breaker(path(shape)).open()
    release.set()
    assert {refusal(outcome().error).reason for outcome in outcomes} == {"breaker_open"}
    assert (first.result().code, len(server.visits), slots(client)["in_use"]) == (Code.OK, 1, 0)


class Broken(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def intercept_unary_unary(self, continuation, details, request):
        raise RuntimeError("a bug")

    intercept_unary_stream = intercept_stream_unary = intercept_stream_stream = intercept_unary_unary


@pytest.mark.parametrize("style", ["call", "start"])
@pytest.mark.parametrize("shape", SHAPES)
def test_an_error_of_an_interceptor_beneath_is_recorded_as_unknown(rig, style, shape):
    sdk, server = Sdk(), rig.server()
    guard = ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(1))}, tracer_provider=sdk.tracers)
    client, kind = rig.client(server, guard=None), rig.client_kind

    async def broken(*_):
        raise RuntimeError("a bug")

    async def connect():
        await client.channel.close()
        own = guard.aio_interceptors() if kind == "aio_interceptors" else []
        channel = grpc.aio.insecure_channel(server.target, interceptors=own + aio_interceptors(broken))
        return channel if own else guard.intercept(channel)

    if client.kind == "aio":
        client.channel = rig.run(connect())
    elif kind == "sync":
        client.channel = guard.intercept(grpc.intercept_channel(client.channel, Broken()))
    else:
        client.channel = grpc.intercept_channel(client.channel, guard.interceptor(), Broken())
    with pytest.raises(RuntimeError, match="a bug"):
        begin(rig, client, style, shape)()
    assert sdk.spans(1)[0].attributes["rpc.status_code"] == "UNKNOWN"
    assert guard.snapshot()["compartments"]["rig.Service"]["in_use"] == 0


@each_style
def test_a_retry_that_the_breaker_refuses_is_neither_counted_nor_charged(rig, style, shape):
    def handler(visit):
        client.guard.breaker(path(shape)).open()
        raise Abort(Code.UNAVAILABLE, "the server's own")

    sdk, retry = Sdk(), Retry(codes=["UNAVAILABLE"], initial_backoff=0, budget=RetryBudget(burst=5))
    policies = {"*": ClientPolicy(retry=retry)}
    client = rig.client(rig.server(handler), policies, clock=lambda: 0.0, meter_provider=sdk.meters)
    assert begin(rig, client, style, shape)().details == "the server's own"
    assert (client.state(shape)["retries"], client.state(shape)["retry_budget"]) == (0, 5)
    assert not sdk.points("guard.client.retries")


def retry_info(**delay):
    details = [any_pb2.Any(), any_pb2.Any()]
    details[0].Pack(error_details_pb2.ErrorInfo(reason="BUSY"))
    details[1].Pack(error_details_pb2.RetryInfo(retry_delay=duration_pb2.Duration(**delay)))
    return ("grpc-status-details-bin", status_pb2.Status(code=14, details=details).SerializeToString())


@each_style
def test_retry_info_is_obeyed_like_pushback(rig, style, shape):
    server = rig.server(failing(Code.UNAVAILABLE, 1, (retry_info(nanos=150_000_000),)))
    client, began = rig.client(server, RETRY), time.monotonic()
    assert begin(rig, client, style, shape)().code is Code.OK
    assert time.monotonic() - began >= 0.15
    server.handler = failing(Code.UNAVAILABLE, None, (retry_info(seconds=2 * WAIT),))
    assert begin(rig, client, style, shape, timeout=WAIT)().code is Code.UNAVAILABLE
    assert len(server.visits) == 3


@pytest.mark.parametrize(
    ("trailers", "pushback"),
    [
        ([retry_info(seconds=2, nanos=500_000_000)], 2.5),
        ([retry_info(seconds=2), ("grpc-retry-pushback-ms", "7")], 0.007),
        ([retry_info(seconds=-2)], None),
        ([retry_info()], None),
        ([("grpc-status-details-bin", b"\xff\xff")], None),
        ([("grpc-status-details-bin", b"\x1a\x01\xff")], None),
        ([("grpc-status-details-bin", b"\x18\x01")], None),
        ([("grpc-status-details-bin", "text")], None),
    ],
)
def test_reading_retry_info(trailers, pushback):
    assert Failure.of(Ended(Code.UNAVAILABLE, "", trailers), None).pushback == pushback


@sync_only
@each_style
def test_a_local_refusals_trailers_have_keys_and_values(rig, style, shape):
    entry, _ = begin(rig, rig.client(rig.server()), style, shape, timeout=0)().error.trailing_metadata()
    assert (entry.key, entry.value) == ("x-refused", f"expired {path(shape)}")


def test_no_page_advises_switching_grpcs_retries_off():
    """That option also stops the transparent retries that hide a rotated connection."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    lines = [line for page in pages for line in page.read_text().splitlines() if "enable_retries" in line]
    assert lines and all("Do not set" in line for line in lines)


def test_a_server_that_rotates_its_connections_fails_no_call(rig):
    options = [("grpc.max_connection_age_ms", 30), ("grpc.max_connection_age_grace_ms", 1000 * WAIT)]
    server = rig.server(lambda visit: peers.add(visit.context.peer()) or b"ok", native={"options": options})
    client, peers = rig.client(server), set()
    eventually(lambda: client.call(timeout=WAIT).unwrap() and len(peers) > 3)


@pytest.mark.parametrize("kind", ["aio", "aio_interceptors"])
def test_a_deadline_in_the_queue_is_a_deadline_when_timers_fire_early(kind):
    """uvloop rounds its timers to milliseconds."""
    with Rig(kind, "sync", pytest.importorskip("uvloop").new_event_loop) as rig:
        server = rig.server(rig.holding()[0])
        client = rig.client(server, {"*": ClientPolicy(bulkhead=Bulkhead(1, max_queue=100))})
        client.start()
        server.visited(1)

        async def codes():
            calls = [client.stub("UU")(b"", timeout=0.05 + number * 0.00037) for number in range(60)]
            return set(await asyncio.gather(*(call.code() for call in calls)))

        assert rig.run(codes()) == {Code.DEADLINE_EXCEEDED}
