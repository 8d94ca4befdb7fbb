"""Tells the time for which a call was served from the time for which it waited behind its handler.

A handler may queue for a connection or a lock. That wait is the same for cheap and dear calls, so to charge
tenants for it would favour dear ones. If such a queue serves N calls at once, a call starts when it is among
the N oldest, and one that ends before then shows that N is larger.
"""

from __future__ import annotations

from collections import OrderedDict

# N is lowered by one after this many calls, in case the capacity has shrunk. It is seldom, since calls of
# like length rarely show N again, and while it is too low, those that run in step are charged unevenly.
_DOUBT_EVERY = 2048


class ServiceTimes:
    def __init__(self, least: int = 1) -> None:
        """`least` calls are known to be served side by side."""
        self.at_once = self._least = least
        self._served: dict[object, float] = {}  # since when
        self._behind: OrderedDict[object, float] = OrderedDict()
        self._ended = 0

    def began(self, call: object, now: float) -> None:
        self._behind[call] = now
        self._start_next(now)

    def ended(self, call: object, now: float, *, answered: bool) -> float:
        """Returns the seconds for which it was served."""
        share = 1.0
        if (since := self._served.pop(call, None)) is None:
            if not answered:  # it may never have been served, so it pays an even share
                share = len(self._served) / (len(self._served) + len(self._behind))
            since = self._behind.pop(call)
            self.at_once += answered
        self._ended += 1
        if not self._ended % _DOUBT_EVERY:
            self.at_once = max(self._least, self.at_once - 1)
        self._start_next(now)
        return share * (now - since)

    def _start_next(self, now: float) -> None:
        while self._behind and len(self._served) < self.at_once:
            self._served[self._behind.popitem(last=False)[0]] = now
