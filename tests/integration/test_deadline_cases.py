import time

from interceptors import Bulkhead, ClientPolicy, ServerPolicy, deadline
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, Rig


def test_a_plain_handlers_thread_keeps_no_deadline():
    with Rig("sync", "plain") as rig:
        leaf = rig.server()
        onward = rig.client(leaf)
        middle = rig.server(lambda visit: onward.call().unwrap(), workers=1)
        client = rig.client(middle)
        assert client.call(timeout=50).code is client.call().code is Code.OK
        assert middle.visits[0].thread == middle.visits[1].thread
        assert 0 < leaf.visits[0].remaining < 50 and leaf.visits[1].remaining is None


def test_a_bound_function_keeps_the_deadline_unless_detached():
    with Rig() as rig:
        onward, jobs, late = rig.client(rig.server()), [], rig.event()

        def job():
            late.wait(WAIT)
            return onward.call().error

        def handler(visit):
            with deadline.after(0.02):
                jobs.append(rig.threads.submit(deadline.bind(job)))
                with deadline.detached():
                    jobs.append(rig.threads.submit(deadline.bind(job)))
                eventually(lambda: deadline.remaining() == 0)
            return b""

        assert rig.client(rig.server(handler)).call(timeout=100).code is Code.OK
        late.set()
        attached, detached = (job.result(WAIT) for job in jobs)
        assert detached is None
        assert attached.code() is Code.DEADLINE_EXCEEDED and "inherited deadline" in attached.details()


def test_work_that_outlives_an_answered_call_may_still_call(rig):
    onward, jobs = rig.client(rig.server()), []
    server = rig.server(lambda visit: jobs.append(deadline.bind(onward.call)) or b"")
    assert rig.client(server).call(timeout=100).code is Code.OK
    assert server.visits[0].ended.wait(WAIT) and jobs[0]().code is Code.OK


def test_the_earliest_deadline_wins_less_the_margin(rig):
    server = rig.server()
    client = rig.client(server, {"*": ClientPolicy(timeout=300, margin=100)})
    client.call(timeout=200)
    client.call(timeout=400)
    with deadline.after(150), deadline.after(1000):
        client.call(timeout=200)
    for visit, most in zip(server.visits, (200, 300, 50), strict=True):
        assert most - WAIT < visit.remaining <= most


def test_the_absolute_deadline_can_be_switched_off(rig):
    server = rig.server(policies={"*": ServerPolicy(absolute_deadline=False)})
    past = [("x-request-deadline", str(int((time.time() - 1) * 1e6)))]
    assert rig.client(server, guard=None).call(timeout=30, metadata=past).code is Code.OK


def test_a_waiting_call_is_refused_before_its_deadline(rig):
    server = rig.server(rig.holding()[0], {"*": ServerPolicy(bulkhead=Bulkhead(1))})
    client = rig.client(server, guard=None)
    client.start()
    server.visited(1)
    soon = [("x-request-deadline", str(int((time.time() + 0.1) * 1e6)))]
    outcome = client.call(timeout=30, metadata=soon)
    assert outcome.code is Code.DEADLINE_EXCEEDED and len(server.visits) == 1
    assert outcome.trailers["x-refused"].split()[0] in ("cannot_finish", "expired")
    server.reaches(1)


def test_a_burst_with_no_deadline_is_all_served(rig):
    hold, release = rig.holding()
    client = rig.client(rig.server(hold, workers=4))
    calls = [client.start() for _ in range(100)]
    release.set()
    assert {pending.result().code for pending in calls} == {Code.OK}
