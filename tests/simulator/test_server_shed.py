"""`Shed()` with no numbers, beside no guard, on the workloads of the `harm` benchmark and on random ones."""

import statistics
from functools import partial

import pytest

from benchmarks import kinds
from interceptors import Shed
from tests.simulator.server_model import Server
from tests.simulator.server_workloads import (
    computing,
    mixed,
    often_late,
    ordinary,
    overload,
    services,
    shifting,
    stopping,
    uneven_overload,
)

KINDS = ("sync", "aio")
on_each_kind = pytest.mark.parametrize("kind", KINDS)


def is_healthy(plain, caller=None):
    """It answers nearly all in time. For a call with no deadline, that means with under 5 s of waiting."""
    calls = [call for call in plain.calls if sent_by(caller, call.job)]
    patient = (call for call in calls if not call.job.stream and (call.job.timeout or 99) > 60)
    waits = (call.ended - call.job.at - call.job.seconds for call in patient)
    return calls and plain.success(partial(sent_by, caller)) >= 0.99 and max(waits, default=0) < 5


def sent_by(caller, job):
    return getattr(job, "caller", None) == caller


def harmed(family, seeds):
    """Returns how many callers no guard served well, and those of whose answers Shed lost over 1%."""
    healthy, lost = 0, {}
    for seed in seeds:
        workload = family(seed)
        callers = {getattr(job, "caller", None) for job in workload.jobs}
        for kind in KINDS:
            plain = Server(workload, kind).run()
            served = [caller for caller in callers if is_healthy(plain, caller)]
            guarded = served and Server(workload, kind, Shed()).run()
            for caller in served:
                healthy, theirs = healthy + 1, partial(sent_by, caller)
                if (kept := guarded.success(theirs) / plain.success(theirs)) < 0.99:
                    lost[seed, kind, caller] = kept
    return healthy, lost


@pytest.mark.parametrize(
    ("family", "seeds"), [(ordinary, 40), (services, 15), (stopping, 15), (computing, 12), (mixed, 30)]
)
def test_it_answers_what_no_guard_does_on_random_healthy_workloads(family, seeds):
    healthy, lost = harmed(family, range(seeds))
    assert healthy >= seeds and lost == {}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("family", "seeds", "rate", "least"),
    [
        (ordinary, 1500, 0.001, 0.94),
        (services, 300, 0.012, 0.8),
        (stopping, 300, 0.012, 0.7),
        (computing, 300, 0.03, 0.7),
        (mixed, 600, 0.01, 0.3),
    ],
)
def test_it_seldom_loses_what_no_guard_answers(family, seeds, rate, least):
    """`rate` is the share of callers that may lose over 1% of their answers, and `least` what each keeps."""
    healthy, lost = harmed(family, range(seeds))
    assert healthy > 0.9 * seeds and len(lost) <= rate * healthy, lost
    assert min(lost.values(), default=1) > least, lost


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


def goodput(kind, timeout, workload, size, start, end):
    """From five deadlines on, as a share of what the pool, and on sync the executor, can do."""
    capacity = min(size, workload.threads) if kind == "sync" else size
    return Server(workload, kind, Shed()).run().utilization((start + 5 * timeout, end), capacity)


@pytest.mark.slow
@on_each_kind
@pytest.mark.parametrize(("unevenness", "least"), [("some without", 0.95), ("spread", 0.85)])
def test_goodput_when_deadlines_differ(kind, unevenness, least):
    overloads = (uneven_overload(seed, (2, 5)[seed % 2], 2, unevenness) for seed in range(10))
    assert statistics.fmean(goodput(kind, 2, *each) for each in overloads) > least


@pytest.mark.slow
@on_each_kind
@pytest.mark.parametrize("factor", [2, 5, 10])
def test_goodput_on_random_overloads(kind, factor):
    goodputs = []
    for timeout in (0.3, 2, 10):
        for seed in range(8):
            goodputs.append(goodput(kind, timeout, *overload(seed, factor, timeout)))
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


# Each row is a workload that fails without the part of the rule that it names.

HEALTHY = {
    "slots that were only just filled count as throughput": (mixed, 53),
    "slow calls with no deadline get more patience": (ordinary, 559),
    "a backlog must grow evenly": (stopping, 66),
    "a backlog behind a dearer method starts no limit": (ordinary, 457),
    "a limit ends when throughput belies it": (ordinary, 319),
    "a limit ends when its late calls are slow by nature": (mixed, 99),
    "busy threads alone do not lower the baseline": (mixed, 113),
    "one silence is not a low throughput": (stopping, 45),
    "a growing queue ends calls in turn": (ordinary, 80),
}
OFTEN_LATE = {
    "a backlog must stand out from chance": (5, "aio"),
    "missed deadlines count only if calls end in turn": (15, "aio"),
}
OVERLOADED = {  # with the least goodput
    "a limit extends to longer deadlines once load slows calls": ((1, 5, 2, "spread"), "aio", 0.7),
    "a call that no limit would save does not move it": ((3, 5, 2, "spread"), "aio", 0.8),
    "a call that had lost its time in the queue is not late": ((4, 2, 2, "spread"), "aio", 0.88),
    "a standing queue yields, the shortest deadline most": ((6, 2, 2, "spread"), "sync", 0.8),
    "a baseline from the first answers is doubled, and a short round distrusted": ((13, 5, 2), "aio", 0.85),
    "late calls are no throughput": ((4, 2, 2), "aio", 0.9),
}
SHIFTING = {  # with the longest median latency, in handler times
    "a limit that began at the threads is weighed again": (17, "sync", 3),
    "quick calls do not probe all the time": (22, "sync", 3),
    "late answers raise the cost, and a cut that keeps throughput lowers the baseline": (21, "sync", 3),
    "a measured baseline is lowered less": (76, "aio", 2.5),
    "a rise that paid well is followed at once": (56, "aio", 2.8),
    "a round begins anew when a backend is back": (45, "aio", 1.8),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_case_that_spares_healthy_traffic(case):
    family, seed = HEALTHY[case]
    healthy, lost = harmed(family, [seed])
    assert healthy and lost == {}


def test_missed_deadlines_behind_a_dearer_method_start_no_limit():
    plain, guarded = (Server(stopping(93), "aio", shed).run() for shed in (None, Shed()))
    later = partial(sent_by, "later")
    assert guarded.success(later) >= 0.99 * plain.success(later)


@pytest.mark.parametrize("case", OFTEN_LATE)
def test_a_case_that_spares_a_handler_that_is_often_late(case):
    seed, kind = OFTEN_LATE[case]
    plain, guarded = (Server(often_late(seed), kind, shed).run() for shed in (None, Shed()))
    assert guarded.success() >= 0.99 * plain.success()


@pytest.mark.parametrize("case", OVERLOADED)
def test_a_case_that_keeps_goodput(case):
    arguments, kind, least = OVERLOADED[case]
    family = uneven_overload if "spread" in arguments else overload
    assert goodput(kind, 2, *family(*arguments)) > least


@pytest.mark.parametrize("case", SHIFTING)
def test_a_case_that_keeps_latency_down(case):
    seed, kind, most = SHIFTING[case]
    workload, _, start, end = shifting(seed)
    calls = Server(workload, kind, Shed()).run().answered(span=((start + end) / 2, end))
    handler_time = statistics.fmean(job.seconds for job in workload.jobs if job.at >= start)
    assert statistics.median(call.ended - call.started for call in calls) < most * handler_time
