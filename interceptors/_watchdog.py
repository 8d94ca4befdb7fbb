"""Gives up on a PostgreSQL server that takes queries and does not answer them, such as a frozen primary.

Its kernel still acknowledges every packet, so keepalives notice nothing, and it would not act on a
`statement_timeout` or a cancel request. So the socket is shut, which ends the driver's wait with an error.

The server may only be slow, or the table locked. So a job that was given up gets twice as long the next time.
It then finishes in the end, and leaves few abandoned queries on the server meanwhile.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa

from . import _threads

PATIENCE = 10.0
_WHEN_STOPPING = 2  # seconds, and the shortest connect_timeout that libpq takes
_CONNECT_TIMEOUT = 10
_LOOK_EVERY = 0.25
_DRIVERS = ("psycopg", "psycopg2")  # they tell their socket

_WATCH: ContextVar[_Watch | None] = ContextVar("interceptors.watchdog", default=None)


class Watchdog:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._patience: dict[str, float] = {}
        self._stopped_at = math.inf
        self._can_watch = engine.dialect.driver in _DRIVERS
        if self._can_watch:
            _hook(engine.dialect)

    def hurry(self) -> None:
        """From now on every job gets two seconds. Safe in a signal handler."""
        self._stopped_at = min(self._stopped_at, time.monotonic())

    @contextlib.contextmanager
    def connect(self, job: str) -> Iterator[sa.Connection]:
        """A transaction for one job. Raises SQLAlchemy's TimeoutError if the server was given up."""
        if not self._can_watch:
            with self._engine.begin() as connection:
                yield connection
            return
        watch = _Watch(self._patience.get(job, PATIENCE), lambda: self._stopped_at)
        token = _WATCH.set(watch)
        try:
            with self._engine.connect() as connection:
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
            self._patience[job] = 2 * watch.patience
            raise sa.exc.TimeoutError(f"the server gave no answer in {watch.waited():.0f} s") from error
        finally:
            watch.end()
            _WATCH.reset(token)
        self._patience[job] = max(PATIENCE, 2 * watch.waited())


class _Watch:
    def __init__(self, patience: float, stopped_at: Callable[[], float]) -> None:
        self.patience, self.stopped_at = patience, stopped_at
        self.gave_up = False
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._timer: _threads.Timer | None = None

    def waited(self) -> float:
        return time.monotonic() - self._began

    def begin(self, connection: Any) -> None:
        """Keeps a copy of the socket, since the driver may close its own and the number be used again."""
        self.end()
        with contextlib.suppress(Exception), self._lock:  # if it is closed, its next use fails by itself
            self._socket = socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
            self._began, self.gave_up = time.monotonic(), False
        self._timer = _threads.later(_LOOK_EVERY, self._look)

    def end(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._socket is not None:
                self._socket.close()
            self._socket = None

    def _look(self) -> None:
        due = min(self._began + self.patience, max(self._began, self.stopped_at()) + _WHEN_STOPPING)
        with self._lock:
            if self._socket is None:
                return
            if time.monotonic() >= due:
                self.gave_up = True
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                return
        self._timer = _threads.later(_LOOK_EVERY, self._look)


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
        if watch.stopped_at() < math.inf:
            named["connect_timeout"] = _WHEN_STOPPING
        elif "PGCONNECT_TIMEOUT" not in os.environ:
            named.setdefault("connect_timeout", _CONNECT_TIMEOUT)
        watch.begin(connection := connect(*arguments, **named))
        return connection

    def watched_ping(connection: Any) -> Any:
        if (watch := _WATCH.get()) is not None:
            watch.begin(connection)
        return ping(connection)

    dialect.connect, dialect.do_ping = watched_connect, watched_ping
