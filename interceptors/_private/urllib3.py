"""What urllib3 and the standard library do not tell of how they connect, and where a body comes from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from urllib3.connection import HTTPConnection
from urllib3.connectionpool import HTTPConnectionPool

from . import lost

for _kind, _name in (HTTPConnectionPool, "_get_conn"), (HTTPConnection, "_new_conn"):
    if not hasattr(_kind, _name):
        lost(f"urllib3.{_kind.__name__}.{_name}", "connecting can outlast the deadline")


class PoolHooks(HTTPConnectionPool):
    lend: Callable[..., Any]
    """Is given urllib3's way to take a connection from the pool, and how long to wait for one."""

    def _get_conn(self, timeout: float | None = None) -> Any:
        return self.lend(super()._get_conn, timeout)


class ConnectionHooks(HTTPConnection):
    dial: Callable[..., Any]
    """Is given urllib3's way to open the socket, and the same for one address."""
    cap: Callable[..., None]
    """Is given the socket before each handshake."""

    @property
    def dns_name(self) -> str:
        """Unlike `host`, it keeps a final dot."""
        return getattr(self, "_dns_host", self.host)

    def _new_conn(self) -> Any:
        connect, own = super()._new_conn, (self.dns_name, self.port)

        def to(host: str, port: int) -> Any:
            self.host, self.port = host, port
            try:
                return connect()
            finally:
                self.host, self.port = own

        self.cap(sock := self.dial(connect, to))
        return sock

    def _tunnel(self) -> None:
        self.cap(self.sock)
        super()._tunnel()  # type: ignore[misc,unused-ignore]
        self.cap(self.sock)


def source(raw: Any) -> tuple[Any, Any] | None:
    """The `http.client` response and its socket. None if the body has been read, or needs no connection."""
    if getattr(raw, "connection", None) is None or raw.isclosed():
        return None
    try:
        return raw._original_response, raw._original_response.fp.raw._sock
    except AttributeError:
        lost("urllib3.HTTPResponse._original_response.fp.raw._sock", "a slow body can outlast its deadline")
        return None
