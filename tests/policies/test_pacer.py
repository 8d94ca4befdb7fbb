from interceptors import RateLimit
from interceptors._policies.pacer import Pacer
from interceptors._policies.rate_limit import Buckets
from interceptors.testing import ManualClock


def test_a_turn_that_is_given_up_goes_to_the_next_call_unless_it_has_passed():
    clock = ManualClock()
    clock.advance(100)
    pacer = Pacer(Buckets(RateLimit(1, burst=1), clock), clock)
    assert [pacer.book(3) for _ in range(5)] == [(100, 0), (101, 1), (102, 2), (103, 3), (None, 4)]
    for turn in (103, 101, 102):
        pacer.vacate(turn)
    clock.advance(1.5)
    assert [pacer.book(patience) for patience in (0.25, 0.5, 9, 9)] == [
        (None, 0.5),
        (102, 0.5),
        (103, 1.5),
        (104, 2.5),
    ]
