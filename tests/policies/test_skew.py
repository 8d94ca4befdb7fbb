import pytest

from interceptors._policies.skew import Skew, disagree
from interceptors.testing import ManualClock


@pytest.mark.parametrize(
    ("relative", "absolute", "expected"),
    [(1, 1.02, False), (1, 1.03, True), (1, 0.94, False), (1, 0.93, True), (100, 96, False), (100, 95, True)],
)
def test_transit_and_rounding_are_no_disagreement(relative, absolute, expected):
    assert disagree(relative, absolute) is expected


def test_a_server_time_between_sending_and_receiving_proves_nothing():
    skew = Skew(ManualClock())
    assert not any(skew.observe(100, server, 103, 0) for server in (100, 101, 103))
    assert skew.shift == 0


def test_the_shift_rises_at_once():
    skew = Skew(ManualClock())
    assert skew.observe(100, 105.25, 100.5, 0) and skew.shift == 5.25
    assert skew.observe(100, 105, 100.5, 0)  # a call sent before the shift was known
    assert not skew.observe(100, 105.5, 100.5, 5.25) and skew.shift == 5.25


def test_the_shift_falls_slowly_and_no_further_than_is_proved():
    clock = ManualClock()
    clock.advance(50)
    skew = Skew(clock)
    skew.observe(100, 101, 100, 0)
    for pause, shift in ((0, 1), (0.1, 0.995), (1000, 0.985)):
        clock.advance(pause)
        assert not skew.observe(100, 95, 100, 1) and skew.shift == pytest.approx(shift)
    clock.advance(1)
    skew.observe(100, 100.98, 100.5, 1)
    assert skew.shift == pytest.approx(0.98)
