"""Records in this process's memory."""

from __future__ import annotations

import logging
import math
import threading
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

from .. import _checks as checks
from .. import _log as log
from ._store import VERSION, Claim, Record, Store, StoreFull

_SWEEP_EVERY = 1.0


class _Entry(NamedTuple):
    record: Record
    owner: str
    lease_until: float
    expires_at: float
    saved_at: float = math.inf


class MemoryStore(Store):
    """For one process. When full it forgets its oldest outcome, if that is `min_age` seconds old.

    Otherwise it refuses new keys, since to forget a recent one could repeat a write.
    """

    _blocks = False

    def __init__(
        self, *, max_entries: int = 100_000, max_bytes: int = 64_000_000, min_age: checks.Duration = 600.0
    ) -> None:
        self._max_entries = checks.whole("MemoryStore.max_entries", max_entries, 1)
        self._max_bytes = checks.whole("MemoryStore.max_bytes", max_bytes, 1, 1 << 40)
        self._min_age = checks.seconds("MemoryStore.min_age", min_age)
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the last written is last
        self._bytes = 0
        self._ttls: set[float] = set()  # if all outcomes have one ttl, they expire in the order of `_entries`
        self._sweep_at = -math.inf

    def _claim(self, claim: Claim) -> Record | None:
        running = Record(VERSION, claim.fingerprint, None)
        forgotten = None
        with self._lock:
            now, entry = monotonic(), self._entries.get(claim.key)
            if entry is None:
                forgotten = self._make_room(now)
            elif now < entry.expires_at and (entry.record != running or now < entry.lease_until):
                return entry.record
            self._lease(claim, running, now)
        if forgotten is not None:
            message = "A full MemoryStore forgot an outcome after %.0f s, before its ttl: raise its limits"
            log.sparingly("forgot outcomes", logging.WARNING, message, forgotten)
        return None

    def _lease(self, claim: Claim, running: Record, now: float) -> None:
        self._drop(claim.key)
        until = now + claim.lease
        self._entries[claim.key] = _Entry(running, claim.owner, until, until + claim.ttl)

    def _owner(self, key: str) -> str | None:
        entry = self._entries.get(key)
        return None if entry is None else entry.owner

    def _renew(self, claim: Claim) -> bool:
        with self._lock:
            entry = self._entries.get(claim.key)
            if entry is None or entry.owner != claim.owner or entry.record.outcome is not None:
                return False
            self._lease(claim, entry.record, monotonic())
            return True

    def _save(self, claim: Claim, outcome: bytes) -> bool:
        with self._lock:
            if not self._drop_own(claim):
                return False
            record, now = Record(VERSION, claim.fingerprint, outcome), monotonic()
            self._entries[claim.key] = _Entry(record, claim.owner, 0.0, now + claim.ttl, now)
            self._bytes += len(outcome)
            self._ttls.add(claim.ttl)
            return True

    def _release(self, claim: Claim) -> None:
        with self._lock:
            self._drop_own(claim)

    def _drop_own(self, claim: Claim) -> bool:
        entry = self._entries.get(claim.key)
        if own := entry is not None and entry.owner == claim.owner:
            self._drop(claim.key)
        return own

    def _drop(self, key: str) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._bytes -= len(entry.record.outcome or b"")

    def _full(self) -> bool:
        return len(self._entries) >= self._max_entries or self._bytes >= self._max_bytes

    def _make_room(self, now: float) -> float | None:
        """Gives the age of the last outcome that had to go early, if one did."""
        entries, forgotten = self._entries, None
        while entries and entries[oldest := next(iter(entries))].expires_at <= now:
            self._drop(oldest)
        while self._full():
            key = next((key for key, entry in entries.items() if entry.record.outcome is not None), None)
            if key is None:
                break
            if now < entries[key].expires_at:
                if (age := now - entries[key].saved_at) < self._min_age:
                    break
                forgotten = age
            self._drop(key)
        # A record with a long ttl can hide expired ones behind it. A full scan stalls the loop, so is rare.
        if self._full() and len(self._ttls) > 1 and now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY
            for key in [key for key, entry in entries.items() if entry.expires_at <= now]:
                self._drop(key)
        if self._full():
            raise StoreFull(
                f"MemoryStore holds {len(entries):,} live records of {self._bytes:,} bytes: "
                "raise max_entries or max_bytes, lower min_age, or use RedisStore or SqlStore"
            )
        return forgotten
