"""The stored format, which tests/outbox/stored-v1 freezes.

The tables guard_outbox_version and guard_inbox_version hold the schema's version, which is 1; an empty table
also means 1. Tables of a newer version raise SchemaError and are left untouched. Times are microseconds since
the Unix epoch, by the database's clock. `headers` is a JSON object whose values are bytes read as Latin-1. A
tombstone has an empty `value`, and `"": null` in its `headers`.
"""

from __future__ import annotations

import re
import weakref
import zlib
from collections.abc import Callable, Coroutine
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.schema import CreateIndex, CreateTable

from .. import _checks as checks
from . import _sql

VERSION = 1

_OURS = "grpc-guards"


class SchemaError(RuntimeError):
    """The tables are missing, or belong to a newer release."""


class Schema:
    """One table, and beside it the table that holds its version."""

    def __init__(self, table: sa.Table) -> None:
        self.table = table
        self.version = sa.Table(
            f"{table.name}_version",
            table.metadata,
            sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
            keep_existing=True,
        )
        self._checked: weakref.WeakSet[sa.engine.Dialect] = weakref.WeakSet()  # each engine has its own

    def check(self, connection: sa.Connection) -> None:
        _sql.supported(connection.dialect.name)
        if not self._exists(connection):
            raise SchemaError(
                f"the database has no table {self.version.fullname}: "
                "call create_tables(engine), or run your migration, first"
            )
        # A generated migration makes tables but no rows, so an empty table means the first version.
        found = connection.scalar(sa.select(sa.func.max(self.version.c.version))) or 1
        if found > VERSION:
            raise SchemaError(
                f"{self.table.fullname} has schema version {found}, but this release of grpc-guards "
                f"knows versions up to {VERSION}: upgrade grpc-guards"
            )

    def check_once(self, connection: sa.Connection) -> None:
        if connection.dialect not in self._checked:
            self.check(connection)
            self._checked.add(connection.dialect)

    def create(
        self, database: _sql.Database | AsyncEngine | AsyncConnection
    ) -> Coroutine[Any, Any, None] | None:
        if isinstance(database, AsyncEngine):
            return self._create_async(database)
        if isinstance(database, AsyncConnection):
            return database.run_sync(self._create)
        with _sql.connected(database) as connection:
            self._create(connection)
        return None

    async def _create_async(self, engine: AsyncEngine) -> None:
        async with engine.begin() as connection:
            await connection.run_sync(self._create)

    def _create(self, connection: sa.Connection) -> None:
        if _sql.supported(connection.dialect.name) == "postgresql":  # replicas start at the same moment
            lock = sa.literal(zlib.crc32(self.table.fullname.encode()), sa.BigInteger)
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock)))
        if not self._exists(connection):
            connection.execute(CreateTable(self.table, if_not_exists=True))
            for index in self.table.indexes:
                connection.execute(CreateIndex(index, if_not_exists=True))
            connection.execute(CreateTable(self.version, if_not_exists=True))  # last: if it exists, all do
            _sql.insert_once(connection, self.version, version=VERSION)
        self.check(connection)

    def _exists(self, connection: sa.Connection) -> bool:
        return sa.inspect(connection).has_table(self.version.name, connection.schema_for_object(self.version))


def define(
    metadata: sa.MetaData, setting: str, name: object, build: Callable[[sa.MetaData, str], sa.Table]
) -> Schema:
    """Puts the tables into `metadata`, once however many inboxes or outboxes share them."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z_][a-z0-9_]{0,49}", name):
        raise checks.wrong(setting, name, "up to 50 lower-case letters, digits and underscores")
    table = metadata.tables.get(f"{metadata.schema}.{name}" if metadata.schema else name)
    if table is None:
        table = build(metadata, name)
        table.info[_OURS] = build.__name__
    elif table.info.get(_OURS) != build.__name__:
        raise checks.wrong(setting, name, "a name that no other table in the metadata has")
    return Schema(table)


def _partial(name: str, column: str, condition: str) -> sa.Index:
    return sa.Index(name, column, postgresql_where=sa.text(condition), sqlite_where=sa.text(condition))


def outbox_table(metadata: sa.MetaData, name: str) -> sa.Table:
    """Times are microseconds since the Unix epoch."""
    return sa.Table(
        name,
        metadata,
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("stream", sa.BigInteger, nullable=False),  # the same for events that must stay in order
        sa.Column("topic", sa.Text, nullable=False),
        sa.Column("key", sa.LargeBinary),
        sa.Column("value", sa.LargeBinary, nullable=False),
        sa.Column("headers", sa.Text, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("held_until", sa.BigInteger),  # until then, no relay takes any event of this stream
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("delivered_at", sa.BigInteger),
        sa.Column("dead_at", sa.BigInteger),
        _partial(f"{name}_waiting", "position", "delivered_at IS NULL AND dead_at IS NULL"),
        _partial(f"{name}_held", "stream", "held_until IS NOT NULL"),
        _partial(f"{name}_delivered", "delivered_at", "delivered_at IS NOT NULL"),
        _partial(f"{name}_dead", "dead_at", "dead_at IS NOT NULL"),
        sqlite_autoincrement=True,  # positions only grow, as on PostgreSQL
    )


def waiting(table: sa.Table) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.delivered_at.is_(None), table.c.dead_at.is_(None))


def inbox_table(metadata: sa.MetaData, name: str) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        sa.Column("consumer", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("received_at", sa.BigInteger, nullable=False),
        sa.Index(f"{name}_received", "consumer", "received_at"),
    )
