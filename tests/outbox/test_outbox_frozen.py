"""A frozen server's kernel acknowledges every query, and no answer comes."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

from interceptors import _watchdog
from interceptors.idempotency import SqlStore
from interceptors.outbox import Outbox, Relay
from interceptors.outbox._store import Store
from tests.idempotency.test_every_store import claim
from tests.outbox.standby import ask, replicated
from tests.outbox.tools import add, drained, id_of, sql
from tests.support.components import eventually


@contextlib.contextmanager
def frozen(*pids):
    try:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def processes(server):
    main = int(Path(server.folder, "data", "postmaster.pid").read_text().split()[0])
    return [main, *(child.pid for child in psutil.Process(main).children())]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_watchdog, "PATIENCE", 3)
    monkeypatch.setattr(_watchdog, "_CONNECT_TIMEOUT", 2)


@pytest.fixture
def shop(postgres_url):
    engine, outbox = sa.create_engine(postgres_url), Outbox()
    outbox.create_tables(engine)
    yield engine, outbox
    engine.dispose()


def test_the_relay_leaves_a_frozen_primary_for_the_promoted_standby(kafka, impatient):
    topic, outbox = kafka.new_topic(), Outbox()
    with replicated() as (standby, url):
        engine = sa.create_engine(url)
        promoted = f"postgresql+psycopg://postgres@127.0.0.1:{standby.port}/postgres"
        writer = sa.create_engine(promoted, poolclass=sa.NullPool)
        outbox.create_tables(engine)
        standby.fall_behind()
        with Relay(engine, kafka.address), frozen(*processes(standby.primary)):
            assert ask(standby, "SELECT pg_promote()")
            ids = add(outbox, writer, topic, "a", 1)
            drained(outbox, writer)
        engine.dispose()
    assert {id_of(record) for record in kafka.read(topic)} == set(ids)


def test_an_idempotency_store_leaves_a_frozen_primary_too(impatient):
    with replicated() as (standby, url):
        store = SqlStore(url)
        store.create_tables()
        assert store._claim(claim("first")) is None
        standby.fall_behind()

        def owner():
            with contextlib.suppress(sa.exc.TimeoutError):
                return store._owner("k")

        with frozen(*processes(standby.primary)):
            assert ask(standby, "SELECT pg_promote()")
            assert eventually(owner, 60) == "first"
        store._rows._engine.dispose()


def test_a_ping_is_given_up_too(shop, impatient):
    engine = sa.create_engine(shop[0].url, pool_pre_ping=True)
    [(backend,)] = sql(engine, "SELECT pg_backend_pid()")
    with frozen(backend), contextlib.suppress(sa.exc.TimeoutError):
        Store(engine, shop[1]._schema).check()
    assert sql(engine, "SELECT pg_backend_pid()") != [(backend,)]
    engine.dispose()


def test_stop_does_not_wait_for_a_server_that_is_silent(shop, kafka, monkeypatch, caplog):
    monkeypatch.setattr(_watchdog, "PATIENCE", 3600)
    engine, outbox = shop
    with engine.begin() as migration:
        migration.execute(sa.text("LOCK guard_outbox"))
        with Relay(engine.url, kafka.address, outbox=outbox):
            eventually(lambda: sql(engine, "SELECT 1 FROM pg_locks WHERE NOT granted"))
    assert "the server gave no answer in" in caplog.text


def test_claims_outlast_a_lock_and_leave_no_session_behind(postgres_url, impatient):
    engine = sa.create_engine(postgres_url, pool_size=3, max_overflow=0)
    admin = sa.create_engine(postgres_url, poolclass=sa.NullPool)
    (store := SqlStore(engine)).create_tables()

    def waiting():
        return sql(admin, "SELECT pid FROM pg_locks WHERE NOT granted ORDER BY pid")

    with ThreadPoolExecutor() as threads, admin.begin() as migration:
        migration.execute(sa.text("LOCK guard_idempotency IN SHARE MODE"))
        claims = [threads.submit(store._claim, claim("first")._replace(key=key)) for key in "abc"]
        eventually(lambda: len(waiting()) == 3)
        before = waiting()
        time.sleep(1.5 * _watchdog.PATIENCE)
        assert waiting() == before
    assert [each.result() for each in claims] == [None] * 3
    engine.dispose()


def test_a_commit_may_wait_for_a_synchronous_standby(impatient):
    def standbys(names):
        ask(standby.primary, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        ask(standby.primary, "SELECT pg_reload_conf()")
        eventually(lambda: ask(standby.primary, "SHOW synchronous_standby_names") == names)

    with replicated() as (standby, url), ThreadPoolExecutor() as threads:
        (store := SqlStore(url)).create_tables()
        standbys("absent")
        try:
            claimed = threads.submit(store._claim, claim("first"))
            waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            eventually(lambda: ask(standby.primary, waits))
            time.sleep(1.5 * _watchdog.PATIENCE)
        finally:
            standbys("")
        assert claimed.result() is None
        store._rows._engine.dispose()


@pytest.mark.parametrize("server", ["direct", "full", "pooled"])
def test_a_slow_query_is_left_alone(shop, impatient, server, monkeypatch):
    engine, outbox = shop
    if server == "pooled":
        monkeypatch.setattr("psycopg.ConnectionInfo.backend_pid", -1)
    with Store(engine, outbox._schema).connect() as connection:
        if server == "full":
            sa.event.listen(engine, "do_connect", lambda *given: given[-1].update(dbname="absent"))
        assert connection.scalar(sa.text("SELECT 1 FROM pg_sleep(4.5)")) == 1


@pytest.mark.parametrize("pooled", [False, True])
def test_a_server_that_answers_others_but_is_not_at_work_is_given_up(shop, impatient, pooled, monkeypatch):
    engine, outbox = shop
    [(backend,)] = sql(engine, "SELECT pg_backend_pid()")
    if pooled:
        monkeypatch.setattr("psycopg.ConnectionInfo.backend_pid", -1)
    with frozen(backend), pytest.raises(sa.exc.TimeoutError):
        Store(engine, outbox._schema).check()


def test_the_programs_own_queries_are_not_watched(shop):
    engine, outbox = shop
    (store := Store(engine, outbox._schema)).check()
    store.watchdog.hurried = True
    assert sql(engine, "SELECT 1 FROM pg_sleep(2.5)") == [(1,)]
