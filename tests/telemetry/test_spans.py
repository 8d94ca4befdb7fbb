"""Every span attribute and event, through real servers."""

import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode

from interceptors import (
    Breaker,
    Bulkhead,
    ClientPolicy,
    Fallback,
    RateLimit,
    Retry,
    RetryBudget,
    ServerPolicy,
    deadline,
    priority,
)
from interceptors._plans import plans
from tests.support.rig import SHAPES, WAIT, Code, failing
from tests.telemetry.observed import AIO_TELLS_ITS_TARGET, METHOD, Sdk, events

TRUSTING = {"*": ServerPolicy(trust_priority=True)}

ONE_CALL = RateLimit(per_second=0.001, burst=1)


def retrying(**settings):
    return Retry(**{"codes": ["UNAVAILABLE"], "initial_backoff": 0.001, **settings})


def stamp(seconds):
    return [("x-request-deadline", str(int((time.time() + seconds) * 1e6)))]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_has_one_span_on_each_side(any_rig, sdk, shape):
    inside = []
    server = any_rig.server(
        lambda _: inside.append(trace.get_current_span()) or b"ok", TRUSTING, **sdk.providers
    )
    client = any_rig.client(server, name="stock", **sdk.providers)
    with sdk.tracer.start_as_current_span("job") as job, priority("high"):
        assert client.call(shape, timeout=30).code is Code.OK
        assert trace.get_current_span() is job

    _, sent, served = sdk.spans(3)
    assert (sent.kind.name, served.kind.name) == ("CLIENT", "SERVER")
    assert sent.name == served.name == f"rig.Service/{shape}"
    assert sent.parent.span_id == job.context.span_id
    assert served.parent.span_id == sent.context.span_id
    assert inside[0].get_span_context() == served.context
    assert sent.status.status_code is served.status.status_code is StatusCode.UNSET
    common = {
        "rpc.system.name": "grpc",
        "rpc.method": f"rig.Service/{shape}",
        "rpc.status_code": "OK",
        "guard.priority": "high",
        "guard.enforced": True,
        "guard.time_left.entry": pytest.approx(25, abs=5.1),
        "guard.time_left.exit": pytest.approx(25, abs=5.1),
    }
    own = {"guard.name": "stock", "guard.deadline.source": "call", "guard.attempts": 1}
    # An interceptor is not told the target.
    if any_rig.client_kind == "sync" or (any_rig.client_kind == "aio" and AIO_TELLS_ITS_TARGET):
        own |= {"server.address": "127.0.0.1", "server.port": int(server.target.partition(":")[2])}
    first = {"guard.time_to_first_message": pytest.approx(5, abs=5)}
    if shape == "US" and first.keys() <= sent.attributes.keys():  # a reader that came late cannot tell
        own |= first
    assert dict(sent.attributes) == {**common, **own}
    assert served.attributes["guard.deadline.source"] in ("relative", "absolute")
    own = {"guard.attempt": 1, "guard.queue_wait": pytest.approx(5, abs=5)}
    own["guard.deadline.source"] = served.attributes["guard.deadline.source"]
    assert dict(served.attributes) == {**common, **own, **(first if shape in ("US", "SS") else {})}
    (attempt,) = events(sent, "guard.attempt")
    assert attempt == {"guard.attempt": 1, "rpc.status_code": "OK", "guard.duration": pytest.approx(5, abs=5)}


def test_the_deadline_shrinks_from_hop_to_hop(any_rig, sdk):
    def passing_on(server):
        client = any_rig.client(server, {"*": ClientPolicy(margin=2)}, **sdk.providers)
        return any_rig.server(lambda visit: client.call().unwrap(), **sdk.providers)

    first = passing_on(passing_on(any_rig.server(**sdk.providers)))
    assert any_rig.client(first, **sdk.providers).call(timeout=30).code is Code.OK

    spans = sdk.spans(6)
    assert [span.parent.span_id for span in spans[1:]] == [span.context.span_id for span in spans[:-1]]
    a, b, c = [span.attributes["guard.time_left.entry"] for span in spans[1::2]]
    assert 30.01 > a > b + 1.9 > c + 3.8
    assert [span.attributes["guard.deadline.source"] for span in spans[::2]] == ["call", *["inherited"] * 2]
    assert all(s.attributes["guard.time_left.exit"] < s.attributes["guard.time_left.entry"] for s in spans)


def test_the_span_says_who_set_the_deadline(rig, sdk):
    server = rig.server(policies={"rig.Capped": ServerPolicy(timeout=9)}, **sdk.providers)
    bare = rig.client(server, guard=None)
    bare.call()
    bare.call(timeout=30)
    bare.call(timeout=30, metadata=stamp(20))
    bare.call("rig.Capped/UU", timeout=30)
    bare.call(timeout=30, metadata=[("x-request-deadline", "soon")])
    spans = sdk.spans(5)
    sources = [span.attributes["guard.deadline.source"] for span in spans]
    assert sources == ["none", "relative", "absolute", "server_policy", "relative"]
    assert "guard.time_left.entry" not in spans[0].attributes
    assert [span.attributes.get("guard.deadline.ignored") for span in spans] == [*[None] * 4, True]

    client = rig.client(server, {"rig.Capped": ClientPolicy(timeout=9)}, **sdk.providers)
    client.call()
    client.call("rig.Capped/UU", timeout=30)
    with deadline.after(9):
        client.call(timeout=30)
    sources = [span.attributes["guard.deadline.source"] for span in sdk.spans(3, "CLIENT")]
    assert sources == ["none", "policy", "inherited"]


@pytest.mark.parametrize("shape", ["UU", "US"])
def test_every_attempt_is_an_event_and_a_server_span(any_rig, sdk, shape):
    server = any_rig.server(failing(Code.UNAVAILABLE, 2), **sdk.providers)
    client = any_rig.client(server, {"*": ClientPolicy(retry=retrying())}, **sdk.providers)
    assert client.call(shape).code is Code.OK

    sent, served = sdk.span("CLIENT"), sdk.spans(3, "SERVER")
    expected = [(1, "UNAVAILABLE"), (2, "UNAVAILABLE"), (3, "OK")]
    for facts in (events(sent, "guard.attempt"), [span.attributes for span in served]):
        assert [(each["guard.attempt"], each["rpc.status_code"]) for each in facts] == expected
    assert (sent.attributes["guard.attempts"], sent.status.status_code) == (3, StatusCode.UNSET)
    assert {span.parent.span_id for span in served} == {sent.context.span_id}


@pytest.mark.parametrize(
    ("reason", "retry", "shape", "trailers"),
    [
        ("attempts", retrying(), "UU", ()),
        ("not_safe", Retry(), "UU", ()),
        ("stream", retrying(), "SU", ()),
        ("pushback", retrying(), "UU", (("grpc-retry-pushback-ms", "-1"),)),
        ("deadline", retrying(initial_backoff=100, max_backoff=100), "UU", ()),
        ("budget", retrying(budget=RetryBudget(ratio=0.001, min_per_second=0, burst=1)), "UU", ()),
    ],
)
def test_a_withheld_retry_says_why(rig, sdk, reason, retry, shape, trailers):
    server = rig.server(failing(Code.UNAVAILABLE, trailers=trailers))
    rig.client(server, {"*": ClientPolicy(retry=retry)}, **sdk.providers).call(shape, timeout=30)
    assert sdk.span("CLIENT").attributes["guard.retry.withheld"] == reason
    assert sdk.point("guard.client.retries_withheld", guard_reason=reason).value == 1


@pytest.mark.parametrize("shape", SHAPES)
def test_a_servers_refusal_shows_on_both_sides(any_rig, sdk, shape):
    server = any_rig.server(policies={"*": ServerPolicy(rate_limit=ONE_CALL)}, **sdk.providers)
    client = any_rig.client(server, **sdk.providers)
    assert [client.call(shape).code for _ in range(2)] == [Code.OK, Code.RESOURCE_EXHAUSTED]

    sent, served = sdk.spans(2, "CLIENT")[1], sdk.spans(2, "SERVER")[1]
    assert served.attributes["guard.refused"] == "rate_limited"
    assert served.attributes["rpc.status_code"] == "RESOURCE_EXHAUSTED"
    assert events(served, "guard.refusal") == [{"guard.reason": "rate_limited", "guard.enforced": True}]
    assert [attempt["guard.refused"] for attempt in events(sent, "guard.attempt")] == ["rate_limited"]


def test_an_expired_call_has_negative_time_left(any_rig, sdk):
    server = any_rig.server(**sdk.providers)
    any_rig.client(server, guard=None).call(timeout=30, metadata=stamp(-5))
    facts = sdk.span("SERVER").attributes
    assert (facts["guard.refused"], facts["error.type"]) == ("expired", "DEADLINE_EXCEEDED")
    assert facts["guard.time_left.entry"] < -4


@pytest.mark.parametrize("shape", SHAPES)
def test_a_local_refusal_has_no_attempt(any_rig, sdk, shape):
    any_rig.client(any_rig.server(), **sdk.providers).call(shape, timeout=0)
    sent = sdk.span("CLIENT")
    assert (sent.attributes["guard.refused"], sent.attributes["guard.attempts"]) == ("expired", 0)
    assert sent.attributes["error.type"] == "DEADLINE_EXCEEDED"
    assert [event.name for event in sent.events] == ["guard.refusal"]


def test_breaker_changes_are_events(rig, sdk):
    now = [0.0]
    policies = {"*": ClientPolicy(breaker=Breaker(consecutive_failures=1))}
    server = rig.server(failing(Code.INTERNAL, 1))
    client = rig.client(server, policies, clock=lambda: now[0], **sdk.providers)
    client.call()
    client.call()
    now[0] += 60
    client.call()

    spans = sdk.spans(3)
    changes = [[event["guard.breaker.state"] for event in events(span, "guard.breaker")] for span in spans]
    assert changes == [["open"], [], ["half-open", "closed"]]
    assert spans[1].attributes["guard.refused"] == "breaker_open"


def test_observing_records_what_would_have_happened(rig, sdk):
    policies = {"*": ServerPolicy(rate_limit=ONE_CALL, enforce=False)}
    server = rig.server(failing(Code.UNAVAILABLE), policies, **sdk.providers)
    client = rig.client(server, {"*": ClientPolicy(retry=retrying(), enforce=False)}, **sdk.providers)
    client.call()
    client.call()

    sent, served = sdk.spans(2, "CLIENT")[1].attributes, sdk.spans(2, "SERVER")[1].attributes
    assert (sent["guard.would_retry"], sent["guard.attempts"], sent["guard.enforced"]) == (True, 1, False)
    assert (served["guard.would_refuse"], served["guard.enforced"]) == ("rate_limited", False)
    assert "guard.refused" not in served
    assert sdk.point("guard.refusals", guard_enforced=False).value == 1
    assert sdk.point("guard.client.retries", guard_enforced=False).value == 2


def test_a_degraded_answer_is_marked(any_rig, sdk):
    policies = {"*": ClientPolicy(fallback=Fallback(lambda request, error: b"stale"))}
    client = any_rig.client(any_rig.server(failing(Code.UNAVAILABLE)), policies, **sdk.providers)
    assert client.call().messages == [b"stale"]
    facts = sdk.span("CLIENT").attributes
    assert (facts["guard.degraded"], facts["rpc.status_code"]) == ("function", "OK")
    assert sdk.point("guard.client.fallbacks", guard_source="function").value == 1


@pytest.mark.parametrize(
    ("handler", "code", "servers_fault"),
    [
        (failing(Code.NOT_FOUND), "NOT_FOUND", False),
        (failing(Code.INTERNAL), "INTERNAL", True),
        (lambda visit: 1 / 0, "UNKNOWN", True),
    ],
)
@pytest.mark.parametrize("shape", ["UU", "SS"])
def test_only_a_servers_own_faults_are_its_errors(any_rig, sdk, handler, code, servers_fault, shape):
    any_rig.client(any_rig.server(handler, **sdk.providers), **sdk.providers).call(shape)
    sent, served = sdk.span("CLIENT"), sdk.span("SERVER")
    assert sent.attributes["rpc.status_code"] == served.attributes["rpc.status_code"] == code
    assert (sent.status.status_code, sent.attributes["error.type"]) == (StatusCode.ERROR, code)
    assert (served.status.status_code is StatusCode.ERROR) == servers_fault
    assert served.attributes.get("error.type") == (code if servers_fault else None)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_cancelled_call_ends_both_spans(rig, sdk, shape):
    server = rig.server(lambda visit: visit.ended.wait(WAIT) and b"late", **sdk.providers)
    pending = rig.client(server, **sdk.providers).start(shape)
    server.visited(1)
    pending.cancel()
    assert [span.attributes["rpc.status_code"] for span in sdk.spans(2)] == ["CANCELLED"] * 2


def test_the_server_span_covers_the_wait_for_a_slot(any_rig, sdk):
    handler, release = any_rig.holding()
    server = any_rig.server(handler, {"*": ServerPolicy(bulkhead=Bulkhead(1))}, **sdk.providers)
    client = any_rig.client(server)
    client.start()
    server.visited(1)
    client.start()
    server.reaches(1, waiting=1)
    began = time.monotonic()
    time.sleep(0.02)
    held = time.monotonic() - began
    release.set()

    second = sdk.spans(2)[1]
    assert (second.end_time - second.start_time) / 1e9 >= second.attributes["guard.queue_wait"] >= held
    assert sdk.point("guard.queue.wait", guard_side="server").max >= held


def test_a_span_open_while_the_server_starts_is_no_parent(sdk, rig):
    run = rig.run
    rig.run = lambda coroutine, context=None: run(coroutine)
    with sdk.tracer.start_as_current_span("start-up"):
        server = rig.server(**sdk.providers)
    rig.client(server, guard=None).call()
    assert sdk.span("SERVER").parent is None


def test_an_unsampled_call_tells_the_next_hop_and_is_still_measured(rig):
    sdk = Sdk(sampler=ALWAYS_OFF)
    server = rig.server()
    rig.client(server, **sdk.providers).call()
    assert int(server.visits[0].metadata["traceparent"][-2:], 16) & 1 == 0
    assert sdk.point("rpc.client.call.duration").count == 1
    assert sdk.ended() == []


def test_callers_cannot_put_their_text_into_attributes(rig, sdk, monkeypatch):
    monkeypatch.setattr(plans, "MAX_METHODS", 1)
    client = rig.client(rig.server(**sdk.providers), guard=None)
    client.call()
    for number in range(3):
        keys = ("x-request-priority", "x-request-attempt", "x-request-deadline", "traceparent")
        client.call(f"junk.Service/{number}UU", metadata=[(key, "junk") for key in keys])

    spans = sdk.spans(4)
    assert [span.attributes["rpc.method"] for span in spans] == [METHOD, *["_OTHER"] * 3]
    assert [span.name for span in spans] == [METHOD, *["grpc"] * 3]
    assert not any("junk" in span.to_json() for span in spans)
    assert sdk.point("guard.server.no_deadline", rpc_method="_OTHER").value == 3


def test_a_sampler_sees_what_is_known_on_entry(rig, sdk, monkeypatch):
    seen, decide = {}, sdk.tracers.sampler.should_sample

    def should_sample(parent, trace_id, name, kind, attributes, *more):
        seen[kind.name] = dict(attributes)
        return decide(parent, trace_id, name, kind, attributes, *more)

    monkeypatch.setattr(sdk.tracers.sampler, "should_sample", should_sample)
    client = rig.client(rig.server(policies=TRUSTING, **sdk.providers), **sdk.providers)
    assert client.call(timeout=30, metadata=[("x-request-priority", "high")]).code is Code.OK
    for kind in ("CLIENT", "SERVER"):
        assert (seen[kind]["rpc.method"], seen[kind]["guard.priority"]) == (METHOD, "high")
        assert 0 < seen[kind]["guard.time_left.entry"] < 31
