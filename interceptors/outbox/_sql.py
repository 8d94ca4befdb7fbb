"""What differs between SQLite and PostgreSQL, and between SQLAlchemy's ways to hold a transaction."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.sql.functions import FunctionElement

from .._checks import PolicyError, wrong

Sync: TypeAlias = "sa.Connection | Session | scoped_session[Any]"
Async: TypeAlias = "AsyncConnection | AsyncSession | async_scoped_session[Any]"
Database: TypeAlias = sa.Engine | sa.Connection
T = TypeVar("T")

MICROS = 1_000_000


class Now(FunctionElement[int]):
    """The database's clock in microseconds since the Unix epoch: the one clock that all relays share."""

    type = sa.BigInteger()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: Any, **_: Any) -> str:
    if compiler.dialect.name == "sqlite":
        return "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)"
    return "CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000 AS BIGINT)"


def supported(dialect: str) -> str:
    if dialect not in ("postgresql", "sqlite"):
        raise wrong("the database", dialect, "postgresql or sqlite")
    return dialect


def insert_once(connection: sa.Connection, table: sa.Table, **values: object) -> bool:
    """Inserts a row unless its primary key is taken, and says whether it did."""
    insert = sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
    statement = insert.values(values).on_conflict_do_nothing().returning(*table.primary_key)
    return bool(connection.execute(statement).all())


def in_transaction(
    setting: str, holder: object, table: sa.Table, work: Callable[[sa.Connection], T]
) -> T | Coroutine[Any, Any, T]:
    """Does `work` in the caller's own transaction: at once, or when awaited if `holder` is async."""
    if isinstance(holder, scoped_session | async_scoped_session):
        holder = holder()

    def run(sync: sa.Connection | Session) -> T:
        connection = sync.connection({"clause": table.insert()}) if isinstance(sync, Session) else sync
        if _autocommits(connection):
            raise PolicyError(
                f"{setting} must hold a transaction, not be in AUTOCOMMIT, where a rollback undoes nothing"
            )
        return work(connection)

    if isinstance(holder, sa.Connection | Session):
        return run(holder)
    if isinstance(holder, AsyncConnection | AsyncSession):
        return holder.run_sync(run)
    raise not_a(setting, holder, "the SQLAlchemy connection or session that holds your transaction")


def _autocommits(connection: sa.Connection) -> bool:
    """Asks the driver: SQLAlchemy's `begin()` succeeds either way."""
    if not connection.in_transaction():
        connection.begin()  # as the next statement would. On SQLite, a listener may issue the BEGIN
    if getattr(connection.connection.dbapi_connection, "autocommit", None) is True:
        return True
    driver: Any = connection.connection.driver_connection
    return (
        connection.dialect.name == "sqlite" and driver.isolation_level is None and not driver.in_transaction
    )


@contextmanager
def connected(database: Database) -> Iterator[sa.Connection]:
    """A transaction of its own on an engine; the caller's on a connection."""
    if isinstance(database, sa.Connection):
        yield database
    elif isinstance(database, sa.Engine):
        with database.begin() as connection:
            yield connection
    else:
        raise not_a("database", database, "a sync SQLAlchemy engine or connection (with async, use run_sync)")


def not_a(setting: str, value: object, allowed: str) -> PolicyError:
    """Names only the type, for values that may hold a password or a payload."""
    return PolicyError(f"{setting} must be {allowed}, not {type(value).__name__}")
