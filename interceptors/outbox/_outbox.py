"""The writer's side: events go into a table, in the writer's own transaction."""

from __future__ import annotations

from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, overload

import sqlalchemy as sa
from google.protobuf.message import Message
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from .. import _checks as checks
from . import _record, _schema, _sql, _status


class Outbox:
    """A table of events for Kafka. It holds no connection, and threads and tasks can share it.

    Pass your own `metadata` to put the tables under your Alembic migrations, or into its schema.
    `max_bytes` limits an event's value, key and headers together.
    """

    def __init__(
        self, *, metadata: sa.MetaData | None = None, table: str = "guard_outbox", max_bytes: int = 1_000_000
    ) -> None:
        self._max_bytes = checks.whole("Outbox: max_bytes", max_bytes, 1000, 64_000_000)
        self.metadata = checks.optional("Outbox: metadata", metadata, sa.MetaData) or sa.MetaData()
        self._schema = _schema.define(self.metadata, "Outbox: table", table, _schema.outbox_table)
        self._table = self._schema.table
        self._insert = self._table.insert().values(
            created_at=_sql.Now(), expires_at=_sql.Now() + sa.bindparam("ttl", type_=sa.BigInteger)
        )

    @overload
    def create_tables(self, database: _sql.Database) -> None: ...
    @overload
    def create_tables(self, database: AsyncEngine | AsyncConnection) -> Coroutine[Any, Any, None]: ...
    def create_tables(self, database: _sql.Database | AsyncEngine | AsyncConnection) -> object:
        """Creates the tables unless they exist. Await it if `database` is async."""
        return self._schema.create(database)

    @overload
    def add(
        self,
        connection: _sql.Sync,
        topic: str,
        value: bytes | Message | None,
        key: str | bytes | None = None,
        headers: Mapping[str, str | bytes] | None = None,
        ttl: checks.Duration | None = None,
    ) -> str: ...
    @overload
    def add(
        self,
        connection: _sql.Async,
        topic: str,
        value: bytes | Message | None,
        key: str | bytes | None = None,
        headers: Mapping[str, str | bytes] | None = None,
        ttl: checks.Duration | None = None,
    ) -> Coroutine[Any, Any, str]: ...
    def add(
        self,
        connection: _sql.Sync | _sql.Async,
        topic: str,
        value: bytes | Message | None,
        key: str | bytes | None = None,
        headers: Mapping[str, str | bytes] | None = None,
        ttl: checks.Duration | None = None,
    ) -> object:
        """Adds an event to the open transaction and returns its id. Await it if `connection` is async.

        The event is sent if and only if the transaction commits. It outlives the call's deadline, and
        expires only if given a `ttl` in seconds. A `value` of None is a tombstone, and needs a `key`.
        """
        row = _record.row(topic, value, key, headers, self._max_bytes)
        life = checks.optional_seconds("add: ttl", ttl)
        row["ttl"] = None if life is None else round(life * _sql.MICROS)

        def insert(sync: sa.Connection) -> object:
            self._schema.check_once(sync)
            sync.execute(self._insert, row)
            return row["id"]

        return _sql.in_transaction("add: connection", connection, self._table, insert)

    def status(self, database: _sql.Database, *, limit: int = 20) -> _status.OutboxStatus:
        """The backlog and the dead letters, with up to `limit` of the oldest failures of each kind."""
        checks.whole("status: limit", limit, 0)
        with _sql.connected(database) as connection:
            self._schema.check(connection)
            return _status.read(connection, self._table, limit)

    def requeue(self, database: _sql.Database, ids: Iterable[str] | None = None) -> int:
        """Sends these dead letters again, or all, with the same ids and no expiry. Returns how many."""
        revive = self._table.update().values(dead_at=None, reason=None, expires_at=None, failures=0)
        # Kafka counts retention from a record's timestamp, and would delete an old one as it arrives.
        return self._change_dead(database, revive.values(created_at=_sql.Now()), ids)

    def discard(self, database: _sql.Database, ids: Iterable[str] | None) -> int:
        """Deletes these dead letters for good, or all of them if `ids` is None. Returns how many."""
        return self._change_dead(database, self._table.delete(), ids)

    def _change_dead(
        self, database: _sql.Database, change: sa.Update | sa.Delete, ids: Iterable[str] | None
    ) -> int:
        if isinstance(ids, str | bytes):
            raise checks.wrong("ids", ids, "a list of event ids, or None for all")
        change = change.where(self._table.c.dead_at.is_not(None))
        with _sql.connected(database) as connection:
            self._schema.check(connection)
            if ids is None:
                return connection.execute(change).rowcount
            chosen = list(ids)
            parts = (chosen[start : start + 10_000] for start in range(0, len(chosen), 10_000))
            return sum(connection.execute(change.where(self._table.c.id.in_(p))).rowcount for p in parts)
