"""The calls of a sync channel that wait to be sent. grpcio does not know them, so its `close` ends none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol


class _Call(Protocol):
    def wake(self) -> None: ...


class Waiting:
    """It takes no lock. A call stays in `calls` from its first wait to its end."""

    def __init__(self, error: Callable[[], BaseException], *, sends_at_once: bool) -> None:
        self.error = error
        self.sends_at_once = sends_at_once  # no interceptor beneath the guard can hold up a future
        self.calls: set[_Call] = set()
        self.closed = False

    def add(self, call: _Call) -> None:
        self.calls.add(call)
        if self.closed:
            call.wake()

    def close(self) -> None:
        self.closed = True
        for call in self.calls.copy():
            call.wake()
