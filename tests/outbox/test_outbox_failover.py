"""A failover or a restore takes the database back in time, and new events then reuse positions."""

import contextlib
import sqlite3
import threading
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from interceptors.outbox import Outbox, Relay
from interceptors.outbox._publisher import Publisher
from interceptors.outbox._store import Store
from tests.outbox.standby import replicated
from tests.outbox.tools import add, drained, first_seen, id_of, sql
from tests.support.components import eventually


@pytest.fixture
def history(request, tmp_path):
    """An engine. `rewind()` takes its database back to how it was at `save()`."""
    with contextlib.ExitStack() as stack:
        if request.param == "failover":
            standby, url = stack.enter_context(replicated())
            save = standby.fall_behind

            def rewind():
                standby.take_over()
                engine.dispose()

        elif request.param == "pg_restore":
            server, url = request.getfixturevalue("postgres"), request.getfixturevalue("postgres_url")
            address = url.replace("+psycopg", "")
            dump = f"{sa.make_url(url).database}.dump"

            def save():
                server._run("pg_dump", "-d", address, "-Fc", "--no-sync", "-f", dump)

            def rewind():
                server._run("pg_restore", "-d", address, "--clean", "--single-transaction", dump)

        else:
            url = f"sqlite:///{tmp_path}/shop.db"
            live = stack.enter_context(contextlib.closing(sqlite3.connect(tmp_path / "shop.db")))
            backup = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))

            def save():
                live.backup(backup)

            def rewind():
                backup.backup(live)

        engine = sa.create_engine(url)
        stack.callback(engine.dispose)
        yield SimpleNamespace(engine=engine, save=save, rewind=rewind)


every_rewind = pytest.mark.parametrize("history", ["failover", "pg_restore", "sqlite"], indirect=True)
# A connection outlives these, as it does a failover behind a pooler.
restores = pytest.mark.parametrize("history", ["pg_restore", "sqlite"], indirect=True)


def new_outbox(engine, table="guard_outbox"):
    outbox = Outbox(table=table)
    outbox.create_tables(engine)
    return outbox


def rows(engine, table="guard_outbox"):
    return sql(engine, f"SELECT * FROM {table} ORDER BY position")


@every_rewind
def test_events_that_reuse_the_positions_of_the_batch_in_hand_all_arrive(history, kafka, monkeypatch, caplog):
    engine, topic = history.engine, kafka.new_topic()
    outbox = new_outbox(engine)
    history.save()
    lost = add(outbox, engine, topic, "lost", *range(200))
    sent, resume, publish = threading.Event(), threading.Event(), Publisher.publish

    def publish_and_stall(*arguments):
        publish(*arguments)
        sent.set()
        resume.wait(120)

    monkeypatch.setattr(Publisher, "publish", publish_and_stall)
    with Relay(engine.url, kafka.address, timeout=60):
        try:
            assert sent.wait(90)
            history.rewind()
            new = add(outbox, engine, topic, "new", *range(200))
            assert [row.position for row in rows(engine)] == list(range(1, 201))
        finally:
            resume.set()
        drained(outbox, engine)

    records = kafka.read(topic)
    assert first_seen(records).get("new") == list(range(200))
    assert {id_of(record) for record in records} == {*lost, *new}
    assert "200 outbox events reached Kafka but are no longer in guard_outbox" in caplog.text


@every_rewind
def test_an_outcome_lands_on_the_events_that_survived_and_on_no_other(history):
    engine = history.engine
    outboxes = {name: new_outbox(engine, name) for name in ("delivered", "dead", "postponed", "released")}
    for outbox in outboxes.values():
        add(outbox, engine, "orders", None, "survives")
    history.save()
    stores, batches = {}, {}
    for name, outbox in outboxes.items():
        add(outbox, engine, "orders", None, *range(50))  # a promoted standby skips up to 32 positions
        stores[name] = Store(engine, outbox._schema)
        batches[name] = stores[name].claim(100, 3600)
    positions = range(1, 52)
    batches["delivered"].delivered = set(positions)
    batches["dead"].dead = dict.fromkeys(positions, "too large")
    batches["postponed"].failed = dict.fromkeys(positions, "no leader")

    history.rewind()
    reused, changed = {}, {}
    for name, outbox in outboxes.items():
        add(outbox, engine, "orders", None, *range(50))
        # The worst case: another relay holds them all, and until the same microsecond.
        sql(engine, f"UPDATE {name} SET held_until = :until", until=batches[name].held_until)
        before = rows(engine, name)
        stores[name].settle(batches[name])
        reused[name] = before[1].position in positions
        changed[name] = [row.position for row in rows(engine, name) if row not in before]
    assert all(reused.values())
    assert changed == {name: [1] for name in outboxes}


@restores
@pytest.mark.parametrize("statement", ["hold", "read"])
@pytest.mark.parametrize("key", ["a", "b"])
def test_a_claim_neither_holds_nor_takes_events_that_it_did_not_choose(history, statement, key):
    engine = history.engine
    outbox = new_outbox(engine)
    history.save()
    add(outbox, engine, "orders", "a", 1, 2)
    relays_engine, statements, new = sa.create_engine(engine.url), [], []

    @sa.event.listens_for(relays_engine, "before_cursor_execute")
    def rewind_midway(*call):
        statements.append(call)
        if len(statements) == {"hold": 2, "read": 3}[statement]:
            history.rewind()
            new.extend(add(outbox, engine, "orders", key, 3, 4))

    store = Store(relays_engine, outbox._schema)
    batch = store.claim(10, 3600)
    assert (batch.events, [row.held_until for row in rows(engine)]) == ([], [None, None])
    store.settle(batch)
    assert [event.id for event in store.claim(10, 3600).events] == new
    relays_engine.dispose()


@every_rewind
def test_purge_requeue_and_discard_spare_events_that_reuse_a_position(history):
    engine = history.engine
    outbox = new_outbox(engine)
    store = Store(engine, outbox._schema)
    history.save()
    add(outbox, engine, "orders", None, 1, 2)
    batch = store.claim(10, 3600)
    batch.delivered, batch.dead = {1}, {2: "too large"}
    store.settle(batch)
    listed = [event.id for event in outbox.status(engine).oldest_dead]

    history.rewind()
    add(outbox, engine, "orders", None, 3, 4)
    sql(engine, "UPDATE guard_outbox SET dead_at = 1, reason = 'expired' WHERE position = 2")
    before = rows(engine)
    assert (len(listed), [row.position for row in before]) == (1, [1, 2])
    assert (store.clean(0, 10), outbox.requeue(engine, listed), outbox.discard(engine, listed)) == (0, 0, 0)
    assert rows(engine) == before


def test_a_relay_that_reached_a_standby_finds_the_primary_again(kafka, caplog):
    topic = kafka.new_topic()
    with replicated() as (standby, url):
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        outbox = new_outbox(engine)
        standby.fall_behind()
        standby.primary.stop()
        with Relay(url, kafka.address):
            eventually(lambda: "read-only" in caplog.text)
            standby.primary.start()
            ids = add(outbox, engine, topic, "a", 1)
            drained(outbox, engine, 30)
    assert [id_of(record) for record in kafka.read(topic)] == ids
