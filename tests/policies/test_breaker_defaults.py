"""The default rule, and which written settings replace it."""

import copy
import dataclasses
import math
import pickle
import tomllib

import pybreaker
import pytest

from interceptors import Breaker, ClientGuard, ClientPolicy, Retry, RetryBudget, Throttle
from interceptors.__main__ import _main
from interceptors._config import spelling, values
from interceptors._config.schema import fields_of
from interceptors._policies.breaker import Failed
from tests.policies.test_breaker import ERROR, Bench


def fail(bench, permit, took=0.0, timed_out=False):
    return bench.circuit.failed(permit, ERROR, Failed(took, timed_out, reach=took if timed_out else math.inf))


def until_open(bench, pause=0.0, timeout=None):
    """How many failures that takes. With a `timeout`, they are timeouts."""
    for failures in range(1, 10_000):
        bench.clock.advance(pause)
        if fail(bench, bench.circuit.admit(timeout or math.inf), timeout or 0, bool(timeout)):
            return failures


def answer(bench, count, pause):
    for _ in range(count):
        bench.clock.advance(pause)
        bench.play(".")


def test_ten_in_a_row_open_a_healthy_backends_breaker():
    bench = Bench()
    assert bench.play("." * 100 + "x" * 9) == "closed" and bench.play("x") == "open"


@pytest.mark.parametrize(
    ("history", "failures"), [("x.", 100), ("x" * 8 + ".", 800), ("x." * 200, 18), ("xxxx." * 200, 71)]
)
def test_answers_among_failures_are_remembered(history, failures):
    bench = Bench()
    bench.play(history)
    assert until_open(bench) == failures


def test_they_are_forgotten_after_a_healthy_second():
    bench = Bench()
    until_open(bench)
    answer(bench, 10, 0.25)
    assert bench.circuit.healthy and until_open(bench) == 10


def test_a_batch_of_answers_is_no_healthy_second():
    bench = Bench()
    bench.play("x" * 9 + "." * 100)
    assert until_open(bench) == 900


def test_an_answer_to_a_call_from_before_the_failures_is_not_remembered():
    bench = Bench()
    early = bench.circuit.admit()
    bench.play("xxx")
    bench.circuit.succeeded(early)
    assert until_open(bench) == 10


def test_no_history_explains_a_run_of_half_a_minute():
    bench = Bench()
    bench.play("x" * 9 + ".")
    assert until_open(bench, pause=1) == 31


@pytest.mark.parametrize(("took", "patience"), [(0.001, 0.5), (2, 4)])
def test_a_probe_that_stays_open_far_longer_than_the_failures_closes_it(took, patience):
    bench = Bench()
    for _ in range(10):
        fail(bench, bench.circuit.admit(), took)
    bench.clock.advance(0.25)
    assert bench.circuit.admit(is_sent=lambda: True).probe
    for pause, state in [(patience - 0.125, "open"), (0.125, "closed")]:
        bench.clock.advance(pause)
        bench.circuit.admit()
        assert bench.circuit.current_state == state
    assert until_open(bench) == 10


def test_calls_in_flight_at_the_first_failure_never_open_it():
    bench = Bench()
    for permit in [bench.circuit.admit() for _ in range(100)]:
        bench.clock.advance(0.1)
        assert fail(bench, permit, 5, timed_out=True) is None
    assert bench.play("x") == "open"


def test_slower_calls_in_flight_keep_it_closed_while_they_are_one_in_twenty():
    bench = Bench()
    bench.play("x")
    bench.circuit.admit()
    bench.clock.advance(0.1)
    assert bench.play("x" * 20) == "open" and bench.circuit.fail_counter == 21


def test_probes_go_five_times_a_second_and_unused_turns_are_saved():
    bench = Bench()
    bench.play("x" * 10)
    probes = [bench.clock.advance(0.01) or bench.circuit.admit() for _ in range(1010)]
    assert sum(probe is not None for probe in probes) == 50 and bench.changes == ["open"]
    for _ in range(600):
        bench.clock.advance(1)
        assert bench.circuit.admit() is not None
    assert sum(bench.circuit.admit() is not None for _ in range(100)) in (9, 10)
    assert bench.circuit.succeeded(next(filter(None, probes))) == "closed"
    assert bench.changes == ["open", "half-open", "closed"]


def test_waiting_on_a_hung_backend_is_no_pause():
    bench = Bench()
    bench.play("x" * 10)
    bench.clock.advance(3)
    batch = [bench.circuit.admit() for _ in range(100)]
    bench.clock.advance(5)
    for permit in batch:
        fail(bench, permit, 5, timed_out=True)
    assert sum(bench.circuit.admit() is not None for _ in range(100)) in (10, 11)


def test_a_whole_batch_goes_after_a_pause():
    bench = Bench()
    bench.play("x" * 10)
    bench.clock.advance(3)
    assert bench.play("x" * 100) == "open"
    bench.clock.advance(0.21)
    assert sum(bench.circuit.admit() is not None for _ in range(100)) <= 2
    bench.clock.advance(3)
    batch = [bench.circuit.admit() for _ in range(100)]
    assert None not in batch and bench.circuit.succeeded(batch[-1]) == "closed"


@pytest.mark.parametrize(
    "change",
    [
        lambda bench: bench.play("x"),
        lambda bench: bench.circuit.open(),
        lambda bench: bench.circuit.half_open(),
        lambda bench: bench.circuit.close(),
        lambda bench: bench.circuit.add_listener(pybreaker.CircuitBreakerListener()),
        lambda bench: bench.circuit.configure(Breaker(min_calls=5)),
    ],
    ids=["failure", "open", "half_open", "close", "listener", "settings"],
)
def test_calls_bypass_the_rule_only_until_something_happens(change):
    bench = Bench()
    bench.play(".")
    assert bench.circuit.healthy is bench.circuit.admit()
    change(bench)
    assert bench.circuit.healthy is None


def test_answers_reach_the_rule_while_it_has_a_use_for_them():
    remembering, counting, watched = Bench(), Bench(min_calls=5), Bench()
    watched.circuit.add_listener(pybreaker.CircuitBreakerListener())
    for bench, outcomes in [(remembering, "xxx."), (counting, "."), (watched, ".")]:
        bench.play(outcomes)
        assert bench.circuit.healthy is None


RULES = [{}, {"open_for": 5}, {"consecutive_failures": 10}, {"min_calls": 10}]


@pytest.mark.parametrize("settings", RULES, ids=str)
def test_timeouts_open_it_only_for_calls_with_no_more_time(settings):
    bench = Bench(**settings)
    assert until_open(bench, timeout=0.1) == 10
    sent = [bench.circuit.admit(timeout) is not None for timeout in (0.05, 0.101, 0.15, 1, 1, math.inf)]
    assert sent == [False, False, True, True, True, True]


@pytest.mark.parametrize("settings", RULES, ids=str)
def test_calls_with_more_time_are_refused_once_enough_of_them_have_failed(settings):
    bench = Bench(**settings)
    until_open(bench, timeout=0.1)
    for _ in range(10):
        permit = bench.circuit.admit(1)
        assert permit is not None
        fail(bench, permit, 1, timed_out=True)
    assert bench.circuit.admit(1) is None and bench.circuit.admit(2) is not None


@pytest.mark.parametrize("settings", RULES, ids=str)
def test_a_probe_that_times_out_does_not_use_up_the_turn_of_a_call_with_more_time(settings):
    bench = Bench(**settings)
    until_open(bench)
    bench.clock.advance(bench.circuit.reopens_in())
    fail(bench, bench.circuit.admit(0.1), 0.1, timed_out=True)
    assert bench.circuit.admit(0.1) is None and bench.circuit.admit(1) is not None


def test_a_failure_from_before_it_closed_is_ignored():
    bench = Bench()
    bench.play("x" * 10)
    bench.clock.advance(1)
    late = bench.circuit.admit()
    bench.play(".")
    assert fail(bench, late) is None and bench.circuit.fail_counter == 0


def test_a_timed_probes_success_counts_however_late():
    bench = Bench(open_for=1)
    bench.circuit.half_open()
    slow = bench.circuit.admit()
    bench.clock.advance(11)
    assert bench.circuit.admit() is not None and bench.circuit.succeeded(slow) == "closed"


@pytest.mark.parametrize(
    ("settings", "at_half", "at_once", "wait"),
    [
        ({}, False, False, 0.2),
        ({"codes": ["UNAVAILABLE"]}, False, False, 0.2),
        ({"open_for": 5}, False, False, 5),
        ({"probes": 1}, False, False, 5),
        ({"consecutive_failures": 10}, False, True, 5),
        ({"failure_rate": 0.5, "consecutive_failures": 10}, True, True, 5),
        ({"failure_rate": 0.5, "open_for": 5}, True, False, 5),
        ({"window": 10}, True, False, 5),
        ({"min_calls": 15}, True, False, 5),
        ({"slow_call": 0.5}, True, False, 5),
        ({"slow_call": 0.5, "consecutive_failures": 10}, False, True, 5),
    ],
    ids=str,
)
def test_the_settings_select_the_rules(settings, at_half, at_once, wait):
    half, together, dead = Bench(**settings), Bench(**settings), Bench(**settings)
    assert any(half.play(".x") == "open" for _ in range(25)) is at_half
    assert any(fail(together, permit) for permit in [together.circuit.admit() for _ in range(10)]) is at_once
    assert any(dead.play("x") == "open" for _ in range(20)) and dead.circuit.reopens_in() == wait


SETTINGS = [
    *(Breaker(), Breaker(open_for=5), Breaker(0.5), Breaker(0.5, window=10), Breaker(codes=["INTERNAL"])),
    *(Throttle(), Throttle(ratio=2), Throttle(ratio=2, window=3), RetryBudget(), RetryBudget(burst=5)),
]


@pytest.mark.parametrize("value", SETTINGS)
def test_settings_are_plain_values(value):
    kind = type(value)
    copies = [dataclasses.replace(value), kind(**dataclasses.asdict(value)), copy.deepcopy(value)]
    assert {*copies, pickle.loads(pickle.dumps(value))} == {value}
    assert [repr(each) == repr(value) for each in SETTINGS] == [each is value for each in SETTINGS]
    assert kind(**dataclasses.asdict(kind())) == kind()


@pytest.mark.parametrize("value", SETTINGS)
def test_settings_survive_a_policy_file(value):
    name = type(value).__name__.removeprefix("Retry").lower()
    field = fields_of(Retry if name == "budget" else ClientPolicy)[name]
    loaded = tomllib.loads(f"{name} = {spelling.setting(field, value)}")[name]
    assert values.convert((name,), field, loaded, []) == value


def test_setting_a_threshold_is_a_live_update():
    guard = ClientGuard.from_dict({"*": {"breaker": True}})
    breaker = guard.breaker("a.B/C")
    guard.update_from_dict({"*": {"breaker": {"failure_rate": 0.5}}})
    assert guard.breaker("a.B/C") is breaker and not breaker.adaptive
    guard.update_from_dict({"*": {"breaker": {}}})
    assert guard.breaker("a.B/C").adaptive


def test_a_wait_that_is_written_during_an_outage_applies_at_once():
    bench = Bench()
    bench.play("x" * 10)
    bench.circuit.configure(Breaker(open_for=60))
    assert (bench.circuit.current_state, bench.circuit.reopens_in()) == ("open", 60)


@pytest.mark.parametrize("value", ["true", '{ failure_rate = 0.5, open_for = "5s" }'])
def test_explain_prints_the_thresholds_that_are_set(tmp_path, capsys, value):
    file = tmp_path / "policies.toml"
    file.write_text(f'[client."*"]\nbreaker = {value}')
    assert _main(["explain", str(file), "a.B/C"]) == _main(["check", "--strict", str(file)]) == 0
    assert next(line for line in capsys.readouterr().out.splitlines() if "breaker" in line).endswith(value)
