"""`ServerPolicy.refusal_code` changes a refusal's status, and nothing that a guarded client makes of it."""

import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientPolicy,
    Fallback,
    RateLimit,
    Resume,
    Retry,
    ServerGuard,
    ServerPolicy,
    Shed,
    Throttle,
    refusal,
)
from interceptors._cli.suggest import policy_file
from interceptors._policies.traffic import Traffic
from interceptors.testing import ManualClock
from tests.replicas.fleet import Fleet
from tests.streams.tools import Rig
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code
from tests.telemetry.observed import Sdk

FULL = Bulkhead(1, max_queue=0)
each_code = pytest.mark.parametrize("code", [Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED])


def full_server(rig, code, **policy):
    """A server whose one slot is taken, and the event that frees it."""
    handler, release = rig.holding()
    server = rig.server(handler, {"*": ServerPolicy(refusal_code=code, **(policy or {"bulkhead": FULL}))})
    rig.client(server, guard=None).start("UU")
    server.visited(1)
    return server, release


@pytest.mark.parametrize("kind", ["sync", "aio", "plain"])
@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"bulkhead": FULL}, "bulkhead_full"),
        ({"bulkhead": Bulkhead(2, max_queue=0), "shed": Shed(max_limit=1)}, "shed"),
        ({"rate_limit": RateLimit(0.001, burst=1)}, "rate_limited"),
    ],
)
def test_each_refusal_for_load_has_the_chosen_status(kind, policy, reason):
    with Rig("sync", kind) as rig:
        client = rig.client(full_server(rig, "UNAVAILABLE", **policy)[0], guard=None)
        for shape in SHAPES * 3:  # the later ones are refused at first sight
            outcome = client.call(shape)
            assert (outcome.code, refusal(outcome.error).reason) == (Code.UNAVAILABLE, reason)


def test_a_call_that_ran_out_of_time_keeps_its_status(rig):
    server, _ = full_server(rig, "UNAVAILABLE", bulkhead=Bulkhead(1), timeout=WAIT)
    assert rig.client(server, guard=None).call(timeout=0.3).code == Code.DEADLINE_EXCEEDED


@each_code
def test_a_write_that_was_refused_is_retried(rig, code):
    server, _ = full_server(rig, code)
    outcome = rig.client(server, {"*": ClientPolicy(retry=Retry(max_attempts=3))}).call(timeout=WAIT)
    assert outcome.code == code and not refusal(outcome.error).may_have_run
    assert server.guard.snapshot()["methods"]["rig.Service/UU"]["refusals"] == {"bulkhead_full": 3}


@each_code
@pytest.mark.parametrize("breaker", [Breaker(), Breaker(failure_rate=0.5)])
def test_refusals_do_not_open_a_breaker(rig, code, breaker):
    client = rig.client(full_server(rig, code)[0], {"*": ClientPolicy(retry=None, breaker=breaker)})
    assert {refusal(client.call().error).reason for _ in range(60)} == {"bulkhead_full"}


@each_code
def test_refusals_start_a_throttle(rig, code):
    client = rig.client(full_server(rig, code)[0], {"*": ClientPolicy(retry=None, throttle=Throttle())})
    eventually(lambda: any(refusal(client.call().error).reason == "throttled" for _ in range(20)))


@each_code
def test_a_refusal_gets_a_fallback(rig, code):
    policy = ClientPolicy(retry=None, fallback=Fallback(lambda request, error: b"instead"))
    assert rig.client(full_server(rig, code)[0], {"*": policy}).call().messages == [b"instead"]


@each_code
def test_a_refused_write_goes_to_another_replica(code):
    with Rig("sync", "sync") as rig:
        client = Fleet(rig).client([full_server(rig, code)[0], rig.server()]).connected(2)
        assert {client.call(timeout=WAIT).code for _ in range(20)} == {Code.OK}


@each_code
def test_a_refusal_is_counted_by_its_reason(rig, code):
    sdk, (handler, _) = Sdk(), rig.holding()
    guard = ServerGuard({"*": ServerPolicy(bulkhead=FULL, refusal_code=code)}, **sdk.providers)
    server = rig.server(handler, guard=guard)
    rig.client(server, guard=None).start("UU")
    server.visited(1)
    assert rig.client(server, guard=None).call().code == code
    eventually(lambda: sdk.points("guard.refusals"))
    point = sdk.point("guard.refusals")
    assert (point.value, point.attributes["guard.reason"]) == (1, "bulkhead_full")


@each_code
def test_a_stream_that_is_refused_is_retried_and_not_resumed(rig, code):
    asked = []
    policy = ClientPolicy(
        resume=Resume(lambda request, last: asked.append(last)), retry=Retry(max_attempts=3)
    )
    server, _ = full_server(rig, code)
    outcome = rig.client(server, {"rig.Service/US": policy}).call("US", timeout=WAIT)
    assert outcome.code == code and not asked
    assert server.guard.snapshot()["methods"]["rig.Service/US"]["refusals"] == {"bulkhead_full": 3}


@each_code
def test_a_stream_goes_on_after_its_resumption_is_refused(rig, code):
    def handler(visit):
        yield b"%d" % visit.number
        if visit.number == 1:
            raise Abort(Code.UNAVAILABLE, "gone", ())

    server = rig.server(handler, {"*": ServerPolicy(rate_limit=RateLimit(1, burst=1), refusal_code=code)})
    policy = ClientPolicy(resume=Resume(lambda request, last: request))
    outcome = rig.client(server, {"rig.Service/US": policy}).call("US", timeout=WAIT)
    assert (outcome.code, outcome.messages) == (Code.OK, [b"1", b"2"])


@each_code
def test_refusals_are_no_reason_to_suggest_a_retry_of_unavailable(code):
    traffic = Traffic(ManualClock())
    traffic.ended(code.name, 0.01, 1, streams=False, events=["calls", "refused shed"])
    guards = [{"side": "client", "methods": {"a.B/C": {"traffic": traffic.snapshot()}}}]
    assert "UNAVAILABLE" not in policy_file([{"pid": 1, "guards": guards}])
