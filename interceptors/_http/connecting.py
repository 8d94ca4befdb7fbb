"""Connecting gets the time left once in all. The clients would give it to each address, retry and handshake.

A name lookup cannot be interrupted, but the time that it took is counted.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from . import calling

_T = TypeVar("_T")

ENDS_AT: ContextVar[float | None] = ContextVar("interceptors.connecting", default=None)
"""When the request that is being sent must end. A connection outlives it, so cannot keep that itself."""


def capped(own: float | None) -> float | None:
    return own if (at := ENDS_AT.get()) is None else calling.capped(own, at)


def is_due(wait: float = 0.0) -> bool:
    """Whether the request would have no time left after a wait."""
    return (at := ENDS_AT.get()) is not None and calling.is_due(at - wait)


def is_defined_in(function: object, *modules: str) -> bool:
    """Programs replace `create_connection` to resolve or to vet names, so theirs must be given the name."""
    return getattr(function, "__globals__", {}).get("__name__") in modules


def addresses(host: str, port: int, family: int = socket.AF_UNSPEC) -> list[tuple[str, int]]:
    found = [entry[4] for entry in socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)]
    return [(f"{ip}%{rest[1]}" if rest and rest[1] else str(ip), int(port)) for ip, port, *rest in found]


def in_turn(
    found: list[tuple[str, int]],
    connect: Callable[[str, int], _T],
    failures: tuple[type[Exception], ...],
) -> _T:
    """Tries each address, until the deadline. Raises the last failure."""
    for address in found[:-1]:
        try:
            return connect(*address)
        except failures:
            if is_due():
                raise
    return connect(*found[-1])
