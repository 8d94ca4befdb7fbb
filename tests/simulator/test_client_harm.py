"""The default client policies beside no guard, over seeded random workloads.

The rules were tuned on seeds below 20,000. These are others: a few in each run, and many when slow tests run.
"""

import logging
from statistics import fmean

import pytest

from interceptors import Breaker, RateLimit, Retry, Throttle
from tests.simulator import client_workloads as workloads
from tests.simulator.client_model import REOPEN_AFTER, guarded, plain

FIRST_SEED = 20_000
EXHAUSTED = "RESOURCE_EXHAUSTED"
SAFE_TO_RETRY = Retry(codes=["UNAVAILABLE"])  # what `Retry()` is to an idempotent method


@pytest.fixture(params=[3, pytest.param(60, marks=pytest.mark.slow)], ids=["sample", "full"])
def draws(request, caplog):
    caplog.set_level(logging.ERROR)
    return [workloads.Draw(FIRST_SEED + number) for number in range(request.param)]


def kept(workload, **settings):
    """Answers as a share of those with no guard."""
    return (len(guarded(workload, **settings).answered) + 1e-9) / (len(plain(workload).answered) + 1e-9)


def between(times, start, end):
    return sum(start < at < end for at in times)


@pytest.mark.parametrize("retry", [Retry(), SAFE_TO_RETRY], ids=["write", "read"])
def test_random_failures_cost_under_a_twentieth_of_the_answers(draws, retry):
    assert min(kept(workloads.random_failures(draw), retry=retry) for draw in draws) >= 0.95


def test_written_thresholds_still_turn_a_partial_outage_into_a_whole_one():
    workload = workloads.random_failures(workloads.Draw(1), 0.6, ["UNAVAILABLE"])
    assert kept(workload, breaker=Breaker(failure_rate=0.5, open_for=5)) < 0.7 < kept(workload)


def test_one_event_costs_no_later_call(draws):
    assert not any(guarded(workloads.one_event(draw)).refused for draw in draws)


def test_no_call_is_refused_once_the_backend_has_answered(draws):
    for workload in map(workloads.outage, draws):
        seen, end = guarded(workload), workload.trouble[1]
        # A call from before a short outage may answer while it lasts, or after its later failures.
        first = min(at for at in seen.answered if at > end)
        assert not between(seen.refused, first + 0.3, 1000)
        assert first <= min(at for at in plain(workload).answered if at > end) + 0.5 + 3 * workload.latency


def test_outages_that_come_and_go_cost_only_the_wait_for_a_probe(draws):
    for workload in map(workloads.flapping, draws):
        up, period = workload.trouble
        assert not any(0.4 < at % period < up for at in guarded(workload).refused)


def test_a_dead_or_hung_backend_is_cut_off(draws):
    for workload in map(workloads.cut_off, draws):
        seen, (start, end) = guarded(workload), workload.trouble
        opened = min(at for at in seen.refused if at > start)
        assert opened - start <= (1 if workload.timeout is None else 2 * workload.timeout + 0.7)
        assert between(seen.sent, opened, end) < 0.1 * between(plain(workload).sent, opened, end)


def test_one_tenant_does_not_shut_out_another(draws):
    assert min(kept(workloads.bad_tenant(draw)) for draw in draws) >= 0.95


def test_once_a_call_has_succeeded_among_the_failures_the_rest_are_answered(draws):
    for workload in map(workloads.mostly_failing, draws):
        ours, (start, end) = guarded(workload).answered, workload.trouble
        # The calls that were refused before that answer would have ended within another 1.5 s.
        since = min((at for at in ours if at > start + 1.5), default=end) + 1.5
        assert between(ours, since, 1000) >= 0.95 * between(plain(workload).answered, since, 1000)


def test_a_slow_method_loses_under_a_second_of_calls_after_quick_failures(draws):
    for workload in map(workloads.slow_after_outage, draws):
        assert not between(guarded(workload).refused, workload.trouble[1] + 1, 1000)


@pytest.mark.parametrize(
    "breaker",
    [
        Breaker(),
        Breaker(open_for=5),
        Breaker(failure_rate=0.5, probes=3),
        Breaker(consecutive_failures=3),
    ],
    ids=["default", "fixed wait", "rate", "run"],
)
def test_short_deadlines_cost_a_caller_with_more_time_nothing(draws, breaker):
    assert min(kept(workloads.unlike_deadlines(draw), breaker=breaker) for draw in draws) == 1


@pytest.mark.parametrize("throttle", [Throttle(), Throttle(ratio=2)], ids=["default", "ratio"])
def test_refusals_for_short_deadlines_hold_back_no_call_with_more_time(draws, throttle):
    for draw in draws:
        workload = workloads.unlike_deadlines(draw, "cannot_finish")
        assert kept(workload, throttle=throttle) == 1


def test_a_hung_backend_is_cut_off_for_every_deadline(draws):
    for workload in map(workloads.hung_with_unlike_deadlines, draws):
        since, end = 2 * workload.timeout + 0.7, workload.trouble[1]
        assert between(guarded(workload).sent, since, end) < 0.1 * between(plain(workload).sent, since, end)


def test_quiet_streams_all_reopen_within_a_second(draws):
    for workload in map(workloads.subscriptions, draws):
        opened = guarded(workload).opened
        assert len(opened) == len(workload.calls)
        assert max(opened) <= workload.trouble[1] + 0.9 + REOPEN_AFTER


def test_retries_do_not_tip_a_nearly_full_server_over(draws):
    assert min(kept(workloads.nearly_full(draw), retry=SAFE_TO_RETRY) for draw in draws) >= 0.95


def test_retries_add_little_to_a_dead_backends_load(draws):
    for draw in draws:
        workload = workloads.outage(draw, rate=100, latency=0.01, code="UNAVAILABLE")
        sent = len(guarded(workload, retry=SAFE_TO_RETRY, breaker=None).sent)
        assert sent <= 1.1 * len(workload.calls) + 10 + workload.calls[-1].at


def test_calls_that_wait_for_a_rate_limit_keep_time_to_be_answered(draws):
    def backend(now, call, attempt):
        return workloads.Fate("OK", 0.02 * call.pace)

    for draw in draws:
        calls = draw.calls(draw.scale(15, 120), 30, draw.scale(0.3, 3))
        seen = guarded(workloads.Workload(calls, lambda: backend), rate_limit=RateLimit(10, burst=1))
        assert len(seen.answered) >= 0.9 * len(seen.sent) >= 240


def test_a_throttle_loses_little_to_random_refusals(draws):
    shares = [kept(workloads.random_failures(draw, codes=[EXHAUSTED]), throttle=Throttle()) for draw in draws]
    assert min(shares) >= 0.95


def test_a_throttle_counts_one_event_once(draws):
    events = (workloads.one_event(draw, EXHAUSTED) for draw in draws)
    assert not any(guarded(workload, throttle=Throttle()).refused for workload in events)


def test_a_throttle_lets_go_within_a_second(draws):
    for draw in draws:
        workload = workloads.outage(draw, code=EXHAUSTED)
        assert not between(guarded(workload, throttle=Throttle()).refused, workload.trouble[1] + 1, 1000)


def test_a_throttle_does_not_hold_back_one_tenant_for_anothers_quota(draws):
    assert min(kept(workloads.bad_tenant(draw, [EXHAUSTED]), throttle=Throttle()) for draw in draws) >= 0.95


def test_a_throttle_spares_a_flooded_server(draws):
    runs = [(guarded(each, throttle=Throttle()), plain(each)) for each in map(workloads.flood, draws)]
    shares = [len(ours.answered) / len(theirs.answered) for ours, theirs in runs]
    assert fmean(shares) >= 0.95 and min(shares) >= 0.85
    assert fmean(len(ours.sent) / len(theirs.sent) for ours, theirs in runs) <= 0.7
