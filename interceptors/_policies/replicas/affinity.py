"""Gives a key the first replica in its ranking that is in service and is not overloaded.

A replica is overloaded when it has over 1.25 times the mean in flight, as in consistent hashing with bounded
loads. But small numbers pass that by chance all the time, and each overflow is a cache miss. So the bound
holds strictly only for a key that is itself busy. Other keys stay until the excess is too large for chance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .members import Members
from .ranking import BUCKETS, Ranking
from .replica import CONNECTING, Replica

_BOUND = 1.25
_BUSY = 4  # calls of one key in flight, from which the next is held to the bound. A small fan-out is not
_DEVIATIONS, _SPARE = 3, 2  # chance is this many standard deviations of a Poisson count, plus this many calls
_ADDED_UP = 16  # replicas whose load is added up for each call, on average at most
_FAILING = 2  # failures of one key in a row, from which it has no affinity until it gets an answer
_MOST_FAILING = 1024  # such keys that are remembered


class Affinity:
    """The caller holds the lock of `Members`."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._ranking = Ranking([])
        self._means = [(0.0, 0)] * 2  # for unary calls and for streams, each with the uses that it has left
        self.connected_by = math.inf  # when keys stop waiting for the channel's first connections

    def first(self, key: int) -> Replica | None:
        """Whether or not it is in service."""
        if self._ranking.replicas is not self._members.replicas:
            self._ranking = Ranking(self._members.replicas)
        return self._ranking.first(key) if self._members.replicas else None

    def is_connecting(self, key: int, now: float) -> bool:
        self._members.ask(self._members.unavailable, now)
        return (first := self.first(key)) is not None and first.link == CONNECTING

    def choose(self, key: int, tried: Sequence[Replica], stream: bool) -> Replica | None:
        """None if the call is to be balanced as if it had no key."""
        members, ranking = self._members, self._ranking
        # A key that fails everywhere would otherwise get each of its replicas shunned in turn.
        if not members.serving or (members.failing_keys and members.failing_keys.get(key, 0) >= _FAILING):
            return None
        first = ranking.known[key % BUCKETS] if ranking.replicas is members.replicas else None
        if first is None and (first := self.first(key)) is None:
            return None
        usable = first.serving and first not in tried
        if usable and first.load.calls + first.load.streams * stream <= _SPARE:
            return first
        busy = members.keys_in_flight[stream].get(key, 0) >= _BUSY
        mean = self._mean_load(stream)
        full = _BOUND * mean if busy else max(_BOUND * mean, mean + _DEVIATIONS * math.sqrt(mean) + _SPARE)
        if usable and first.load.calls + first.load.streams * stream < full:
            return first
        for each in self._ranking.order(key):
            if each.serving and each not in tried and each.load.calls + each.load.streams * stream < full:
                return each
        return None

    def _mean_load(self, stream: bool) -> float:
        """With one more call. A large fleet's is added up only now and then, as few calls hardly move it."""
        mean, uses = self._means[stream]
        if not uses:
            serving = self._members.serving
            total = sum([each.load.calls + each.load.streams * stream for each in serving])
            mean, uses = (total + 1) / len(serving), math.ceil(len(serving) / _ADDED_UP)
        self._means[stream] = mean, uses - 1
        return mean

    def failed(self, key: int) -> None:
        failing = self._members.failing_keys
        failing[key] = failing.pop(key, 0) + 1
        if len(failing) > _MOST_FAILING:
            del failing[next(iter(failing))]
