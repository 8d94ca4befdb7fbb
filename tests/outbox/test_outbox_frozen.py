"""A frozen server's kernel acknowledges every query, and no answer comes."""

import contextlib
import os
import signal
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
    monkeypatch.setattr(_watchdog, "PATIENCE", 0.5)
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


def test_a_slow_job_gets_longer_each_time_and_the_programs_queries_are_left_alone(shop, impatient):
    engine, outbox = shop
    store, given_up = Store(engine, outbox._schema), 0
    for _ in range(6):
        with contextlib.suppress(sa.exc.TimeoutError), store.connect("slow") as connection:
            connection.execute(sa.text("SELECT pg_sleep(1.5)"))
            break
        given_up += 1
    assert 1 <= given_up < 6
    assert sql(engine, "SELECT 1 FROM pg_sleep(1)") == [(1,)]
