"""Serves a socket on a few daemon threads, so that stalled peers hold up neither others nor the exit."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable
from functools import partial

from .. import _threads
from .._log import harmless

_MOST_OPEN = 16  # connections; a further one ends the oldest
_PATIENCE = 10.0  # seconds for each read or write


class Acceptor:
    def __init__(self, bound: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._socket, self._serve = bound, serve
        self._open: dict[socket.socket, None] = {}
        bound.settimeout(None)  # the program may have set a default
        bound.listen()
        _threads.start("guard-metrics", self._accept)

    def _accept(self) -> None:
        while self._socket.fileno() != -1:
            try:
                connection = self._socket.accept()[0]
            except OSError:  # such as too many open files
                time.sleep(0.1)
                continue
            for oldest in list(self._open)[: 1 - _MOST_OPEN]:
                _hang_up(oldest)
            self._open[connection] = None
            _threads.BACKGROUND.run(partial(self._handle, connection))

    @harmless
    def _handle(self, connection: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                connection.settimeout(_PATIENCE)
                self._serve(connection)
        finally:
            del self._open[connection]
            _hang_up(connection)  # a forked child may have a copy
            connection.close()

    def close(self) -> None:
        """For a forked child, whose parent goes on serving."""
        self._socket.close()


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
