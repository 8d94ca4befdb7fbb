import time

import pytest

from interceptors import ClientPolicy, Refusal, ServerPolicy, deadline, priority, refusal
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, failing


def header(seconds):
    return [("x-request-deadline", str(int((time.time() + seconds) * 1e6)))]


def test_a_call_passes_unchanged(rig, shape):
    def handler(visit):
        visit.context.set_trailing_metadata((("mine", "1"), ("mine-bin", b"\0")))
        return b"".join(visit.requests)

    server = rig.server(handler)
    outcome = rig.client(server).call(shape, metadata=[("a", "1"), ("a", "2"), ("b-bin", b"\xff")])
    assert (outcome.code, outcome.messages) == (Code.OK, [b"hello"])
    assert outcome.trailers == {"mine": "1", "mine-bin": b"\0"}
    (visit,) = server.visits
    sent = [pair for pair in visit.pairs if pair[0] not in ("user-agent", "x-request-tag")]
    assert (sent, visit.remaining) == ([("a", "1"), ("a", "2"), ("b-bin", b"\xff")], None)


def test_both_deadlines_are_sent_once(rig, shape):
    server = rig.server()
    client = rig.client(server)
    slowest = client.compare_clocks(server, shape)
    before = time.time()
    assert client.call(shape, timeout=100, metadata=header(5000)).code is Code.OK
    visit = server.visits[-1]
    assert "x-request-tag" not in visit.metadata  # one entry is all that a healthy call pays for
    (absolute,) = [int(value) / 1e6 for key, value in visit.pairs if key == "x-request-deadline"]
    assert before + 100 - WAIT < absolute <= time.time() + 100 + slowest
    assert 100 - WAIT < visit.remaining <= absolute - before and visit.native_remaining + WAIT > 100


def test_a_deadline_and_a_priority_travel_down(rig, shape):
    leaf = rig.server()
    onward = rig.client(leaf)
    middle = rig.server(lambda visit: onward.call(shape).unwrap())
    client = rig.client(middle)
    assert client.call(shape).code is Code.OK
    with priority("low"):
        assert client.call(shape, timeout=50).code is Code.OK
    free, bound = leaf.visits
    assert free.remaining is None and "x-request-priority" not in free.metadata
    assert 0 < bound.remaining < middle.visits[1].remaining < 50
    assert bound.metadata["x-request-priority"] == "low"


def test_a_call_with_no_time_left_is_not_sent(rig, shape):
    server = rig.server()
    client = rig.client(server)
    with deadline.after(0):
        outcome = client.call(shape)
    assert outcome.code is Code.DEADLINE_EXCEEDED
    assert f"/rig.Service/{shape}" in outcome.details and "inherited" in outcome.details
    assert refusal(outcome.error) == Refusal("expired", local=True, may_have_run=False)
    assert client.call(shape, timeout=0).code is Code.DEADLINE_EXCEEDED
    assert not server.visits


def test_an_expired_call_never_reaches_the_handler(rig, shape):
    server = rig.server()
    observing = rig.client(server, {"*": ClientPolicy(enforce=False)})  # so it sends the header as it is
    outcome = observing.call(shape, timeout=30, metadata=header(-1))
    assert outcome.code is Code.DEADLINE_EXCEEDED and not server.visits
    assert outcome.trailers["x-refused"] == f"expired /rig.Service/{shape}"
    assert refusal(outcome.error) == Refusal("expired", local=False, may_have_run=False)


def test_bad_metadata_fails_no_live_call(rig, shape):
    server = rig.server()
    client = rig.client(server, guard=None)
    now = time.time()
    values = ["soon", "", "-1", "9" * 500, str(int(now)), str(int(now * 1e3)), str(int(now * 1e9))]
    for value in [*values, header(-3600)[0][1]]:
        metadata = [(key, value) for key in ("x-request-deadline", "x-request-priority", "x-request-attempt")]
        assert client.call(shape, timeout=100, metadata=metadata).code is Code.OK
    assert client.call(shape, timeout=100, metadata=header(-1) * 2).code is Code.OK
    assert all(visit.remaining > 100 - WAIT for visit in server.visits)
    assert server.guard.snapshot()["methods"][f"rig.Service/{shape}"]["ignored_deadlines"] == 9


def test_a_timeout_for_everything_spares_streams(rig, shape):
    server = rig.server()
    rig.client(server, {"*": ClientPolicy(timeout=60)}).call(shape)
    rig.client(server, {f"rig.Service/{shape}": ClientPolicy(timeout=60)}).call(shape, timeout=500)
    capped = rig.server(policies={"*": ServerPolicy(timeout=60)})
    rig.client(capped).call(shape)
    assert (server.visits[0].remaining is None) == (capped.visits[0].remaining is None) == (shape != "UU")
    assert server.visits[1].remaining <= 60


def test_a_server_policy_ends_a_call_that_has_no_deadline(rig, shape):
    def handler(visit):
        eventually(lambda: deadline.remaining() == 0)
        return b"late"

    server = rig.server(handler, {f"rig.Service/{shape}": ServerPolicy(timeout=0.03)})
    outcome = rig.client(server).call(shape)
    assert (outcome.code, outcome.messages) == (Code.DEADLINE_EXCEEDED, [])
    assert "ServerPolicy.timeout = 0.03 s" in outcome.details


def test_a_failed_check_is_deadline_exceeded(rig, shape):
    def handler(visit):
        with deadline.after(0):
            deadline.check()

    outcome = rig.client(rig.server(handler)).call(shape)
    assert outcome.code is Code.DEADLINE_EXCEEDED and "x-refused" not in outcome.trailers


def test_a_cancelled_call_makes_no_more_calls(rig, shape):
    leaf = rig.server()
    onward, outcomes, entered, go = rig.client(leaf), [], rig.event(), rig.event()

    def handler(visit):
        entered.set()
        go.wait(WAIT)
        # The guard may learn of the cancellation a moment after the handler.
        outcomes.append(eventually(lambda: (outcome := onward.call()).code is not Code.OK and outcome))
        with deadline.detached():
            outcomes.append(onward.call())
        return b""

    # An async handler ends when it is cancelled. tests/integration/test_outliving_work.py has what follows.
    middle = rig.server(handler, kind="plain" if rig.server_kind == "aio" else None)
    pending = rig.client(middle).start(shape)
    assert entered.wait(WAIT)
    pending.cancel()
    assert pending.result().code is Code.CANCELLED
    go.set()
    eventually(lambda: len(outcomes) == 2)
    assert refusal(outcomes[0].error) == Refusal("cancelled", local=True, may_have_run=False)
    assert outcomes[1].code is Code.OK


@pytest.mark.parametrize(
    ("service", "below", "above"),
    [
        ("Service", Code.UNAVAILABLE, Code.UNKNOWN),
        ("Reads", Code.UNAVAILABLE, Code.UNAVAILABLE),
        ("Service", Code.DEADLINE_EXCEEDED, Code.DEADLINE_EXCEEDED),
    ],
)
def test_an_escaped_outage_is_not_retried_further_up(rig, shape, service, below, above):
    onward = rig.client(rig.server(failing(below)))
    middle = rig.server(lambda visit: onward.call().unwrap())
    outcome = rig.client(middle).call(f"rig.{service}/{shape}")
    assert (outcome.code, outcome.trailers, len(middle.visits)) == (
        above,
        {"grpc-retry-pushback-ms": "-1"},
        1,
    )
    assert "failure 1" not in outcome.details


@pytest.mark.parametrize("below", [Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED])
def test_an_error_in_nested_groups_is_mapped_as_if_it_were_alone(rig, shape, below):
    onward = rig.client(rig.server(failing(below)))

    def handler(visit):
        error = onward.call().error
        if visit.requests == [b"alone"]:
            raise error
        raise ExceptionGroup("outer", [ExceptionGroup("inner", [error, error]), ValueError("later")])

    client = rig.client(rig.server(handler))
    alone, grouped = (client.call(f"rig.Reads/{shape}", request) for request in (b"alone", b"grouped"))
    assert (grouped.code, grouped.details, grouped.trailers) == (below, alone.details, alone.trailers)
