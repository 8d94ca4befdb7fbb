"""The server's executor is the program's: how many handlers run, on which threads, and how they end."""

import concurrent.futures.thread
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from interceptors import Bulkhead, RateLimit, ServerGuard, ServerPolicy, Shed, refusal
from interceptors._server.stages import shed
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Code, Rig

SHED = {"*": ServerPolicy(shed=Shed())}
BULKHEAD = {"*": ServerPolicy(bulkhead=Bulkhead(2))}
BOTH = {"*": ServerPolicy(bulkhead=Bulkhead(2), shed=Shed())}
on_sync = pytest.mark.parametrize("rig", ["sync"], indirect=True)


@pytest.fixture(params=["sync", "plain"])
def rig(request, monkeypatch):
    monkeypatch.setattr(shed, "_REQUEST_LAG", WAIT)  # on a busy machine, any request may be slow to come
    with Rig("sync", request.param) as rig:
        yield rig


def waiting(server):
    return sum(each["waiting"] for each in server.guard.snapshot()["compartments"].values())


def queue_up(rig, server, methods):
    """Starts one call that is held, and then these, which wait."""
    client = rig.client(server, guard=None)
    calls = [client.start()]
    server.visited(1)
    for method in methods:
        calls.append(client.start(method))
        eventually(lambda: waiting(server) == len(calls) - 1)
    return calls


@pytest.mark.parametrize("shape", SHAPES)
def test_one_thread_keeps_the_handlers_of_all_services_apart(rig, shape):
    hold, release = rig.holding()
    server = rig.server(hold, SHED, workers=1)
    calls = queue_up(rig, server, [f"rig.{name}/{shape}" for name in "ABAB"])
    release.set()
    assert [call.result().code for call in calls] == [Code.OK] * 5
    assert server.most_inside == 1 and {visit.thread for visit in server.visits} == {"own-pool_0"}


def test_an_idle_service_gets_the_next_free_thread(rig):
    hold, release = rig.holding()
    server = rig.server(hold, SHED, workers=1)
    calls = queue_up(rig, server, ["UU"] * 5 + ["rig.Idle/UU"])
    release.set()
    assert {call.result().code for call in calls} == {Code.OK}
    assert server.visits[1].method == "/rig.Idle/UU"


def test_a_service_with_no_shed_gets_the_next_free_thread(rig):
    hold, release = rig.holding()
    pool = ThreadPoolExecutor(1)
    server = rig.server(hold, {"rig.Service": SHED["*"]}, pool=pool)
    calls = queue_up(rig, server, ["UU"] * 5)
    calls.append(rig.client(server, guard=None).start("rig.Idle/UU"))
    eventually(lambda: pool._work_queue.qsize() == (2 if rig.server_kind == "sync" else 1))  # with a witness
    release.set()
    assert {call.result().code for call in calls} == {Code.OK}
    assert server.visits[1].method == "/rig.Idle/UU"


@pytest.mark.parametrize("policies", [SHED, BULKHEAD, BOTH, {"*": ServerPolicy(rate_limit=RateLimit(99))}])
def test_handlers_run_on_threads_that_the_initializer_has_set_up(rig, policies):
    local = threading.local()
    pool = ThreadPoolExecutor(1, initializer=setattr, initargs=(local, "connection", b"open"))
    server = rig.server(lambda visit: local.connection, policies, pool=pool)
    client = rig.client(server, guard=None)
    assert [client.call(shape).messages for shape in SHAPES] == [[b"open"]] * 4


class Wrapping(ThreadPoolExecutor):
    """It is not hashable either, like any dataclass."""

    __hash__ = None

    def __init__(self):
        super().__init__(1)
        self.steps = []

    def submit(self, fn, /, *args, **kwargs):
        def job():
            self.steps.append("begin")
            result = fn(*args, **kwargs)
            self.steps.append("commit")
            return result

        return super().submit(job)


def test_a_subclass_is_given_each_call_once_and_only_when_a_thread_is_free(rig):
    hold, release = rig.holding()
    server = rig.server(hold, SHED, pool=(pool := Wrapping()))
    calls = queue_up(rig, server, ["UU"] * 3 + ["rig.Idle/UU"])
    release.set()
    assert {call.result().code for call in calls} == {Code.OK}
    assert server.visits[1].method == "/rig.Idle/UU"
    eventually(lambda: pool.steps == ["begin", "commit"] * 5)


@on_sync
def test_calls_that_wait_at_a_shutdown_each_get_the_subclasss_wrapper(rig):
    hold, release = rig.holding()
    server = rig.server(hold, SHED, pool=(pool := Wrapping()))
    calls = queue_up(rig, server, ["UU"] * 3)
    pool.shutdown(wait=False)
    release.set()
    pool.shutdown()
    assert pool.steps == ["begin", "commit"] * 4 and {call.result().code for call in calls} == {Code.OK}


class Daemons(Executor):
    """It has no size, and no queue."""

    def submit(self, fn, /, *args, **kwargs):
        future = Future()
        future.set_running_or_notify_cancel()
        threading.Thread(target=lambda: future.set_result(fn(*args)), name="own-daemon", daemon=True).start()
        return future


def test_an_executor_of_another_kind_keeps_its_own_limit(rig):
    server = rig.server(rig.holding()[0], SHED, pool=Daemons())
    client = rig.client(server, guard=None)
    for _ in range(40):
        client.start()
    server.visited(40)
    assert {visit.thread for visit in server.visits} == {"own-daemon"}


@on_sync
@pytest.mark.parametrize(("pool", "daemon"), [(Daemons, True), (ThreadPoolExecutor, False)])
def test_a_bulkheads_threads_are_daemons_only_if_the_pools_are(rig, monkeypatch, pool, daemon):
    monkeypatch.setattr("interceptors._sync.executors._PROBE_PATIENCE", WAIT)
    server = rig.server(lambda visit: threads.append(threading.current_thread()) or b"", BOTH, pool=pool())
    threads = []
    assert rig.client(server, guard=None).call().code is Code.OK
    assert threads[0].name.startswith("guard-rig.Service")
    assert (threads[0] not in concurrent.futures.thread._threads_queues) is daemon


@on_sync
def test_a_shutdown_serves_the_calls_that_wait_and_refuses_later_ones(rig):
    hold, release = rig.holding()
    server = rig.server(hold, SHED, pool=(pool := ThreadPoolExecutor(1)))
    calls = queue_up(rig, server, [f"rig.{name}/UU" for name in "AB"] * 20)
    pool.shutdown(wait=False)
    release.set()
    pool.shutdown()
    assert len(server.visits) == 41 and server.most_inside == 1
    assert {call.result().code for call in calls} == {Code.OK}
    assert refusal(rig.client(server, guard=None).call().error).reason == "shed"
    server.reaches(0)


@on_sync
def test_cancelled_futures_take_the_calls_that_wait_with_them(rig):
    hold, release = rig.holding()
    server = rig.server(hold, SHED, pool=(pool := ThreadPoolExecutor(1)))
    first, *others = queue_up(rig, server, ["UU"] * 5)
    eventually(lambda: pool._work_queue.qsize())
    pool.shutdown(wait=False, cancel_futures=True)
    release.set()
    assert first.result().code is Code.OK
    assert {refusal(call.result().error).reason for call in others} == {"shed"}
    assert len(server.visits) == 1
    server.reaches(0)


@on_sync
@pytest.mark.parametrize("policies", [SHED, BULKHEAD])
def test_a_failed_initializer_loses_no_slot(rig, policies):
    server = rig.server(policies=policies, pool=ThreadPoolExecutor(1, initializer=lambda: 1 / 0))
    client = rig.client(server, guard=None)
    assert [refusal(client.call().error).reason for _ in range(3)] == ["shed"] * 3
    server.reaches(0)


def test_the_log_says_when_the_executor_is_the_bottleneck(rig, caplog, monkeypatch):
    monkeypatch.setattr(shed, "_LONG_SHORTAGE", 0.01)
    queue_up(rig, rig.server(rig.holding()[0], SHED, workers=1), ["UU"])
    eventually(lambda: "'rig.Service/UU' wait for the server's executor, whose 1 threads" in caplog.text)


@pytest.mark.parametrize("rig", ["plain"], indirect=True)
def test_no_thread_is_kept_for_a_slow_request_until_it_has_come(rig, monkeypatch):
    monkeypatch.setattr(shed, "_REQUEST_LAG", 0.001)
    hold, _ = rig.holding()
    server = rig.server(lambda visit: hold(visit) if visit.requests == [b"slow"] else b"ok", SHED, workers=1)
    client, sent = rig.client(server, guard=None), rig.event()
    slow = client.channel.stream_unary("/rig.Service/UU").future(b"slow" for _ in [1] if sent.wait(WAIT))
    server.reaches(1)
    assert client.call().code is Code.OK
    sent.set()
    server.visited(2)
    client.start()
    server.reaches(1, waiting=1)
    assert not slow.done()


def test_two_servers_with_one_guard_do_not_wait_for_each_others_threads(rig):
    guard = ServerGuard(SHED)
    queue_up(rig, rig.server(rig.holding()[0], guard=guard, workers=1), ["UU"])
    assert rig.client(rig.server(guard=guard, workers=1), guard=None).call(timeout=WAIT).code is Code.OK


@on_sync
def test_a_health_check_that_the_program_wrote_runs_on_its_executor(rig):
    class Health(health.HealthServicer):
        def Check(self, request, context):
            context.abort(grpc.StatusCode.NOT_FOUND, threading.current_thread().name)

    server = rig.server()
    health_pb2_grpc.add_HealthServicer_to_server(Health(), server.native)
    check = health_pb2_grpc.HealthStub(rig.client(server, guard=None).channel).Check
    assert check.future(health_pb2.HealthCheckRequest()).details() == "own-pool_0"
