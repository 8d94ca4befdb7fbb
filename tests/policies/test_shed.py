"""Shed's rule, part by part, on the simulator's server. tests/simulator tries it on random workloads."""

import dataclasses
import statistics

import pytest

from benchmarks.workloads import Job, Pool, Workload, flow, of
from interceptors import Shed
from interceptors._policies.compartment.limiter import NO_LIMIT, Limiter
from interceptors._policies.compartment.queue import Place
from interceptors._policies.compartment.slots import Compartment
from interceptors._policies.shed.limiter import ShedLimiter
from interceptors._policies.shed.ticket import ShedTicket
from interceptors.testing import ManualClock
from tests.simulator.server_model import Server
from tests.simulator.server_workloads import Interpreter, Sent

WORK = Job(0, "Work", 0.04, 0.3, "pool")  # a pool of 4 does 100 of these a second
kinds = pytest.mark.parametrize("kind", ["sync", "aio"])


def serve(kind, *flows, shed=None, size=4, **settings):
    resources = {"pool": Pool(size), "other": Pool(size)}
    return Server(Workload(of(*flows), resources, **settings), kind, shed or Shed()).run()


def evidence(server):
    return [change.evidence for _, change in server.changes]


def burst(calls, job):
    return [job._replace(at=job.at + number / calls) for number in range(calls)]


@kinds
def test_a_limit_starts_under_overload_and_ends_after_it(kind):
    server = serve(
        kind, flow(1, 0, 3, 70, WORK), flow(1, 3, 8, 500, WORK), flow(1, 8, 20, 70, WORK), threads=256
    )
    (started, start), (ended, end) = server.changes
    assert 3 < started < 3.3 and start.evidence == "growing_backlog" and "answers a second" in start.figures
    assert 8 < ended < 12 and (end.limit, end.evidence) == (None, "calm")
    assert server.success(lambda job: job.at > 8.5) > 0.99


@kinds
def test_answers_stay_quick_under_overload_whatever_the_deadline(kind):
    server = serve(kind, flow(1, 0, 30, 300, WORK._replace(timeout=5)))
    latencies = sorted(call.ended - call.job.at for call in server.answered(span=(20, 30)))
    assert latencies[len(latencies) // 2] < 3 * WORK.seconds


def test_overload_too_mild_to_show_early_is_found_by_its_missed_deadlines():
    server = serve("aio", flow(1, 0, 30, 106, WORK))
    assert "missed_deadlines" in evidence(server)
    assert server.utilization((10, 30), 4) > 0.9


@kinds
@pytest.mark.parametrize("seconds", [0.01, 0.08])
def test_it_follows_a_change_of_capacity(kind, seconds):
    after = flow(1, 5, 12, 3 * 4 / seconds, WORK._replace(seconds=seconds))
    assert serve(kind, flow(1, 0, 5, 300, WORK), after).utilization((8, 12), 4) > 0.9


@kinds
def test_calls_flow_again_after_a_backend_hung(kind):
    job = WORK._replace(resource=None)
    hung = flow(1, 2, 5, 100, job._replace(seconds=0.31))
    server = serve(kind, flow(1, 0, 2, 100, job), hung, flow(1, 5, 10, 100, job))
    assert server.success(lambda job: job.at > 5.5) > 0.99


@kinds
def test_a_few_stuck_calls_do_not_shut_a_limited_method(kind):
    stuck = [Job(3 + number / 5, "Work", 60, None) for number in range(6)]
    assert serve(kind, flow(1, 0, 10, 300, WORK), stuck).utilization((6, 10), 4) > 0.9


@kinds
def test_an_overloaded_method_leaves_the_others_alone(kind):
    slow = flow(1, 0, 10, 20, Job(0, "Report", 1, 2))
    server = serve(kind, flow(1, 0, 10, 500, WORK), slow)
    assert server.success(lambda job: job.method == "Report") == 1
    assert server.utilization((2, 10), 4, "Work") > 0.9


@kinds
@pytest.mark.parametrize("method", ["Work", "Urgent"])
def test_higher_priorities_are_served_first_across_methods(kind, method):
    critical = flow(2, 0, 15, 60, WORK._replace(method=method, priority="critical"))
    server = serve(kind, critical, flow(1, 0, 15, 240, WORK._replace(priority="low")))
    assert server.success(lambda job: job.priority == "critical" and job.at > 3) > 0.98


@kinds
def test_a_priority_does_not_starve_a_method_that_shares_nothing_with_it(kind):
    urgent = flow(1, 0, 15, 200, WORK._replace(priority="high"))
    other = WORK._replace(method="Other", resource="other")
    server = serve(kind, urgent, flow(2, 0, 3, 300, other), flow(2, 3, 15, 50, other))
    assert server.success(lambda job: job.method == "Other" and job.at > 6) > 0.98


@kinds
def test_streams_that_are_slow_to_their_first_message_are_shed_like_calls(kind):
    server = serve(kind, flow(1, 0, 60, 20, Job(0, "Search", 0.6, 6, "pool", stream=True)), threads=16)
    assert server.utilization((30, 60), 4) > 0.9 and server.most_running < 100


@kinds
def test_very_long_calls_do_not_shut_a_limited_method(kind):
    long = [Job(3 + number / 10, "Work", 100, None) for number in range(30)]
    server = serve(kind, flow(1, 0, 6, 300, WORK), long, flow(2, 6, 20, 10, WORK))
    assert server.success(lambda job: job.at > 8) == 1


@kinds
def test_calls_flow_again_within_two_deadlines_of_a_hang(kind):
    job = Job(0, "Work", 2, 5)
    hang = flow(2, 10, 20, 25, job._replace(seconds=7.5))
    server = serve(kind, flow(1, 0, 10, 25, job), hang, flow(3, 20, 50, 25, job), threads=400)
    assert server.success(lambda job: job.at > 30) == 1


@kinds
@pytest.mark.parametrize("rate", [25, 60])
def test_a_handler_that_computes_a_little_and_then_waits_loses_nothing(kind, rate):
    workload = Workload(of(flow(1, 0, 10, rate, Job(0, "Work", 0.51, 2))))
    assert Server(workload, kind, Shed(), burns=0.01).run().success() == 1


def test_a_full_interpreter_replaces_a_limit_that_began_on_other_evidence():
    job = Job(0, "Work", 0.02, 0.3, "interpreter")
    server = Server(Workload(of(flow(1, 0, 1, 250, job)), {"interpreter": Pool(1)}, 4), "sync", Shed())
    server.clock.later(0.3, lambda: setattr(server, "burns", 0.02))
    assert evidence(server.run())[0] != "interpreter_full" == evidence(server)[-1]
    assert server.changes[-1][1].limit == 1


def test_a_queue_stands_when_its_handler_has_come_to_compute_for_longer():
    job = Job(0, "Work", 0.02, 0.3, "interpreter")
    flows = flow(1, 0, 2, 100, job), flow(1, 2.4, 8, 40, job._replace(seconds=0.06))
    server = Server(Workload(of(*flows), {"interpreter": Pool(1)}, 4), "sync", Shed(), burns=0.02)
    server.clock.later(2.4, lambda: setattr(server, "burns", 0.06))
    assert server.run().utilization((3, 5), 1) > 0.85


def test_a_limit_is_seen_to_end_with_no_further_call():
    server = serve("aio", flow(1, 0, 3, 300, WORK))
    assert server.compartment.snapshot()["method_limits"]
    server.clock.later(5, server.compartment.snapshot)
    assert evidence(server.run())[-1] == "calm"


def test_the_settings_survive_a_round_trip():
    for shed in (Shed(), Shed(max_limit=1000)):
        assert Shed(**dataclasses.asdict(shed)) == shed
    assert Shed() != Shed(max_limit=1000) and repr(Shed()) != repr(Shed(max_limit=1000))
    assert dataclasses.replace(Shed(), min_limit=2) == Shed(min_limit=2)


def test_a_burst_does_not_become_threads_on_a_pool():
    server = serve("sync", burst(1000, WORK._replace(timeout=None)), threads=8)
    assert server.success() == 1 and server.most_running == 8


def test_an_overloaded_pool_is_kept_busy_and_never_exceeded():
    server = serve("sync", flow(1, 0, 10, 500, WORK._replace(resource=None)), threads=4)
    assert evidence(server)[0] == "threads_busy"
    assert server.most_running == 4 and server.utilization((1.5, 10), 4) > 0.9


@kinds
def test_the_limit_stays_within_bounds_that_the_user_wrote(kind):
    capped = serve(kind, flow(1, 0, 5, 2000, WORK), shed=Shed(max_limit=20), size=50)
    assert capped.most_running == 20
    floored = serve(kind, flow(1, 0, 10, 200, WORK), shed=Shed(min_limit=5), size=1, threads=8)
    assert min(call.ticket.concurrency for call in floored.answered(span=(3, 10))) >= 5


@pytest.mark.parametrize(("shed", "opened"), [(Shed(), 1500), (Shed(max_limit=1000), 1000)])
def test_only_a_written_max_limit_caps_quiet_streams_on_aio(shed, opened):
    server = serve("aio", burst(1500, Job(0, "Watch", 60, None, stream=True)), shed=shed)
    assert sum(call.started < 2 for call in server.calls) == opened


@pytest.mark.parametrize(
    "quiet",
    [Sent(0, "Work", 60, None, stream=True), Sent(0, "Work", 0, None, stalls=60)],
    ids=["streams", "callers"],
)
def test_quiet_streams_and_stalled_callers_do_not_fill_a_later_limit(quiet):
    calls = flow(1, 0, 2, 50, WORK), flow(1, 2, 7, 300, WORK)
    assert serve("aio", burst(50, quiet), *calls).utilization((4, 7), 4) > 0.9


def test_quiet_streams_that_end_at_their_deadline_start_no_limit():
    assert not serve("aio", flow(1, 0, 3, 100, Job(0, "Poll", 60, 0.3, stream=True))).changes


def test_streams_that_all_look_quiet_are_shed_once_their_messages_come():
    server = serve("aio", flow(1, 0, 300, 2, Job(0, "Search", 3, 30, "pool", stream=True)), size=2)
    assert server.utilization((150, 300), 2) > 0.9


@kinds
@pytest.mark.parametrize("timeout", [10, None])
def test_a_caller_whose_deadline_cannot_be_met_costs_the_others_nothing(kind, timeout):
    job = Job(0, "Work", 1, timeout)
    server = serve(kind, flow(1, 0, 15, 10, job), flow(2, 3, 15, 60, job._replace(timeout=0.5)), threads=128)
    assert all(call.started == call.job.at for call in server.calls if call.job.timeout == timeout)


@kinds
def test_a_standing_queue_refuses_no_call_that_has_more_time(kind):
    server = serve(kind, flow(1, 0, 8, 400, WORK), flow(2, 0, 8, 40, WORK._replace(timeout=5)), threads=4)
    assert server.success(lambda job: job.timeout == 5) == 1
    assert server.utilization((3, 8), 4) > 0.9


def test_a_flood_of_impatient_calls_gets_only_the_threads_that_others_leave():
    job = Job(0, "Work", 0.1, 0.5)
    server = serve("sync", flow(1, 0, 8, 300, job), flow(2, 0, 8, 30, job._replace(timeout=5)), threads=4)
    waits = [call.started - call.job.at for call in server.calls if call.job.timeout == 5 and call.job.at > 2]
    assert statistics.median(waits) < 0.1


def test_a_quick_call_may_wait_though_others_take_longer_than_its_deadline():
    slow, quick = Job(0, "Work", 1, 10), Job(0, "Work", 0.01, 0.5)
    server = serve("sync", [slow._replace(at=at) for at in range(20)], [quick._replace(at=19.8)], threads=1)
    assert server.success() == 1


@pytest.mark.parametrize("patient", [False, True])
def test_no_call_is_refused_unread_while_some_have_more_time(patient):
    others = [WORK._replace(timeout=5)] * patient
    server = serve("aio", others, flow(1, 0, 3, 500, WORK))
    assert any(call.ticket.found_full for call in server.calls) != patient


def test_a_method_gets_no_limit_for_calls_that_are_late_by_nature():
    job = Job(0, "Work", 0.01, 1)
    server = serve("aio", flow(1, 0, 10, 20, job), flow(2, 0, 10, 100, job._replace(seconds=5)))
    assert not server.changes


@kinds
def test_urgent_calls_are_served_while_handlers_fill_the_interpreter(kind):
    job = Job(0, "Work", 0.02, 0.3, "interpreter", priority="low")
    flows = flow(1, 0, 6, 250, job), flow(2, 0, 6, 15, job._replace(priority="critical"))
    server = Server(Workload(of(*flows), {"interpreter": Interpreter()}, 4), kind, Shed()).run()
    assert server.success(lambda job: job.priority == "critical" and job.at > 2) == 1
    assert server.utilization((2, 6), 1) > 0.85


def test_the_server_keeps_up_with_a_flood_that_takes_a_third_of_the_interpreter():
    flood = flow(1, 0, 3, 1100, Job(0, "Work", 0.02, 0.3, "interpreter"))
    server = Server(Workload(of(flood), {"interpreter": Interpreter()}), "aio", Shed()).run()
    assert max(call.ticket.arrived - call.job.at for call in server.calls if call.job.at > 1) < 0.03


def test_one_slow_call_long_ago_does_not_excuse_a_queue():
    flows = (
        flow(1, 4, 12, 50, WORK),
        flow(1, 12, 15, 200, WORK),
        flow(2, 4, 15, 30, Job(0, "Work", 0.001, 0.3)),
    )
    assert evidence(serve("aio", [Job(0, "Work", 3, 5)], *flows))[0] == "growing_backlog"


def test_a_cheap_method_with_a_limit_is_not_cut_for_the_queue_of_a_dear_one():
    dear, cheap = Job(0, "Dear", 0.5, 2, "pool"), Job(0, "Cheap", 0.02, 2, "pool")
    server = serve("aio", flow(1, 0, 12, 24, dear), flow(1, 0, 12, 40, cheap))
    assert server.success(lambda job: job.method == "Cheap" and job.at > 4) > 0.8


def test_a_cheap_method_loses_a_limit_that_it_got_for_waiting_behind_a_dear_one():
    dear, cheap = Job(0, "Dear", 0.5, 2, "pool"), Job(0, "Cheap", 0.02, 2, "pool")
    server = serve("sync", flow(0, 0, 12, 24, dear), flow(0, 0, 12, 100, cheap), threads=256)
    assert "other_method" in evidence(server)
    assert server.success(lambda job: job.method == "Cheap" and job.at > 4) > 0.42


class Computing:
    """Calls that each hold one interpreter for 20 ms, with always more of them waiting."""

    def __init__(self):
        self.clock, self.changes, self.tickets = ManualClock(), [], []
        self.compartment = Compartment(self.clock)
        self.compartment.configure(ShedLimiter(Shed(), None, self.changes.append), None)

    def run(self, calls, burns=0.02, waits=0.0):
        slots = []
        for _ in range(calls):
            for _ in range(2 if self.compartment.waiting.size < 10 else 0):
                self.tickets.append(ticket := ShedTicket(self.compartment.limiter, 2, None, lambda: None))
                self.compartment.enter(ticket)
            running = [ticket for ticket in self.tickets if ticket.place is Place.HOLDING]
            self.clock.advance(max(burns, running[0].since + burns + waits - self.clock()))
            running[0].interpreter_seconds = burns
            self.compartment.answered(running[0])
            self.compartment.leave(running[0])
            self.tickets.remove(running[0])
            slots.append(self.compartment.snapshot()["method_limits"].get(""))
        return slots


def test_handlers_that_fill_the_interpreter_run_one_at_a_time():
    interpreter = Computing()
    slots = interpreter.run(1500)
    assert [change.evidence for change in interpreter.changes] == ["interpreter_full"]
    assert slots.count(1) > 0.95 * len(slots)


def test_one_slot_is_left_when_the_handler_comes_to_wait():
    interpreter = Computing()
    interpreter.run(100)
    assert interpreter.run(100, burns=0.001, waits=0.02)[-1] > 4


def test_an_update_keeps_a_limit_unless_the_settings_changed():
    interpreter = Computing()
    interpreter.run(20)
    interpreter.compartment.configure(interpreter.compartment.limiter, None)
    assert interpreter.compartment.snapshot()["method_limits"] == {"": 1}
    interpreter.compartment.configure(Limiter(NO_LIMIT), None)
    assert interpreter.changes[-1].evidence == "new_policy" and not interpreter.compartment.waiting.size
