"""The keys that a MemoryStore has seen run, packed so that millions fit."""

from __future__ import annotations

import struct
from array import array
from collections import defaultdict, deque
from hashlib import blake2b

_DIGEST = 12  # bytes: among billions of keys, no two share so many
_RECORD = struct.Struct(f"<{_DIGEST}sdI")  # a key's digest, when it expires, and its caller
_BUCKETS = 1 << 14  # with millions of keys, a look-up still scans only a few KB
_COUNTERS = 1 << 16
_EXPIRED_AT_ONCE = 16  # for each new key, so that it catches up and never stalls the event loop


class Tally:
    """Counts for any number of callers in fixed memory: a count-min sketch of two rows."""

    def __init__(self) -> None:
        self.total = 0
        self._counts = array("I", [0]) * (2 * _COUNTERS)

    def add(self, caller: int, change: int) -> None:
        self.total += change
        self._counts[caller % _COUNTERS] += change
        self._counts[_COUNTERS + caller // _COUNTERS] += change

    def of(self, caller: int) -> int:
        return min(self._counts[caller % _COUNTERS], self._counts[_COUNTERS + caller // _COUNTERS])


class UsedKeys:
    """Keys that have the same ttl, and so expire in the order in which they were added."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._order: deque[bytearray] = deque()  # each key's bucket

    def add(self, key: str, expires_at: float, caller: int) -> None:
        bucket = self._bucket(key)
        bucket += _RECORD.pack(_digest(key), expires_at, caller)
        self._order.append(bucket)
        self._tally.add(caller, 1)

    def has(self, key: str, now: float) -> bool:
        bucket = self._bucket(key)
        return (at := bucket.rfind(_digest(key))) >= 0 and now < _RECORD.unpack_from(bucket, at)[1]

    def discard(self, key: str) -> None:
        """Its record keeps its place until it expires."""
        bucket = self._bucket(key)
        if (at := bucket.rfind(_digest(key))) >= 0:
            bucket[at : at + _DIGEST] = bytes(_DIGEST)

    def expire(self, now: float) -> None:
        for _ in range(min(_EXPIRED_AT_ONCE, len(self._order))):
            _, expires_at, caller = _RECORD.unpack_from(self._order[0])
            if now < expires_at:
                return
            del self._order.popleft()[: _RECORD.size]
            self._tally.add(caller, -1)

    def _bucket(self, key: str) -> bytearray:
        return self._buckets[hash(key) % _BUCKETS]  # salted, so that no caller can aim at one bucket


def _digest(key: str) -> bytes:
    return blake2b(key.encode(), digest_size=_DIGEST).digest()
