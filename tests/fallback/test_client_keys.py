"""ClientPolicy(idempotency_key=True), by every way of making a unary call."""

import grpc
import pytest

from interceptors import ClientGuard, ClientPolicy, Retry
from tests.idempotency.serving import SERVICE

RETRY = Retry(codes=["UNAVAILABLE"], initial_backoff=0.001)


def keys(backend):
    return [[value for key, value in metadata if key == "idempotency-key"] for metadata in backend.seen]


def test_one_key_for_all_attempts_and_another_for_the_next_call(backend, connect):
    backend.script = ["UNAVAILABLE"] * 2
    ask = connect(idempotency_key=True, retry=RETRY)
    assert [ask(), ask(user="ann")] == ["a 3", "a 4"]
    [first], [second], [third], [next_call] = keys(backend)
    assert first == second == third != next_call


def test_the_callers_key_is_kept(backend, connect):
    backend.script = ["UNAVAILABLE"]
    connect(idempotency_key=True, retry=RETRY)(idempotency_key="order-7")
    assert keys(backend) == [["order-7"]] * 2


def test_a_key_alone_allows_no_retry(backend, connect):
    backend.script = ["UNAVAILABLE"]
    with pytest.raises(grpc.RpcError):
        connect(idempotency_key=True)()
    assert len(backend.seen) == 1


def test_no_key_unless_asked_for(backend, connect):
    connect()()
    assert keys(backend) == [[]]


def test_no_key_on_a_stream(backend):
    backend.script = ["NOT_FOUND"]
    guard = ClientGuard({"*": ClientPolicy(idempotency_key=True)})
    with guard.intercept(grpc.insecure_channel(backend.address)) as channel, pytest.raises(grpc.RpcError):
        list(channel.unary_stream(f"/{SERVICE}/Watch")(b""))
    assert keys(backend) == [[]]
