"""The limit on a method's working streams: the fewest that send about as many messages as any number would.

Streams last too long to learn from their durations, but their messages show at once what a change has
brought. So the limit rests at a base, and now and then tries a lower or a higher one for a round.
"""

from __future__ import annotations

import math

from .progress import Span

_STEP = 1.3  # a smaller change would be lost in the noise
_FEWEST = 2  # slots, so that one slow stream does not stop the method
_ROUND_MESSAGES, _LONGEST_ROUND = 100, 5.0  # enough for a rate; and seconds, for streams that last minutes
_FULL = 0.85  # of the slots, which must be in use for a round to say anything of the limit
_LONGEST_REST = 8  # rounds; the rest doubles, since each trial costs something

# How far messages followed a change in the number of streams: 0 if they stayed, and 1 if in proportion.
_COSTS, _PAYS = 0.15, 0.3
_PAYS_WHEN_LATE = 0.8  # once streams are near their deadline, more may run only if that hardly slows them


class StreamLimit:
    def __init__(self, slots: float, least: int) -> None:
        self._least = max(least, _FEWEST)
        self.slots = self._base = max(self._least, math.ceil(slots))
        self._at_base = self._round = Span()
        self._up = False
        self._rest, self._rested = 1, 0

    def record(self, span: Span, duration: float, lateness: float) -> None:
        """`span` counts only streams that run, and `duration` is a usual one's. `lateness` is from 0 to 1."""
        if not _FULL * self.slots <= span.streams <= self.slots / _FULL:
            return
        self._round = done = self._round.plus(span)
        if done.messages < _ROUND_MESSAGES or done.seconds < min(duration / 2, _LONGEST_ROUND):
            return
        self._round = Span()
        if self.slots == self._base:
            self._at_base, self._rested = done, self._rested + 1
            if lateness == 1 or self._rested >= self._rest:
                self._up = self._up and self._rested >= self._rest
                self._try()
        elif self._is_better(done, lateness):
            far = not self._up and not self._rested  # two cuts in a row have cost nothing
            self._base, self._at_base, self._rest, self._rested = self.slots, done, 1, 0
            self._try(_STEP**2 if far else _STEP)
        else:
            self._rest = min(2 * self._rest, _LONGEST_REST) if not self._up else self._rest
            self.slots, self._up, self._rested = self._base, not self._up, 0

    def _try(self, step: float = _STEP) -> None:
        self._up = self._up or self._base == self._least
        higher, lower = math.ceil(self._base * step), min(self._base - 1, round(self._base / step))
        self.slots = higher if self._up else max(self._least, lower)

    def _is_better(self, trial: Span, lateness: float) -> bool:
        followed = math.log(trial.rate / self._at_base.rate) / math.log(self.slots / self._base)
        bar = _PAYS if self._up else _COSTS
        return (followed > bar + lateness * (_PAYS_WHEN_LATE - bar)) == self._up
