import asyncio
import threading

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from interceptors import ClientGuard, ClientPolicy, Fallback, PolicyError, RateLimit, Retry, deadline, refusal
from interceptors._policies.fallback import LastGood
from tests.idempotency.serving import PAY, SERVICE, stub
from tests.support.components import eventually
from tests.support.rig import Abort, Code


def spare(request, error):
    return StringValue(value=f"spare {request.value} {error.code().name}")


def by_user(metadata):
    return metadata.get("user")


def code_of(ask, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        ask(*arguments, **options)
    return caught.value.code().name


def hang(context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait(30)


def refuse(context):
    context.set_trailing_metadata([("x-refused", f"shed {PAY}")])
    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "")


def test_an_outage_is_answered_after_the_retries(backend, connect):
    ask = connect(fallback=Fallback(spare), retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.001))
    backend.script = ["UNAVAILABLE"] * 4
    assert (ask(), len(backend.seen)) == ("spare a UNAVAILABLE", 3)
    assert ask.degraded_is("function")
    assert ask() == "a 5"
    assert ask.degraded_is(None)


def test_a_timeout_is_answered(backend, connect):
    backend.script = [hang]
    assert connect(fallback=Fallback(spare))(timeout=0.1) == "spare a DEADLINE_EXCEEDED"


def test_attempts_leave_the_fallback_its_time(backend, connect):
    left = []
    backend.script = [lambda context: left.append(context.time_remaining())] * 2
    ask = connect(fallback=Fallback(spare, reserve=100))
    ask(timeout=1000)
    ask(timeout=60)  # never more than half
    assert 850 < left[0] < 930 and 20 < left[1] < 32


def test_refusals_are_answered(backend, connect):
    def reason(request, error):
        return StringValue(value=refusal(error).reason)

    backend.script = [refuse]
    ask = connect(fallback=Fallback(reason), retry=None, rate_limit=RateLimit(per_second=0.001, burst=1))
    assert [ask(), ask(), ask(timeout=0)] == ["shed", "rate_limited", "expired"]
    ask.guard.breaker(PAY).open()
    assert (ask(), len(backend.seen)) == ("breaker_open", 1)


def test_an_outage_further_down_is_answered(backend, connect):
    def passed_up(context):
        context.set_trailing_metadata([("grpc-retry-pushback-ms", "-1")])
        context.abort(grpc.StatusCode.UNKNOWN, "")

    backend.script = [passed_up]
    assert connect(fallback=Fallback(spare))() == "spare a UNKNOWN"


def test_an_answer_is_never_covered(backend, connect):
    answers = {code.name for code in grpc.StatusCode} - {"OK", "UNAVAILABLE", "DEADLINE_EXCEEDED"}
    ask = connect(fallback=Fallback(spare), breaker=None)
    for code in sorted(answers):
        backend.script = [code]
        assert code_of(ask) == code


def test_the_breaker_still_counts_what_the_fallback_hides(backend, connect):
    backend.script = ["UNAVAILABLE"] * 10
    ask = connect(fallback=Fallback(spare))
    assert {ask() for _ in range(12)} == {"spare a UNAVAILABLE"}
    assert (ask.guard.breaker(PAY).current_state, len(backend.seen)) == ("open", 10)


@pytest.mark.parametrize("function", [lambda request, error: None, lambda request, error: 1 / 0])
def test_a_function_that_declines_or_fails_leaves_the_error(backend, connect, function):
    backend.script = ["UNAVAILABLE"]
    assert code_of(connect(fallback=Fallback(function))) == "UNAVAILABLE"


def test_an_empty_message_is_an_answer(backend, connect):
    backend.script = ["UNAVAILABLE"]
    assert connect(fallback=Fallback(lambda request, error: StringValue()))() == ""


def test_an_async_function_is_for_aio(backend, connect, way):
    async def later(request, error):
        await asyncio.sleep(0)
        return spare(request, error)

    backend.script = ["UNAVAILABLE"]
    ask = connect(fallback=Fallback(later))
    assert ask() == "spare a UNAVAILABLE" if "aio" in way else code_of(ask) == "UNAVAILABLE"


def test_the_function_runs_under_the_callers_deadline(backend, connect):
    backend.script = ["UNAVAILABLE"]
    ask = connect(fallback=Fallback(lambda request, error: StringValue(value=str(deadline.remaining()))))
    with deadline.after(100):
        assert 50 < float(ask()) < 100


def test_the_last_good_answer_is_for_the_same_request_and_scope(backend, connect):
    ask = connect(fallback=Fallback(spare, last_good=True, scope=by_user))
    assert [ask(user="ann"), ask(user="ann")] == ["a 1", "a 2"]
    backend.script = ["UNAVAILABLE"] * 5
    assert ask(user="ann") == ask(user="ann") == "a 2"
    assert ask.degraded_is("last_good")
    assert [ask(user="bob"), ask(), ask("b", user="ann")] == [f"spare {text} UNAVAILABLE" for text in "aab"]
    assert ask.degraded_is("function")


@pytest.mark.parametrize("code", ["NOT_FOUND", "PERMISSION_DENIED"])
def test_a_later_answer_withdraws_the_last_good_one(backend, connect, code):
    backend.script = [None, code, "UNAVAILABLE"]
    ask = connect(fallback=Fallback(last_good=True, scope=lambda metadata: "public"))
    assert [ask(), code_of(ask), code_of(ask)] == ["a 1", code, "UNAVAILABLE"]


@pytest.mark.parametrize("scope", [lambda metadata: metadata["missing"], lambda metadata: [], by_user])
@pytest.mark.parametrize("way", ["call", "aio"])
def test_a_faulty_scope_or_an_unknown_caller_keeps_nothing_and_fails_no_call(backend, connect, scope):
    backend.script = [None, "UNAVAILABLE"]
    ask = connect(fallback=Fallback(last_good=True, scope=scope))
    assert [ask(), code_of(ask)] == ["a 1", "UNAVAILABLE"]


def test_the_trace_tells(backend, connect):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    backend.script = ["UNAVAILABLE"]
    ask = connect(ClientGuard({"*": ClientPolicy(fallback=Fallback(spare))}, tracer_provider=provider))
    assert [ask(), ask()] == ["spare a UNAVAILABLE", "a 2"]
    assert [span.attributes.get("guard.degraded") for span in spans.get_finished_spans()] == [
        "function",
        None,
    ]


def test_a_cancelled_call_and_a_stream_get_no_fallback(backend):
    asked = []
    guard = ClientGuard({"*": ClientPolicy(fallback=Fallback(lambda *given: asked.append(given)))})
    backend.script = [hang, "UNAVAILABLE"]
    with guard.intercept(grpc.insecure_channel(backend.address)) as channel:
        call = stub(channel).future(StringValue())
        eventually(lambda: not backend.script[1:])
        assert call.cancel() and call.cancelled()
        assert code_of(list, channel.unary_stream(f"/{SERVICE}/Watch")(b"")) == "UNAVAILABLE"
    assert not asked


def kept(clock=lambda: 0.0, **limits):
    return LastGood(Fallback(last_good=True, scope=lambda metadata: "public", **limits), clock)


def test_an_answer_grows_too_old():
    now = [0.0]
    cache = kept(lambda: now[0], max_age=10)
    cache.put(key := cache.key(b"request", {}), b"response")
    now[0] = 10
    assert cache.get(key) == b"response"
    now[0] = 10.1
    assert cache.get(key) is None


def test_no_caller_can_change_the_kept_answer():
    cache, response = kept(), StringValue(value="kept")
    cache.put(key := cache.key(StringValue(), {}), response)
    response.value = cache.get(key).value = "changed"
    assert cache.get(key).value == "kept"


@given(st.lists(st.tuples(st.integers(0, 8), st.binary(max_size=30))))
def test_what_is_kept_is_bounded_and_is_the_latest(puts):
    cache, latest = kept(max_entries=4, max_bytes=20), {}
    for key, response in puts:
        cache.put(key, response)
        latest[key] = response
        held = {key: found for key in latest if (found := cache.get(key)) is not None}
        assert held.items() <= latest.items()
        assert len(held) <= 4 and sum(map(len, held.values())) <= 20
        assert (key in held) == (len(response) <= 20)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Fallback, "Fallback.function must be a function"),
        (lambda: Fallback(StringValue()), "Fallback.function must be a function"),
        (lambda: Fallback(last_good=True), "Fallback.scope must be a plain function"),
        (lambda: Fallback(last_good=True, scope=asyncio.sleep), "Fallback.scope must be a plain function"),
        (lambda: Fallback(spare, scope=by_user), "unless last_good=True"),
        (lambda: Fallback(spare, max_entries=0), "Fallback.max_entries"),
        (
            lambda: ClientGuard({SERVICE: ClientPolicy(fallback=Fallback(last_good=True, scope=by_user))}),
            "pkg.Service/Method",
        ),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(PolicyError, match=message):
        make()


def test_a_repeated_key_gets_no_other_callers_answer(rig):
    down = rig.event()

    def profile(visit):
        if down.is_set():
            raise Abort(Code.UNAVAILABLE)
        return " ".join(value for key, value in visit.pairs if key == "user").encode()

    policy = ClientPolicy(fallback=Fallback(last_good=True, scope=by_user))
    client = rig.client(rig.server(profile), {"rig.Service/UU": policy})

    def ask(*users):
        return client.call(metadata=[("user", user) for user in users]).messages

    assert ask("two", "one") == [b"two one"]
    down.set()
    assert [ask("one"), ask("two"), ask("one", "two"), ask("two", "one")] == [[], [], [], [b"two one"]]
