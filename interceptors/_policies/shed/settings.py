"""The settings of `Shed`."""

from __future__ import annotations

from dataclasses import dataclass

from ... import _checks as checks
from ..compartment.limiter import NO_LIMIT


@dataclass(frozen=True)
class Shed:
    """Refuses what a service cannot serve, lowest priority first, with no number to tune.

    `max_cpu` and `max_memory` are optional ceilings, as shares of what the container may use.
    """

    max_cpu: float | None = None
    max_memory: float | None = None
    min_limit: int = 1
    max_limit: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_cpu", "max_memory"):
            if (share := getattr(self, name)) is not None:
                checks.freeze(self, **{name: checks.number(f"Shed.{name}", share, 0, 1, above=True)})
        if self.max_limit is not None:
            checks.whole("Shed.max_limit", self.max_limit, 1, NO_LIMIT)
        checks.whole("Shed.min_limit", self.min_limit, 1, self.max_limit or NO_LIMIT)
