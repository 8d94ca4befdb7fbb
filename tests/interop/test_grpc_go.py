"""grpc-go, with no guard, as caller and as backend."""

import json
import subprocess
import time

import pytest

from interceptors import Bulkhead, ClientPolicy, RateLimit, Retry, ServerPolicy, priority, refusal
from tests.interop.programs import GoServer
from tests.support.components import program
from tests.support.rig import Abort, Code, failing

RETRY_POLICY = {
    "maxAttempts": 5,
    "initialBackoff": "0.001s",
    "maxBackoff": "0.001s",
    "backoffMultiplier": 1,
    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
}
GO_RETRIES = ("-service-config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": RETRY_POLICY}]}))


def go_calls(server, *options, method="/rig.Service/UU"):
    command = [program("go-peer"), "-target", server.target, "-method", method, *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def script(failures, code, trailers=None):
    return json.dumps({"failures": failures, "code": code, "trailers": trailers}).encode()


def test_a_deadline_passes_from_go_through_a_guarded_service_to_go(any_rig):
    backend = GoServer(any_rig.stack)
    onward = any_rig.client(backend, {"*": ClientPolicy(margin=2)})
    middle = any_rig.server(lambda visit: onward.call(request=visit.requests[0]).unwrap())

    assert go_calls(middle, "-timeout", "30s", "-body", "hello")["response"] == "hello"
    seen = backend.next()
    assert 10 < seen["left"] < middle.visits[0].remaining - 1
    assert "x-request-deadline" not in seen["metadata"]  # it has not told its time

    told = {"x-server-time": str(int(time.time() * 1e6))}
    assert onward.call(request=script(99, 5, told), timeout=30).code is Code.NOT_FOUND
    backend.next()
    assert go_calls(middle, "-timeout", "30s", "-body", "hello")["response"] == "hello"
    seen = backend.next()
    (absolute,) = seen["metadata"]["x-request-deadline"]
    assert 10 < int(absolute) / 1e6 - seen["at"] < 28.1

    assert go_calls(middle)["code"] == "OK"
    seen = backend.next()
    assert seen["left"] is None
    assert "x-request-deadline" not in seen["metadata"]


def test_a_deadline_passes_through_a_go_service_between_guards(rig):
    leaf = rig.server()
    client = rig.client(GoServer(rig.stack, "-target", leaf.target), {"*": ClientPolicy(timeout=30)})
    assert client.call().messages == [b"ok"]
    assert 10 < leaf.visits[0].remaining < 32


def test_go_can_send_the_absolute_deadline(rig):
    server = rig.server()
    assert go_calls(server, "-timeout", "50s", "-absolute", "30s")["code"] == "OK"
    late = go_calls(server, "-timeout", "30s", "-absolute", "-1s")
    assert (late["code"], late["trailers"]["x-refused"]) == ("DeadlineExceeded", ["expired /rig.Service/UU"])
    assert int(late["trailers"]["x-server-time"][0]) / 1e6 == pytest.approx(time.time(), abs=20)
    (visit,) = server.visits
    assert 10 < visit.remaining < 30


def test_go_retries_wait_as_long_as_our_pushback_says(rig):
    # The clock stands still, so every attempt is told the same wait, however slow the machine.
    limit = RateLimit(per_second=5, burst=1)
    server = rig.server(policies={"*": ServerPolicy(rate_limit=limit)}, clock=lambda: 0.0)
    assert rig.client(server).call().code is Code.OK

    began = time.monotonic()
    outcome = go_calls(server, *GO_RETRIES)
    assert time.monotonic() - began >= 4 * 0.2
    assert (outcome["code"], outcome["trailers"]["grpc-retry-pushback-ms"]) == ("ResourceExhausted", ["200"])
    assert server.guard.snapshot()["methods"]["rig.Service/UU"]["refusals"] == {"rate_limited": 5}


@pytest.mark.parametrize(("guarded", "attempts"), [(True, 1), (False, 5)])
def test_go_does_not_retry_a_failure_from_further_down(rig, guarded, attempts):
    onward = rig.client(rig.server(failing(Code.UNAVAILABLE)))

    def handler(visit):
        raise Abort(onward.call().code)

    middle = rig.server(handler) if guarded else rig.server(handler, guard=None)
    assert go_calls(middle, *GO_RETRIES)["code"] == "Unavailable"
    assert len(middle.visits) == attempts


def test_go_does_not_retry_an_escaped_refusal_and_learns_its_reason(rig):
    full = rig.server(rig.holding()[0], {"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))})
    onward = rig.client(full, {"*": ClientPolicy(retry=None)})
    onward.start()
    full.visited(1)
    middle = rig.server(lambda visit: onward.call().unwrap())

    outcome = go_calls(middle, *GO_RETRIES, method="/rig.Reads/UU")
    assert (outcome["code"], len(middle.visits)) == ("Unavailable", 1)
    assert outcome["trailers"]["x-refused-downstream"] == ["bulkhead_full"]


def test_a_go_backend_is_retried_with_one_key_and_one_deadline(any_rig):
    backend = GoServer(any_rig.stack)
    policy = ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0.001), idempotency_key=True)
    with priority("low"):
        assert any_rig.client(backend, {"*": policy}).call(request=script(2, 14), timeout=30).code is Code.OK

    visits = backend.stop()
    sent = [seen["metadata"] for seen in visits]
    assert [each.get("x-request-attempt") for each in sent] == [None, ["1"], ["2"]]
    assert len({(*each["idempotency-key"], *each["x-request-priority"]) for each in sent}) == 1
    assert sent[0]["x-request-priority"] == ["low"]
    deadlines = [seen["at"] + int(seen["metadata"]["x-request-tag"][0].split()[1]) / 1e6 for seen in visits]
    assert max(deadlines) - min(deadlines) < 1


def test_a_go_backend_can_refuse_and_push_back(any_rig):
    backend = GoServer(any_rig.stack)
    client = any_rig.client(backend)
    refused = {"x-refused": "over_quota /rig.Service/UU"}

    waiting = script(1, 8, {**refused, "grpc-retry-pushback-ms": "300"})
    assert client.call(request=waiting, timeout=30).code is Code.OK
    first, second = backend.next(), backend.next()
    assert second["at"] - first["at"] >= 0.3

    final = client.call(request=script(1, 8, {**refused, "grpc-retry-pushback-ms": "-1"}))
    assert (refusal(final.error).reason, refusal(final.error).local) == ("over_quota", False)
    assert client.call(request=script(1, 8, {"x-refused": "shed /other.Service/Get"})).code is not Code.OK
    assert client.call(request=script(1, 14)).code is Code.UNAVAILABLE
    assert len(backend.stop()) == 3


def test_a_go_backend_stops_when_the_inherited_deadline_passes(rig):
    backend = GoServer(rig.stack)
    onward = rig.client(backend)
    middle = rig.server(lambda visit: onward.call(request=b'{"hang": true}').unwrap())
    assert go_calls(middle, "-timeout", "3s")["code"] == "DeadlineExceeded"
    assert backend.next()["left"] < 3.2
    assert backend.next() == {"ended": True}
