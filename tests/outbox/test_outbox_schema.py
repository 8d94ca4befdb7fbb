import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import alembic.command
import alembic.config
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from interceptors import PolicyError
from interceptors.outbox import Inbox, Outbox, Relay, SchemaError
from interceptors.outbox._store import Store
from tests.outbox.tools import add, drained, id_of, nobody, on_postgres, sql
from tests.support.components import eventually


def stored_id(number):
    return f"00000000-0000-4000-8000-00000000000{number}"


@pytest.fixture
def stored_v1(engine):
    script = (Path(__file__).parent / "stored-v1" / f"{engine.dialect.name}.sql").read_text()
    with engine.begin() as connection:
        for statement in script.split(";\n")[:-1]:
            connection.exec_driver_sql(statement)


def test_version_1_opens_whole(stored_v1, engine):
    outbox = Outbox()
    inbox = Inbox("billing", metadata=outbox.metadata)
    outbox.create_tables(engine)
    inbox.create_tables(engine)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), outbox.metadata) == []
        for number, expected in (2, False), (3, True):
            with inbox.receive(connection, {"x-event-id": stored_id(number)}) as new:
                assert new is expected

    status = outbox.status(engine)
    assert (status.backlog, status.dead_letters) == (4, 1)
    assert [(f.id, f.key, f.reason[:18]) for f in status.oldest_retrying + status.oldest_dead] == [
        (stored_id(2), b"o-1", "Kafka did not answ"),
        (stored_id(6), b"o-3", "MSG_SIZE_TOO_LARGE"),
    ]

    assert outbox.requeue(engine) == 1
    (newest,) = add(outbox, engine, "stored-v1", "o-1", "new")
    batch = Store(engine, outbox._schema).claim(10, 60)
    assert batch.dead == {5: "expired before it was sent"}
    assert [(e.id, e.topic, e.key, e.value, dict(e.record_headers()[1:])) for e in batch.events] == [
        (
            stored_id(2),
            "stored-v1",
            b"o-1",
            b"retried",
            {"traceparent": b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"},
        ),
        (
            stored_id(3),
            "stored-v1",
            b"o-1",
            b"waiting",
            {"x-event-expires": "4102444800000000", "né": "ü".encode(), "raw": b"\0\xff"},
        ),
        (stored_id(4), "stored-v1", None, b"\0\xff", {}),
        (stored_id(6), "stored-v1", b"o-3", b"refused", {}),
        (newest, "stored-v1", b"o-1", b"new", {}),
    ]
    assert batch.events[-1].stream == batch.events[0].stream  # a key's new events queue behind its old ones


@pytest.mark.timeout(300)
def test_version_1_is_relayed(stored_v1, engine, kafka):
    topic = kafka.new_topic(1)
    sql(engine, "UPDATE guard_outbox SET topic = :topic", topic=topic)
    with Relay(engine, kafka.address):
        assert drained(Outbox(), engine).dead_letters == 2
    assert set(map(id_of, kafka.read(topic))) == {stored_id(2), stored_id(3), stored_id(4)}


def test_a_newer_version_is_refused_and_left_alone(stored_v1, engine):
    sql(engine, "UPDATE guard_outbox_version SET version = 2")
    sql(engine, "INSERT INTO guard_inbox_version VALUES (2)")
    before = sql(engine, "SELECT * FROM guard_outbox ORDER BY position")
    outbox, inbox = Outbox(), Inbox("billing")
    with nobody() as address, engine.begin() as connection:
        for use in (
            lambda: outbox.create_tables(engine),
            lambda: outbox.add(connection, "orders", b""),
            lambda: outbox.status(engine),
            lambda: outbox.requeue(engine),
            lambda: outbox.discard(engine, None),
            lambda: Relay(engine, address).run(),
            lambda: Relay(engine, address).start(),
            lambda: inbox.create_tables(engine),
            lambda: inbox.receive(connection, {"x-event-id": "e"}).__enter__(),
            lambda: inbox.forget(engine, 0),
        ):
            with pytest.raises(SchemaError, match=r"schema version 2, .* up to 1: upgrade grpc-guards"):
                use()
    assert sql(engine, "SELECT * FROM guard_outbox ORDER BY position") == before


@on_postgres
def test_a_running_relay_stops_at_a_newer_version(outbox, engine, caplog):
    with nobody() as address, pytest.raises(SchemaError, match="version 2"), Relay(engine, address):
        sql(engine, "UPDATE guard_outbox_version SET version = 2")
        eventually(lambda: "relay has stopped" in caplog.text, 60)


def test_missing_tables_name_the_cure(engine):
    with engine.begin() as connection, pytest.raises(SchemaError, match=r"call create_tables\(engine\)"):
        Outbox().add(connection, "orders", b"")


def test_replicas_may_create_the_tables_at_once(engine):
    barrier = threading.Barrier(4)

    def create(_):
        barrier.wait()
        Outbox().create_tables(engine)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, range(4)))
    assert sql(engine, "SELECT version FROM guard_outbox_version") == [(1,)]


@on_postgres
def test_another_schema_and_table(engine):
    sql(engine, "CREATE SCHEMA shop")
    outbox = Outbox(metadata=sa.MetaData(schema="shop"), table="user")
    outbox.create_tables(engine)
    ids = add(outbox, engine, "orders", "k", 1)
    assert [event.id for event in Store(engine, outbox._schema).claim(10, 60).events] == ids
    assert sorted(sa.inspect(engine).get_table_names("shop")) == ["user", "user_version"]


def test_a_table_of_the_user_is_not_taken_over():
    metadata = sa.MetaData()
    sa.Table("events", metadata, sa.Column("id", sa.Integer))
    with pytest.raises(PolicyError, match="no other table"):
        Outbox(metadata=metadata, table="events")


def test_alembic_generates_applies_and_reverts_the_tables(engine, tmp_path):
    metadata = sa.MetaData(naming_convention={"pk": "pk_%(table_name)s", "ix": "ix_%(column_0_label)s"})
    outbox, inbox = Outbox(metadata=metadata), Inbox("billing", metadata=metadata)
    config = alembic.config.Config(tmp_path / "alembic.ini", attributes={"ours": (engine, metadata)})
    alembic.command.init(config, str(tmp_path / "migrations"))
    (tmp_path / "migrations/env.py").write_text(
        "from alembic import context\n"
        "engine, metadata = context.config.attributes['ours']\n"
        "with engine.begin() as connection:\n"
        "    context.configure(connection=connection, target_metadata=metadata)\n"
        "    context.run_migrations()\n"
    )
    config = alembic.config.Config(tmp_path / "alembic.ini", attributes=config.attributes)
    alembic.command.revision(config, "outbox", autogenerate=True)
    alembic.command.upgrade(config, "head")
    alembic.command.check(config)  # raises if a second migration would not be empty

    store = Store(engine, outbox._schema)
    for position in 1, 2:  # a position is not used again, even when the table has been empty
        add(outbox, engine, "orders", "k", 1)
        assert store.claim(10, 60).heads == [position]
        sql(engine, "DELETE FROM guard_outbox")
    with engine.begin() as connection, inbox.receive(connection, {"x-event-id": "e"}) as new:
        assert new

    alembic.command.downgrade(config, "base")
    assert sa.inspect(engine).get_table_names() == ["alembic_version"]
