"""The adaptive limit's rules, one window at a time. test_shed.py checks what they add up to."""

from interceptors import Shed
from interceptors._policies.shed import AdaptiveLimit
from interceptors.testing import ManualClock


class Bench:
    def __init__(self, **settings):
        self.now, self.cpu = 100.0, ManualClock()
        self.adaptive = AdaptiveLimit(Shed(**settings), self.now, self.cpu)

    def answers(
        self, count, latency, *, crowd=None, waited=True, late=False, urgent=False, over=1.0, busy=0.0
    ):
        """`count` answers, the first of them `over` seconds from now. Returns the limit after them."""
        self.now += over
        self.cpu.advance(busy * over)
        crowd = crowd or self.adaptive.limit
        before = self.adaptive._opened
        for _ in range(count):
            assert self.adaptive._opened == before, "the window closed early"
            self.adaptive.observe(self.now, latency, crowd, waited=waited, late=late, urgent=urgent)
        return self.adaptive.limit

    def turn(self, latency, **how):
        return self.answers(max(3, how.get("crowd") or self.adaptive.limit), latency, **how)

    def settled(self):
        """At twice a knee of 6 and a base of 0.1 s, just after a dip."""
        assert [self.turn(latency) for latency in (0.1, 0.2, 0.1)] == [12, 5, 12]
        return self


def test_it_triples_while_latency_holds_without_waiting_for_a_full_window():
    bench = Bench()
    assert [bench.turn(0.01, over=0.01) for _ in range(3)] == [12, 36, 108]
    assert bench.turn(0.014, over=0.02) == 231


def test_with_a_busy_cpu_it_measures_the_base_first():
    bench = Bench()
    assert [bench.turn(latency, over=0.08, busy=1) for latency in (0.08, 0.02)] == [1, 2]
    assert bench.turn(0.02, over=0.08, busy=1) == 4  # doubled, not tripled


def test_a_settled_limit_dips_only_now_and_then():
    bench = Bench().settled()
    assert [bench.turn(0.2) for _ in range(8)] == [12] * 7 + [5]


def test_a_window_needs_twenty_answers_in_a_short_time_or_a_turn_in_a_long_one():
    bench = Bench().settled()
    assert bench.answers(19, 0.3, over=0.4) == 12 and bench.answers(1, 0.3, over=0) == 10
    assert bench.answers(30, 0.4, over=0.05) == 10 and bench.answers(1, 0.4, over=0.06) == 7
    assert bench.answers(6, 0.1, over=0.5) == 7 and bench.answers(1, 0.1, over=0) == 14


def test_a_sharp_rise_in_latency_is_checked_at_once():
    slower, smaller = Bench().settled(), Bench().settled()
    assert [slower.turn(latency) for latency in (0.6, 0.3)] == [3, 12]
    assert [smaller.turn(latency) for latency in (0.6, 0.1)] == [3, 4]


def test_a_base_that_fell_is_measured_again():
    bench = Bench()
    assert [bench.turn(latency) for latency in (0.1, 0.2, 0.07, 0.14, 0.06)] == [12, 5, 8, 3, 7]


def test_answers_from_before_a_dip_do_not_count():
    bench = Bench()
    assert [bench.turn(latency) for latency in (0.1, 0.2)] == [12, 5]
    assert bench.answers(50, 0.9, over=0.8) == 5 and bench.turn(0.1, over=0) == 12


def test_late_answers_lower_a_limit_that_does_not_bind():
    for latency, late, limit in ((0.3, False, 12), (0.14, True, 12), (0.3, True, 2)):
        assert Bench().settled().turn(latency, crowd=8, waited=False, late=late) == limit


def test_a_limit_that_does_not_bind_keeps_room_above_the_crowd():
    bench = Bench()
    assert bench.turn(0.1, crowd=3, waited=False) == 6
    assert bench.turn(0.1, crowd=1, waited=False) == 6
    assert bench.turn(0.2, crowd=6, waited=False) == 6
    assert bench.turn(0.05, crowd=6, waited=False) == 12


def test_a_low_limit_returns_to_its_start_when_the_load_has_gone():
    bench = Bench()
    assert [bench.turn(latency, busy=1) for latency in (0.08, 0.02)] == [1, 2]
    assert [bench.turn(0.02, crowd=1, waited=False) for _ in range(3)] == [3, 4, 4]


def test_when_long_calls_hold_every_slot_it_adds_one_now_and_then():
    bench = Bench().settled()
    for after, limit in ((0.9, 12), (1.1, 13), (2, 13), (2.2, 14)):
        bench.adaptive.pressed(bench.now + after, 100)
        assert bench.adaptive.limit == limit


def test_a_faster_handler_lowers_the_base_at_once():
    bench = Bench().settled()
    assert [bench.turn(0.04, crowd=crowd) for crowd in (3, 3)] == [11, 10]


def test_cpu_used_before_a_window_does_not_count():
    bench = Bench()
    bench.cpu.advance(1000)
    bench.turn(0.1, crowd=2, waited=False)
    assert bench.turn(0.1) == 12


def test_a_dip_with_no_answers_ends():
    bench = Bench()
    assert [bench.turn(latency) for latency in (0.1, 0.2)] == [12, 5]
    for after, limit in ((1.5, 5), (1.7, 12)):
        bench.adaptive.pressed(bench.now + after, 100)
        assert bench.adaptive.limit == limit
    assert [bench.turn(0.2, over=over) for over in (3, 11, 1)] == [12, 12, 5]


def test_a_slow_call_in_the_only_slot_opens_a_second():
    bench = Bench()
    turns = [bench.turn(latency, over=0.08, busy=1, urgent=True) for latency in (0.08, 0.02)]
    assert turns == [1, 1]
    for after, limit in ((0.07, 1), (0.09, 2)):
        bench.adaptive.pressed(bench.now + after, 100)
        assert bench.adaptive.limit == limit
