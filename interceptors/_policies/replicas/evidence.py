"""Weighs how a replica answers one method against how its peers do.

An outcome is bad if it is a failure or much slower than is usual for the method. The evidence is a
cumulative sum test: that this replica is bad half of the time that its peers are good, against its being
just like them. So what all replicas do alike, however bad, is evidence against none of them.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque

from .first_messages import FirstMessages
from .replica import Replica

CONVINCING = 9.0  # three bad outcomes in a row, where the peers have next to none
_GOOD = math.log(2)  # what a good outcome takes off: it is twice as likely from a replica like its peers
_MOST = 3 * CONVINCING  # a cap, so that an old fault is soon worked off
_RAREST = 0.02  # peers count as bad at least this often, which caps what one outcome can prove
_PRIOR = 0.5  # outcomes that peers are assumed to have had, half of them bad, so no record proves nothing
_MEMORY = 256  # outcomes from which counts are scaled down to half of this, so that peers' past fades

# Slow is this many times the lower quartile, which stays a healthy replica's while up to 3 in 4 are slow.
_SLOW_TIMES = 3.0
_SLOW_MARGIN = 0.005  # seconds more: the interpreter's switch interval, by which any answer may be late
_SAMPLES = 48  # latencies kept: enough for a quartile, and few enough to follow a change
_FIRST_SAMPLES, _REFRESH = 6, 24  # answers between sorts of them: few at first, then enough to be cheap


class _Record:
    __slots__ = ("bad", "failing", "outcomes", "suspicion")

    def __init__(self) -> None:
        self.outcomes = self.bad = self.suspicion = 0.0
        self.failing = False  # its latest outcome


class Evidence:
    """One method's, under the lock of `Members`."""

    def __init__(self) -> None:
        self.slow = math.inf  # seconds from which an answer is slow
        self.enough = 0.0  # seconds in which a replica like its peers would have answered
        self._latencies: deque[float] = deque(maxlen=_SAMPLES)
        self.fresh: list[float] = []  # latencies that have yet to join those
        self.batch = _FIRST_SAMPLES
        self.first_messages = FirstMessages()
        self._records: defaultdict[Replica, _Record] = defaultdict(_Record)
        self._outcomes = self._bad = 0.0

    def refresh(self) -> None:
        """To be called once `fresh` holds a `batch`. Adding to it is all that most calls pay."""
        self._latencies += self.fresh
        self.fresh.clear()
        ordered = sorted(self._latencies)
        self.slow = _SLOW_TIMES * ordered[len(ordered) // 4] + _SLOW_MARGIN
        self.enough = min(self.slow, ordered[-1])
        self.batch = min(len(ordered), _REFRESH)

    def good(self, replica: Replica) -> None:
        record = self._records[replica]
        record.outcomes += 1
        self._outcomes += 1
        record.failing = False
        if record.suspicion or replica.suspicion:
            record.suspicion = max(0.0, record.suspicion - _GOOD)
            replica.suspicion = max(0.0, replica.suspicion - _GOOD)

    def bad(self, replica: Replica, *, failed: bool) -> None:
        if self._outcomes >= _MEMORY:
            self._fade()
        record = self._records[replica]
        record.outcomes += 1
        self._outcomes += 1
        record.failing = failed
        record.bad += 1
        self._bad += 1
        peers = max(
            _RAREST, (self._bad - record.bad + _PRIOR / 2) / (self._outcomes - record.outcomes + _PRIOR)
        )
        weight = max(0.0, math.log((1 + peers) / (2 * peers)))
        record.suspicion = min(_MOST, record.suspicion + weight)
        replica.suspicion = min(_MOST, replica.suspicion + weight)

    def _fade(self) -> None:
        kept = _MEMORY / 2 / self._outcomes
        self._outcomes, self._bad = self._outcomes * kept, self._bad * kept
        for each in self._records.values():
            each.outcomes, each.bad = each.outcomes * kept, each.bad * kept

    def suspicion(self, replica: Replica) -> float:
        """On this method or on all together, so that neither a rare method nor many methods hide a fault."""
        record = self._records.get(replica)
        return max(replica.suspicion, 0.0 if record is None else record.suspicion)

    def failing(self, replica: Replica) -> bool:
        return (record := self._records.get(replica)) is not None and record.failing

    def forget(self, replica: Replica) -> None:
        """It is no longer a peer that others are measured against."""
        self.first_messages.forget(replica)
        if (record := self._records.pop(replica, None)) is not None:
            self._outcomes = max(0.0, self._outcomes - record.outcomes)
            self._bad = max(0.0, self._bad - record.bad)
