"""Gives an httpx request that has a deadline an HTTP/2 connection to itself.

In httpcore a timeout fails every request on the connection, a request that waits for another's read has no
timeout, and a stream that is given up is never reset. So only requests with no deadline can share.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpcore

from .._private.httpx import http2_pool

ALONE = "interceptors.alone"  # the extension that marks such a request


def keep_apart(transport: object) -> None:
    """Applies to httpx's own transport."""
    if (pool := http2_pool(transport)) is not None and "create_connection" not in vars(pool):
        create = pool.create_connection
        pool.create_connection = lambda origin: _Connection(create(origin))


class _Connection:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._sending = 0  # requests that have yet to get their response's headers
        self._used = False  # httpcore does not count a new connection as idle
        self._reserved = False  # it takes no further request while it is busy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def _busy(self) -> bool:
        return self._used and not self.is_idle()

    def is_idle(self) -> bool:
        return not self._sending and self._connection.is_idle()

    def is_available(self) -> bool:
        return not (self._reserved and self._busy()) and self._connection.is_available()

    @contextmanager
    def _claimed(self, request: httpcore.Request) -> Iterator[None]:
        with self._lock:
            busy = self._busy()
            self._reserved = ALONE in request.extensions or (busy and self._reserved)
            # Another request may have timed out on it since the pool chose it for this one.
            if (busy and self._reserved) or (self._used and not self._connection.is_available()):
                raise httpcore.ConnectionNotAvailable  # the pool then finds another
            self._sending += 1
            self._used = True
        try:
            yield
        finally:
            with self._lock:
                self._sending -= 1

    def handle_request(self, request: httpcore.Request) -> Any:
        with self._claimed(request):
            return self._connection.handle_request(request)

    async def handle_async_request(self, request: httpcore.Request) -> Any:
        with self._claimed(request):
            return await self._connection.handle_async_request(request)
