"""The setups of the `fairness` suite: what a request needs of the backends, and which tenants send it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from .servers import WAIT


class Tenant(NamedTuple):
    name: str
    load: float  # the share of the backends' time that it asks for
    seconds: float = WAIT  # of each call


class Crowd(NamedTuple):
    name: str
    kind: str  # of the gateway and the backends
    tenants: tuple[Tenant, ...]
    stages: tuple[int, ...] = ()  # how many calls the gateway makes at once, in turn; with none, no gateway
    backends: int = 1
    replicas: int = 1  # of each backend
    compared: bool = False  # with the alternatives and a bulkhead too, for which not every setup has time

    @property
    def calls(self) -> int:
        return sum(self.stages) or 1

    def rate(self, tenant: Tenant, capacity: float) -> float:
        """Its requests a second, if one replica can serve `capacity` calls of 40 ms."""
        return tenant.load * capacity * self.backends * self.replicas / self.calls * WAIT / tenant.seconds


QUIET = "quiet"
_QUIET_WANTS, _NOISY_WANTS = 0.8, 4  # times an equal share


def _requests(
    kind: str,
    stages: tuple[int, ...],
    load: int,
    backends: int = 1,
    replicas: int = 1,
    compared: bool = False,
) -> Crowd:
    if len(stages) == 1:
        shape = f"{stages[0]} at once"
    else:
        shape = f"{len(stages)} in a row" if max(stages) == 1 else f"stages of {'+'.join(map(str, stages))}"
    shape += f", {backends} backends" * (backends > 1) + f", {replicas} replicas" * (replicas > 1)
    return Crowd(
        f"{kind}, {shape}, {load}x", kind, (Tenant("all", load),), stages, backends, replicas, compared
    )


def _tenants(
    kind: str, noisy: int, millis: tuple[int, ...], gateway: bool = False, compared: bool = False
) -> Crowd:
    """A quiet tenant beside noisy ones, whose calls take each of `millis` in turn."""
    share, costs = 1 / (noisy + 1), itertools.cycle(millis)
    tenants = (
        Tenant(QUIET, _QUIET_WANTS * share),
        *(Tenant(f"noisy-{number}", _NOISY_WANTS * share, next(costs) / 1000) for number in range(noisy)),
    )
    name = f"{kind}, {noisy} noisy at {'/'.join(map(str, millis))} ms" + ", behind a gateway" * gateway
    return Crowd(name, kind, tenants, (1,) * gateway, compared=compared)


REQUESTS = (
    _requests("aio", (1,) * 8, 2, compared=True),
    _requests("sync", (1, 6, 1), 4, compared=True),
    _requests("aio", (16,), 4, compared=True),
    _requests("sync", (1,) * 16, 4),
    _requests("sync", (2,), 2),
    _requests("aio", (1, 1), 4),
    _requests("sync", (8,), 2, backends=2),
    _requests("aio", (2, 4, 2), 4, backends=2),
    _requests("sync", (1,) * 8, 4, replicas=3),
    _requests("aio", (1, 4, 1), 2, replicas=3),
)
TENANTS = (
    _tenants("sync", 1, (40,), compared=True),
    _tenants("aio", 1, (200,)),
    _tenants("sync", 3, (20, 40, 160)),
    _tenants("aio", 8, (160, 40, 20), compared=True),
    _tenants("aio", 1, (40,), gateway=True, compared=True),
    _tenants("sync", 8, (160, 40, 20), gateway=True),
)
ALONE = tuple(
    Crowd(f"{kind}, one tenant alone at 2x", kind, (Tenant("noisy", 2),)) for kind in ("sync", "aio")
)
