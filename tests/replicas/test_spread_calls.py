"""Which replica a call goes to, through real servers."""

import time

import pytest

from interceptors import Breaker, Bulkhead, ClientPolicy, RateLimit, Retry, ServerPolicy, _wire, refusal
from tests.support.components import eventually, free_port
from tests.support.rig import SHAPES, WAIT, Abort, Code, failing

READ = "rig.Reads/UU"
QUICK = {"*": ClientPolicy(retry=Retry(initial_backoff=0.001))}
MARK = ((_wire.DRAINING, "1"),)


def marking(visit):
    visit.context.set_trailing_metadata(MARK)
    return b"ok"


def until(client, condition, method="UU", **options):
    """Calls until the condition holds, and returns the calls' codes."""
    codes = []
    eventually(lambda: codes.append(client.call(method, **options).code) or condition())
    return codes


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_reaches_every_replica(fleet, shape):
    servers = fleet.servers(3)
    client = fleet.client(servers)
    assert set(until(client, lambda: all(server.visits for server in servers), shape)) == {Code.OK}
    assert client.start(shape).result().messages == [b"ok"]
    eventually(lambda: set(client.replicas("in_flight").values()) == {0})
    assert client.replicas("attempts") == {server.target: len(server.visits) for server in servers}
    assert sum(client.replicas("share").values()) == pytest.approx(1)


@pytest.mark.parametrize("enforce", [True, False])
def test_a_dead_replica_costs_no_write_from_the_first_call_on(fleet, enforce):
    (server,) = fleet.servers(1)
    dead = [f"127.0.0.1:{free_port()}" for _ in range(4)]
    client = fleet.open([*dead, server.target], {"*": ClientPolicy(enforce=enforce)})
    first = [client.start(timeout=WAIT) for _ in range(10)]
    assert {call.result().code for call in first} | {client.call().code for _ in range(10)} == {Code.OK}
    assert len(server.visits) == 20


def test_a_replica_that_has_stopped_costs_no_write(fleet):
    servers = fleet.servers(2)
    client = fleet.client(servers)
    servers[0].stop()
    client.connected(1)
    assert {client.call().code for _ in range(20)} == {Code.OK}
    assert client.replicas()[servers[0].target] == "down"


def test_a_failing_replica_is_shunned_and_then_restored(fleet, caplog, monkeypatch):
    monkeypatch.setattr("interceptors._policies.replicas.load._PENALTY_FADES", 0.02)
    monkeypatch.setattr("interceptors._policies.replicas.ejection._FIRST_PROBE", 0.1)
    good, sick = fleet.rig.server(), fleet.rig.server(failing(Code.UNAVAILABLE))
    client = fleet.client([good, sick], QUICK)
    codes = until(client, lambda: client.replicas()[sick.target] == "shunned", READ)
    eventually(lambda: f"Replica {sick.target} (slot 1)" in caplog.text)
    sick.handler = good.handler
    codes += until(client, lambda: client.replicas()[sick.target] == "ready", READ)
    assert set(codes) == {Code.OK}


def test_a_write_that_may_have_run_is_not_sent_to_another_replica(fleet):
    servers = fleet.servers(2, failing(Code.UNAVAILABLE))
    assert fleet.client(servers, QUICK).call().code is Code.UNAVAILABLE
    assert sum(len(server.visits) for server in servers) == 1


@pytest.mark.parametrize("shape", ["UU", "US"])
def test_each_retry_goes_to_a_replica_that_the_call_has_not_used(fleet, shape):
    servers = fleet.servers(3, failing(Code.UNAVAILABLE))
    fleet.client(servers, QUICK).call(f"rig.Reads/{shape}")
    assert [len(server.visits) for server in servers] == [1, 1, 1]


def full_server(rig):
    hold, _ = rig.holding()
    full = rig.server(hold, {"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))})
    rig.client(full).start()
    full.reaches(1)
    return full


def test_a_write_refused_for_overload_goes_to_another_replica_at_once(fleet):
    full, free = full_server(fleet.rig), fleet.rig.server()
    never = Retry(initial_backoff=600, max_backoff=600)
    client = fleet.client([full, free], {"*": ClientPolicy(retry=never)})
    codes = until(client, lambda: client.replicas("failures")[full.target], timeout=WAIT)
    assert set(codes) == {Code.OK} and len(free.visits) == len(codes)
    assert client.state()["retries"] == 1


@pytest.mark.parametrize("retry", [None, Retry(max_attempts=1)])
def test_going_to_another_replica_needs_a_retry(fleet, retry):
    full, free = full_server(fleet.rig), fleet.rig.server()
    client = fleet.client([full, free], {"*": ClientPolicy(retry=retry)})
    assert until(client, lambda: client.replicas("failures")[full.target])[-1] is Code.RESOURCE_EXHAUSTED


def test_a_rate_limit_keeps_its_pushback_and_is_no_fault_of_the_replica(fleet):
    servers = fleet.servers(2, policies={"*": ServerPolicy(rate_limit=RateLimit(per_second=0.001, burst=1))})
    client = fleet.client(servers)
    outcomes = [client.call(timeout=WAIT) for _ in range(8)]
    assert refusal(outcomes[-1].error).reason == "rate_limited"
    assert sum(client.replicas("attempts").values()) == 8
    assert set(client.replicas("failures").values()) == {0}


@pytest.mark.parametrize(
    ("code", "trailers"), [(Code.INVALID_ARGUMENT, ()), (Code.UNKNOWN, ((_wire.PUSHBACK, "-1"),))]
)
def test_bad_requests_and_failures_further_down_are_not_the_replicas(fleet, monkeypatch, code, trailers):
    monkeypatch.setattr("interceptors._policies.replicas.load.Load.penalize", lambda *_: None)
    good, blameless = fleet.rig.server(), fleet.rig.server(failing(code, trailers=trailers), guard=None)
    client = fleet.client([good, blameless])
    until(client, lambda: len(blameless.visits) >= 15)
    assert client.replicas()[blameless.target] == "ready"


def test_the_breaker_opens_only_when_no_replica_answers(fleet):
    good, sick = fleet.rig.server(), fleet.rig.server(failing(Code.UNAVAILABLE))
    client = fleet.client([good, sick], {"*": ClientPolicy(breaker=Breaker(consecutive_failures=1))})
    until(client, lambda: sick.visits)
    assert client.state()["breaker"] == "closed"
    good.handler = sick.handler
    until(client, lambda: client.state()["breaker"] == "open")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_draining_replica_gets_no_more_calls_until_no_other_is_left(fleet, shape):
    staying, leaving = fleet.rig.server(), fleet.rig.server(marking, guard=None)
    client = fleet.client([staying, leaving])
    until(client, lambda: leaving.visits, shape)
    eventually(lambda: client.replicas()[leaving.target] == "draining")
    assert {client.call(shape).code for _ in range(15)} == {Code.OK}
    assert len(leaving.visits) == 1
    staying.stop()
    client.connected(1)
    assert client.call(shape).code is Code.OK


def test_a_drain_that_begins_under_steady_calls_is_noticed_and_a_withdrawn_one_too(fleet):
    server = fleet.rig.server(guard=None)
    client, unmarked = fleet.client([server]), server.handler
    until(client, lambda: len(server.visits) > 5)
    server.handler = marking
    until(client, lambda: client.replicas() == {server.target: "draining"})
    for _ in range(5):
        assert client.call().code is Code.OK and client.replicas() == {server.target: "draining"}
    server.handler = unmarked
    until(client, lambda: client.replicas() == {server.target: "ready"})


def test_an_ending_with_the_drain_mark_does_not_count_against_the_breaker(rig):
    def cut(visit):
        yield b"first"
        raise Abort(Code.UNAVAILABLE, "stopping", MARK)

    client = rig.client(
        rig.server(cut, guard=None), {"*": ClientPolicy(breaker=Breaker(consecutive_failures=1))}
    )
    assert client.call("US").code is Code.UNAVAILABLE
    assert client.state("US")["breaker"] == "closed"


def test_quiet_streams_do_not_keep_unary_calls_from_their_replica(fleet):
    hold, _ = fleet.rig.holding()
    servers = fleet.servers(2, lambda visit: hold(visit) if visit.method.endswith("US") else b"ok")
    client = fleet.client(servers)
    for _ in range(3):
        client.start("US")
    eventually(lambda: sorted(len(server.visits) for server in servers) == [1, 2])
    until(client, lambda: all(len(server.visits) > 3 for server in servers))


def test_clock_skew_is_kept_for_each_replica(fleet):
    def ahead(visit):
        visit.context.set_trailing_metadata([(_wire.SERVER_TIME, _wire.format_time(time.time() + visit.by))])
        return b"ok"

    def by(seconds):
        return lambda visit: setattr(visit, "by", seconds) or ahead(visit)

    servers = [fleet.rig.server(by(seconds), guard=None) for seconds in (0, 40)]
    client = fleet.client(servers)
    until(client, lambda: all(len(server.visits) > 1 for server in servers), timeout=100)
    sent = [_wire.parse_time(server.visits[-1].metadata[_wire.DEADLINE]) for server in servers]
    assert sent[1] - sent[0] == pytest.approx(40, abs=15)


def test_a_call_that_waits_for_a_slot_holds_no_replica(fleet):
    hold, release = fleet.rig.holding()
    servers = fleet.servers(2, hold)
    client = fleet.client(servers, {"*": ClientPolicy(bulkhead=Bulkhead(1, max_queue=1, max_wait=WAIT))})
    running, waiting, refused = client.start(), client.start(), client.start()
    assert refused.result().code is Code.RESOURCE_EXHAUSTED
    eventually(lambda: sum(client.replicas("in_flight").values()) == 1)
    release.set()
    assert running.result().code is waiting.result().code is Code.OK
    assert sum(client.replicas("attempts").values()) == 2
