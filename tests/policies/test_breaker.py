import pybreaker
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interceptors import Breaker
from interceptors._policies.breaker import Circuit, Failed
from interceptors.testing import ManualClock

ERROR = RuntimeError("down")


class Bench:
    def __init__(self, random=0.0, **settings):
        self.clock, self.changes = ManualClock(), []
        self.circuit = Circuit("m", Breaker(**settings), self.clock, lambda: random, self.changes.append)

    def play(self, outcomes):
        """`.` is a success, `x` a failure, and `?` a failure that is no part of a run."""
        for outcome in outcomes:
            permit = self.circuit.admit()
            assert permit is not None
            if outcome == ".":
                self.circuit.succeeded(permit)
            else:
                self.circuit.failed(permit, ERROR, Failed(in_run=outcome == "x"))
        return self.circuit.current_state


def test_a_run_of_failures_opens_it():
    bench = Bench(consecutive_failures=10)
    assert bench.play("x" * 9 + "." + "x" * 9 + "?" * 30) == "closed" and bench.circuit.fail_counter == 9
    assert bench.circuit.failed(bench.circuit.admit(), ERROR, Failed()) == "open"
    assert bench.circuit.admit() is None and bench.changes == ["open"]


@pytest.mark.parametrize(
    ("outcomes", "state"),
    [(".x" * 10, "open"), ("x." * 9 + "x", "closed"), (".." + ".x" * 10, "closed"), ("?" * 20, "open")],
)
def test_half_of_twenty_calls_open_it(outcomes, state):
    assert Bench(failure_rate=0.5).play(outcomes) == state


@pytest.mark.parametrize(("pause", "state"), [(0.5, "open"), (9.9, "open"), (10.1, "closed")])
def test_failures_count_for_one_window(pause, state):
    bench = Bench(failure_rate=0.5)
    bench.play("x" * 19)
    bench.clock.advance(pause)
    assert bench.play("x") == state


def test_successes_count_for_one_window_too():
    bench = Bench(min_calls=4)
    bench.play("." * 10)
    bench.clock.advance(6)
    assert bench.play("..xxxx") == "closed"
    bench.clock.advance(4.5)
    assert bench.play(".") == "closed" and bench.play("x") == "open"


def test_the_window_moves_with_successes_alone():
    bench = Bench(min_calls=4)
    bench.play("xxx")
    for _ in range(11):
        bench.clock.advance(1)
        bench.play(".")
    assert bench.play("x" * 9) == "closed" and bench.play("xx") == "open"


def test_overload_is_remembered_for_a_second():
    bench = Bench()
    assert not bench.circuit.overloaded()
    bench.circuit.note_overload()
    bench.clock.advance(0.75)
    assert bench.circuit.overloaded()
    bench.clock.advance(0.25)
    assert not bench.circuit.overloaded()


def test_a_probe_from_before_a_change_or_a_fork_holds_no_place():
    circuit = Bench().circuit
    for change in (circuit.half_open, circuit.half_open, circuit.after_fork):
        change()
        assert circuit.admit().probe and circuit.admit() is None
    assert circuit.open() is True


def test_the_open_time_grows_while_probes_fail_and_starts_afresh():
    bench = Bench(consecutive_failures=1, open_for=2)
    for seconds in (2, 4, 8, 16, 16, 16):
        assert bench.play("x") == "open" and bench.circuit.reopens_in() == seconds
        bench.clock.advance(seconds - 0.25)
        assert bench.circuit.admit() is None
        bench.clock.advance(0.25)
    assert bench.play(".") == "closed" and bench.circuit.reopens_in() == 0
    assert bench.play("x") == "open" and bench.circuit.reopens_in() == 2


def test_the_open_time_is_jittered():
    bench = Bench(random=1.0)
    bench.circuit.open()
    assert bench.circuit.reopens_in() == pytest.approx(4)


def test_all_probes_must_pass():
    circuit = Bench(probes=2).circuit
    circuit.half_open()
    first, second = circuit.admit(), circuit.admit()
    assert first.probe and circuit.admit() is None
    assert circuit.succeeded(first) is circuit.succeeded(first) is circuit.admit() is None
    assert circuit.succeeded(second) == "closed" and not circuit.admit().probe


def test_a_probe_is_replaced_once_released_or_too_old():
    bench = Bench()
    circuit = bench.circuit
    circuit.half_open()
    circuit.release(circuit.admit())
    lost = circuit.admit()
    bench.clock.advance(9.5)
    assert lost is not None and circuit.admit() is None
    bench.clock.advance(0.5)
    assert circuit.admit() is not None
    assert circuit.failed(lost, ERROR, Failed()) is None and circuit.current_state == "half-open"


def test_closing_forgets_the_past():
    bench = Bench(consecutive_failures=2)
    old = bench.circuit.admit()
    bench.play("xx")
    bench.circuit.close()
    bench.circuit.failed(old, ERROR, Failed())
    assert bench.play("x") == "closed"
    bench.circuit.close()
    assert bench.changes == ["open", "closed"]


def test_listeners_work_as_pybreakers_users_know_them():
    heard = []

    class Listener(pybreaker.CircuitBreakerListener):
        name = "mine"

        def before_call(self, cb, func):
            heard.append(("before", cb.name))

        def success(self, cb):
            heard.append(("success", cb.name))

        def failure(self, cb, exc):
            heard.append((exc, cb.name))

    bench, listener = Bench(open_for=7, consecutive_failures=3), Listener()
    bench.circuit.add_listener(listener)
    bench.play(".x")
    assert bench.circuit.listeners[0].name == "mine"
    assert (bench.circuit.reset_timeout, bench.circuit.fail_max) == (7, 3)
    bench.circuit.remove_listener(listener)
    bench.play(".x")
    assert heard == [("before", "m"), ("success", "m"), ("before", "m"), (ERROR, "m")]


def test_listeners_hear_of_each_change_at_once_and_a_broken_one_is_logged(own_log):
    heard = []

    class Listener(pybreaker.CircuitBreakerListener):
        def state_change(self, cb, old_state, new_state):
            heard.append(new_state.name)
            raise ERROR

    bench = Bench(consecutive_failures=1)
    circuit = bench.circuit
    circuit.add_listener(Listener())
    probes = []
    steps = [
        circuit.open,
        circuit.half_open,
        circuit.close,
        lambda: bench.play("x"),
        lambda: bench.clock.advance(5) or probes.append(circuit.admit()),
        lambda: circuit.succeeded(probes[0]),
    ]
    for number, step in enumerate(steps, 1):
        step()
        assert heard == (["open", "half-open", "closed"] * 2)[:number]
    assert [record.exc_info[1] for record in own_log.records] == [ERROR]


@given(st.lists(st.tuples(st.sampled_from("aasfrt"), st.integers(0, 5)), max_size=80))
def test_only_calls_since_the_last_change_can_make_the_next(steps):
    bench = Bench(consecutive_failures=2, probes=2, open_for=1)
    circuit, out = bench.circuit, []
    for step, number in steps:
        if step == "a" and (permit := circuit.admit()) is not None:
            assert circuit.current_state == ("half-open" if permit.probe else "closed")
            out.append((permit, len(bench.changes)))
        elif step == "t":
            bench.clock.advance(number / 50)
        elif step in "sfr" and out:
            (permit, era), now = out.pop(number % len(out)), len(bench.changes)
            {"s": circuit.succeeded, "r": circuit.release, "f": lambda p: circuit.failed(p, ERROR, Failed())}[
                step
            ](permit)
            assert len(bench.changes) == now or (era == now and step != "r")
        assert sum(permit.probe and era == len(bench.changes) for permit, era in out) <= 2
