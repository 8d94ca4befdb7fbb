import asyncio
import subprocess
import sys
from datetime import timedelta

import grpc
import pytest
import sqlalchemy as sa
from google.protobuf.wrappers_pb2 import StringValue
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from interceptors import PolicyError, ServerGuard, deadline
from interceptors.outbox import EventTooLarge, Outbox
from tests.outbox.tools import add, on_sqlite, sql
from tests.support.components import ROOT


def async_url(url):
    return url.replace("psycopg", "asyncpg").replace("sqlite:", "sqlite+aiosqlite:")


@pytest.mark.parametrize("open_", [sa.Engine.connect, Session, lambda e: scoped_session(sessionmaker(e))])
def test_an_event_commits_and_rolls_back_with_its_transaction(outbox, engine, open_):
    holder = open_(engine)
    outbox.add(holder, "orders", b"lost")
    holder.rollback()
    kept = outbox.add(holder, "orders", b"kept")
    assert outbox.status(engine).backlog == 0
    holder.commit()
    holder.close()
    assert sql(engine, "SELECT id, value FROM guard_outbox") == [(kept, b"kept")]


@pytest.mark.parametrize("kind", ["connection", "session", "scoped"])
def test_the_same_on_async(url, engine, kind):
    async def main():
        database, outbox = create_async_engine(async_url(url)), Outbox()
        await outbox.create_tables(database)
        if kind == "connection":
            holder = await database.connect()
        elif kind == "session":
            holder = AsyncSession(database)
        else:
            holder = async_scoped_session(async_sessionmaker(database), asyncio.current_task)
        await outbox.add(holder, "orders", b"lost")
        await holder.rollback()
        kept = await outbox.add(holder, "orders", b"kept", ttl=timedelta(days=300))
        await holder.commit()
        await holder.close()
        await database.dispose()
        return kept

    kept = asyncio.run(main())
    assert sql(engine, "SELECT id, expires_at - created_at FROM guard_outbox") == [
        (kept, 300 * 86400 * 10**6)
    ]


def test_an_event_does_not_inherit_the_deadline_of_its_call(outbox, engine):
    async def handler(request, context):
        assert deadline.remaining() is not None
        with deadline.after(0):
            return add(outbox, engine, "orders", "k", 1)[0].encode()

    async def main():
        server = grpc.aio.server(interceptors=[ServerGuard().aio_interceptor()])
        methods = {"Place": grpc.unary_unary_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Orders", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            answer = await channel.unary_unary("/shop.Orders/Place")(b"", timeout=60)
        await server.stop(None)
        return answer.decode()

    event_id = asyncio.run(main())
    assert sql(engine, "SELECT id, expires_at, headers FROM guard_outbox") == [(event_id, None, "{}")]


def test_a_protobuf_message_is_serialised(outbox, engine):
    with engine.begin() as connection:
        outbox.add(connection, "orders", StringValue(value="é"))
    assert StringValue.FromString(sql(engine, "SELECT value FROM guard_outbox")[0].value).value == "é"


@pytest.mark.parametrize(
    "big",
    [{"value": b"x" * 10**6}, {"key": "é" * 500_000}, {"headers": {"h": b"x" * 10**6}}],
    ids=list("vkh"),
)
def test_an_event_over_the_limit_is_refused_and_the_transaction_goes_on(outbox, engine, big):
    with engine.begin() as connection:
        with pytest.raises(EventTooLarge, match="max_bytes of 1,000,000"):
            outbox.add(connection, "orders", **{"value": b"", **big})
        outbox.add(connection, "orders", b"small")
    assert outbox.status(engine).backlog == 1


@on_sqlite
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"topic": "two words"}, "topic must be 1 to 249 ASCII"),
        ({"topic": ".."}, "topic must be"),
        ({"topic": "orders\n"}, "topic must be"),
        ({"value": "text"}, "value must be bytes or a protobuf message, not str"),
        ({"value": None, "key": None}, "a tombstone needs a key"),
        ({"key": 17}, "key must be text or bytes, not int"),
        ({"key": ""}, "not empty"),
        ({"headers": [("a", "b")]}, "headers must be a mapping"),
        ({"headers": {"a": 1}}, "header 'a' must be text or bytes"),
        ({"headers": {"x-event-id": "mine"}}, "other than x-event-id"),
        ({"ttl": 0}, "ttl must be seconds or a timedelta"),
        ({"ttl": float("nan")}, "ttl must be"),
    ],
)
def test_wrong_arguments_are_named(outbox, engine, wrong, message):
    with engine.begin() as connection, pytest.raises(PolicyError, match=message):
        outbox.add(connection, **{"topic": "orders", "value": b"", **wrong})


@on_sqlite
def test_an_engine_is_no_transaction(outbox, engine):
    with pytest.raises(PolicyError, match="holds your transaction, not Engine"):
        outbox.add(engine, "orders", b"")


def test_the_core_does_not_import_the_outbox_and_a_missing_extra_is_named():
    program = (
        "import sys; sys.modules['confluent_kafka'] = sys.modules['sqlalchemy'] = None\n"
        "import interceptors; print('core'); import interceptors.outbox"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout == "core\n"
    assert "pip install confluent-kafka 'sqlalchemy[asyncio]'" in run.stderr
