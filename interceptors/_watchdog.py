"""Gives up on a PostgreSQL server that takes queries and does not answer them, such as a frozen primary.

Its kernel still acknowledges every packet, so keepalives notice nothing, and it would not act on a
`statement_timeout` or a cancel request. So the socket is shut, which ends the driver's wait with an error.

A healthy server may be as slow, for a lock or a synchronous standby. Giving up would then fail work that was
going to succeed, and leave a session waiting on the server each time, until the program could open none. So a
new connection asks which sessions are at work. A job is given up only after PATIENCE with no sign of its own.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import sqlalchemy as sa

from . import _threads

PATIENCE = 10.0
_ASK_AFTER = 0.3  # of PATIENCE
_HURRIED = 2  # seconds, and the shortest connect_timeout that libpq takes
_REFUSED_WITHIN = 1.0  # libpq rounds its timeouts, so one may end as early as this
_CONNECT_TIMEOUT = 10
_LOOK_EVERY = 0.25
_DRIVERS = ("psycopg", "psycopg2")  # they tell their socket
# A session that has only just become idle is between the statements of a job.
_AT_WORK = """
    SELECT pg_backend_pid(), pid, coalesce(extract(epoch FROM now() - query_start), 0) FROM pg_stat_activity
    WHERE pid = pg_backend_pid()
       OR usename = session_user AND (state NOT LIKE 'idle%' OR state_change > now() - interval '1 s')
"""

_WATCH: ContextVar[_Watch | None] = ContextVar("interceptors.watchdog", default=None)


class _Sessions(NamedTuple):
    """What a new connection found."""

    ages: dict[int, float]  # for each process at work, the seconds since its statement began
    pooled: bool = False  # a pooler tells its clients process ids of its own making
    refused: bool = False  # as when the server has no room. There is then nowhere better to go

    def may_include(self, pid: int, waited: float) -> bool:
        if self.pooled:
            return any(1 < age < waited + 1 for age in self.ages.values())
        return self.refused or pid in self.ages


class Watchdog:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self.hurried = False
        """Once this is set, every job gets two seconds, whatever the server is doing."""
        self.sessions = _Sessions({})
        self._asking = threading.Lock()  # never waited for
        self._can_watch = engine.dialect.driver in _DRIVERS
        if self._can_watch:
            _hook(engine.dialect)

    @contextlib.contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A transaction for one job. Raises SQLAlchemy's TimeoutError if the server was given up."""
        if not self._can_watch:
            with self._engine.begin() as connection:
                yield connection
            return
        watch = _Watch(self)
        try:
            with watch, self._engine.connect() as connection:
                watch.begin(connection.connection.dbapi_connection)
                try:
                    with connection.begin():
                        yield connection
                finally:
                    watch.end()  # before the pool can lend the connection to the program
                    if watch.gave_up:  # perhaps just as the answer came
                        connection.invalidate()
        except sa.exc.SQLAlchemyError as error:
            if not watch.gave_up:
                raise
            raise sa.exc.TimeoutError(f"the server gave no answer in {watch.waited():.0f} s") from error

    def ask(self) -> None:
        """Renews `sessions` in the background, on one connection however many jobs wait."""
        if self._asking.acquire(blocking=False):
            _threads.BACKGROUND.run(self._ask)

    def _ask(self) -> None:
        began = time.monotonic()
        try:
            self.sessions = self._read_sessions()
        except Exception:
            self.sessions = _Sessions({}, refused=time.monotonic() - began < _REFUSED_WITHIN)
        finally:
            self._asking.release()

    def _read_sessions(self) -> _Sessions:
        pool = self._engine.pool.recreate()  # it connects as the engine does, whose own pool may be empty
        try:
            with _Watch(None) as watch, contextlib.closing(pool.connect()) as connection:
                watch.begin(connection.dbapi_connection)
                (cursor := connection.cursor()).execute(_AT_WORK)
                rows = cursor.fetchall()
        finally:
            pool.dispose()
        return _Sessions({pid: float(age) for _, pid, age in rows}, pooled=rows[0][0] != watch.pid)


class _Watch:
    """Time is counted in looks, so that a pause of this process is not held against the server."""

    def __init__(self, watchdog: Watchdog | None) -> None:
        """With no watchdog, it is hurried."""
        self._watchdog = watchdog
        self._seen = watchdog and watchdog.sessions
        self.pid, self.gave_up = 0, False
        self._began = time.monotonic()
        self._silent = self._hurried = 0.0
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._timer: _threads.Timer | None = None

    def __enter__(self) -> _Watch:
        self._token = _WATCH.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.end()
        _WATCH.reset(self._token)

    def is_hurried(self) -> bool:
        return self._watchdog is None or self._watchdog.hurried

    def waited(self) -> float:
        return time.monotonic() - self._began

    def begin(self, connection: Any) -> None:
        """Keeps a copy of the socket, since the driver may close its own and the number be used again."""
        self.end()
        with contextlib.suppress(Exception):  # if it is closed, its next use fails by itself
            self.pid, self.gave_up = connection.info.backend_pid, False
            self._began, self._silent, self._hurried = time.monotonic(), 0.0, 0.0
            self._socket = socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
            self._look_later(self._socket)

    def end(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._socket is not None:
                self._socket.close()
            self._socket = None

    def _look_later(self, sock: socket.socket) -> None:
        self._timer = _threads.later(_LOOK_EVERY, lambda: self._look(sock))

    def _look(self, sock: socket.socket) -> None:
        watchdog = self._watchdog
        with self._lock:
            if sock is not self._socket:
                return
            self._silent += _LOOK_EVERY
            self._hurried += _LOOK_EVERY * self.is_hurried()
            if watchdog is not None and (sessions := watchdog.sessions) is not self._seen:
                self._seen = sessions
                if sessions.may_include(self.pid, self.waited()):
                    self._silent = 0.0
            if self._silent >= PATIENCE or self._hurried >= _HURRIED:
                self.gave_up = True
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
                return
        if watchdog is not None and self._silent >= _ASK_AFTER * PATIENCE:
            watchdog.ask()
        self._look_later(sock)


def _hook(dialect: Any) -> None:
    """A pool sends queries before it lends a connection: a ping, and a new connection's first ones.

    The engine may be the program's own, so outside a job the hooks do nothing.
    """
    if vars(dialect).setdefault("guard_hooked", mark := object()) is not mark:
        return
    connect, ping = dialect.connect, dialect.do_ping

    def watched_connect(*arguments: Any, **named: Any) -> Any:
        if (watch := _WATCH.get()) is None:
            return connect(*arguments, **named)
        watch.end()
        if watch.is_hurried():
            named["connect_timeout"] = _HURRIED
        elif "PGCONNECT_TIMEOUT" not in os.environ:
            named.setdefault("connect_timeout", _CONNECT_TIMEOUT)
        watch.begin(connection := connect(*arguments, **named))
        return connection

    def watched_ping(connection: Any) -> Any:
        if (watch := _WATCH.get()) is not None:
            watch.begin(connection)
        return ping(connection)

    dialect.connect, dialect.do_ping = watched_connect, watched_ping
