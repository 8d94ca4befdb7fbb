"""SqlStore's table and statements. Each statement is a transaction of its own."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.schema import CreateIndex, CreateTable

from .. import _checks as checks
from .. import deadline
from .._log import harmless
from .._watchdog import Watchdog
from ._store import URL_HINT, VERSION, Claim, Record

# Seconds since the epoch, by the database's clock.
_NOW = {
    "postgresql": "CAST(EXTRACT(EPOCH FROM statement_timestamp()) AS DOUBLE PRECISION)",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}
_PURGE_EVERY = 100  # claims; each purge removes up to twice as many rows, so it keeps up
_CREATION_LOCK = 0x6964656D
_READ_ONLY = "25006"  # PostgreSQL's SQLSTATE


def _checked(engine: object) -> sa.Engine:
    if isinstance(engine, str):
        try:
            engine = sa.create_engine(engine, pool_pre_ping=True, pool_timeout=5, hide_parameters=True)
        except (sa.exc.ArgumentError, ValueError, TypeError):  # the last: in-memory SQLite has no timeout
            allowed = "the SQLAlchemy URL of a PostgreSQL database or a SQLite file"
            raise checks.PolicyError(f"SqlStore.database must be {allowed}{URL_HINT}") from None
    if not isinstance(engine, sa.Engine) or engine.dialect.is_async:
        raise checks.wrong("SqlStore.database", engine, "a URL or an Engine with a sync driver, on aio too")
    if engine.dialect.name not in _NOW:
        raise checks.wrong("SqlStore.database", engine, "for PostgreSQL or SQLite")
    if engine.dialect.name == "sqlite" and engine.url.database in (None, "", ":memory:"):
        raise checks.wrong(
            "SqlStore.database", engine, "a SQLite file, which all threads see; or use MemoryStore"
        )
    return engine


class Rows:
    def __init__(self, engine: str | sa.Engine, name: str, metadata: sa.MetaData | None) -> None:
        if not isinstance(name, str) or not name:
            raise checks.wrong("SqlStore.table", name, "the name of a table")
        self._engine = _checked(engine)
        self._postgres = self._engine.dialect.name == "postgresql"
        if self._postgres:  # at a stricter level, racing claims would fail and not wait
            self._engine = self._engine.execution_options(isolation_level="READ COMMITTED")
        self._watchdog = Watchdog(self._engine)
        self._now = sa.literal_column(_NOW[self._engine.dialect.name], sa.Double)
        self._claims = itertools.count()
        self._pid = os.getpid()
        self.table = sa.Table(
            name,
            checks.optional("SqlStore.metadata", metadata, sa.MetaData) or sa.MetaData(),
            sa.Column("key", sa.String(64), primary_key=True),
            sa.Column("version", sa.Integer, nullable=False),
            sa.Column("fingerprint", sa.String(64), nullable=False),
            sa.Column("owner", sa.String(32), nullable=False),
            sa.Column("lease_until", sa.Double, nullable=False),
            sa.Column("expires_at", sa.Double, nullable=False, index=True),
            sa.Column("outcome", sa.LargeBinary),
            keep_existing=True,
        )

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        if self._pid != os.getpid():  # after a fork, the pool's connections are the parent's
            self._engine.dispose(close=False)
            self._pid, self._watchdog = os.getpid(), Watchdog(self._engine)
        with self._watchdog.connect() as connection:
            try:
                yield connection
            except sa.exc.DBAPIError as error:
                if _READ_ONLY in (getattr(error.orig, "sqlstate", None), getattr(error.orig, "pgcode", None)):
                    connection.invalidate()  # it leads to a standby, and the pool would keep it for good
                raise

    def create(self) -> None:
        with self._transaction() as connection:
            if self._postgres:  # two CREATE TABLE IF NOT EXISTS at once can fail
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))
            # Even with IF NOT EXISTS, DDL needs an owner's rights, and waits for a lock on the table.
            if sa.inspect(connection).has_table(self.table.name, connection.schema_for_object(self.table)):
                return
            connection.execute(CreateTable(self.table, if_not_exists=True))
            for index in self.table.indexes:
                connection.execute(CreateIndex(index, if_not_exists=True))

    def _write(self, statement: Any) -> bool:
        """Once a handler has run, its record must be written even if the request has no time left."""
        with deadline.detached(), self._transaction() as connection:
            return connection.execute(statement.execution_options(preserve_rowcount=True)).rowcount > 0

    def claim(self, claim: Claim) -> Record | None:
        row, now = self.table.c, self._now
        abandoned = (row.version == VERSION) & (row.fingerprint == claim.fingerprint) & row.outcome.is_(None)
        free = (row.expires_at <= now) | (abandoned & (row.lease_until <= now))
        read = sa.select(row.version, row.fingerprint, row.outcome).where(row.key == claim.key, ~free)
        while True:  # `_take` fails only if another claim came first, and the next read finds its record
            with self._transaction() as connection:
                if (held := connection.execute(read).first()) is not None:
                    return Record(*held)
            if next(self._claims) % _PURGE_EVERY == 0:
                self._purge()
            if self._take(claim, free):
                return None

    def owner(self, key: str) -> str | None:
        with self._transaction() as connection:
            owner: str | None = connection.scalar(
                sa.select(self.table.c.owner).where(self.table.c.key == key)
            )
        return owner

    def _take(self, claim: Claim, free: sa.ColumnElement[bool]) -> bool:
        values = {
            "version": VERSION,
            "fingerprint": claim.fingerprint,
            "owner": claim.owner,
            "outcome": None,
            **self._lease(claim),
        }
        insert = (postgresql.insert if self._postgres else sqlite.insert)(self.table)
        return self._write(
            insert.values(key=claim.key, **values).on_conflict_do_update(
                index_elements=["key"], set_=values, where=free
            )
        )

    def _lease(self, claim: Claim) -> dict[str, Any]:
        return {"lease_until": self._now + claim.lease, "expires_at": self._now + (claim.lease + claim.ttl)}

    def _own(self, claim: Claim) -> sa.ColumnElement[bool]:
        return (self.table.c.key == claim.key) & (self.table.c.owner == claim.owner)

    def renew(self, claim: Claim) -> bool:
        update = self.table.update().where(self._own(claim), self.table.c.outcome.is_(None))
        return self._write(update.values(self._lease(claim)))

    def save(self, claim: Claim, outcome: bytes) -> bool:
        update = self.table.update().where(self._own(claim))
        return self._write(update.values(outcome=outcome, expires_at=self._now + claim.ttl))

    def release(self, claim: Claim) -> None:
        self._write(self.table.delete().where(self._own(claim)))

    @harmless
    def _purge(self) -> None:
        row = self.table.c
        expired = sa.select(row.key).where(row.expires_at <= self._now).limit(2 * _PURGE_EVERY)
        self._write(self.table.delete().where(row.key.in_(expired.with_for_update(skip_locked=True))))
