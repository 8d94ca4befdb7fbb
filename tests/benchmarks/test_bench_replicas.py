"""The arithmetic of the figures for workers and keys."""

import math

import pytest

from benchmarks.fleet.callers import SYNC
from benchmarks.fleet.senders import RING_HASH, Sender
from benchmarks.lab import by_cell
from benchmarks.suites import replicas
from benchmarks.suites.replicas import keys, workers

CALLS = {"work": [(0.1, 0.0, 0.04, "OK")]}


def verdicts(*records):
    found = replicas.tables(by_cell(records))
    return {
        target.claim: (target.worst, target.verdict == "met") for each in found for target in each.targets
    }


@pytest.mark.parametrize(
    ("times", "rate"), [([0, 0.1, 30, 105], 0.8), ([0, 45, 105, 105.1], 2), ([0, 0.1, 0.2], math.nan)]
)
def test_dials_that_come_together_all_count_toward_the_last_rate(times, rate):
    assert workers.last_rate(times) == pytest.approx(rate, nan_ok=True)


def test_a_worker_that_one_round_never_reached_misses_the_target():
    key, reached = (workers.ONE_PORT, Sender(SYNC, 4).name), [(0.5, "", False)]
    runs = [reached] * 4, [reached] * 3 + [[]]
    found = verdicts(*({"key": key, "calls": CALLS, "arrivals": run} for run in runs))
    assert found["Every worker is reached"] == ("never", False)
    assert found["Workers get even shares"] == ("100.0%", False)


def test_a_keys_first_call_is_no_miss_and_its_first_at_another_replica_is():
    together = [[(0, "a", False), (1, "a", True), (2, "a", True)], []]
    apart = [[(0, "a", False), (1, "a", True)], [(2, "a", False)]]
    found = verdicts(
        {"key": (keys.CACHED, RING_HASH), "arrivals": together},
        {"key": (keys.CACHED, Sender(SYNC, affinity=True).name), "arrivals": apart},
    )
    assert list(found.values()) == [("50.0 points", False)]
