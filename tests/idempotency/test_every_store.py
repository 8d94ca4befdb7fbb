"""One suite for every store and every kind of server."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode

from interceptors.idempotency import Deduplicator, nothing_committed
from interceptors.idempotency._store import Claim
from tests.idempotency.serving import PAY, SERVICE, as_kind, caller, done, serve, trailers, wait
from tests.support.components import eventually

# Each store from a thread and from the loop. A plain handler on aio drives a store as a sync server does.
PAIRS = [("sync", "memory"), ("plain", "redis"), ("sync", "sqlite"), ("sync", "postgres")]
PAIRS += [("aio", store) for _, store in PAIRS]
SERVED = pytest.mark.parametrize(("kind", "store"), PAIRS, indirect=True)


async def receipt(request, context):
    context.set_trailing_metadata([("note", "a"), ("note", "b"), ("proof-bin", b"\x00\xff")])
    return StringValue(value=uuid.uuid4().hex)


def held_until(event):
    async def held(request, context):
        await wait(event)
        return await receipt(request, context)

    return held


@SERVED
def test_a_repeat_gets_the_first_response_and_its_trailers(bank, store):
    server = bank(receipt, Deduplicator([PAY], store, scope=caller))
    first = server.start()
    response = first.result()
    again = server.start()
    assert (again.result(), server.runs) == (response, 1)
    assert "x-idempotency-replayed" not in trailers(first)
    assert tuple(again.trailing_metadata()) == (
        *first.trailing_metadata(),
        ("x-idempotency-replayed", "true"),
    )


@SERVED
def test_keys_callers_and_methods_are_apart(bank, store):
    server = bank(receipt, Deduplicator([SERVICE], store, scope=caller))
    calls = [{}, {"key": "K"}, {"user": "bob"}, {"user": "an", "key": "nk"}, {"method": f"/{SERVICE}/Refund"}]
    answers = [server.pay(**call) for call in calls]
    assert len(set(answers)) == len(calls)
    assert [server.pay(**call) for call in calls] == answers


@SERVED
def test_duplicates_wait_for_the_running_call(bank, store):
    go = threading.Event()
    server = bank(held_until(go), Deduplicator([PAY], store, scope=caller))
    calls = [server.start() for _ in range(8)]
    eventually(lambda: server.runs)
    assert server.start("another request").code() == StatusCode.INVALID_ARGUMENT
    assert not any(call.done() for call in calls)
    go.set()
    assert len({call.result().value for call in calls}) == server.runs == 1
    assert "different request" in server.start("another request").details()


@SERVED
def test_the_result_is_kept_when_the_first_caller_has_left(bank, store):
    go = threading.Event()
    server = bank(held_until(go), Deduplicator([PAY], store, scope=caller))
    first = server.start()
    eventually(lambda: server.runs)
    first.cancel()
    assert server.start(timeout=0.05).code() == StatusCode.DEADLINE_EXCEEDED
    go.set()
    again = server.start()
    assert (again.code(), trailers(again)["x-idempotency-replayed"], server.runs) == (
        StatusCode.OK,
        "true",
        1,
    )


@SERVED
def test_a_failure_is_replayed_unless_nothing_was_committed(bank, store):
    async def failing(request, context):
        if server.runs == 1:
            nothing_committed()
        await done(context.abort(StatusCode.FAILED_PRECONDITION, f"run {server.runs}: 10 € short"))

    server = bank(failing, Deduplicator([PAY], store, scope=caller))
    seen = [(call.code(), call.details()) for call in (server.start() for _ in range(3))]
    assert seen == [(StatusCode.FAILED_PRECONDITION, f"run {run}: 10 € short") for run in (1, 2, 2)]


@pytest.mark.parametrize("late", ["succeeds", "frees the key"])
@SERVED
def test_a_stalled_worker_is_taken_over_and_cannot_overwrite(bank, store, late):
    resume = threading.Event()

    async def stalling(request, context):
        if server.runs > 1:
            return StringValue(value="new")
        await wait(resume)
        if late == "frees the key":
            nothing_committed()
            await done(context.abort(StatusCode.ABORTED, "gave up"))
        return StringValue(value="old")

    server = bank(stalling, Deduplicator([PAY], store, scope=caller))
    stalled = server.start()
    eventually(lambda: server.runs)
    assert (server.start(timeout=0.05).code(), server.runs) == (StatusCode.DEADLINE_EXCEEDED, 1)
    store.end_leases()
    assert server.start("another request").code() == StatusCode.INVALID_ARGUMENT
    assert server.pay() == "new"
    resume.set()
    assert stalled.code() == (StatusCode.OK if late == "succeeds" else StatusCode.ABORTED)
    assert (server.pay(), server.runs) == ("new", 2)


def claim(owner, *, key="k", lease=60.0, ttl=60.0, caller=0):
    return Claim(key, "request", owner, lease, ttl, caller)


@pytest.mark.parametrize("store", ["redis", "sqlite", "postgres"], indirect=True)
def test_a_lease_ends_by_the_stores_clock(store):
    assert store._claim(claim("first", lease=0.05)) is None
    eventually(lambda: store._claim(claim("second")) is None)
    assert store._claim(claim("third")).outcome is None
    assert not store._save(claim("first"), b"old")


def test_a_late_outcome_is_kept_if_nobody_took_over(store):
    store._claim(claim("first"))
    store.end_leases()
    assert store._save(claim("first"), b"late")
    assert store._claim(claim("second")).outcome == b"late"


def test_records_expire(store):
    store._claim(claim("first"))
    assert store._save(claim("first", ttl=0.05), b"done")
    eventually(lambda: store._claim(claim("second")._replace(fingerprint="another")) is None)
    assert store._claim(claim("third")) == (1, "another", None)


@pytest.mark.parametrize("abandoned", [False, True])
def test_one_of_many_racing_claims_wins(store, abandoned):
    keys = [str(number) for number in range(10)]
    if abandoned:
        for key in keys:
            store._claim(claim("dead", key=key))
        store.end_leases()
    together = threading.Barrier(6)

    def race(owner):
        return [key for key in keys if together.wait(30) >= 0 and store._claim(claim(owner, key=key)) is None]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(key for won in pool.map(race, "abcdef") for key in won) == keys


@SERVED
def test_any_serializer_will_do(kind, store):
    async def echo(request, context):
        return [request, uuid.uuid4().hex]

    def dumps(response):
        return json.dumps(response).encode()

    methods = {"Pay": grpc.unary_unary_rpc_method_handler(as_kind(kind, echo), json.loads, dumps)}
    with (
        serve(kind, methods, Deduplicator([PAY], store, scope=lambda context: "all")) as address,
        grpc.insecure_channel(address) as channel,
    ):
        pay, metadata = channel.unary_unary(PAY), [("idempotency-key", "k")]
        assert pay(b"1", metadata=metadata) == pay(b"1", metadata=metadata)
        assert pay.future(b"2", metadata=metadata).code() == StatusCode.INVALID_ARGUMENT
