"""A key never changes an answer, and a repeat gets what the first caller got, whoever set it."""

import asyncio
import inspect
import itertools
import threading
import time

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode

from interceptors import ClientGuard, ClientPolicy, RateLimit, ServerGuard, ServerPolicy, Shed
from interceptors._server.handlers import behavior_of, with_behavior
from interceptors.idempotency import Deduplicator, MemoryStore, RedisStore, _call
from interceptors.idempotency._format import Outcome
from tests.idempotency.serving import PAY, as_kind, caller, done, trailers, wait
from tests.idempotency.test_every_store import receipt
from tests.support.components import eventually
from tests.telemetry.observed import Sdk

ADDED = ("x-idempotency-replayed", "grpc-retry-pushback-ms")
numbers = itertools.count()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(_call, "_FINAL_WAIT", 15)


def once(store=None):
    return Deduplicator([PAY], store, scope=caller)


def interceptor(kind, around, **fields):
    """`around(inner, request, context)` is async on every kind. `fields` replace the handler's."""

    def wrap(handler):
        if handler is None:
            return None
        inner = behavior_of(handler)

        async def steps(request, context):
            return await around(lambda: done(inner(request, context)), request, context)

        behavior = as_kind("aio" if inspect.iscoroutinefunction(inner) else "", steps)
        return with_behavior(handler, behavior)._replace(**fields)

    class Sync(grpc.ServerInterceptor):
        def intercept_service(self, continuation, details):
            return wrap(continuation(details))

    class Aio(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            return wrap(await continuation(details))

    return Sync() if kind == "sync" else Aio()


def seen(call):
    pairs = [tuple(pair) for pair in call.trailing_metadata() if pair[0] not in ADDED]
    return call.code(), call.details(), pairs, None if call.exception() else call.result().value


async def not_found(request, context):
    raise LookupError(f"order {next(numbers)}")


async def aborts(request, context):
    await done(context.abort(StatusCode.ABORTED, f"conflict {next(numbers)}"))


async def passes(inner, request, context):
    return await inner()


async def maps_errors(inner, request, context):
    """As many do, it turns every other exception into INTERNAL, that of an abort among them."""
    try:
        return await inner()
    except LookupError as error:
        context.set_trailing_metadata([("error-id", str(next(numbers)))])
        await done(context.abort(StatusCode.NOT_FOUND, str(error)))
    except Exception:
        context.set_trailing_metadata([("error-id", "unexpected")])
        await done(context.abort(StatusCode.INTERNAL, f"incident {next(numbers)}"))


async def sets_a_code(inner, request, context):
    try:
        return await inner()
    except LookupError as error:
        context.set_code(StatusCode.NOT_FOUND)
        context.set_details(str(error))
        return StringValue()


async def falls_back(inner, request, context):
    try:
        return await inner()
    except LookupError:
        return StringValue(value=f"default {next(numbers)}")


async def stamps(inner, request, context):
    response = await inner()
    time.sleep(0.02)  # long enough for a duplicate to find the handler's own outcome
    response.value += f" stamp {next(numbers)}"
    context.set_trailing_metadata([("served-as", str(next(numbers)))])
    return response


async def rejects_the_response(inner, request, context):
    await inner()
    await done(context.abort(StatusCode.DATA_LOSS, f"check {next(numbers)} failed"))


CHANGES = [
    (not_found, maps_errors, "NOT_FOUND"),
    (aborts, maps_errors, "INTERNAL on sync"),
    (not_found, sets_a_code, "NOT_FOUND"),
    (not_found, falls_back, "OK"),
    (receipt, stamps, "OK"),
    (receipt, rejects_the_response, "DATA_LOSS"),
]


@pytest.mark.parametrize("order", ["other keys", "keys other", "guard other keys", "other guard keys"])
@pytest.mark.parametrize(("handler", "around", "code"), CHANGES)
def test_a_repeat_gets_what_another_interceptor_made_of_the_outcome(bank, kind, order, handler, around, code):
    layers = {"other": interceptor(kind, around), "keys": once(), "guard": ServerGuard()}
    server = bank(handler, *(layers[name] for name in order.split()))
    calls = [server.start() for _ in range(3)]
    first, *others = [*map(seen, calls), seen(server.start())]
    assert (others, server.runs) == ([first] * 3, 1)
    if code == "INTERNAL on sync":  # an aio server has sent the first abort by then
        code = "INTERNAL" if kind == "sync" else "ABORTED"
    assert first[0].name == code == server.start(key=None).code().name


@pytest.mark.parametrize(("handler", "around"), [(not_found, maps_errors), (receipt, stamps)])
def test_another_server_replays_it_too(bank, kind, lasting_redis, handler, around):
    prefix = f"answers{next(numbers)}:"
    a, b = (
        bank(handler, interceptor(kind, around), once(RedisStore(lasting_redis.url, prefix=prefix)))
        for _ in "ab"
    )
    assert (seen(a.start()), b.runs) == (seen(b.start()), 0)


def test_an_error_is_mapped_even_if_the_first_caller_has_left(bank, kind):
    go = threading.Event()

    async def slow(request, context):
        await wait(go)
        raise LookupError("no such order")

    server = bank(slow, interceptor(kind, maps_errors), once())
    first = server.start()
    eventually(lambda: server.runs)
    first.cancel()
    assert server.start(timeout=0.1).exception()  # by now the server has seen the cancellation
    go.set()
    again = server.start()
    assert (again.code(), again.details(), server.runs) == (StatusCode.NOT_FOUND, "no such order", 1)


def test_an_outer_interceptor_that_crashes_after_the_handler(bank, kind):
    crashes = iter([False, True, False])

    async def around(inner, request, context):
        response = await inner()
        assert not next(crashes), "secret"
        return response

    server = bank(receipt, interceptor(kind, around), once())
    server.pay(key="healthy")
    assert server.start().code() == StatusCode.UNKNOWN
    again = server.start()
    assert (again.code(), again.details(), server.runs) == (StatusCode.UNKNOWN, "the handler failed", 2)


def test_an_outer_interceptor_with_a_serializer_of_its_own(bank, kind):
    server = bank(
        receipt, interceptor(kind, passes, response_serializer=StringValue.SerializeToString), once()
    )
    assert server.pay() == server.pay()


def test_authentication_still_comes_first(bank, kind):
    allowed = iter([False, True, False, True])

    async def authenticates(inner, request, context):
        if not next(allowed):
            return await done(context.abort(StatusCode.UNAUTHENTICATED, "who?"))
        return await inner()

    server = bank(receipt, interceptor(kind, authenticates), once())
    answers = [seen(server.start()) for _ in range(4)]
    assert [answer[0].name for answer in answers] == ["UNAUTHENTICATED", "OK"] * 2
    assert (answers[:2], server.runs) == (answers[2:], 1)


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_repeat_gets_the_status_that_the_guard_gave_to_an_outage_further_down(bank, idempotent):
    below = bank(receipt, ServerGuard({"*": ServerPolicy(rate_limit=RateLimit(1e-6, 1))}))
    below.pay()
    send = ClientGuard({"*": ClientPolicy(retry=None)}).intercept(below.channel).unary_unary(PAY)

    async def relays(request, context):
        return send(b"", timeout=30)

    server = bank(relays, ServerGuard({"*": ServerPolicy(idempotent=idempotent)}), once())
    first = server.start()
    assert first.code().name == ("UNAVAILABLE" if idempotent else "UNKNOWN")
    assert "x-refused-downstream" in trailers(first)
    again = server.start()
    assert seen(again)[:2] == seen(first)[:2]
    # The outage was the first call's. A repeat must not count against a breaker or a throttle.
    pushback = {"grpc-retry-pushback-ms": "-1"} if idempotent else {}
    assert (trailers(again), server.runs) == ({ADDED[0]: "true"} | pushback, 1)


async def aborts_twice(request, context):
    try:
        await done(context.abort(StatusCode.NOT_FOUND, "first"))
    except Exception:
        context.set_trailing_metadata([("late", "1")])
        await done(context.abort(StatusCode.INTERNAL, "second"))


async def swallows_its_abort(request, context):
    try:
        await done(context.abort(StatusCode.NOT_FOUND, "first"))
    except Exception:
        context.set_code(StatusCode.OK)
    return request


async def aborts_with_no_details(request, context):
    context.set_details("earlier")
    await done(context.abort(StatusCode.NOT_FOUND, ""))


async def tells_an_abort_by_its_type(request, context):
    try:
        await done(context.abort(StatusCode.NOT_FOUND, "first"))
    except Exception as error:
        context.set_details(type(error).__name__)
        raise


@pytest.mark.parametrize(
    "handler", [aborts_twice, swallows_its_abort, aborts_with_no_details, tells_an_abort_by_its_type]
)
def test_a_key_never_changes_an_answer(bank, handler):
    server = bank(handler, once())
    assert seen(server.start(key=None)) == seen(server.start()) == seen(server.start())
    assert server.runs == 2


def test_spans_have_the_status_that_was_sent(bank):
    sdk = Sdk()
    server = bank(aborts_twice, ServerGuard(**sdk.providers), once())
    sent = [server.start(key=key).code().name for key in (None, "k", "k")]

    def noted():
        return [span.attributes["rpc.status_code"] for span in sdk.ended("SERVER") if span.name in PAY]

    eventually(lambda: len(noted()) == 3)
    assert noted() == sent


@pytest.mark.parametrize("kind", ["aio", "plain"])
def test_an_aio_abort_is_stored_and_sent_before_the_handler_has_cleaned_up(bank):
    go, store = threading.Event(), MemoryStore()

    async def cleans_up(request, context):
        try:
            await aborts(request, context)
        finally:
            await wait(go)

    assert bank(cleans_up, once(store)).start().code() == StatusCode.ABORTED
    [entry] = store._saved.values()
    assert Outcome.decode(entry.outcome).code == StatusCode.ABORTED
    go.set()


@pytest.mark.parametrize("kind", ["aio"])
def test_a_success_after_an_outer_interceptors_timeout_is_kept(bank, kind):
    go = threading.Event()

    async def slow(request, context):
        await wait(go)
        return request

    async def limits(inner, request, context):
        if not server.runs:
            task, loop = asyncio.current_task(), asyncio.get_running_loop()
            loop.call_soon(lambda: (task.cancel(), loop.call_soon(go.set)))
        try:
            return await inner()
        except asyncio.CancelledError:
            await context.abort(StatusCode.DEADLINE_EXCEEDED, "too slow")

    server = bank(slow, interceptor(kind, limits), once())
    assert server.start().code() == StatusCode.DEADLINE_EXCEEDED
    assert (server.pay(), server.runs) == ("10", 1)


@pytest.mark.parametrize("kind", ["sync"])
def test_if_the_process_dies_after_answering_the_handlers_outcome_is_replayed(bank, monkeypatch):
    class Dies(MemoryStore):
        def _save(self, claim, outcome):
            return bool(Outcome.decode(outcome).final) or super()._save(claim, outcome)

    monkeypatch.setattr(_call, "_FINAL_WAIT", 0.05)
    server = bank(receipt, interceptor("sync", passes), once(Dies()))
    assert (server.pay(), server.runs) == (server.pay(), 1)


@pytest.mark.parametrize("kind", ["sync", "aio"])
@pytest.mark.parametrize("order", ["keys", "guard keys", "keys guard", "keys other", "other guard keys"])
def test_a_success_is_written_twice_only_under_another_interceptor(bank, kind, order):
    written = []

    class Counting(MemoryStore):
        def _save(self, claim, outcome):
            written.append(Outcome.decode(outcome).final)
            return super()._save(claim, outcome)

    guard = ServerGuard({"*": ServerPolicy(shed=Shed())})
    layers = {"other": interceptor(kind, passes), "keys": once(Counting()), "guard": guard}
    server = bank(receipt, *(layers[name] for name in order.split()))
    assert server.pay() == server.pay()
    assert written == ([False, True] if order.startswith("other") else [None])


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED])
def test_a_success_that_an_outer_interceptor_reports_as_lost_is_kept(bank, kind, code):
    loses = iter([True, False])

    async def lossy(inner, request, context):
        response = await inner()
        return await done(context.abort(code, "lost")) if next(loses) else response

    server = bank(receipt, interceptor(kind, lossy), once())
    assert [server.start().code(), server.start().code(), server.runs] == [code, StatusCode.OK, 1]
