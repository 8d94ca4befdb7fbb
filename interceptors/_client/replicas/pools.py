"""All the pools of one guard."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
import weakref
from collections import deque
from time import monotonic
from typing import Any, Protocol

from ..._policies.replicas.members import Members

_ALL: weakref.WeakSet[Pools] = weakref.WeakSet()


class _Pool(Protocol):
    closed: bool
    members: Members

    def after_fork(self) -> None: ...


class Pools:
    """Replicas are numbered for the metrics, whose series must not follow addresses."""

    def __init__(self) -> None:
        self._pools: weakref.WeakKeyDictionary[_Pool, None] = weakref.WeakKeyDictionary()  # in order
        self.lock = threading.RLock()  # protects each pool's list of replicas
        self.returned: deque[int] = deque()  # slots. A finalizer may add to it, with no lock
        self._free: list[int] = []
        self._unused = itertools.count()
        _ALL.add(self)

    def add(self, pool: _Pool) -> None:
        self._pools[pool] = None

    def _open(self) -> list[_Pool]:
        return [pool for ref in self._pools.keyrefs() if (pool := ref()) is not None and not pool.closed]

    def take_slot(self) -> int:
        """The lowest that is free. The caller holds the lock."""
        while self.returned:
            heapq.heappush(self._free, self.returned.pop())
        return heapq.heappop(self._free) if self._free else next(self._unused)

    def snapshot(self) -> list[dict[str, Any]]:
        return [entry for pool in self._open() for entry in pool.members.snapshot(monotonic())]

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        for pool in self._open():
            pool.after_fork()


def _after_fork() -> None:
    for pools in _ALL:
        pools.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
