"""Mixins for an adapter, its pools and their connections, which cap every step of connecting."""

from __future__ import annotations

import socket
from collections.abc import Callable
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
    _mix(_Adapter, adapter)


def _mix(mixin: Any, instance: Any) -> None:
    instance.__class__ = mixed(mixin, instance.__class__)


class _Adapter(HTTPAdapter):
    def get_connection_with_tls_context(self, *arguments: Any, **named: Any) -> Any:
        pool = super().get_connection_with_tls_context(*arguments, **named)
        if isinstance(pool, HTTPConnectionPool):
            _mix(_Pool, pool)
        return pool

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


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
        except UnicodeError:  # urllib3 has an error of its own for such a name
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
