"""One store or Deduplicator shared by forked workers, event loops and database roles, and Redis hanging."""

import signal
import subprocess
import sys

import pytest
import redis
import sqlalchemy as sa
from grpc import StatusCode

from interceptors import Bulkhead, ServerGuard, ServerPolicy
from interceptors.idempotency import Deduplicator, RedisStore, SqlStore, _claims
from tests.idempotency.serving import KINDS, PAY, SERVICE, caller
from tests.idempotency.test_every_store import claim, receipt
from tests.support.components import ROOT, eventually

REFUND = f"/{SERVICE}/Refund"
FORKING = """
import os, sys
import sqlalchemy as sa
from interceptors.idempotency import SqlStore
from interceptors.idempotency._store import Claim

store = SqlStore(sys.argv[1] if sys.argv[2] == "url" else sa.create_engine(sys.argv[1]))
store.create_tables()

def work(name):
    for number in range(20):
        claim = Claim(f"{name} {number}", "request", name, 60, 60)
        assert store._claim(claim) is None and store._save(claim, b"done")
    with store._rows._engine.connect() as connection:
        os.write(1, b"%d " % connection.scalar(sa.text("SELECT pg_backend_pid()")))

for name in "ab":
    if not os.fork():
        work(name)
        sys.exit()
assert [os.wait()[1] for _ in "ab"] == [0, 0]
work("parent")
"""


@pytest.mark.slow
@pytest.mark.parametrize("given", ["url", "engine"])
def test_each_forked_worker_has_its_own_connection(postgres_url, given):
    command = [sys.executable, "-c", FORKING, postgres_url, given]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (run.returncode, len(set(run.stdout.split()))) == (0, 3), run.stderr


def test_create_tables_needs_no_rights_and_no_lock_once_the_table_is_there(postgres_url, stack):
    url = sa.make_url(postgres_url)
    role = f"app_{url.database}"
    owner = sa.create_engine(url)
    limited = sa.create_engine(url.set(username=role), connect_args={"options": "-c lock_timeout=1000"})
    for engine in owner, limited:
        stack.callback(engine.dispose)
    SqlStore(owner).create_tables()
    with owner.begin() as connection:
        connection.exec_driver_sql(f"CREATE ROLE {role} LOGIN")
        connection.exec_driver_sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON guard_idempotency TO {role}")
    with owner.begin() as vacuum:
        vacuum.exec_driver_sql("LOCK guard_idempotency IN SHARE UPDATE EXCLUSIVE MODE")  # VACUUM's lock
        (store := SqlStore(limited)).create_tables()
        assert store._claim(claim("a")) is None


def untimed(stack, redis_server):
    """A store whose client would wait for ever."""
    return RedisStore(stack.enter_context(redis.Redis.from_url(redis_server.url, socket_timeout=None)))


def test_one_interceptor_serves_several_event_loops(served, stack, redis_server):
    once = Deduplicator([PAY], untimed(stack, redis_server), scope=caller)
    interceptor = once.aio_interceptor()
    servers = [served("aio", receipt, interceptor) for _ in range(2)]
    for turn, chosen in enumerate([servers[:1], servers[1:], servers]):
        redis_server.process.send_signal(signal.SIGSTOP)
        calls = [chosen[n % len(chosen)].start(key=f"{turn} {n}") for n in range(60)]
        eventually(lambda: len(once._settings.claims._waiting) == 60 - _claims._AT_ONCE)
        redis_server.process.send_signal(signal.SIGCONT)
        assert {call.code() for call in calls} == {StatusCode.OK}


@pytest.mark.parametrize("kind", KINDS)
def test_a_claim_holds_no_thread_past_its_deadline(served, stack, redis_server, kind):
    once = Deduplicator([PAY], untimed(stack, redis_server), scope=caller, lease=1000)
    server = served(kind, receipt, once)
    redis_server.process.send_signal(signal.SIGSTOP)
    for turn in range(3):  # each would take all 16 of the server's threads
        calls = [server.start(key=f"{turn} {number}", timeout=0.2) for number in range(16)]
        assert {call.code() for call in calls} == {StatusCode.DEADLINE_EXCEEDED}
    assert (server.start(method=REFUND).code(), server.runs) == (StatusCode.OK, 1)
    eventually(lambda: not once._settings.claims._waiting)
    redis_server.process.send_signal(signal.SIGCONT)
    assert {server.start(key=f"0 {number}").code() for number in range(16)} == {StatusCode.OK}
    assert server.runs == 17


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_that_hangs_after_the_handler_holds_no_thread_and_loses_no_outcome(
    served, stack, redis_server, kind
):
    async def stops_redis(request, context):
        redis_server.process.send_signal(signal.SIGSTOP)
        return request

    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1))})
    server = served(kind, stops_redis, guard, Deduplicator([PAY], untimed(stack, redis_server), scope=caller))
    eventually(lambda: server.start(timeout=0.3).code() and server.runs)
    eventually(lambda: not guard.snapshot()["compartments"][SERVICE]["in_use"])
    redis_server.process.send_signal(signal.SIGCONT)
    assert (server.pay(), server.runs) == ("10", 1)


def test_a_bulkhead_keeps_other_methods_answering_while_the_store_hangs(served, stack, redis_server):
    guard = ServerGuard({PAY: ServerPolicy(bulkhead=Bulkhead(8))})
    server = served("sync", receipt, guard, Deduplicator([PAY], untimed(stack, redis_server), scope=caller))
    redis_server.process.send_signal(signal.SIGSTOP)
    calls = [server.start(key=str(number)) for number in range(40)]
    assert {server.start(method=REFUND).code() for _ in range(10)} == {StatusCode.OK}
    redis_server.process.send_signal(signal.SIGCONT)
    assert {call.code() for call in calls} <= {StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED}
