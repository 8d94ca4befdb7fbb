"""Counts the threads of a server's executor, so that calls wait in their compartments and not in it."""

from __future__ import annotations

from typing import Any


class Threads:
    """Shared by the compartments whose handlers run on one executor. Their common lock covers it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.busy = 0
        self.rivals: set[Any] = set()  # compartments that may have a call waiting for a thread
        self.short_since: float | None = None  # from then on, calls have waited and no thread was idle
