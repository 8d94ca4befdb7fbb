import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interceptors import Retry, RetryBudget
from interceptors._policies import retry
from interceptors._policies.budget import Budget
from interceptors._policies.latency import Latency
from interceptors.testing import ManualClock


def drain(budget):
    return sum(1 for _ in itertools.takewhile(bool, iter(budget.withdraw, None)))


def test_a_budget_starts_full_and_is_earned_by_calls_and_by_time():
    clock = ManualClock()
    budget = Budget(RetryBudget(ratio=0.1, min_per_second=2, burst=5), clock)
    assert budget.full and budget.withdraw() and not budget.full and drain(budget) == 4
    for _ in range(9):
        budget.deposit()
    assert budget.tokens() == pytest.approx(0.9) and not budget.withdraw()
    budget.deposit()
    assert drain(budget) == 1 and budget.tokens() == pytest.approx(0)
    clock.advance(1.5)
    assert drain(budget) == 3
    clock.advance(1000)
    assert budget.tokens() == 5 and budget.full


@given(st.lists(st.one_of(st.sampled_from(["call", "retry"]), st.floats(0, 3)), max_size=120))
def test_retries_stay_under_the_bound_in_every_stretch_of_time(steps):
    clock, policy = ManualClock(), RetryBudget(ratio=0.3, min_per_second=0.5, burst=3)
    budget, excess = Budget(policy, clock), 0.0  # over the worst stretch that ends now
    for step in steps:
        if step == "call":
            budget.deposit()
            excess -= policy.ratio
        elif step == "retry":
            excess += budget.withdraw()
        else:
            clock.advance(step)
            excess -= step * policy.min_per_second
        excess = max(excess, 0.0)
        assert excess <= policy.burst + 1e-6


@pytest.mark.parametrize(
    ("attempts", "least", "most"),
    [(1, 0.08, 0.12), (2, 0.16, 0.24), (3, 0.32, 0.48), (4, 0.4, 0.5), (99, 0.4, 0.5)],
)
def test_backoff_doubles_with_jitter_up_to_its_maximum(attempts, least, most):
    policy = Retry(initial_backoff=0.1, max_backoff=0.5)
    assert [retry.delay(policy, attempts, None, lambda r=r: r) for r in (0, 1)] == pytest.approx(
        [least, most]
    )


def test_jitter_never_undercuts_a_pushback():
    assert [retry.delay(Retry(), 1, 10.0, lambda r=r: r) for r in (0, 1)] == pytest.approx([10, 12])


def test_only_codes_change_what_is_safe():
    assert retry.safe_codes(Retry(max_attempts=9), idempotent=False) == set()
    assert retry.safe_codes(Retry(), idempotent=True) == {"UNAVAILABLE"}
    assert retry.safe_codes(Retry(codes=["aborted"]), idempotent=True) == {"ABORTED"}
    assert retry.safe_codes(Retry(codes=[]), idempotent=True) == set()


def test_latency_is_unknown_until_five_calls_and_then_follows_the_latest():
    latency = Latency()
    for _ in range(4):
        latency.record(1.0)
    assert latency.quantiles(0) == (0, 0)
    latency.record(1.0)
    assert latency.quantiles(0) == (1, 1)
    for sample in [1000] * 200 + [*range(128)]:
        latency.record(sample)
    assert latency.quantiles(0.04) == (1, 1)  # not sorted for every call
    assert latency.quantiles(0.05) == (64, 121)


@pytest.mark.parametrize(("given", "needed"), [(1000, 1.25 * 95), (200, 100), (10, 1.25 * 50)])
def test_the_time_needed_is_the_slow_end_unless_that_is_most_of_the_deadline(given, needed):
    latency = Latency()
    for sample in range(100):
        latency.record(sample)
    assert latency.needed(0, given) == needed


def test_calls_that_met_a_stall_do_not_make_the_next_ones_look_slow():
    latency = Latency()
    for sample in [0.001] * 120 + [2.0] * 8:
        latency.record(sample)
    assert latency.needed(0, 3.0) == pytest.approx(0.01)


def test_retries_of_slow_attempts_stop_while_failures_outrun_the_budget():
    budget = Budget(RetryBudget(), ManualClock())
    made = [budget.deposit() or budget.withdraw(slow=True) for _ in range(100)]
    assert made == [True] * 6 + [False] * 94


@pytest.mark.parametrize("policy", [RetryBudget(), RetryBudget(burst=10), RetryBudget(ratio=0.2)])
def test_no_setting_switches_the_rule_for_slow_attempts_off(policy):
    budget = Budget(policy, ManualClock())
    assert sum(budget.withdraw(slow=True) for _ in range(20)) == 5
