"""In AUTOCOMMIT, an event would outlive a rollback, and an inbox would keep the id of a failed effect."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from interceptors import PolicyError
from interceptors.outbox import Inbox
from tests.outbox.tools import on_sqlite, sql


@pytest.mark.parametrize("where", ["engine", "option"])
def test_autocommit_is_refused_before_anything_is_written(outbox, engine, url, where):
    inbox = Inbox("billing")
    inbox.create_tables(engine)
    make = {"engine": lambda **level: sa.create_engine(url, **level), "option": engine.execution_options}
    loose = make[where](isolation_level="AUTOCOMMIT")
    with loose.begin() as connection:
        with pytest.raises(PolicyError, match=r"add: connection .* AUTOCOMMIT"):
            outbox.add(connection, "orders", b"")
        with pytest.raises(PolicyError, match="AUTOCOMMIT"), inbox.receive(connection, {"x-event-id": "1"}):
            pass
    loose.dispose()
    assert sql(engine, "SELECT id FROM guard_outbox UNION SELECT id FROM guard_inbox") == []


def test_async_autocommit_is_refused(outbox, url):
    async def add():
        loose = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), isolation_level="AUTOCOMMIT")
        try:
            async with AsyncSession(loose) as session:
                await outbox.add(session, "orders", b"")
        finally:
            await loose.dispose()

    with pytest.raises(PolicyError, match="AUTOCOMMIT"):
        asyncio.run(add())


@on_sqlite
def test_sqlite_with_a_listener_that_begins_is_a_transaction(outbox, engine, url):
    own = sa.create_engine(url, connect_args={"isolation_level": None})
    sa.event.listen(own, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with own.connect() as connection:
        outbox.add(connection, "orders", b"lost")
        connection.rollback()
        outbox.add(connection, "orders", b"kept")
        connection.commit()
    own.dispose()
    assert sql(engine, "SELECT value FROM guard_outbox") == [(b"kept",)]
