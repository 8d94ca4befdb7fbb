"""In a large fleet, each call would find its connection gone from the CPU's caches. So replicas take turns.

A replica that gets no call during its drain's notice cannot give that notice, and the first call of its next
turn may meet it just as it stops. So turns are brief, and each replica's soon comes again. Where calls are
too sparse for that, turns are long instead, so that few calls are the first of one.
"""

from __future__ import annotations

import math

from .. import Random

_ALL_TURNS = 0.2  # seconds for which the brief turns of all replicas last together
_SPARSE = 2.0  # seconds, well within a usual notice. Calls are sparse if one for each replica takes longer
_RUN = 16  # calls in a long turn, and over which their pace is measured
_FIRST_TURNS = 1_000_000  # each client starts at a random one of these, so that they do not move together


class Turns:
    """Under the lock of `Members`."""

    def __init__(self, random: Random) -> None:
        self._turn = int(random() * _FIRST_TURNS)
        self._calls = 0
        self._run_began = self._ends = -math.inf

    def take(self, now: float, count: int) -> int:
        """Which of `count` replicas has the turn for this call."""
        self._calls += 1
        if self._calls == _RUN:
            sparse = (now - self._run_began) / _RUN * count > _SPARSE
            self._calls, self._run_began = 0, now
            self._turn, self._ends = self._turn + 1, math.inf if sparse else now + _ALL_TURNS / count
        elif now >= self._ends:
            self._turn, self._ends = self._turn + 1, now + _ALL_TURNS / count
        return self._turn % count
