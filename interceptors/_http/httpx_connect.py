"""httpcore's network backend, with every step of connecting capped by what is left when it begins."""

from __future__ import annotations

import socket
import sys
from typing import Any

import httpcore

from . import connecting


def bounded(backend: Any, *, is_async: bool) -> Any:
    if isinstance(backend, _Backend | _AsyncBackend):
        return backend
    return _AsyncBackend(backend) if is_async else _Backend(backend)


def _check_retry(wait: float) -> None:
    """httpcore sleeps while it handles a failure. If no time would be left, that one is the last."""
    if connecting.is_due(wait):
        raise sys.exception() or httpcore.ConnectTimeout("no time is left for a retry")


class _Backend(httpcore.NetworkBackend):
    def __init__(self, backend: httpcore.NetworkBackend) -> None:
        self._backend = backend

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *rest: Any, **named: Any
    ) -> _Stream:
        def connect(host: str, port: int) -> _Stream:
            return _Stream(self._backend.connect_tcp(host, port, connecting.capped(timeout), *rest, **named))

        if (
            connecting.ENDS_AT.get() is None
            or type(self._backend) is not httpcore.SyncBackend
            or not connecting.is_defined_in(socket.create_connection, "socket", "gevent.socket")
        ):
            return connect(host, port)
        try:
            found = connecting.addresses(host, port)
        except OSError as error:
            raise httpcore.ConnectError(error) from error
        failures = httpcore.ConnectError, httpcore.ConnectTimeout
        return connecting.in_turn(found or [(host, port)], connect, failures)

    def connect_unix_socket(
        self, path: str, timeout: float | None = None, *rest: Any, **named: Any
    ) -> _Stream:
        return _Stream(self._backend.connect_unix_socket(path, connecting.capped(timeout), *rest, **named))

    def sleep(self, seconds: float) -> None:
        _check_retry(seconds)
        self._backend.sleep(seconds)


class _Stream(httpcore.NetworkStream):
    """Reads and writes are capped too, for a proxy's handshake and for headers that trickle in."""

    def __init__(self, stream: httpcore.NetworkStream) -> None:
        self._stream = stream

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, connecting.capped(timeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, connecting.capped(timeout))

    def start_tls(
        self, ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None
    ) -> _Stream:
        return _Stream(self._stream.start_tls(ssl_context, server_hostname, connecting.capped(timeout)))

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


class _AsyncBackend(httpcore.AsyncNetworkBackend):
    """Here one timeout already covers the lookup and all the addresses."""

    def __init__(self, backend: httpcore.AsyncNetworkBackend) -> None:
        self._backend = backend

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *rest: Any, **named: Any
    ) -> _AsyncStream:
        timeout = connecting.capped(timeout)
        return _AsyncStream(await self._backend.connect_tcp(host, port, timeout, *rest, **named))

    async def connect_unix_socket(
        self, path: str, timeout: float | None = None, *rest: Any, **named: Any
    ) -> _AsyncStream:
        timeout = connecting.capped(timeout)
        return _AsyncStream(await self._backend.connect_unix_socket(path, timeout, *rest, **named))

    async def sleep(self, seconds: float) -> None:
        _check_retry(seconds)
        await self._backend.sleep(seconds)


class _AsyncStream(httpcore.AsyncNetworkStream):
    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._stream.read(max_bytes, connecting.capped(timeout))

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        await self._stream.write(buffer, connecting.capped(timeout))

    async def start_tls(
        self, ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None
    ) -> _AsyncStream:
        timeout = connecting.capped(timeout)
        return _AsyncStream(await self._stream.start_tls(ssl_context, server_hostname, timeout))

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
