import pytest

from interceptors._policies.skew import Skew, disagree
from interceptors.testing import ManualClock


@pytest.mark.parametrize(
    ("relative", "absolute", "expected"),
    [(1, 1.02, False), (1, 1.03, True), (1, 0.94, False), (1, 0.93, True), (100, 96, False), (100, 95, True)],
)
def test_transit_and_rounding_are_no_disagreement(relative, absolute, expected):
    assert disagree(relative, absolute) is expected


@pytest.mark.parametrize(("server", "shift"), [(100.01, 0), (40, 0), (160, 60), (100.5, 0.5)])
def test_the_first_answer_gives_a_shift_that_is_never_too_small(server, shift):
    skew = Skew(ManualClock())
    assert not skew.compared
    skew.observe(100, server, 103)
    assert (skew.compared, skew.shift, skew.rough) == (True, shift, shift > 0)


def test_the_time_to_connect_does_not_stay_in_the_shift():
    skew = Skew(ManualClock())
    skew.observe(100, 135, 130.5)
    skew.observe(101, 135, 130.5)  # it waited for the same connection
    assert (skew.shift, skew.rough) == (34, True)
    skew.observe(131, 136.25, 131.5)
    assert (skew.shift, skew.rough) == (5.25, False)


def test_a_second_server_does_not_undo_what_the_first_proved():
    skew = Skew(ManualClock())
    skew.observe(100, 105.25, 100.5)
    skew.observe(101, 101, 101.5)
    assert (skew.shift, skew.rough) == (5.25, False)


def test_a_server_time_between_sending_and_receiving_proves_nothing():
    skew = Skew(ManualClock())
    for server in (100, 101, 103):
        skew.observe(100, server, 103)
    assert skew.shift == 0


def test_the_shift_rises_at_once():
    skew = Skew(ManualClock())
    skew.observe(90, 90, 90)
    for server in (105.25, 105, 105.5):
        skew.observe(100, server, 100.5)
        assert skew.shift == 5.25


def test_the_shift_falls_slowly_and_no_further_than_is_proved():
    clock = ManualClock()
    clock.advance(50)
    skew = Skew(clock)
    skew.observe(100, 101, 100)
    for pause, shift in ((0, 1), (0.1, 0.995), (1000, 0.985)):
        clock.advance(pause)
        skew.observe(100, 95, 100)
        assert skew.shift == pytest.approx(shift)
    clock.advance(1)
    skew.observe(100, 100.98, 100.5)
    assert skew.shift == pytest.approx(0.98)
