"""Stores that are down, hang or are set up wrongly."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
import sqlalchemy as sa
from grpc import StatusCode
from sqlalchemy.ext.asyncio import create_async_engine

from interceptors import PolicyError, ServerGuard
from interceptors.idempotency import Deduplicator, MemoryStore, RedisStore, SqlStore
from interceptors.sqlalchemy import obey_deadline
from tests.idempotency.serving import PAY, caller, wait
from tests.idempotency.test_every_store import claim, receipt
from tests.support.components import ROOT, eventually


def test_while_redis_is_down_calls_are_refused(bank, redis_server):
    server = bank(receipt, ServerGuard(), Deduplicator([PAY], RedisStore(redis_server.url), scope=caller))
    server.pay(key="before")
    redis_server.stop()
    refused = server.start()
    assert (refused.code(), server.runs) == (StatusCode.UNAVAILABLE, 1)
    assert str(redis_server.port) not in refused.details()
    redis_server.start()
    assert (server.pay(), server.runs) == (server.pay(), 2)


@pytest.mark.parametrize("kind", ["aio"])
def test_while_redis_hangs_calls_are_refused(bank, redis_server):
    server = bank(receipt, Deduplicator([PAY], RedisStore(redis_server.url), scope=caller))
    server.pay(key="before")
    redis_server.process.send_signal(signal.SIGSTOP)
    assert (server.start().code(), server.runs) == (StatusCode.UNAVAILABLE, 1)


def test_while_the_table_is_missing_calls_are_refused(bank, lasting_database, kind):
    store = SqlStore(lasting_database, table=f"Keys of {kind}")
    server = bank(receipt, Deduplicator([PAY], store, scope=caller))
    assert (server.start().code(), server.runs) == (StatusCode.UNAVAILABLE, 0)
    store.create_tables()
    assert server.pay() == server.pay()


def test_an_outcome_that_the_store_missed_is_written_later(bank, redis_server):
    with redis.Redis.from_url(redis_server.url) as admin:

        async def breaks_the_store(request, context):
            admin.execute_command("ACL SETUSER default -evalsha")
            return await receipt(request, context)

        server = bank(breaks_the_store, Deduplicator([PAY], RedisStore(redis_server.url), scope=caller))
        first = server.pay()
        assert server.start().code() == StatusCode.UNAVAILABLE
        admin.execute_command("ACL SETUSER default +evalsha")
        assert (server.pay(), server.runs) == (first, 1)


def test_a_slow_store_blocks_no_other_call_and_a_claim_for_nobody_is_given_back(bank):
    asked, go, freed = threading.Event(), threading.Event(), threading.Event()

    class Slow(MemoryStore):
        _blocks = True

        def _claim(self, claim):
            asked.set()
            assert go.wait(30)
            return super()._claim(claim)

        def _release(self, claim):
            super()._release(claim)
            freed.set()

    guard = ServerGuard()
    server = bank(receipt, guard, Deduplicator([PAY], Slow(), scope=caller))
    first = server.start(timeout=0.5)
    assert asked.wait(30)
    server.pay(key=None)
    assert first.code() == StatusCode.DEADLINE_EXCEEDED
    threading.Timer(0.05, go.set).start()  # the server's deadline is a moment behind the caller's
    assert freed.wait(30)
    assert (server.start().code(), server.runs) == (StatusCode.OK, 2)


def test_an_engine_that_obeys_deadlines_still_takes_a_late_outcome(bank, lasting_database, kind):
    engine, late = sa.create_engine(lasting_database), threading.Event()
    obey_deadline(engine)
    store = SqlStore(engine, table=f"late_{kind}")
    store.create_tables()

    async def slow(request, context):
        threading.Timer(context.time_remaining() + 0.02, late.set).start()
        await wait(late)
        return await receipt(request, context)

    server = bank(slow, ServerGuard(), Deduplicator([PAY], store, scope=caller))
    eventually(lambda: server.start(timeout=0.3).code() == StatusCode.DEADLINE_EXCEEDED and server.runs)
    assert (server.start().code(), server.runs) == (StatusCode.OK, 1)
    engine.dispose()


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
def test_expired_rows_are_removed_as_new_ones_come(store):
    old = {"version": 1, "fingerprint": "", "owner": "", "lease_until": 0, "expires_at": 0}
    with store.raw.connect() as connection:
        connection.execute(store.table.insert(), [{"key": f"old{number}", **old} for number in range(150)])
        store._claim(claim("a"))
        assert connection.scalars(sa.select(store.table.c.key)).all() == ["k"]


def test_several_processes_may_make_the_table_and_migrations_see_it(postgres_url):
    engine, metadata = sa.create_engine(postgres_url, isolation_level="SERIALIZABLE"), sa.MetaData()
    stores = [SqlStore(engine, metadata=metadata) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(SqlStore.create_tables, stores))
    assert sa.inspect(engine).get_table_names() == list(metadata.tables) == ["guard_idempotency"]
    engine.dispose()


def test_a_redis_client_of_the_users_that_decodes_and_repeats(redis_server):
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as client:
        store = RedisStore(client, prefix="shop:")
        assert store._claim(claim("a")) is store._claim(claim("a")) is None
        assert store._save(claim("a"), b"{}") and store._save(claim("a"), b"{}")
        assert store._claim(claim("b")) == (1, "request", b"{}")
        assert client.keys() == ["shop:k"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MemoryStore(max_entries=0), "MemoryStore.max_entries"),
        (lambda: RedisStore("user:secret@127.0.0.1"), "a valid Redis URL"),
        (lambda: RedisStore("redis://user:secret/more@127.0.0.1"), "a valid Redis URL"),
        (lambda: RedisStore(redis.asyncio.Redis(password="secret")), "a sync client"),
        (lambda: SqlStore("host=127.0.0.1 password=secret"), "the SQLAlchemy URL"),
        (lambda: SqlStore("postgresql+psycopg://user:a@b:secret@127.0.0.1/a"), "the SQLAlchemy URL"),
        (lambda: SqlStore("postgresql+asyncpg://127.0.0.1/a?password=secret"), "a sync driver"),
        (lambda: SqlStore("user:secret@127.0.0.1"), "the SQLAlchemy URL"),
        (lambda: SqlStore("sqlite://"), "SQLite file"),
        (lambda: SqlStore(sa.create_engine("sqlite://")), "SQLite file"),
        (lambda: SqlStore("postgresql+asyncpg://user:secret@127.0.0.1/a"), "a sync driver"),
        (lambda: SqlStore(create_async_engine("sqlite+aiosqlite://")), "a sync driver"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(PolicyError, match=message) as caught:
        make()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("use", "extra"),
    [
        ("RedisStore('redis://127.0.0.1')", "redis"),
        ("SqlStore('sqlite:///unused.db')", "sql"),
        ("import interceptors.sqlalchemy", "sql"),
        ("import interceptors.httpx", "http"),
    ],
)
def test_a_missing_extra_is_named(use, extra):
    program = (
        "import sys; sys.modules.update(redis=None, sqlalchemy=None, httpx=None); import interceptors.asgi;"
        f"from interceptors.idempotency import *; MemoryStore(); {use}"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert f"needs the {extra} extra: " in run.stderr.splitlines()[-1]
