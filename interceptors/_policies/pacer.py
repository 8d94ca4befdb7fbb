"""Gives a client's calls their turns under a rate limit.

A waiting call has booked a token of the future. If cancelled calls kept theirs, callers that give up and try
again would push the next turn ever further off, until no call was sent at all.
"""

from __future__ import annotations

import heapq
import threading

from . import Clock
from .rate_limit import Buckets


class Pacer:
    def __init__(self, buckets: Buckets, clock: Clock) -> None:
        self.buckets = buckets
        self._clock = clock
        self._lock = threading.Lock()
        self._vacant: list[float] = []  # a heap; used first, so never more than have waited at once

    def book(self, patience: float) -> tuple[float | None, float]:
        """Returns the time of the next turn, or None if it is past `patience`, and the wait for it."""
        with self._lock:
            now, vacant = self._clock(), self._vacant
            while vacant and vacant[0] < now:
                heapq.heappop(vacant)
            if vacant:
                wait = vacant[0] - now
                return (heapq.heappop(vacant) if wait <= patience else None), wait
            taken, wait = self.buckets.take(None, patience)
            return (now + wait if taken else None), wait

    def vacate(self, turn: float) -> None:
        """Passes on that very turn. A token put back in the bucket would share its time with a later call."""
        with self._lock:
            heapq.heappush(self._vacant, turn)
