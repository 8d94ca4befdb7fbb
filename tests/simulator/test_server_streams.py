"""`Shed()` with no numbers, on streams that do work and on streams that do not."""

import statistics

import pytest

from benchmarks import stats
from benchmarks import stream_kinds as kinds
from benchmarks.workloads import Job, Pool, Slots, Workload, flow, of
from interceptors import Bulkhead, Shed
from interceptors._policies.compartment.limiter import Limiter
from interceptors._policies.compartment.queue import Ticket
from interceptors._policies.compartment.slots import Compartment
from interceptors.testing import ManualClock
from tests.simulator.server_workloads import Sent
from tests.simulator.stream_model import StreamServer
from tests.simulator.stream_workloads import ENGINES, overload, watching, working

on_each_kind = pytest.mark.parametrize("kind", ["sync", "aio"])
on_each_engine = pytest.mark.parametrize("engine", kinds.ENGINES)
TOKENS = Job(0, "Generate", 0, 6, "engine", stream=True, gaps=(0.1,) * 20)  # ten at once end five a second


def serve(kind, *flows, engine="fixed slots", **settings):
    workload = Workload(of(*flows), {"engine": kinds.ENGINES[engine]}, **{"threads": 1000, **settings})
    return StreamServer(workload, kind, Shed()).run()


def good(server, span, wanted=lambda job: True):
    """As a share of what the engine can do."""
    calls = [call for call in server.good(span, kinds.FIRST_WITHIN, kinds.ENDS_WITHIN) if wanted(call.job)]
    return len(calls) / (span[1] - span[0]) / kinds.CAPACITY


def evidence(server):
    return [change.evidence for _, change in server.changes]


def is_generate(job):
    return job.resource == "engine"


@on_each_kind
@on_each_engine
@pytest.mark.parametrize("bound", kinds.BOUNDS)
@pytest.mark.parametrize("factor", [2.5, 5])
def test_streams_that_do_work_are_served_near_capacity_and_seldom_cut_off(kind, engine, bound, factor):
    for seed in range(2):
        workload, span = kinds.overload(seed, engine, bound, factor, 40), (18, 38)
        server = StreamServer(workload, kind, Shed()).run()
        assert good(server, span) > 0.85 and server.cut_off(span) < 0.05
    assert good(StreamServer(workload, kind).run(), span) < 0.1


def random_overloads(engine, seeds):
    for seed in seeds:
        case = overload(seed, engine, (2.5, 5)[seed % 2], deadline=seed // 4 % 2 == 0)
        server = StreamServer(case.workload, ("sync", "aio")[seed // 2 % 2], Shed()).run()
        streams = server.good(case.span, case.first_within, case.ends_within)
        yield len(streams) / (case.span[1] - case.span[0]) / case.capacity, server.cut_off(case.span)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_goodput_on_random_overloads(engine):
    results = list(random_overloads(engine, range(16)))
    assert sum(goodput < 0.85 or cut_off > 0.05 for goodput, cut_off in results) <= 2, results
    assert statistics.median(goodput for goodput, _ in results) > 0.95


@on_each_engine
def test_a_limit_starts_under_overload_and_ends_after_it(engine):
    flows = flow(1, 0, 20, 2, TOKENS), flow(1, 20, 40, 15, TOKENS), flow(1, 40, 80, 2, TOKENS)
    server = serve("aio", *flows, engine=engine)
    (started, start), (ended, end) = server.changes
    assert 20 < started < 25 and start.evidence == "streams_compete" and "messages a second" in start.figures
    assert 40 < ended < 55 and (end.limit, end.evidence) == (None, "calm")
    assert server.success(lambda job: job.at > 43) == 1


@pytest.mark.parametrize("resource", [Slots, Pool])
@pytest.mark.parametrize("size", [4, 30])
def test_the_limit_follows_a_change_of_capacity(resource, size):
    workload = Workload(of(flow(1, 0, 90, 40, TOKENS)), {"engine": resource(10)})
    server = StreamServer(workload, "aio", Shed())
    engine = server.resources["engine"]
    server.clock.later(20, lambda: setattr(engine, "free", engine.free + size - 10))
    assert good(server.run(), (60, 88)) > 0.85 * size / 10


@on_each_kind
@on_each_engine
def test_the_watches_of_another_method_are_untouched_by_an_overload(kind, engine):
    watches = flow(1, 0, 40, 5, Job(0, "Watch", 0, 30, stream=True, gaps=(0,) + (1,) * 20))
    server = serve(kind, flow(1, 0, 40, 15, TOKENS), watches, engine=engine)
    assert all(call.started == call.job.at for call in server.calls if call.job.method == "Watch")
    assert server.success(lambda job: job.method == "Watch") == 1 and good(server, (18, 38)) > 0.85


@on_each_engine
@pytest.mark.parametrize("gaps", [(), (0,), (0,) * 10, (0,) + (5,) * 10])
def test_on_a_method_with_both_kinds_the_watches_stay_open_and_take_no_slots(engine, gaps):
    watch = TOKENS._replace(resource=None, timeout=None, seconds=60, gaps=gaps)
    flows = flow(2, 0, 10, 10, watch), flow(2, 10, 50, 1, watch), flow(1, 10, 50, 15, TOKENS)
    server = serve("aio", *flows, engine=engine, first_message_timeout=2 if gaps else None)
    assert good(server, (28, 48), is_generate) > 0.8
    assert all(
        call.outcome == "answered" for call in server.calls if not is_generate(call.job) and call.started
    )


@on_each_kind
def test_tenants_share_by_the_time_for_which_their_streams_run(kind):
    """Both have their first message equally soon, and one's streams are four times as long."""
    long = flow(1, 0, 120, 6, Sent(*TOKENS._replace(gaps=(0.1,) * 40, timeout=12), caller="long"))
    short = flow(2, 0, 120, 20, Sent(*TOKENS._replace(gaps=(0.1,) * 10, timeout=12), caller="short"))
    calls = serve(kind, long, short).good((30, 110), 12, 12)
    seconds = [
        sum(sum(each.job.gaps) for each in calls if each.job.caller == name) for name in ("long", "short")
    ]
    assert 0.75 < seconds[0] / seconds[1] < 1.33 and sum(seconds) > 0.85 * 10 * 80


def test_a_burst_of_streams_with_no_deadline_is_served_whole():
    burst = flow(1, 0, 2.5, 25, TOKENS._replace(timeout=None))
    server = serve("aio", burst, engine="a shared engine", first_message_timeout=2)
    assert evidence(server) == ["streams_compete", "burst"] and server.success() == 1


def test_consumers_that_share_one_feed_and_never_end_are_not_held_back_for_long():
    consumers = flow(1, 0, 60, 10, TOKENS._replace(gaps=(0.1,) * 1000, timeout=10))
    server = serve("aio", consumers, engine="a shared engine")
    assert evidence(server) == ["streams_compete", "not_jobs"]
    assert all(call.started == call.job.at for call in server.calls if call.job.at > 25)


def test_streams_with_no_deadline_and_no_first_message_timeout_are_not_judged():
    server = serve("aio", flow(1, 0, 20, 15, TOKENS._replace(timeout=None)), engine="a shared engine")
    assert not server.changes and server.success() == 1


@on_each_kind
@pytest.mark.parametrize("name", kinds.healthy(0))
def test_each_healthy_kind_is_served_as_with_no_guard(kind, name):
    for seed in range(3):
        workload = kinds.healthy(seed)[name]
        plain, guarded = (StreamServer(workload, kind, shed).run() for shed in (None, Shed()))
        assert [call.sent for call in guarded.calls] == [call.sent for call in plain.calls]


@pytest.mark.parametrize(("greeting", "seeds"), [((0.015,), range(120)), ((), range(2000, 2070))])
def test_subscriptions_get_no_limit_when_their_feed_slows_by_chance_as_they_join(greeting, seeds):
    for seed in seeds:
        events = stats.arrivals([(9, (2, 3, 5)[seed % 3])], f"feed {seed}")
        jobs = kinds.on_events(flow(seed, 0, 6, 15, Job(0, "Watch", 3, 30, stream=True)), events)
        greeted = of(job._replace(gaps=(*greeting, *job.gaps[1:])) for job in jobs)
        assert not StreamServer(Workload(greeted, {}), "aio", Shed()).run().changes, seed


def held_back(seeds):
    """The seeds on which any watch, subscription or download had to wait."""
    servers = ((seed, StreamServer(watching(seed), "aio", Shed()).run()) for seed in seeds)
    return [seed for seed, server in servers if any(call.started != call.job.at for call in server.calls)]


def harmed(seeds):
    """Returns how many workloads no guard served well, and the share kept of each that lost over 1%."""
    healthy, lost = 0, {}
    for seed in seeds:
        workload = working(seed)
        # With no guard, a stream that is too slow to its first message is lost to its caller all the same.
        within, span = workload.first_message_timeout or 60, (0, workload.jobs[-1].at + 1)
        plain = len(StreamServer(workload, "aio").run().good(span, within, 1000))
        if plain >= 0.99 * len(workload.jobs):
            healthy += 1
            if (
                kept := len(StreamServer(workload, "aio", Shed()).run().good(span, within, 1000)) / plain
            ) < 0.99:
                lost[seed] = kept
    return healthy, lost


def test_random_watches_and_healthy_jobs_lose_nothing():
    healthy, lost = harmed(range(20))
    assert held_back(range(42)) == [] and healthy > 15 and lost == {}


def test_a_burst_that_a_batching_engine_clears_in_time_is_served_whole():
    assert harmed([21, 141, 353]) == (3, {})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_seldom_holds_back_streams_that_no_guard_serves():
    healthy, lost = harmed(range(200))
    assert len(lost) <= 0.02 * healthy and min(lost.values(), default=1) > 0.9, lost
    assert len(held_back(range(350))) <= 2


def test_under_a_bulkhead_a_tenant_pays_for_its_streams_while_they_are_open():
    clock, admitted = ManualClock(), []
    compartment = Compartment(clock)
    compartment.configure(Limiter(2), Bulkhead(2))

    def enter(tenant, streams=False):
        ticket = Ticket(compartment.limiter, 2, None, lambda: admitted.append(tenant))
        ticket.digest, ticket.streams = tenant, streams
        compartment.enter(ticket)
        return ticket

    stream, call = enter("streaming", streams=True), enter("calling")
    compartment.answered(stream)
    clock.advance(1)
    compartment.leave(call)
    other = enter("other")
    clock.advance(5)
    enter("streaming"), enter("calling")
    compartment.leave(other)
    assert admitted == ["calling"]
