"""Writes one call's outcome to the store: first the handler's, and then what gRPC sent."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from .. import _threads
from ._format import Outcome
from ._leases import STORE_THREADS
from ._store import Claim, Store

_WRITERS = _threads.Workers("guard-idempotency-writes", most=64)  # the interpreter's exit waits for these


class Writer:
    """Always writes the latest outcome, so a slow or repeated write never undoes a later one."""

    def __init__(self, store: Store, claim: Claim, log: Callable[[str, int, str, object], None]) -> None:
        self._store, self.claim, self._log = store, claim, log
        self._lock = threading.Lock()  # held for the length of a write
        self._wanted: Outcome | None = None
        self._written: list[Outcome | None] = []

    def write(self, outcome: Outcome | None, *, threaded: bool = False) -> Future[None]:
        """Stores `outcome`, or with None frees the key. Never blocks.

        The future ends with the first try. If that failed, further tries follow in the background.
        With `threaded`, even a MemoryStore is written on another thread: a large outcome is slow to encode.
        """
        self._wanted = outcome
        tried: Future[None] = Future()
        tried.set_running_or_notify_cancel()  # so that a waiter cannot cancel it

        def first_try() -> None:
            self._try(0.0)
            tried.set_result(None)

        if self._store._blocks or threaded:
            _WRITERS.run(partial(contextvars.copy_context().run, first_try))
        else:
            first_try()
        return tried

    def _try(self, waited: float) -> None:
        try:
            with self._lock:
                outcome = self._wanted
                if self._written[-1:] != [outcome]:
                    self._put(outcome)
                    self._written.append(outcome)
        except Exception as error:
            message = "The idempotency store did not take an outcome of %s: %r"
            self._log("write", logging.ERROR, message, error)
            if waited < self.claim.lease:
                pause = min(max(waited, 0.05), 2.0)
                _threads.later(pause, lambda: STORE_THREADS.run(lambda: self._try(waited + pause)))

    def _put(self, outcome: Outcome | None) -> None:
        if outcome is None:
            self._store._release(self.claim)
        elif not self._store._save(self.claim, outcome.encode()) and not self._written:
            message = "A handler of %s lost its lease of %g s, and may have run twice"
            self._log("lease", logging.WARNING, message, self.claim.lease)
