"""A caller in another process serializes a map in another order, and an `Any` keeps those bytes."""

import contextlib
import hashlib
import threading

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.protobuf.struct_pb2 import Struct, Value
from google.protobuf.wrappers_pb2 import StringValue
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from interceptors.idempotency import Deduplicator
from interceptors.idempotency._format import Outcome, canonical_digest, stored_key
from interceptors.idempotency._store import Claim
from tests.idempotency.serving import PAY, as_kind, caller, serve, wait
from tests.idempotency.test_every_store import receipt
from tests.support.components import eventually


def request(names, *, nested=0, kind="google.protobuf.Struct"):
    entries = (Struct(fields={name: Value(number_value=1)}).SerializeToString() for name in names)
    packed = Any(type_url=f"type.googleapis.com/{kind}", value=b"".join(entries))
    for _ in range(nested):
        (outer := Any()).Pack(Status(details=[packed]))
        packed = outer
    return Status(details=[packed])


@pytest.fixture
def start(store):
    """`start(handler)` serves it, and returns a function that begins a call."""
    with contextlib.ExitStack() as stack:

        def start(steps):
            handler = grpc.unary_unary_rpc_method_handler(
                as_kind("sync", steps), Status.FromString, StringValue.SerializeToString
            )
            address = stack.enter_context(
                serve("sync", {"Pay": handler}, Deduplicator([PAY], store, scope=caller))
            )
            pay = stack.enter_context(grpc.insecure_channel(address)).unary_unary(
                PAY, Status.SerializeToString
            )
            return lambda message: pay.future(message, 30, [("idempotency-key", "k"), ("user", "ann")])

        yield start


def test_a_map_inside_an_any_is_the_same_request_in_any_order(start):
    pay = start(receipt)
    assert pay(request("abc")).result() == pay(request("cab")).result()
    assert pay(request("abd")).code() == StatusCode.INVALID_ARGUMENT


def test_such_a_repeat_takes_over_an_abandoned_key(start, store):
    go, runs = threading.Event(), []

    async def first_hangs(message, context):
        runs.append(message)
        if len(runs) == 1:
            await wait(go)
        return await receipt(message, context)

    pay = start(first_hangs)
    first = pay(request("ab"))
    eventually(lambda: runs)
    store.end_leases()
    assert pay(request("ba")).result() == pay(request("ab")).result()
    go.set()
    assert (first.code(), len(runs)) == (StatusCode.OK, 2)


def test_records_pass_between_this_release_and_earlier_ones(start, store):
    """They know a request only by the digest of its bytes, and have random owners."""
    message, pay = request("ba"), start(receipt)
    digest = hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()
    old = Claim(stored_key("ann", PAY, "k"), digest, "0" * 32, 60, 60)
    store._claim(old)
    store._save(old, Outcome(StatusCode.OK, response=b"old").encode())
    assert pay(message).result() == b"old"
    store._release(old)
    pay(message).result()
    assert store._claim(old).fingerprint == digest


def test_nested_unknown_and_damaged_contents():
    assert canonical_digest(request("ab", nested=3)) == canonical_digest(request("ba", nested=3))
    for unreadable in {"kind": "no.Such"}, {"kind": "\0"}, {"nested": 500}:
        assert canonical_digest(request("ab", **unreadable)) != canonical_digest(request("ac", **unreadable))
    assert canonical_digest(Status(details=[Any(type_url="/google.protobuf.Struct", value=b"\xff")]))
    assert canonical_digest(StringValue(value="no Any")) is canonical_digest({"not": "protobuf"}) is None


def test_a_proto_plus_request_is_compared_by_its_content():
    topic = pytest.importorskip("google.pubsub_v1").Topic
    a, b = (topic.serialize(topic(labels={name: "1"})) for name in "ab")
    digests = [canonical_digest(topic.deserialize(data)) for data in (a + b, b + a, a)]
    assert digests[0] == digests[1] != digests[2]
