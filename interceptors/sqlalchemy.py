"""Caps an engine's statements, and its wait for a pooled connection, by the time left.

In a transaction the cap is a SET LOCAL, which ends with it. In autocommit mode it is set for the session and
undone after each statement. SHOW and SET are used, not set_config, since a SELECT would take the
transaction's snapshot early and rule out SET TRANSACTION.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import re
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _checks as checks
from . import _threads, deadline
from ._log import harmless
from ._private.sqlalchemy import greenlet_spawn, pool_queue

try:
    from sqlalchemy import Connection, Engine, QueuePool, event
    from sqlalchemy.engine import ExceptionContext
except ImportError as error:
    raise ImportError(
        "interceptors.sqlalchemy needs the sql extra: pip install 'sqlalchemy[asyncio]'"
    ) from error

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

__all__ = ["obey_deadline"]

_MARGIN = 0.005  # for the handler to answer in
_SHORTEST, _LONGEST = 10, 2**31 - 1  # ms; a shorter cap could cancel the COMMIT or SET that comes next
_UNITS = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
_QUERY_CANCELED = "57014"
_CANCELLED = "the database cancelled the statement at the deadline"
# A cancellation ends a commit's wait for a synchronous standby, and PostgreSQL then reports success.
_UNSURE = "the statement ended after the deadline's cancellation: it may be committed, but not replicated"
_CANCEL_AGAIN = 0.05  # PostgreSQL drops a cancellation that comes between two statements
_SCRIPT = re.compile(r";\s*[^\s;]")
_ENDS_TRANSACTION = re.compile(r"\s*(ROLLBACK|RELEASE|COMMIT)\b", re.IGNORECASE)
# These two are found anywhere in a script, which needs no timeout since it is cancelled as a whole.
_BEGINS_TRANSACTION = re.compile(r"(\A|;)\s*(BEGIN|START\s+TRANSACTION|SAVEPOINT)\b", re.IGNORECASE)
_SETS_TIMEOUT = re.compile(
    r"(\A|;)\s*((RE)?SET\s+((LOCAL\s+|SESSION\s+)?statement_timeout|ALL)\b"
    r"|SELECT\s+set_config\('statement_timeout')",
    re.IGNORECASE,
)
# Keys of a connection's `info`.
_STATE = "grpc-guards.timeout"
_TO_RESTORE = "grpc-guards.session_timeout"  # the session's own timeout, while ours replaces it


@dataclass
class _State:
    """Of one transaction."""

    own: int  # the statement_timeout that would hold without us, in ms; 0 is none
    changed: bool = False
    ends_at: float = math.inf  # the soonest that our timeout fires, if the statement in hand has it


def obey_deadline(engine: Engine | AsyncEngine) -> None:
    """From now on, work on `engine` that the deadline cuts short raises `deadline.Exceeded`.

    Only PostgreSQL can stop a running statement. On any database, none starts once the time is up.
    """
    target = getattr(engine, "sync_engine", engine)
    if not isinstance(target, Engine):
        raise checks.wrong("obey_deadline: engine", engine, "an Engine or an AsyncEngine")
    if event.contains(target, "before_cursor_execute", _before):
        return
    event.listen(target, "before_cursor_execute", _before)
    event.listen(target, "engine_disposed", _cap_pool)
    event.listen(target, "handle_error", _failed)
    _cap_pool(target)
    if target.dialect.name == "postgresql":
        event.listen(target, "begin", _forget)
        event.listen(target, "begin_twophase", _forget)
        event.listen(target, "after_cursor_execute", _after)
        event.listen(target, "checkin", _checked_in)
        event.listen(target, "do_executemany", _execute_many)
        event.listen(target, "do_execute", _execute)
        event.listen(target, "do_execute_no_params", _execute_bare)


def _time_left() -> float | None:
    left = deadline.remaining()
    return None if left is None else left - _MARGIN


def _cap_pool(engine: Engine) -> None:
    """SQLAlchemy has no event before the wait, so this wraps the pool's private queue."""
    if not isinstance(engine.pool, QueuePool) or (found := pool_queue(engine.pool)) is None:
        return
    queue, empty = found
    get = queue.get

    def capped_get(block: bool = True, timeout: float | None = None) -> Any:
        left = _time_left()
        if not block or left is None or (timeout is not None and timeout <= left):
            return get(block, timeout)
        try:
            return get(left > 0, left)
        except empty:
            raise deadline.Exceeded("the deadline passed while waiting for a database connection") from None

    queue.get = capped_get


def _own_timeout(connection: Connection) -> int:
    """This goes through SQLAlchemy's cursor, which is what begins the transaction on asyncpg."""
    with contextlib.closing(connection.connection.cursor()) as cursor:
        cursor.execute("SHOW statement_timeout")
        shown: str = cursor.fetchall()[0][0]
    unit = shown.lstrip("0123456789")
    return int(shown.removesuffix(unit)) * _UNITS[unit]


def _set(connection: Connection, statement: str) -> None:
    """Each timeout makes a new text, which must not take the place of a user's prepared statement."""
    dialect, adapted = connection.dialect, connection.connection.dbapi_connection
    options: dict[str, Any] = {"prepare": False} if dialect.driver == "psycopg" else {}
    if dialect.is_async and adapted is not None:
        try:
            adapted.run_async(lambda driver: driver.execute(statement, **options))
        except Exception as error:  # the driver's own, which SQLAlchemy has not translated
            raise OSError(statement) from error
    else:
        with contextlib.closing(connection.connection.cursor()) as cursor:
            cursor.execute(statement, **options)


def _forget(connection: Connection, *_: object) -> None:
    if not connection.invalidated:
        connection.info.pop(_STATE, None)


def _before(connection: Connection, cursor: object, statement: str, *_: object) -> None:
    left = _time_left()
    if (left is None and _STATE not in connection.info) or _ENDS_TRANSACTION.match(statement):
        return
    if left is not None and left <= 0:
        raise deadline.Exceeded("the statement was not sent, as the deadline had passed")
    # In autocommit mode, a cap on BEGIN would be undone inside the transaction, and return on ROLLBACK.
    if connection.dialect.name != "postgresql" or _BEGINS_TRANSACTION.search(statement):
        return
    # SQLAlchemy 2.0 would neither wrap an error from here nor notice a lost connection. The statement itself
    # meets the same fault, where it does both.
    with contextlib.suppress(connection.dialect.loaded_dbapi.Error, OSError):
        if _SETS_TIMEOUT.search(statement):
            _cap(connection, None)
            _forget(connection)
        else:
            _cap(connection, left)


def _cap(connection: Connection, left: float | None) -> None:
    state: _State | None = connection.info.get(_STATE)
    if state is None:
        state = connection.info[_STATE] = _State(_own_timeout(connection))
    cap = math.inf if left is None else min(max(math.ceil(left * 1000), _SHORTEST), _LONGEST)
    capped = cap < (state.own or math.inf)
    state.ends_at = time.monotonic() + cap / 1000 if capped else math.inf
    if getattr(connection.connection.dbapi_connection, "autocommit", False):
        if capped:
            connection.info[_TO_RESTORE] = state.own
            _set(connection, f"SET statement_timeout = {cap}")
    elif capped or state.changed:  # for each statement, as a savepoint may bring an old cap back
        state.changed = True
        _set(connection, f"SET LOCAL statement_timeout = {cap if capped else state.own}")


def _timed_out(connection: Connection) -> bool:
    state: _State | None = connection.info.get(_STATE)
    return state is not None and time.monotonic() >= state.ends_at


def _after(connection: Connection, cursor: object, statement: str, *_: object) -> None:
    """Only in autocommit mode can a statement, such as a procedure, commit under our timeout."""
    unsure = _TO_RESTORE in connection.info and _timed_out(connection)
    _restore_timeout(connection)
    if unsure and not _ENDS_TRANSACTION.match(statement):
        raise deadline.Exceeded(_UNSURE)


def _restore_timeout(connection: Connection) -> None:
    for _ in range(2):  # a timeout that fires as its statement ends cancels the next one
        if (own := connection.info.get(_TO_RESTORE)) is None:
            return
        with contextlib.suppress(connection.dialect.loaded_dbapi.Error, OSError):  # see _checked_in
            _set(connection, f"SET statement_timeout = {own}")
            del connection.info[_TO_RESTORE]


def _execute_many(cursor: Any, statement: str, parameters: Any, context: Any) -> bool:
    return _as_a_whole(context, context.dialect.do_executemany, cursor, statement, parameters)


def _execute(cursor: Any, statement: str, parameters: Any, context: Any) -> bool:
    is_script = _SCRIPT.search(statement) is not None
    return is_script and _as_a_whole(context, context.dialect.do_execute, cursor, statement, parameters)


def _execute_bare(cursor: Any, statement: str, context: Any) -> bool:
    is_script = _SCRIPT.search(statement) is not None
    return is_script and _as_a_whole(context, context.dialect.do_execute_no_params, cursor, statement)


def _as_a_whole(context: Any, execute: Callable[..., None], *arguments: Any) -> bool:
    """PostgreSQL times each row of a batch and each statement of a script by itself, so we cancel all.

    Splitting a batch instead would change its row count, and in autocommit mode commit a part of it.
    False leaves it to SQLAlchemy.
    """
    if (left := _time_left()) is None or context is None:
        return False
    connection, left = context.root_connection, max(left, _SHORTEST / 1000)
    run = functools.partial(execute, *arguments, context)
    try:
        if not connection.dialect.is_async:
            with _Canceller(connection.connection.driver_connection, left):
                run()
        elif (spawn := greenlet_spawn()) is not None:
            connection.connection.dbapi_connection.run_async(lambda _: _within(left, spawn(run)))
        else:
            return False
    except deadline.Exceeded:
        _restore_timeout(connection)
        raise
    return True


async def _within(seconds: float, running: Awaitable[None]) -> None:
    """Both async drivers cancel the statement of a task that is cancelled."""
    try:
        async with asyncio.timeout(seconds) as limit:
            await running
    except TimeoutError:
        if limit.expired():
            raise deadline.Exceeded(f"{_CANCELLED}, unless it had committed") from None
        raise


class _Canceller:
    def __init__(self, driver: Any, seconds: float) -> None:
        self._cancel = getattr(driver, "cancel_safe", None) or getattr(driver, "cancel", None)
        self._lock = threading.Lock()
        self._sent = False
        self._set_timer(seconds)

    def _set_timer(self, seconds: float) -> None:
        self._timer = _threads.later(seconds, lambda: _threads.BACKGROUND.run(self._send))

    @harmless
    def _send(self) -> None:
        with self._lock:
            if self._cancel is not None:
                self._sent = True
                self._set_timer(_CANCEL_AGAIN)
                self._cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:  # a cancellation that is on its way must not meet the next statement
            self._cancel = None
            self._timer.cancel()
        if self._sent and error is None:
            raise deadline.Exceeded(_UNSURE)
        if self._sent and error is not None and _is_cancellation(error):
            raise deadline.Exceeded(_CANCELLED) from error


def _is_cancellation(error: BaseException) -> bool:
    return _QUERY_CANCELED in (getattr(error, "sqlstate", None), getattr(error, "pgcode", None))


def _checked_in(_: object, record: Any) -> None:
    """A connection whose cap could not be undone is not used again."""
    record.info.pop(_STATE, None)
    if record.info.pop(_TO_RESTORE, None) is not None:
        record.invalidate()


def _failed(context: ExceptionContext) -> BaseException | None:
    connection, cause = context.connection, context.original_exception
    if isinstance(cause, deadline.Exceeded):
        context.is_disconnect = False  # SQLAlchemy takes any TimeoutError to have interrupted the driver
        return None
    if connection is None or connection.closed or connection.invalidated or context.is_disconnect:
        return None
    _restore_timeout(connection)
    return deadline.Exceeded(_CANCELLED) if _is_cancellation(cause) and _timed_out(connection) else None
