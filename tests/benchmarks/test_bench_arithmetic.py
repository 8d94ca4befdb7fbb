import itertools
import math
import statistics

import pytest

from benchmarks import page, stats
from benchmarks.lab import Rounds, best_limit
from benchmarks.stats import Call
from benchmarks.suites import NAMES
from benchmarks.tables import Table, millis, percent

GOODPUT, MEDIAN = percent("goodput"), millis("median")


def test_arrivals_are_seeded_poisson_at_each_phases_rate():
    phases = [(10, 100), (5, 0), (10, 500)]
    times = [*stats.arrivals(phases, "a")]
    assert times == sorted(times) == [*stats.arrivals(phases, "a")] != [*stats.arrivals(phases, "b")]
    assert sum(at < 10 for at in times) == pytest.approx(1000, rel=0.1)
    assert not any(10 <= at < 15 for at in times)
    gaps = [b - a for a, b in itertools.pairwise(times) if a >= 15]
    assert statistics.fmean(gaps) == pytest.approx(1 / 500, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(1 / 500, rel=0.1)


def test_each_deck_of_handler_times_has_the_mean_and_the_spread():
    deck = [*itertools.islice(stats.log_normal(0.04, seed=1), 100, 200)]
    assert statistics.fmean(deck) == pytest.approx(0.04)
    assert statistics.stdev(map(math.log, deck)) == pytest.approx(0.8, rel=0.02)


def test_goodput_counts_answers_in_time_where_they_arrive_and_pools_rounds():
    calls = [
        [0.9, 0, 0.2, "OK"],  # planned before the span, answered in it
        [1.5, 0, 0.1, "OK"],
        [1.5, 0, 0.4, "LATE"],
        [1.5, 0, 0.0, "RESOURCE_EXHAUSTED"],
        [2.9, 0, 0.2, "OK"],  # answered after it
    ]
    rounds = Rounds(
        [{"capacity": 4, "calls": {"work": calls}}, {"capacity": 4, "calls": {"work": calls[:1]}}]
    )
    assert rounds.goodput((1, 3)) == 3 / 16
    assert stats.share(rounds.calls(), (1, 3)) == 2 / 4


def test_latency_needs_enough_answers():
    calls = [Call(0, 0, n / 1000, "OK") for n in range(1, 101)]
    assert stats.latency(calls, (0, 1), 0.5) == 0.05
    assert stats.latency(calls, (0, 1), 0.99) == 0.099
    assert math.isnan(stats.latency(calls[:5], (0, 1), 0.5))


@pytest.mark.parametrize(
    ("failures", "expected"), [([], 0), ([10.25], 0.3), ([10.25, 12.05], 2.1), ([13.95], math.inf)]
)
def test_recovery_must_last(failures, expected):
    def level(span):
        return float(not any(span[0] <= at < span[1] for at in failures))

    assert stats.recovery(level, 0.99, (10, 14)) == expected


def test_a_ratio_survives_drift_and_one_bad_round():
    plain = [1, 2, 3, 4, 5, 6, 7]
    assert stats.ratio([1.2 * cost for cost in plain[:-1]] + [70], plain)[0] == pytest.approx(1.2)


def test_the_best_limit_is_judged_by_its_worse_figure():
    assert best_limit({4: [0.8, 1.0], 8: [0.98, 0.97], 16: [1.0, 0.98], 32: [1.0, 0.2]}) == 8


@pytest.mark.parametrize(
    ("second", "worst", "verdict"),
    [(0.9, "90.0%", "met"), (0.89, "89.0%", "**missed** in 1 of 2"), (math.nan, "-", "**missed** in 1 of 2")],
)
def test_a_target_is_judged_by_its_worst_cell(second, worst, verdict):
    table = Table("T", [GOODPUT])
    table.put("sync", "ours", {GOODPUT: 0.99})
    table.put("aio", "ours", {GOODPUT: second})
    table.put("aio", "theirs", {GOODPUT: 0.1})
    table.require("claim", ["ours"], [GOODPUT], "at least", 0.9)
    assert table.targets == [("claim", "at least 90.0%", worst, "aio; ours; goodput", verdict)]


def test_an_alternative_wins_only_in_its_own_setup_and_beyond_a_tie():
    table = Table("T", [GOODPUT, MEDIAN], ["ours"], ["a", "b"])
    table.put("sync", "ours", {GOODPUT: 0.95, MEDIAN: 0.08})
    table.put("sync", "a", {GOODPUT: 0.97, MEDIAN: 0.06})
    table.put("sync", "b", {GOODPUT: 0.5, MEDIAN: 0.05})
    table.put("aio", "a", {GOODPUT: 1.0, MEDIAN: 0.01})
    assert [*table.wins()] == ["T, sync, against ours: b in median (50 ms to 80 ms)."]


def test_filling_the_page_replaces_its_regions_and_keeps_its_prose():
    text = page.PAGE.read_text(encoding="utf-8")
    names = ["machine", "targets", "wins", "tuning", *NAMES]
    once = page.fill(text, dict.fromkeys(names, r"first \1"))
    assert once.count(r"first \1") == len(names)
    assert page.fill(once, dict.fromkeys(names, "")) == page.fill(text, dict.fromkeys(names, ""))
    assert "## Method" in once
    with pytest.raises(ValueError, match="bench:other"):
        page.fill(text, {"other": ""})
