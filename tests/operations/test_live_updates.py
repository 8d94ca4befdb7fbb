import json
import logging
import random
import threading

import pybreaker
import pytest

from interceptors import ClientGuard, ClientPolicy, Fallback, PolicyError, ServerGuard, ServerPolicy
from interceptors.testing import ManualClock
from tests.operations.echo import CLIENTS, SERVERS, SERVICE
from tests.support.components import eventually
from tests.support.rig import SHAPES

UNARY = f"{SERVICE}/UU"
SIDES = [("server", kind) for kind in SERVERS] + [("client", kind) for kind in CLIENTS]


class Guarded:
    """A guard of either side, with a way to call through it."""

    def __init__(self, ops, side, kind):
        self.ops, self.side, self.clock = ops, side, ManualClock()
        self.guard = (ServerGuard if side == "server" else ClientGuard)(clock=self.clock)
        if side == "server":
            self.call = ops.connect(ops.serve(kind, self.guard))
        else:
            self.call = ops.connect(ops.serve("sync"), self.guard, kind)

    def set(self, **fields):
        self.guard.update_from_dict({SERVICE: fields})

    def bulkhead(self, slots, queue, **fields):
        self.set(bulkhead={"max_concurrent": slots, "max_queue": queue}, **fields)

    def hold(self, count, shape="UU"):
        return [self.ops.pool.submit(self.call, b"hold", shape) for _ in range(count)]

    def load(self):
        found = self.guard.snapshot()["compartments"].get(SERVICE, {})
        return found.get("in_use"), found.get("waiting")

    def reach(self, in_use, waiting):
        eventually(lambda: self.load() == (in_use, waiting))

    def drain(self, held):
        self.ops.release.set()
        assert [each.result().code for each in held] == ["OK"] * len(held)


@pytest.fixture(params=SIDES, ids="-".join)
def live(ops, request):
    return Guarded(ops, *request.param)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_raised_limit_admits_waiting_calls_at_once(live, ops, shape):
    live.bulkhead(1, 3)
    held = live.hold(4, shape)
    live.reach(1, 3)
    live.bulkhead(3, 3)
    assert live.load() == (3, 1)
    eventually(lambda: len(ops.seen) == 3)
    live.drain(held)
    live.reach(0, 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_lowered_limit_drops_nothing_and_counts_the_calls_inside(live, shape):
    live.bulkhead(3, 2)
    held = live.hold(5, shape)
    live.reach(3, 2)
    live.bulkhead(1, 0)
    assert live.load() == (3, 2)
    assert live.call(shape=shape).code == "RESOURCE_EXHAUSTED"
    live.drain(held)
    live.reach(0, 0)


def test_a_removed_limit_frees_new_calls_and_waiting_ones(live, ops):
    live.bulkhead(1, 2)
    held = live.hold(3)
    live.reach(1, 2)
    live.guard.update({})
    assert live.call().code == "OK"
    assert live.guard.snapshot()["compartments"] == {}
    eventually(lambda: len(ops.seen) == 4)
    live.drain(held)


def test_going_back_to_observing_refuses_nothing_more(live):
    live.bulkhead(1, 1)
    held = live.hold(2)
    live.reach(1, 1)
    assert live.call().code == "RESOURCE_EXHAUSTED"
    live.bulkhead(1, 1, enforce=False)
    assert live.call().code == "OK"
    live.drain(held)
    live.reach(0, 0)


def test_enforcing_counts_the_calls_that_began_while_observing(live, ops):
    live.bulkhead(1, 0, enforce=False)
    held = live.hold(2)
    eventually(lambda: len(ops.seen) == 2)
    live.bulkhead(1, 0)
    assert live.call().code == "RESOURCE_EXHAUSTED"
    live.drain(held)
    live.reach(0, 0)
    assert live.call().code == "OK"


def test_a_new_timeout_leaves_running_calls_alone(live, ops):
    held = live.hold(1)
    eventually(lambda: ops.seen)
    live.set(timeout="1us")
    assert live.call().code == "DEADLINE_EXCEEDED"
    live.drain(held)


def test_an_unchanged_rate_limit_keeps_its_tokens_and_a_changed_one_starts_full(live):
    limit = {"per_second": 0.001, "burst": 1}
    live.set(rate_limit=limit)
    assert live.call(timeout=30).code == "OK"
    live.set(rate_limit=limit, timeout="1m")
    assert live.call(timeout=30).code == "RESOURCE_EXHAUSTED"
    live.set(rate_limit=limit | {"burst": 2})
    assert [live.call(timeout=30).code for _ in range(3)] == ["OK", "OK", "RESOURCE_EXHAUSTED"]
    assert live.guard.snapshot()["methods"][UNARY]["refusals"] == {"rate_limited": 2}


@pytest.mark.parametrize("kind", CLIENTS)
def test_an_open_breaker_and_a_spent_budget_outlive_an_update(ops, kind):
    live = Guarded(ops, "client", kind)
    fields = {
        "retry": {"codes": ["UNAVAILABLE"], "initial_backoff": 0},
        "breaker": {"consecutive_failures": 3},
    }
    live.set(**fields)
    breaker = live.guard.breaker(UNARY)
    live.call(b"UNAVAILABLE")
    before = live.guard.snapshot()["methods"][UNARY]
    assert (before["breaker"], before["retry_budget"]) == ("open", 8)
    live.set(**fields, timeout=20)
    assert live.guard.snapshot()["methods"][UNARY] == before
    assert live.guard.breaker(UNARY) is breaker
    assert live.call().code == "UNAVAILABLE"
    live.set(breaker=False)
    assert live.call().code == "OK"


def test_a_bad_update_changes_nothing(live, tmp_path):
    live.bulkhead(1, 1)
    held = live.hold(2)
    live.reach(1, 1)
    before, path = live.guard.snapshot(), tmp_path / "policies.toml"
    good = f'[{live.side}."{SERVICE}"]\nbulkhead = {{ max_concurrent = 9 }}\n'
    for text in (good + "timeot = 1", good + "timeout =", good + '[server."a.B"]\nshed = 3', ""):
        path.write_text(text)
        with pytest.raises(PolicyError, match=r"policies\.toml"):
            live.guard.update_from_toml(path)
    for bad in (None, {"*": "fast"}, {"a b": ServerPolicy()}):
        with pytest.raises(PolicyError):
            live.guard.update(bad)
    after = live.guard.snapshot()
    assert "'a b'" in after["policies"]["error"]
    after["policies"].update(error=None, error_at=None)
    assert after == before
    path.write_text(good)
    live.guard.update_from_toml(path)
    assert live.load() == (2, 0)
    live.drain(held)


def test_an_update_that_fails_late_changes_nothing(ops):
    live = Guarded(ops, "server", "sync")
    live.bulkhead(1, 1)
    live.call()
    with pytest.raises(PolicyError, match="Redis URL"):
        live.bulkhead(5, 5, rate_limit={"per_second": 1, "redis": "redis://127.0.0.1:1?socket_timeout=soon"})
    assert live.guard.snapshot()["compartments"][SERVICE]["limit"] == 1


def test_updates_under_traffic_fail_no_call_and_leak_no_slot(live, ops):
    choose, done = random.Random(0), threading.Event()

    def traffic(shape):
        return {live.call(shape=shape).code for _ in range(30)}

    def churn():
        while not done.wait(0.002):
            fields = {"bulkhead": {"max_concurrent": choose.randint(1, 3), "max_queue": 50}}
            live.set(**choose.choice([fields, fields | {"enforce": False}, fields | {"timeout": 60}, {}]))

    updates = ops.pool.submit(churn)
    try:
        assert list(ops.pool.map(traffic, SHAPES)) == [{"OK"}] * 4
    finally:
        done.set()
    updates.result()
    live.bulkhead(1, 0)
    live.reach(0, 0)


def test_policies_made_in_code_stay_beneath_every_update(ops):
    base = {UNARY: ClientPolicy(fallback=Fallback(lambda request, error: b"stale"), timeout=1e-6)}
    guard = ClientGuard.from_dict({UNARY: {"timeout": 30}}, base=base)
    call = ops.connect(ops.serve("sync"), guard)
    assert call().responses == (b"hi",)
    guard.update_from_dict({UNARY: {"timeout": 20}})
    assert call(b"UNAVAILABLE").responses == (b"stale",)
    guard.update_from_dict({UNARY: {"timeout": 20, "fallback": False}})
    assert call(b"UNAVAILABLE").code == "UNAVAILABLE"


def test_only_a_change_is_logged_and_it_names_the_keys(own_log):
    own_log.set_level(logging.INFO, "interceptors")
    guard = ServerGuard.from_dict({"a.A": {"timeout": 1}, "b.B": {"timeout": 1}}, name="edge")
    for _ in range(3):
        guard.update_from_dict({"a.A": {"timeout": "1s"}, "c.C": {"timeout": 1}})
    assert own_log.messages == ["The server guard 'edge' has new policies for b.B, c.C"]


def test_a_key_that_matches_no_method_is_reported(live, caplog):
    live.guard.update_from_dict({SERVICE: {"timeout": 30}, "ops.Ecko": {"timeout": 30}})
    live.call()
    assert json.loads(json.dumps(live.guard.snapshot()))["unknown_keys"] == ["ops.Ecko"]
    assert "spelling" not in caplog.text  # the service has no proto, so the key may be for a method to come


def test_a_breaker_that_is_switched_off_and_on_starts_closed_with_its_listeners(ops):
    live, states = Guarded(ops, "client", "sync"), []

    class Listener(pybreaker.CircuitBreakerListener):
        def state_change(self, breaker, old, new):
            states.append(new.name)

    live.set(breaker={"consecutive_failures": 1})
    live.guard.breaker(UNARY).add_listener(Listener())
    live.call(b"UNAVAILABLE")
    live.set(breaker=False)
    live.set(breaker=False, timeout=30)
    assert live.guard.snapshot()["methods"][UNARY]["breaker"] is None
    live.set(breaker={"consecutive_failures": 1})
    assert live.call().code == "OK"
    live.call(b"UNAVAILABLE")
    assert states == ["open", "closed", "open"]
