"""Refuses a growing share of calls while a resource, such as memory, is over its ceiling."""

from __future__ import annotations

from ..._wire import PRIORITIES
from .. import Random

_RISE, _FALL = 0.25, 0.125  # of a priority for each reading: one more a second, and back at half that pace


class Ceiling:
    """Turns readings of a resource into a share of calls to refuse: low first, and critical never."""

    def __init__(self, ceiling: float, random: Random) -> None:
        self.ceiling = ceiling
        self._random = random
        self.reading = 0.0
        self._pressure = 0.0  # each whole unit refuses all of one more priority

    def observe(self, reading: float) -> None:
        self.reading = reading
        step = _RISE if reading > self.ceiling else -_FALL
        self._pressure = min(max(self._pressure + step, 0.0), len(PRIORITIES) - 1)

    def refuses(self, priority: int) -> bool:
        return self._random() < self._pressure - (len(PRIORITIES) - 1 - priority)
