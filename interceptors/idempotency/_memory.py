"""Records in this process's memory."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

from .._config import checks
from ._store import VERSION, Claim, Record, Store, StoreFull

_SWEEP_EVERY = 1.0


class _Entry(NamedTuple):
    record: Record
    owner: str
    lease_until: float
    expires_at: float


class MemoryStore(Store):
    """For one process. When full it refuses new keys, since to forget an old one could repeat a write."""

    _blocks = False

    def __init__(self, *, max_entries: int = 100_000, max_bytes: int = 64_000_000) -> None:
        self._max_entries = checks.whole("MemoryStore.max_entries", max_entries, 1)
        self._max_bytes = checks.whole("MemoryStore.max_bytes", max_bytes, 1, 1 << 40)
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the last written is last
        self._bytes = 0
        self._sweep_at = -math.inf

    def _claim(self, claim: Claim) -> Record | None:
        running = Record(VERSION, claim.fingerprint, None)
        with self._lock:
            now, entry = monotonic(), self._entries.get(claim.key)
            if entry is None:
                self._make_room(now)
            elif now < entry.expires_at and (entry.record != running or now < entry.lease_until):
                return entry.record
            self._drop(claim.key)
            until = now + claim.lease
            self._entries[claim.key] = _Entry(running, claim.owner, until, until + claim.ttl)
            return None

    def _save(self, claim: Claim, outcome: bytes) -> bool:
        with self._lock:
            if not self._drop_own(claim):
                return False
            record = Record(VERSION, claim.fingerprint, outcome)
            self._entries[claim.key] = _Entry(record, claim.owner, 0.0, monotonic() + claim.ttl)
            self._bytes += len(outcome)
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

    def _make_room(self, now: float) -> None:
        entries = self._entries
        while entries and entries[oldest := next(iter(entries))].expires_at <= now:
            self._drop(oldest)
        if self._full() and now >= self._sweep_at:  # one that lives long may stand before expired ones
            self._sweep_at = now + _SWEEP_EVERY
            for key in [key for key, entry in entries.items() if entry.expires_at <= now]:
                self._drop(key)
        if self._full():
            raise StoreFull(
                f"MemoryStore holds {len(entries):,} live records of {self._bytes:,} bytes: "
                "raise max_entries or max_bytes, shorten ttl, or use RedisStore or SqlStore"
            )
