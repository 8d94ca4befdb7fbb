"""The settings of `Shed`. `shedder` holds the rule."""

from __future__ import annotations

from dataclasses import dataclass

from .. import _checks as checks
from .written import DefaultInt

NO_LIMIT = 1_000_000
_MOST_THREADS = DefaultInt(1000)


@dataclass(frozen=True, init=False, eq=False)
class Shed:
    """Refuses what a service cannot serve, lowest priority first, with no number to tune.

    `max_cpu` and `max_memory` are optional ceilings, as shares of what the container may use. A `max_limit`
    that is left out bounds only the threads of a sync server.
    """

    max_cpu: float | None
    max_memory: float | None
    min_limit: int
    max_limit: int

    def __init__(
        self,
        max_cpu: float | None = None,
        max_memory: float | None = None,
        min_limit: int = 1,
        max_limit: int = _MOST_THREADS,
    ) -> None:
        if max_cpu is not None:
            max_cpu = checks.number("Shed.max_cpu", max_cpu, 0, 1, above=True)
        if max_memory is not None:
            max_memory = checks.number("Shed.max_memory", max_memory, 0, 1, above=True)
        checks.whole("Shed.max_limit", max_limit, 1, NO_LIMIT)
        checks.whole("Shed.min_limit", min_limit, 1, max_limit)
        checks.freeze(self, max_cpu=max_cpu, max_memory=max_memory, min_limit=min_limit, max_limit=max_limit)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shed) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash(self._settings())

    def _settings(self) -> tuple[object, ...]:
        return self.max_cpu, self.max_memory, self.min_limit, self.max_limit, type(self.max_limit)


def most_calls(policy: Shed, threads: int | None) -> int:
    """How many calls may ever run at once, on a server with a pool of `threads`, or on aio with None."""
    if not isinstance(policy.max_limit, DefaultInt):
        return policy.max_limit
    return NO_LIMIT if threads is None else max(int(policy.max_limit), threads)
