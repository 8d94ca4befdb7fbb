"""The default rule, and which written settings replace it."""

import copy
import dataclasses
import pickle

import pybreaker
import pytest

from interceptors import Breaker, ClientGuard, Throttle
from interceptors.__main__ import _main
from interceptors._policies.breaker import Failed
from tests.policies.test_breaker import ERROR, Bench


def fail(bench, permit, took=0.0, timed_out=False):
    return bench.circuit.failed(permit, ERROR, Failed(took, timed_out))


def test_ten_in_a_row_open_a_healthy_backends_breaker():
    bench = Bench()
    assert bench.play("." * 100 + "x" * 9) == "closed" and bench.play("x") == "open"


def test_a_run_must_be_three_times_the_longest_recent_one_until_that_fades():
    bench = Bench()
    assert bench.play("x" * 8 + "." + "x" * 24) == "closed" and bench.play("x") == "open"
    bench.clock.advance(1)
    for _ in range(200):
        bench.play(".")
        bench.clock.advance(0.2)
    assert bench.play("x" * 10) == "open"


def test_no_history_explains_a_long_run_that_lasts():
    bench = Bench()
    bench.play("x" * 9 + "." + "x" * 27 + ".")
    assert bench.play("x" * 60) == "closed"
    bench.clock.advance(0.75)
    assert bench.play("x") == "open"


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


def test_after_timeouts_a_call_with_much_more_time_is_a_probe():
    bench = Bench()
    for _ in range(10):
        fail(bench, bench.circuit.admit(), 0.1, timed_out=True)
    assert [bench.circuit.admit(timeout) is not None for timeout in (0.15, 1, 1)] == [False, True, False]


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
        ({"failure_rate": None}, False, False, 0.2),
        ({"open_for": 5}, False, False, 5),
        ({"probes": 1}, False, False, 5),
        ({"consecutive_failures": 10}, False, True, 5),
        ({"consecutive_failures": None}, True, False, 5),
        ({"failure_rate": 0.5, "open_for": 5}, True, True, 5),
        ({"window": 10}, True, True, 5),
        ({"min_calls": 50}, True, True, 5),
        ({"slow_call": 0.5}, True, True, 5),
    ],
    ids=str,
)
def test_what_is_written_selects_the_rules(settings, at_half, at_once, wait):
    half, together, dead = Bench(**settings), Bench(**settings), Bench(**settings)
    assert any(half.play(".x") == "open" for _ in range(25)) is at_half
    assert any(fail(together, permit) for permit in [together.circuit.admit() for _ in range(10)]) is at_once
    assert any(dead.play("x") == "open" for _ in range(20)) and dead.circuit.reopens_in() == wait


@pytest.mark.parametrize(("kind", "field", "default"), [(Breaker, "open_for", 5.0), (Throttle, "ratio", 2.0)])
def test_a_written_default_differs_from_none_and_copies_keep_that(kind, field, default):
    bare, spelled = kind(), kind(**{field: default})
    assert getattr(bare, field) == default and len({bare, kind(), spelled}) == 2
    assert (repr(bare), repr(spelled)) == (f"{kind.__name__}()", f"{kind.__name__}({field}={default})")
    assert dataclasses.replace(bare, **{field: default}) == spelled
    for each in (bare, spelled):
        assert dataclasses.replace(each) == copy.deepcopy(each) == pickle.loads(pickle.dumps(each)) == each


def test_writing_a_default_is_a_live_update():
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


@pytest.mark.parametrize(
    "value", ["true", '{ failure_rate = 0.5, open_for = "5s" }', "{ failure_rate = false }"]
)
def test_explain_prints_what_was_written(tmp_path, capsys, value):
    file = tmp_path / "policies.toml"
    file.write_text(f'[client."*"]\nbreaker = {value}')
    assert _main(["explain", str(file), "a.B/C"]) == _main(["check", "--strict", str(file)]) == 0
    assert next(line for line in capsys.readouterr().out.splitlines() if "breaker" in line).endswith(value)
