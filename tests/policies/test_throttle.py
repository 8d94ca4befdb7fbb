import math
import random

import pytest

from interceptors import RateLimit, Throttle
from interceptors._policies.rate_limit import Buckets
from interceptors._policies.throttle import Throttler
from interceptors.testing import ManualClock


def offer(throttler, clock, seconds, capacity, priority=2):
    """1,000 calls a second to a server that takes `capacity` of them. Returns the calls sent a second."""
    server, sent = Buckets(RateLimit(capacity or 1e-6, 5), clock), 0
    for _ in range(int(seconds * 1000)):
        clock.advance(0.001)
        if (sent_in := throttler.admit(priority)) is not None:
            sent += 1
            throttler.record(priority, sent_in, accepted=bool(capacity) and server.take()[0])
    return sent / seconds


@pytest.mark.parametrize(("capacity", "sent"), [(2000, 1000), (600, 1000), (100, 205)])
def test_a_written_ratio_sends_that_many_times_what_is_accepted(capacity, sent):
    clock = ManualClock()
    throttler = Throttler(Throttle(ratio=2), clock, random.Random(1).random)
    offer(throttler, clock, 3, capacity)
    assert offer(throttler, clock, 5, capacity) == pytest.approx(sent, rel=0.1)


@pytest.mark.parametrize(("policy", "recovery"), [(Throttle(), 0.4), (Throttle(ratio=2, window=2), 5)])
@pytest.mark.parametrize("capacity", [0, 100])
def test_it_holds_back_one_priority_and_recovers(policy, recovery, capacity):
    clock = ManualClock()
    throttler = Throttler(policy, clock, random.Random(1).random)
    offer(throttler, clock, 3, capacity)
    assert offer(throttler, clock, 10, capacity) < 350
    assert offer(throttler, clock, 0.1, 2000, priority=0) == 1000
    offer(throttler, clock, recovery * (1 if capacity or recovery < 1 else 4), 2000)
    assert offer(throttler, clock, 1, 2000) == 1000


def test_one_call_a_second_always_goes():
    clock = ManualClock()
    stubborn = Throttler(Throttle(ratio=2, min_calls=0), clock, lambda: 0.0)
    assert offer(stubborn, clock, 10, 0) == pytest.approx(1, abs=0.11)


def test_a_few_refusals_throttle_nothing():
    throttler = Throttler(Throttle(ratio=2, min_calls=3), ManualClock(), lambda: 0.19)
    for _ in range(4):
        throttler.record(0, sent_in := throttler.admit(0), accepted=False)
        assert sent_in is not None
    assert throttler.admit(0) is None


@pytest.mark.parametrize(("margin", "held"), [(-0.01, True), (0.01, False)])
def test_counts_fade_over_the_window(margin, held):
    clock = ManualClock()
    throttler = Throttler(
        Throttle(ratio=2, window=0.5, min_calls=0), clock, lambda: 1 / (1 + math.e) + margin
    )
    throttler.record(0, throttler.admit(0), accepted=False)
    clock.advance(0.5)
    assert (throttler.admit(0) is None) is held


@pytest.mark.parametrize(("shed", "least", "most"), [(False, 0.95, 1), (True, 0, 0.3)])
def test_among_many_callers_it_holds_back_only_on_a_shedding_servers_word(shed, least, most):
    """What one caller of many sends does not change the share of its calls that are accepted."""
    clock, dice, sent = ManualClock(), random.Random(1), 0
    throttler = Throttler(Throttle(), clock, dice.random)
    for _ in range(20_000):
        clock.advance(0.001)
        if (sent_in := throttler.admit(2)) is not None:
            sent += 1
            throttler.record(2, sent_in, accepted=dice.random() < 0.2, shed=shed)
    assert least <= sent / 20_000 <= most
