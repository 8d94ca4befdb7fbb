"""Claims idempotency keys on background threads, so that a call can stop waiting for a store that hangs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .. import _threads, deadline

_AT_ONCE = 32
_THREADS = _threads.Workers("guard-idempotency-claims", daemon=True)


class ClaimQueue:
    """One for each Deduplicator. It belongs to no event loop, and a cancelled claim leaves it at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Future[Any], Callable[[], Any]] = OrderedDict()
        self._threads = 0

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            self._waiting[future] = deadline.bind(function)
            if has_room := self._threads < _AT_ONCE:
                self._threads += 1
        if has_room:
            _THREADS.run(self._work)
        return future

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            self._waiting.pop(future, None)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                future, function = self._waiting.popitem(last=False)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
