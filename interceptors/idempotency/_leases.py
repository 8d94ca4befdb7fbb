"""Background work on leases: renews those of running handlers, and frees keys that nobody is using.

A lease is renewed every third of its length, for at most the ttl. It ends by the store's clock.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from time import monotonic

from .. import _log as log
from .. import _threads
from ._store import Claim, Store

STORE_THREADS = _threads.Workers("guard-idempotency", most=64, daemon=True)

_RENEWALS = 3  # in each lease, so that one may fail
_MOST_UNSURE = 1000
_RELEASE_PAUSE = 0.25


class Renewal:
    """Renews a lease while the block runs. It gives up after `ttl`, since a handler may hang for good."""

    def __init__(self, store: Store, claim: Claim, method: str) -> None:
        self._store, self._claim, self._method = store, claim, method
        self._until = monotonic() + claim.ttl

    def __enter__(self) -> None:
        self._timer = _threads.later(self._claim.lease / _RENEWALS, lambda: STORE_THREADS.run(self._renew))

    def __exit__(self, *_: object) -> None:
        self._until = -float("inf")  # for a renewal that is under way
        self._timer.cancel()

    def _renew(self) -> None:
        try:
            if monotonic() >= self._until or not self._store._renew(self._claim):
                return
        except Exception as error:
            message = "The idempotency store did not renew a lease of %s: %r"
            log.sparingly((self._method, "renew"), logging.ERROR, message, self._method, error)
        self.__enter__()


class UnsureClaims:
    """Claims that raised an error but may have reached the store. Each would block its key for a lease.

    One job releases them in turn, so that a store which is down is not asked once more for every call.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._claims: deque[tuple[Claim, float]] = deque()  # the first stays until it is dealt with

    def add(self, claim: Claim) -> None:
        with self._lock:
            if len(self._claims) >= _MOST_UNSURE:  # the oldest are kept: they are likeliest to have landed
                return
            self._claims.append((claim, monotonic() + claim.lease))
            if len(self._claims) == 1:
                self._soon()

    def _soon(self) -> None:
        _threads.later(_RELEASE_PAUSE, lambda: STORE_THREADS.run(self._release))

    def _release(self) -> None:
        while True:
            claim, until = self._claims[0]
            try:
                if monotonic() < until:
                    self._store._release(claim)
            except Exception:  # the refused calls already log the outage
                self._soon()
                return
            with self._lock:
                self._claims.popleft()
                if not self._claims:
                    return
