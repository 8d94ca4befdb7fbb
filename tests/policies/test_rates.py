import multiprocessing

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interceptors import RateLimit
from interceptors._policies import rate_limit
from interceptors._policies.rate_limit import Buckets
from interceptors._shared_limit import window
from interceptors.testing import ManualClock


def keys_held(buckets):
    return len(buckets._busy) + len(buckets._others)


def test_a_burst_and_then_the_rate():
    clock = ManualClock()
    buckets = Buckets(RateLimit(10, burst=3), clock)
    assert [buckets.take() for _ in range(3)] == [(True, 0)] * 3
    assert buckets.take() == buckets.take() == (False, pytest.approx(0.1))
    assert buckets.take("another") == (True, 0)
    clock.advance(0.25)
    assert [buckets.take()[0] for _ in range(3)] == [True, True, False]
    clock.advance(1000)
    assert [buckets.take()[0] for _ in range(4)] == [True, True, True, False]


def test_patient_callers_queue_for_tokens():
    buckets = Buckets(RateLimit(10, burst=1), ManualClock())
    taken = [buckets.take(patience=0.2) for _ in range(4)]
    assert taken == [
        (True, 0),
        (True, pytest.approx(0.1)),
        (True, pytest.approx(0.2)),
        (False, pytest.approx(0.3)),
    ]


@given(st.lists(st.floats(0, 0.4), max_size=100))
def test_no_stretch_of_time_has_more_than_burst_plus_rate(pauses):
    clock = ManualClock()
    buckets, excess = Buckets(RateLimit(4, burst=3), clock), 0.0
    for pause in pauses:
        clock.advance(pause)
        excess = max(0.0, excess - 4 * pause)
        taken, _ = buckets.take()
        assert taken or excess > 2 - 1e-6
        excess += taken
        assert excess <= 3 + 1e-6


@pytest.mark.parametrize(("burst", "used"), [(1, 2), (10, 6), (10, 11)])
def test_a_flood_of_new_keys_does_not_reset_a_busy_one(monkeypatch, burst, used):
    monkeypatch.setattr(rate_limit, "MAX_KEYS", 50)
    buckets = Buckets(RateLimit(1, burst), ManualClock())
    taken = sum(buckets.take("busy")[0] for _ in range(used))
    for key in range(500):
        buckets.take(str(key))
    assert taken + sum(buckets.take("busy")[0] for _ in range(20)) == burst
    assert keys_held(buckets) == 51


@pytest.mark.parametrize(
    ("burst", "used", "kept"), [(10, 5, False), (10, 6, True), (2, 1, False), (2, 2, True)]
)
def test_a_key_is_busy_past_half_its_burst_and_the_least_recent_key_goes_first(
    monkeypatch, burst, used, kept
):
    monkeypatch.setattr(rate_limit, "MAX_KEYS", 2)
    clock = ManualClock()
    buckets = Buckets(RateLimit(4, burst), clock)
    clock.advance(64)
    for key in ["early"] * used + ["a", "b", "c"]:
        buckets.take(key)
    assert sum(buckets.take("c")[0] for _ in range(20)) == burst - 1
    assert sum(buckets.take("early")[0] for _ in range(20)) == burst - used * kept


def flood():
    """The resident bytes that a million keys add at most, and the keys that are kept."""
    buckets, process = Buckets(RateLimit(1, 2), ManualClock()), psutil.Process()
    before = most = process.memory_info().rss
    for number in range(1_000_000):
        buckets.take(f"client-{number}")
        if number % 4 == 0:  # fills the tier of busy keys too
            buckets.take(f"client-{number}")
        if number % 1000 == 0:
            most = max(most, process.memory_info().rss)
    return most - before, keys_held(buckets)


@pytest.mark.slow
def test_a_million_keys_take_under_50_mb():
    with multiprocessing.get_context("spawn").Pool(1) as fresh:  # this process has freed memory to reuse
        grown, keys = fresh.apply(flood)
    assert 1e6 < grown < 50e6 and keys == 2 * rate_limit.MAX_KEYS


@pytest.mark.parametrize(
    ("rate", "burst", "expected"),
    [(100, 100, (100, 1)), (100, 5, (100, 1)), (0.1, 3, (3, 30)), (2.5, 1, (5, 2))],
)
def test_the_window_in_redis_gives_the_same_rate(rate, burst, expected):
    assert window(RateLimit(rate, burst)) == expected
