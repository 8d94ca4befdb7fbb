"""What httpx does not tell of a client's transports and a transport's pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import httpx

from . import lost


def wrap_transports(client: Any, wrap: Callable[[Any], Any]) -> None:
    if not (hasattr(client, "_transport") and hasattr(client, "_mounts")):
        return lost("httpx.Client._transport or _mounts", "obey_deadline leaves a client with no deadline")
    client._transport = wrap(client._transport)
    client._mounts = {pattern: each and wrap(each) for pattern, each in client._mounts.items()}


def wrap_backend(transport: object, wrap: Callable[[Any], Any]) -> None:
    """Replaces what opens the sockets, if this is httpx's own transport."""
    pool: Any = getattr(transport, "_pool", None)
    if hasattr(pool, "_network_backend"):
        pool._network_backend = wrap(pool._network_backend)
    elif type(transport) in (httpx.HTTPTransport, httpx.AsyncHTTPTransport):
        lost("httpx.HTTPTransport._pool._network_backend", "connecting can outlast the deadline")


def http2_pool(transport: object) -> Any:
    """httpcore's pool, if this is httpx's own transport and it may speak HTTP/2."""
    pool = getattr(transport, "_pool", None)
    http2 = getattr(pool, "_http2", None)
    if http2 is None and type(transport) in (httpx.HTTPTransport, httpx.AsyncHTTPTransport):
        lost("httpx.HTTPTransport._pool._http2", "a deadline ends all requests on an HTTP/2 connection")
    return pool if http2 else None
