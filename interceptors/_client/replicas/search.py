"""How often to dial an address in search of more processes.

A new connection reaches a random one. If `known` are connected and there is one more, a dial finds it one
time in `known + 1`. So every allowance is a multiple of `known`.

Long after the last change, rounds of dials are rare, unless traffic pays for them. A process that is added
matters when calls are many or are failing, and a few dials then cost little beside them. Many calls to an
address that has only one process are no reason to look for a second.
"""

from __future__ import annotations

import math

from ..._policies import Random

_SURE = 7  # dials for each, after which one more process is missed one time in a thousand
_FIRST_GAP, _RAREST = 0.25, 70.0  # seconds between rounds of dials
_JITTER = 0.1  # either way, so that clients do not dial together
_STARTING = 30.0  # seconds after a change in which more processes may be starting
# A gap is this share of the time since the change: then, and for as long as a process that went is missing.
_STARTING_GAP, _MISSING_GAP = 0.5, 0.25
_PER_ROUND = 2  # dials for each, until the rounds are at their rarest
_CALLS_PER_DIAL, _BUSY_GAP = 100, 5.0  # a failed call pays for a dial by itself


class Search:
    def __init__(self, random: Random) -> None:
        self._random = random
        self.dials = 1  # that may be made now
        self._found: frozenset[str] = frozenset()
        self._most = 0  # that were ever found together
        self._changed_at: float | None = None
        self._round_at = math.inf
        self._last_round = math.inf, 0, 0  # its time, and the calls and failures until then

    def update(self, found: frozenset[str], now: float, calls: int, failures: int) -> None:
        """Takes the processes that are connected and are not draining, and the address's counts."""
        known = max(1, len(found))
        at, calls_before, failures_before = self._last_round
        paid = failures - failures_before + (calls - calls_before) // _CALLS_PER_DIAL * (known > 1)
        if found != self._found or self._changed_at is None:
            is_back = len(self._found) < len(found) == self._most
            self.dials = 0 if is_back else math.ceil(_SURE * (known + 0.5))
            self._found, self._most = found, max(self._most, len(found))
            self._changed_at, self._round_at = now, now + _FIRST_GAP
        elif now >= self._round_at:
            quiet = now - self._changed_at
            share = _STARTING_GAP if quiet < _STARTING else math.inf
            gap = quiet * (_MISSING_GAP if len(found) < self._most else share)
            self.dials = max(self.dials, known * (_PER_ROUND if gap < _RAREST else 1))
            gap = min(_RAREST, max(_FIRST_GAP, gap))
            self._round_at = now + gap * (1 + _JITTER * (2 * self._random() - 1))
        elif found and paid >= known and now >= at + _BUSY_GAP:
            self.dials = max(self.dials, min(paid, known * _PER_ROUND))
        else:
            return
        self._last_round = now, calls, failures
