"""The order of a queue whose calls have tenants or ranks: by tenant, then by priority, then by request.

A request that has had an answer goes before those that have not, oldest first, since work on it is wasted
unless it finishes. New requests keep the queue's own order. But once that stands, requests that send several
calls at once go by their random draw, so that every backend and replica picks the same ones.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .tenants import Tenant

_T = TypeVar("_T")
_RECENT_DRAWS = 16  # of admitted requests, whose other calls may still be on their way
_SLACK = 32  # removed entries that a heap may keep, besides as many as it has live ones


class _Heap(Generic[_T]):
    """A heap from which any item can be removed."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, _T]] = []
        self._entries: dict[_T, tuple[float, int, _T]] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: _T, key: float, *, newest_first: bool = False) -> None:
        number = next(self._numbers)
        self._entries[item] = entry = key, -number if newest_first else number, item
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + _SLACK:
            self._heap = sorted(self._entries.values())

    def discard(self, item: _T) -> None:
        self._entries.pop(item, None)

    def first(self) -> tuple[float, _T]:
        while self._entries.get((entry := self._heap[0])[2]) is not entry:
            heapq.heappop(self._heap)
        return entry[0], entry[2]


class _Line:
    """One tenant's calls of one priority."""

    def __init__(self) -> None:
        self.begun: _Heap[Any] = _Heap()
        self.new: OrderedDict[Any, None] = OrderedDict()
        self.drawn: _Heap[Any] = _Heap()  # those of `new` that have a draw

    def next(self, *, stands: bool) -> Any:
        if self.begun:
            return self.begun.first()[1]
        ticket = next(iter(self.new))
        if stands and not ticket.modest:
            ticket = next(reversed(self.new))
        return self.drawn.first()[1] if stands and ticket.draw is not None else ticket


class Order:
    """Takes a queue's tickets."""

    def __init__(self) -> None:
        self._lines: dict[Tenant | None, dict[int, _Line]] = {}
        self._tenants: _Heap[Tenant | None] = _Heap()
        self._admitted: deque[int] = deque(maxlen=_RECENT_DRAWS)
        self.ranked = 0  # calls that have begun, or have a draw

    def add(self, ticket: Any, *, stands: bool) -> None:
        if (lines := self._lines.get(tenant := ticket.tenant)) is None:
            lines = self._lines[tenant] = {}
            self._tenants.put(tenant, _used(tenant), newest_first=stands)
        line = lines.get(ticket.priority) or lines.setdefault(ticket.priority, _Line())
        if ticket.began is None and ticket.draw in self._admitted:
            ticket.began = ticket.arrived
        self.ranked += ticket.began is not None or ticket.draw is not None
        if ticket.began is not None:
            return line.begun.put(ticket, ticket.began)
        line.new[ticket] = None
        if ticket.draw is not None:
            line.drawn.put(ticket, ticket.draw)

    def remove(self, ticket: Any) -> None:
        lines = self._lines[ticket.tenant]
        line = lines[ticket.priority]
        self.ranked -= ticket.began is not None or ticket.draw is not None
        line.begun.discard(ticket)
        line.drawn.discard(ticket)
        line.new.pop(ticket, None)
        if not line.begun and not line.new:
            del lines[ticket.priority]
        if not lines:
            del self._lines[ticket.tenant]
            self._tenants.discard(ticket.tenant)

    def admitting(self, ticket: Any) -> None:
        """A new request's call is about to be served, so its others have begun too."""
        if ticket.began is None and ticket.draw is not None:
            self._admitted.append(ticket.draw)
            line = self._lines[ticket.tenant][ticket.priority]
            while line.drawn and (other := line.drawn.first()[1]).draw == ticket.draw:
                line.drawn.discard(other)
                del line.new[other]
                other.began = other.arrived
                line.begun.put(other, other.began)

    def next(self, stands: Callable[[int], bool]) -> Any:
        while (found := self._tenants.first())[0] != _used(found[1]):  # it has been charged since
            self._tenants.put(found[1], _used(found[1]))
        priority = min(lines := self._lines[found[1]])
        return lines[priority].next(stands=stands(priority))


def _used(tenant: Tenant | None) -> float:
    return 0.0 if tenant is None else tenant.used
