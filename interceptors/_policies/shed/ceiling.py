"""Refuses a growing share of calls while a resource, such as memory, is over its ceiling."""

from __future__ import annotations

from ..._wire import PRIORITIES
from .. import Random


class Ceiling:
    """Turns readings of a resource into a share of calls to refuse: low first, and critical never."""

    def __init__(self, ceiling: float, random: Random) -> None:
        self.ceiling = ceiling
        self._random = random
        self.reading = 0.0
        self._pressure = 0.0  # each whole unit refuses all of one more priority

    def observe(self, reading: float) -> None:
        self.reading = reading
        step = 0.25 if reading > self.ceiling else -0.125
        self._pressure = min(max(self._pressure + step, 0.0), len(PRIORITIES) - 1)

    def refuses(self, priority: int) -> bool:
        return self._random() < self._pressure - (len(PRIORITIES) - 1 - priority)
