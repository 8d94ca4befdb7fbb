"""Rendezvous hashing: each key ranks the replicas in an order of its own, which is the same for all callers.

A replica's score for a key depends on those two alone, so one that comes or goes moves only its own keys.
Addresses are ranked first, and then the processes behind each. So callers still agree on the address when
they cannot tell its processes apart, and a worker that restarts moves no key to another host.

Callers must agree across releases too, so a change to any hash or number here moves everyone's keys.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from zlib import crc32

from ..._wire import Pairs
from .replica import Replica

# Keys are hashed into this many buckets, whose first choices are remembered. So memory does not follow the
# keys, nor a call's cost the replicas. Each of 100 replicas gets within about 8% of an even share of them.
BUCKETS = 2**14
_MOST_ORDERS = 64  # keys whose whole order is remembered. Only a hot key needs it often
_WORD = 2**32


def key_of(metadata: Pairs, name: str) -> int | None:
    """The hash of the first value with this name, as bytes. None if there is none, or it is empty."""
    for found, value in metadata:
        if found == name:
            try:
                return crc32(value.encode() if isinstance(value, str) else value) if value else None
            except (TypeError, ValueError):  # grpcio will refuse it, in its own words
                return None
    return None


def _odd_hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=4).digest(), "little") | 1


@lru_cache(maxsize=1024)
def _seed(name: str) -> int:
    return _odd_hash(name.encode(errors="replace"))


def _factor(key: int) -> int:
    """A score is the product of this and a name's seed, modulo `_WORD`."""
    return _odd_hash(b"%d" % (key % BUCKETS))


class Ranking:
    """Of one list of replicas, whether or not they are in service."""

    def __init__(self, replicas: list[Replica]) -> None:
        self.replicas = replicas
        behind: dict[str, list[Replica]] = {}
        for replica in replicas:
            behind.setdefault(replica.address, []).append(replica)
        addresses = sorted(behind)
        self._groups = [behind[address] for address in addresses]
        # The seeds lie side by side in one integer, so that one multiplication scores every address.
        self._lanes = struct.Struct("<" + "I4x" * len(addresses))
        self._seeds = int.from_bytes(self._lanes.pack(*map(_seed, addresses)), "little")
        self.known: list[Replica | None] = [None] * BUCKETS if replicas else []  # first choices, by bucket
        self._shared: dict[int, list[Replica]] = {}  # likewise, where the address has several connections
        self._orders: dict[int, list[list[Replica]]] = {}

    def first(self, key: int) -> Replica:
        """There must be a replica."""
        bucket = key % BUCKETS
        if (first := self.known[bucket]) is not None:
            return first
        if (group := self._shared.get(bucket)) is None:
            scores = self._scores(key)
            group = self._groups[scores.index(max(scores))]
            if len(group) == 1:
                self.known[bucket] = group[0]
                return group[0]
            self._shared[bucket] = group
        return _by_process(group, key)[0]  # not remembered, as a connection may lead to a new process

    def order(self, key: int) -> Iterator[Replica]:
        if (groups := self._orders.get(key)) is None:
            if len(self._orders) >= _MOST_ORDERS:
                self._orders.clear()
            places = sorted(range(len(self._groups)), key=self._scores(key).__getitem__, reverse=True)
            groups = self._orders[key] = [self._groups[place] for place in places]
        for group in groups:
            yield from group if len(group) == 1 else _by_process(group, key)

    def _scores(self, key: int) -> tuple[int, ...]:
        return self._lanes.unpack((self._seeds * _factor(key)).to_bytes(self._lanes.size, "little"))


def _by_process(group: list[Replica], key: int) -> list[Replica]:
    """A connection to an unnamed process is ranked by its slot, so its keys stay put for this caller."""
    factor = _factor(key)
    return sorted(group, key=lambda each: _seed(each.process or f"slot {each.slot}") * factor % _WORD)
