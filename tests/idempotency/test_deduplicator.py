"""What does not depend on the store: keys, outcomes, settings and life beside other interceptors."""

import asyncio
import inspect
import re
import threading
import uuid

import grpc
import pytest
from google.protobuf.struct_pb2 import Struct, Value
from google.protobuf.wrappers_pb2 import StringValue
from google.rpc import status_pb2
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_status import rpc_status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from interceptors import Bulkhead, PolicyError, RateLimit, ServerGuard, ServerPolicy, deadline
from interceptors._server.handlers import behavior_of, with_behavior
from interceptors.idempotency import Deduplicator, MemoryStore, current_key, nothing_committed
from tests.idempotency.serving import PAY, SERVICE, as_kind, caller, done, serve, trailers, wait
from tests.idempotency.test_every_store import held_until, receipt
from tests.support.components import eventually


def once(**settings):
    return Deduplicator([PAY], **{"scope": caller, **settings})


def test_calls_with_no_key_and_other_methods_run_every_time(bank):
    server = bank(receipt, once())
    assert server.pay(key=None) != server.pay(key=None)
    assert server.pay(method=f"/{SERVICE}/Refund") != server.pay(method=f"/{SERVICE}/Refund")
    assert server.start(method=f"/{SERVICE}/Missing").code() == StatusCode.UNIMPLEMENTED


def test_bad_keys_are_refused(bank):
    server = bank(receipt, once(require_key=True))
    for options, why in [
        ({"key": "k" * 256}, "1 to 255 bytes, not 256"),
        ({"key": ""}, "1 to 255 bytes, not 0"),
        ({"key": None}, "one idempotency-key, not 0"),
        ({"more": [("idempotency-key", "other")]}, "one idempotency-key, not 2"),
    ]:
        call = server.start(**options)
        assert call.code() == StatusCode.INVALID_ARGUMENT and why in call.details()
    assert server.start(user=None).code() == StatusCode.UNAUTHENTICATED
    assert server.runs == 0
    assert server.pay(key="k" * 255) == server.pay(key="k" * 255, more=[("idempotency-key", "k" * 255)])


@pytest.mark.parametrize("kind", ["sync"])
@pytest.mark.parametrize("identity", [7, b"\xff", uuid.UUID(int=1), ("shop", 7, None), [b"name"], 0])
def test_kinds_of_identity(bank, identity):
    server = bank(receipt, once(scope=lambda context: identity))
    assert server.pay() == server.pay()


@pytest.mark.parametrize("kind", ["sync"])
@pytest.mark.parametrize("identity", ["", b"", [], (None, "")])
def test_callers_with_an_empty_identity_share_no_answer(bank, identity):
    server = bank(receipt, once(scope=lambda context: identity))
    assert (server.start().code(), server.runs) == (StatusCode.UNAUTHENTICATED, 0)


@pytest.mark.parametrize("scope", [lambda context: object(), lambda context: True, lambda context: 1 / 0])
def test_a_faulty_scope_never_runs_the_handler(bank, scope):
    server = bank(receipt, once(scope=scope))
    assert (server.start().code(), server.runs) == (StatusCode.UNKNOWN, 0)


@pytest.mark.parametrize("kind", ["aio"])
def test_an_async_scope(bank):
    async def scope(context):
        await asyncio.sleep(0)
        return caller(context)

    server = bank(receipt, once(scope=scope))
    assert server.pay() == server.pay() != server.pay(user="bob")


def test_the_handler_can_read_a_key_that_is_its_callers_alone(bank):
    async def tell(request, context):
        nothing_committed()  # a success is kept all the same
        return StringValue(value=str(current_key()))

    server = bank(tell, once())
    assert re.fullmatch("[0-9a-f]{64}", server.pay())
    assert (server.pay(), server.runs) != (server.pay(user="bob"), 1)
    assert server.runs == 2
    assert {server.pay(key=None) for _ in range(20)} == {"None"}


async def aborts(request, context):
    context.set_trailing_metadata([("why", "x")])
    await done(context.abort(StatusCode.UNAVAILABLE, "no"))


async def aborts_with_status(request, context):
    await done(context.abort_with_status(rpc_status.to_status(status_pb2.Status(code=5, message="gone"))))


async def sets_a_code(request, context):
    context.set_code(StatusCode.ALREADY_EXISTS)
    context.set_details("twice")
    return StringValue()


async def crashes(request, context):
    raise ValueError("secret")


async def runs_out_of_time(request, context):
    with deadline.after(0):
        deadline.check()


@pytest.fixture(params=["guard first", "deduplicator first"])
def ordered(request):
    return lambda guard, other: (guard, other) if request.param == "guard first" else (other, guard)


@pytest.mark.parametrize(
    ("handler", "code"),
    [
        (aborts, "UNAVAILABLE"),
        (aborts_with_status, "NOT_FOUND"),
        (sets_a_code, "ALREADY_EXISTS"),
        (crashes, "UNKNOWN"),
        (runs_out_of_time, "DEADLINE_EXCEEDED"),
    ],
)
def test_every_way_to_fail_is_replayed(bank, ordered, handler, code):
    server = bank(handler, *ordered(ServerGuard(), once()))
    first = server.start()
    assert first.code().name == code
    again = server.start()
    assert (again.code().name, server.runs) == (code, 1)
    assert trailers(first).items() <= trailers(again).items()
    assert trailers(again).get("grpc-retry-pushback-ms") == (None if code == "UNKNOWN" else "-1")
    assert "secret" not in again.details()
    assert again.details() == first.details() or handler in (crashes, runs_out_of_time)


class TimedOut(grpc.RpcError):
    def code(self):
        return StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ExceptionGroup("", [ExceptionGroup("", [deadline.Exceeded()]), ValueError()]), "DEADLINE_EXCEEDED"),
        (ExceptionGroup("", [ValueError(), deadline.Exceeded()]), "UNKNOWN"),
        (RuntimeError("an SDK's wrapper", TimedOut()), "DEADLINE_EXCEEDED"),
    ],
)
def test_a_grouped_or_wrapped_timeout_is_replayed_as_the_guard_would_answer_it(bank, error, code):
    async def fails(request, context):
        raise error

    assert bank(fails, ServerGuard()).start().code().name == code
    server = bank(fails, once())
    assert server.start().code() == StatusCode.UNKNOWN  # no guard, so it is gRPC's own answer
    assert (server.start().code().name, server.runs) == (code, 1)


def test_a_response_that_cannot_be_serialized_is_a_failure_like_any_other(bank):
    async def wrong(request, context):
        return "text"

    server = bank(wrong, once())
    assert server.start().code() != StatusCode.OK
    assert (server.start().code(), server.runs) == (StatusCode.INTERNAL, 1)


class Between:
    """Another party's interceptor, which puts a function of its own around the handler."""

    def __init__(self):
        self.responses = []

    def wrap(self, handler):
        if handler is None:
            return None
        inner = behavior_of(handler)

        async def steps(request, context):
            self.responses.append(response := await done(inner(request, context)))
            return response

        return with_behavior(handler, as_kind("aio" if inspect.iscoroutinefunction(inner) else "", steps))

    def intercept_service(self, continuation, details):
        async def later(handler):
            return self.wrap(await handler)

        handler = continuation(details)
        return later(handler) if asyncio.iscoroutine(handler) else self.wrap(handler)

    @classmethod
    def of(cls, kind):
        return cls() if kind == "sync" else type("Between", (cls, grpc.aio.ServerInterceptor), {})()


def test_outer_interceptors_see_a_replay_as_a_message(bank, kind):
    server = bank(receipt, outer := Between.of(kind), once())
    answer = StringValue(value=server.pay())
    server.pay()
    assert outer.responses == [answer, answer]


@pytest.mark.parametrize("order", ["guard, keys", "keys, guard", "keys, other, guard"])
def test_a_guards_refusal_is_not_stored(bank, kind, order):
    go = threading.Event()
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(max_concurrent=1, max_queue=0))})
    layers = {"guard": guard, "keys": once(), "other": Between.of(kind)}
    server = bank(held_until(go), *(layers[name] for name in order.split(", ")))
    first = server.start(key="first")
    eventually(lambda: server.runs)
    assert trailers(server.start())["x-refused"] == f"bulkhead_full {PAY}"
    go.set()
    first.result()
    eventually(lambda: not guard.snapshot()["compartments"][SERVICE]["in_use"])
    assert (server.start().code(), server.runs) == (StatusCode.OK, 2)


def test_a_handler_cannot_free_its_key_by_passing_on_a_refusal(bank, ordered):
    async def proxy(request, context):
        context.set_trailing_metadata([("x-refused", f"shed {PAY}")])
        await done(context.abort(StatusCode.RESOURCE_EXHAUSTED, "below"))

    server = bank(proxy, *ordered(ServerGuard(), once()))
    assert ["x-refused" in trailers(server.start()) for _ in range(2)] == [False, False]
    assert server.runs == 1


@pytest.mark.parametrize("guards", [[], [{"enforce": False}]], ids=["no guard", "observing"])
def test_a_copied_refusal_is_neither_believed_nor_replayed(bank, guards):
    async def proxy(request, context):
        context.set_trailing_metadata([("x-refused", f"shed {PAY}"), ("x-refused-for", "tag")])
        await done(context.abort(StatusCode.RESOURCE_EXHAUSTED, "below"))

    server = bank(proxy, *(ServerGuard({"*": ServerPolicy(**each)}) for each in guards), once())
    server.start().code()
    assert (trailers(server.start()), server.runs) == ({"x-idempotency-replayed": "true"}, 1)


@pytest.mark.parametrize("which", [0, -1], ids=["first", "last"])
def test_an_identity_that_is_sent_twice_gets_no_other_callers_answer(bank, which):
    def scope(context):
        return [value for key, value in context.invocation_metadata() if key == "user"][which]

    server = bank(receipt, once(scope=scope))
    answer = server.pay()
    for first, last in ("ann", "bob"), ("bob", "ann"):
        call = server.start(user=first, more=[("user", last)])
        assert call.code() == StatusCode.INVALID_ARGUMENT and "more than one caller" in call.details()
    assert (server.pay(more=[("user", "ann"), ("via", "a"), ("via", "b")]), server.runs) == (answer, 1)


def test_the_slot_is_held_until_the_handler_ends(bank, ordered):
    go = threading.Event()
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(max_concurrent=1, max_queue=0))})
    server = bank(held_until(go), *ordered(guard, once()))
    first = server.start()
    eventually(lambda: server.runs)
    first.cancel()
    assert {server.start(key="other").code() for _ in range(5)} == {StatusCode.RESOURCE_EXHAUSTED}
    go.set()
    eventually(lambda: not guard.snapshot()["compartments"][SERVICE]["in_use"])
    assert (server.start().code(), server.runs) == (StatusCode.OK, 1)


def test_a_success_after_the_servers_own_timeout_is_kept(bank, ordered):
    go = threading.Event()

    async def slow(request, context):
        threading.Timer(deadline.remaining() + 0.05, go.set).start()
        await wait(go)
        return StringValue(value="paid")

    server = bank(slow, *ordered(ServerGuard({"*": ServerPolicy(timeout=0.2)}), once()))
    eventually(lambda: server.start().code() == StatusCode.DEADLINE_EXCEEDED and server.runs)
    eventually(lambda: server.start().code() == StatusCode.OK)
    assert (server.pay(), server.runs) == ("paid", 1)


def test_replays_are_limited_and_traced_like_other_calls(bank, ordered):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    limit = ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=2))
    server = bank(receipt, *ordered(ServerGuard({"*": limit}, tracer_provider=provider), once()))
    assert [server.start().code().name for _ in range(3)] == ["OK", "OK", "RESOURCE_EXHAUSTED"]
    eventually(lambda: len(spans.get_finished_spans()) == 3)
    noted = [span.attributes.get("guard.idempotency") for span in spans.get_finished_spans()]
    assert noted == ["ran", "replayed", None]


def test_the_order_of_a_map_does_not_make_another_request(kind):
    methods = {
        "Pay": grpc.unary_unary_rpc_method_handler(
            as_kind(kind, receipt), Struct.FromString, StringValue.SerializeToString
        )
    }
    a, b = (Struct(fields={name: Value(number_value=1)}).SerializeToString() for name in "ab")
    with serve(kind, methods, once()) as address, grpc.insecure_channel(address) as channel:
        pay, metadata = channel.unary_unary(PAY), [("idempotency-key", "k"), ("user", "ann")]
        assert pay(a + b, metadata=metadata) == pay(b + a, metadata=metadata)


@pytest.mark.parametrize(("name", "code"), [(SERVICE, "OK"), (PAY, "UNIMPLEMENTED")])
def test_a_stream_is_left_alone_unless_it_is_named(kind, name, code):
    methods = {"Pay": grpc.unary_stream_rpc_method_handler(lambda request, context: iter([b"1"]))}
    with (
        serve(kind, methods, Deduplicator([name], scope=caller)) as address,
        grpc.insecure_channel(address) as channel,
    ):
        call = channel.unary_stream(PAY)(b"", 30, [("idempotency-key", "k")])
        assert code != "OK" or list(call) == [b"1"]
        assert call.code().name == code


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": PAY}, "Deduplicator.methods must be a list"),
        ({"methods": []}, "Deduplicator.methods must be a list"),
        ({"methods": ["a b"]}, "not 'a b'"),
        ({"methods": [f"{health_pb2.DESCRIPTOR.package}.Health/Chek"]}, "Health has Check"),
        ({"methods": ["grpc.health.v1.Health/Watch"]}, "a unary method"),
        ({"scope": None}, "Deduplicator.scope must be a function"),
        ({"store": MemoryStore}, "Deduplicator.store must be"),
        ({"ttl": 0}, "Deduplicator.ttl"),
        ({"lease": "60"}, "Deduplicator.lease"),
        ({"require_key": 1}, "Deduplicator.require_key"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(PolicyError, match=message):
        Deduplicator(**{"methods": [PAY], "scope": caller, **settings})
