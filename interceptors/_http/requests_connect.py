"""Mixins for an adapter's pools and their connections, which cap every step of connecting."""

from __future__ import annotations

import socket
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from requests.adapters import HTTPAdapter
from urllib3 import exceptions
from urllib3.connection import HTTPConnection
from urllib3.connectionpool import HTTPConnectionPool
from urllib3.util import Timeout, connection

from .._private.urllib3 import ConnectionHooks, PoolHooks
from . import connecting
from .requests_body import mixed


def bound(adapter: HTTPAdapter) -> None:
    """An adapter is often the program's own, so it keeps its class. No cycle may keep its sockets open."""
    if "get_connection_with_tls_context" not in vars(adapter):
        vars(adapter)["get_connection_with_tls_context"] = partial(_pool_of, weakref.ref(adapter))


def _pool_of(reference: Callable[[], Any], *arguments: Any, **named: Any) -> Any:
    pool = type(adapter := reference()).get_connection_with_tls_context(adapter, *arguments, **named)
    if isinstance(pool, HTTPConnectionPool):
        _mix(_Pool, pool)
    return pool


def _mix(mixin: Any, instance: Any) -> None:
    instance.__class__ = mixed(mixin, instance.__class__)


class _Pool(PoolHooks):
    def lend(self, take: Callable[[float | None], Any], timeout: float | None) -> Any:
        lent = take(connecting.capped(timeout))
        if isinstance(lent, HTTPConnection):  # a recorder's stand-in is left alone
            _mix(_Connection, lent)
        return lent


class _Connection(ConnectionHooks):
    def dial(self, connect: Callable[[], socket.socket], to: Callable[[str, int], socket.socket]) -> Any:
        def in_time(host: str, port: int) -> socket.socket:
            self.cap()
            return to(host, port)

        if (
            connecting.ENDS_AT.get() is None
            or not connecting.is_defined_in(connect, "urllib3.connection")
            or not connecting.is_defined_in(connection.create_connection, "urllib3.util.connection")
        ):
            return connect()
        try:
            found = connecting.addresses(
                self.dns_name.strip("[]"), self.port, connection.allowed_gai_family()
            )
        except socket.gaierror as error:
            raise exceptions.NameResolutionError(self.host, self, error) from error
        except (UnicodeError, OSError):  # urllib3 has errors of its own for these
            found = []
        return connecting.in_turn(found, in_time, (exceptions.ConnectTimeoutError,)) if found else connect()

    def cap(self, sock: Any = None) -> None:
        if connecting.ENDS_AT.get() is not None:
            self.timeout = connecting.capped(Timeout.resolve_default_timeout(self.timeout))
            if sock is not None:
                sock.settimeout(self.timeout)

    def connect(self) -> None:
        super().connect()
        self.cap()  # urllib3 sends the request under this timeout too
