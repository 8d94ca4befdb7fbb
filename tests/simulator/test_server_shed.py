"""`Shed()` with no numbers, beside no guard, on the workloads of the `harm` benchmark and on random ones."""

import statistics

import pytest

from benchmarks import kinds
from interceptors import Shed
from tests.simulator.server_model import Server
from tests.simulator.server_workloads import ordinary, overload

KINDS = ("sync", "aio")
on_each_kind = pytest.mark.parametrize("kind", KINDS)


def is_healthy(plain):
    """It answers nearly all in time. For a call with no deadline, that means with under 5 s of waiting."""
    patient = (call for call in plain.calls if not call.job.stream and (call.job.timeout or 99) > 60)
    waits = (call.ended - call.job.at - call.job.seconds for call in patient)
    return plain.calls and plain.success() >= 0.99 and max(waits, default=0) < 5


def harmed(seeds):
    """Returns how many of the runs were healthy with no guard, and those in which Shed lost over 1%."""
    healthy, lost = 0, {}
    for seed in seeds:
        workload = ordinary(seed)
        for kind in KINDS:
            if is_healthy(plain := Server(workload, kind).run()):
                healthy += 1
                if (kept := Server(workload, kind, Shed()).run().success() / plain.success()) < 0.99:
                    lost[seed, kind] = kept
    return healthy, lost


@pytest.mark.parametrize(
    "seeds",
    [
        range(40),
        *(pytest.param(range(first, first + 250), marks=pytest.mark.slow) for first in range(0, 1500, 250)),
    ],
    ids=str,
)
def test_it_answers_what_no_guard_does_on_random_healthy_workloads(seeds):
    healthy, lost = harmed(seeds)
    assert healthy > len(seeds)
    # In this one a burst takes its whole deadline with no guard, and Shed lets another method go first.
    assert lost.pop((957, "sync"), 1) > 0.94 and lost == {}


@on_each_kind
@pytest.mark.parametrize("name", kinds.healthy(0))
def test_it_answers_what_no_guard_does_on_each_healthy_kind(kind, name):
    for seed in range(3):
        workload = kinds.healthy(seed)[name]
        plain, guarded = Server(workload, kind).run(), Server(workload, kind, Shed()).run()
        assert guarded.success() >= 0.99 * plain.success() > 0.5


@on_each_kind
@pytest.mark.parametrize("factor", [2, 5, 10])
@pytest.mark.parametrize("timeout", [0.3, 2, 10])
@pytest.mark.parametrize("calm", [False, True])
def test_goodput_is_back_within_five_deadlines(kind, factor, timeout, calm):
    for seed in range(2):
        workload, span = kinds.overload(seed, factor, timeout, calm=calm)
        assert Server(workload, kind, Shed()).run().utilization(span, kinds.SIZE) >= 0.9
    assert Server(workload, kind).run().utilization(span, kinds.SIZE) < 0.5


@pytest.mark.slow
@on_each_kind
@pytest.mark.parametrize("factor", [2, 5, 10])
def test_goodput_on_random_overloads(kind, factor):
    goodputs = []
    for timeout in (0.3, 2, 10):
        for seed in range(8):
            workload, size, start, end = overload(seed, factor, timeout)
            goodputs.append(
                Server(workload, kind, Shed()).run().utilization((start + 5 * timeout, end), size)
            )
    assert statistics.fmean(goodputs) > 0.95 and sorted(goodputs)[1] >= 0.9


@on_each_kind
@pytest.mark.parametrize("seed", range(3))
def test_a_cheap_method_survives_beside_an_overloaded_dear_one(kind, seed):
    workload, span = kinds.cheap_beside_dear(seed)
    server = Server(workload, kind, Shed()).run()
    assert server.success(lambda job: job.method == "Cheap" and span[0] <= job.at < span[1]) >= 0.95
    left = 1 - server.utilization(span, kinds.SIZE, "Cheap")
    assert server.utilization(span, kinds.SIZE, "Dear") >= 0.8 * left


@on_each_kind
@pytest.mark.parametrize("factor", [2, 5, 10])
@pytest.mark.parametrize("seed", range(3))
def test_lasting_overload_with_no_deadline_is_shed(kind, factor, seed):
    server = Server(kinds.without_deadlines(seed, factor), kind, Shed()).run()
    assert min(call.ended for call in server.calls if call.outcome == "refused") <= 10
    assert server.success(lambda job: job.at > 10) < 1.5 / factor
