"""Counts the slot-seconds that each tenant has had, so that the one with the fewest can be served first."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from typing import Any

MAX_TENANTS = 20_000  # the idle one that called longest ago is forgotten, and returns as a new one

# A tenant that wants 80% of its share, at random, is this many calls ahead under once in a hundred times.
_CREDIT_CALLS = 16
LONGEST_CHARGE = 10.0  # seconds at once, so that time in which nobody waited does not shut a tenant out
_COST_WEIGHT = 0.1  # of each call in a mean cost
_REFUSAL_WEIGHT = 0.03  # of each call in a share of refusals, so that a few do not make a tenant noisy
_IN_USE_FOR = 60.0  # seconds after a named call, during which calls with no name count as one tenant
_HALF_LIFE = 60.0  # of the use that status shows
_SHOWN, _SEARCHED = 5, 500  # among those that called last, since the search holds the lock


class Tenant:
    __slots__ = ("at", "cost", "inside", "label", "recent", "refusal_share", "refused", "used", "waiting")

    def __init__(self, label: str, cost: float) -> None:
        self.label = label
        self.cost = cost  # the usual slot-seconds of one call
        self.used = -math.inf  # comparable with other tenants', and no total
        self.inside = self.waiting = self.refused = 0
        self.recent = self.at = self.refusal_share = 0.0

    @property
    def load(self) -> float:
        """What it will have used once its waiting calls are served."""
        return self.used + self.waiting * self.cost

    def recently(self, now: float) -> float:
        return self.recent * math.exp2((self.at - now) / _HALF_LIFE) if self.recent else 0.0


class Tenants:
    """Nothing is reserved, so a tenant that is alone gets everything. Idling saves up only a few calls."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, Tenant] = OrderedDict()
        self._all = Tenant("", 0.0)
        self._cost = self._refusal_share = 0.0
        self._level = 0.0  # the use of the tenants that are being served
        self.named_until = -math.inf

    def arrived(self, digest: str | None, name: str | None, now: float) -> Tenant:
        """`name` is for status. Each call needs its `left`."""
        if digest is not None:
            self.named_until = now + _IN_USE_FOR
        known, key = self._known, digest or ""
        if (tenant := known.get(key)) is None:
            tenant = known[key] = Tenant(key, self._cost)
        known.move_to_end(key)
        tenant.label = name or key
        if not tenant.waiting:
            # Rounded to a power of two, so that new tenants are level with one another.
            credit = math.ldexp(_CREDIT_CALLS, math.frexp(tenant.cost)[1]) if tenant.cost else 0.0
            tenant.used = max(tenant.used, self._level - credit)
        tenant.inside += 1
        for _ in range(min(2, len(known) - MAX_TENANTS)):
            self._forget_one()
        return tenant

    def _forget_one(self) -> None:
        key, tenant = next(iter(self._known.items()))
        if tenant.inside:  # the table then grows, but only by as many as have a call inside
            self._known.move_to_end(key)
        else:
            del self._known[key]

    def admitted(self, tenant: Tenant) -> float:
        """Charges a guess at once, or a tenant would get every slot before its first call had ended."""
        self._level = max(self._level, tenant.used)
        tenant.used += (guess := tenant.cost or self._cost)
        return guess

    def charge_more(self, tenant: Tenant, charged: float, seconds: float) -> float:
        """For a stream that has had `seconds` so far. Returns what has now been charged for it."""
        tenant.used += max(0.0, seconds - charged)
        return max(seconds, charged)

    def correct(self, tenant: Tenant, guess: float, seconds: float, now: float) -> None:
        seconds = min(seconds, max(guess, LONGEST_CHARGE))
        tenant.used += seconds - guess
        cost = min(seconds, LONGEST_CHARGE)
        tenant.cost += (_COST_WEIGHT if tenant.recent else 1) * (cost - tenant.cost)
        self._cost += (_COST_WEIGHT if self._cost else 1) * (cost - self._cost)
        for each in tenant, self._all:
            each.recent, each.at = each.recently(now) + seconds, now

    def is_modest(self, tenant: Tenant) -> bool:
        """Whether it gets nearly all that it asks for, where others do not."""
        return tenant.refusal_share < self._refusal_share / 2

    def left(self, tenant: Tenant, *, refused: bool) -> None:
        tenant.inside -= 1
        tenant.refused += refused
        tenant.refusal_share += _REFUSAL_WEIGHT * (refused - tenant.refusal_share)
        self._refusal_share += _REFUSAL_WEIGHT * (refused - self._refusal_share)

    def heaviest(self, now: float) -> list[dict[str, Any]]:
        latest = itertools.islice(reversed(self._known.values()), _SEARCHED)
        uses, total = [(tenant.recently(now), tenant) for tenant in latest], self._all.recently(now)
        return [
            {
                "tenant": each.label or None,
                "share": use / total,
                "waiting": each.waiting,
                "refused": each.refused,
            }
            for use, each in heapq.nlargest(_SHOWN, uses, key=lambda pair: pair[0])
            if use
        ]
