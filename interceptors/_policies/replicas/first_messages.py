"""How long one method's streams wait for their first message, replica by replica.

That time may be the replica's doing, as with a model's first token, or pure chance, as with a watch's first
event. So a message is late only if it took far longer than the longest that a typical peer has lately taken.
"""

from __future__ import annotations

import math
import statistics
from collections import deque

from .replica import Replica

_SAMPLES = 24  # times that are kept for each replica: enough to hold a slow case that comes one time in ten
_LATE_TIMES = 3.0  # the peers' longest
_OVERDUE_TIMES = 1.5  # the lower median, from which a wait is unusual. It only sways the choice of a replica
_MARGIN = 0.005  # seconds more: the interpreter's switch interval, by which any message may be late
_PATIENCE = 5.0  # seconds after which a silent stream is taken for a quiet watch, and sways nothing


class FirstMessages:
    """Under the lock of `Members`."""

    def __init__(self) -> None:
        self.overdue = math.inf  # seconds
        self._latest: deque[float] = deque(maxlen=_SAMPLES)  # of all replicas
        self._times: dict[Replica, deque[float]] = {}
        self._silent_since: dict[Replica, float] = {}  # its oldest stream since one last spoke or ended

    def sent(self, replica: Replica, now: float) -> None:
        if now - self._silent_since.get(replica, -math.inf) > _PATIENCE:
            self._silent_since[replica] = now

    def heard(self, replica: Replica) -> None:
        self._silent_since.pop(replica, None)

    def keeps_waiting(self, replica: Replica, now: float) -> bool:
        """Such a replica would get many more streams before their first messages showed that it is slow."""
        waited = now - self._silent_since.get(replica, math.inf)
        return (0.0 if replica.suspicion else self.overdue) <= waited <= _PATIENCE

    def is_late(self, replica: Replica, took: float) -> bool:
        """Also records the time."""
        late = took > self.overdue and took > _LATE_TIMES * self._peers_longest(replica) + _MARGIN
        self._times.setdefault(replica, deque(maxlen=_SAMPLES)).append(took)
        self._latest.append(took)
        self.overdue = _OVERDUE_TIMES * sorted(self._latest)[(len(self._latest) - 1) // 2] + _MARGIN
        return late

    def _peers_longest(self, replica: Replica) -> float:
        longest = [max(times) for peer, times in self._times.items() if peer is not replica and peer.serving]
        return statistics.median_high(longest) if longest else math.inf

    def forget(self, replica: Replica) -> None:
        self._times.pop(replica, None)
        self.heard(replica)
