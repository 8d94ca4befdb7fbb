"""Records in this process's memory."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict, defaultdict
from time import monotonic
from typing import NamedTuple

from .. import _checks as checks
from .. import _log as log
from ._keys import Tally, UsedKeys
from ._store import VERSION, Claim, OutcomeDropped, Record, Store, StoreFull

# A caller is admitted while it holds less than this many times the free room. So the heaviest is refused
# first, and one that is alone gets four fifths. Network switches share their buffers by the same rule.
_HELD_PER_FREE = 4
_HEAVY = 1 / 8  # of max_bytes; by default the largest message that gRPC takes is below it
_OVERHEAD = 1000  # bytes of Python objects for each outcome


class _Entry(NamedTuple):
    claim: Claim
    outcome: bytes | None
    lease_until: float
    expires_at: float


class _Holding:
    """One caller's outcomes."""

    __slots__ = ("keys", "size")

    def __init__(self) -> None:
        self.keys: OrderedDict[str, None] = OrderedDict()  # the oldest first
        self.size = 0


class MemoryStore(Store):
    """For one process. It remembers up to `max_entries` keys, each for its whole ttl.

    Past `max_bytes` it drops outcomes, and their repeats are refused. To keep those that are under `min_age`
    seconds old, or when the keys run out, it refuses new keys from its heaviest caller.
    """

    _blocks = False

    def __init__(
        self, *, max_entries: int = 3_000_000, max_bytes: int = 64_000_000, min_age: checks.Duration = 600.0
    ) -> None:
        self._max_entries = checks.whole("MemoryStore.max_entries", max_entries, 1)
        self._max_bytes = checks.whole("MemoryStore.max_bytes", max_bytes, 1, 1 << 40)
        self._min_age = checks.seconds("MemoryStore.min_age", min_age)
        self._lock = threading.Lock()
        self._tally = Tally()  # of running and used keys
        self._running: dict[str, _Entry] = {}
        self._used: defaultdict[float, UsedKeys] = defaultdict(lambda: UsedKeys(self._tally))  # by ttl
        self._saved: OrderedDict[str, _Entry] = OrderedDict()  # the oldest first
        self._holdings: defaultdict[int, _Holding] = defaultdict(_Holding)  # by caller
        self._heavy: set[_Holding] = set()
        self._bytes = 0

    def _claim(self, claim: Claim) -> Record | None:
        with self._lock:
            now, entry = monotonic(), self._entry(claim.key)
            if entry is not None and now < entry.expires_at:
                record = Record(VERSION, entry.claim.fingerprint, entry.outcome)
                if now < entry.lease_until or record != Record(VERSION, claim.fingerprint, None):
                    return record
            elif any(used.has(claim.key, now) for used in self._used.values()):
                raise OutcomeDropped
            else:
                self._admit(claim.caller, now)
            self._drop(claim.key)
            self._tally.add(claim.caller, 1)
            self._lease(claim, now)
            return None

    def _lease(self, claim: Claim, now: float) -> None:
        """The handler's process is this one, so it is alive even if it has missed a renewal."""
        until = now + max(claim.lease, claim.ttl)
        self._running[claim.key] = _Entry(claim, None, until, until + claim.ttl)

    def _owner(self, key: str) -> str | None:
        entry = self._entry(key)
        return None if entry is None else entry.claim.owner

    def _renew(self, claim: Claim) -> bool:
        with self._lock:
            if running := claim.key in self._running and self._owner(claim.key) == claim.owner:
                self._lease(claim, monotonic())
            return running

    def _save(self, claim: Claim, outcome: bytes) -> bool:
        with self._lock:
            if self._owner(claim.key) != claim.owner:
                return False
            now = monotonic()
            if claim.key in self._running:
                self._used[claim.ttl].add(claim.key, now + claim.ttl, claim.caller)
            self._drop(claim.key)
            if fits := len(outcome) + _OVERHEAD <= self._max_bytes:
                self._saved[claim.key] = _Entry(claim, outcome, 0.0, now + claim.ttl)
                self._holdings[claim.caller].keys[claim.key] = None
                self._weigh(claim.caller, len(outcome) + _OVERHEAD)
            too_soon = not fits
            while self._bytes > self._max_bytes:
                victim = self._victim(now)
                too_soon |= self._is_recent(victim, now)
                self._drop(victim)
        if too_soon:
            message = "A full MemoryStore dropped an outcome before min_age: raise max_bytes"
            log.sparingly("dropped outcomes", logging.WARNING, message)
        return True

    def _release(self, claim: Claim) -> None:
        with self._lock:
            if self._owner(claim.key) == claim.owner:
                if claim.key in self._saved:
                    self._used[claim.ttl].discard(claim.key)
                self._drop(claim.key)

    def _entry(self, key: str) -> _Entry | None:
        return self._running.get(key) or self._saved.get(key)

    def _drop(self, key: str) -> None:
        """A key that has run stays among the used ones."""
        if (entry := self._running.pop(key, None)) is not None:
            self._tally.add(entry.claim.caller, -1)
        elif (entry := self._saved.pop(key, None)) is not None:
            del self._holdings[entry.claim.caller].keys[key]
            self._weigh(entry.claim.caller, -len(entry.outcome or b"") - _OVERHEAD)

    def _weigh(self, caller: int, change: int) -> None:
        holding = self._holdings[caller]
        holding.size += change
        self._bytes += change
        (self._heavy.add if holding.size > _HEAVY * self._max_bytes else self._heavy.discard)(holding)
        if not holding.keys:
            del self._holdings[caller]

    def _is_recent(self, key: str, now: float) -> bool:
        entry = self._saved[key]
        return now < entry.expires_at - max(0.0, entry.claim.ttl - self._min_age)

    def _victim(self, now: float) -> str:
        """The heaviest caller's oldest outcome, unless that is recent and another caller has an old one."""
        oldest = next(iter(self._saved))
        if not self._heavy:
            return oldest
        heaviest = next(iter(max(self._heavy, key=lambda holding: holding.size).keys))
        return oldest if self._is_recent(heaviest, now) and not self._is_recent(oldest, now) else heaviest

    def _admit(self, caller: int, now: float) -> None:
        for used in self._used.values():
            used.expire(now)
        while self._saved and self._saved[oldest := next(iter(self._saved))].expires_at <= now:
            self._drop(oldest)
        if (held := self._tally.of(caller)) >= _HELD_PER_FREE * (self._max_entries - self._tally.total):
            raise StoreFull(f"this caller has {held:,} of MemoryStore's keys: raise max_entries or lower ttl")
        holding = self._holdings.get(caller)
        if (
            holding in self._heavy
            and holding.size >= _HELD_PER_FREE * (self._max_bytes - self._bytes)
            and self._is_recent(self._victim(now), now)
        ):
            held = holding.size
            raise StoreFull(
                f"this caller has {held:,} bytes in MemoryStore: raise max_bytes or lower min_age"
            )
