"""What a client knows of its servers' clocks, so that it can state a deadline on each of them.

Two headers carry this, and a peer that does not know them can ignore them:

    request   x-server-deadline: DEADLINE CLOCK=TIME ...   the deadline on each clock known for this host
    response  x-server-clock: DEADLINE CLOCK=TIME          the server's clock when that request arrived

DEADLINE repeats the request's x-request-deadline. A header in which it differs was copied or cached, and is
ignored. TIME is microseconds since the Unix epoch. CLOCK is eight lower-case hex digits, which differ between
hosts and change when the clock is set, so replicas behind one name may have any clocks. A request may name
no clock, and only one that has the first header is answered with the second.

A server that gets x-server-deadline with grpc-timeout uses the time on its own clock in place of
x-request-deadline, and no absolute deadline if its clock is not named. An x-request-deadline that comes alone
is always obeyed. A client counts the whole way to the server as skew, so it errs on the late side.
"""

from __future__ import annotations

import functools
import os
from time import monotonic

from .. import _headers, _wire
from .._policies.skew import Skew

_MOST_HOSTS = 1024  # a host that is forgotten costs one request its absolute deadline
_MOST_CLOCKS = 8  # for one host. Each adds 26 bytes to a request
_STALE_AFTER = 60.0  # seconds, in which two ordinary clocks drift apart by a few milliseconds


class Clocks:
    """Those behind one host and port. Each shift is from our monotonic clock, which is never set."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Skew, float]] = {}  # replaced and never changed, so it needs no lock

    def _fresh(self) -> dict[str, tuple[Skew, float]]:
        since = monotonic() - _STALE_AFTER
        return {name: (skew, heard) for name, (skew, heard) in self._known.items() if heard > since}

    def translate(self, deadline: str, at: float) -> str:
        """The `x-server-deadline` that goes with this `x-request-deadline`."""
        times = (f"{name}={_wire.format_time(at + skew.shift)}" for name, (skew, _) in self._fresh().items())
        return " ".join([deadline, *times])

    def compare(self, deadline: str | None, sent: float, answer: str | None) -> None:
        """An answer that names another request's deadline came from a cache, and its time is old."""
        answered, times = _headers.parse_clocks((answer or "").partition(",")[0])
        if answered == deadline and len(times) == 1:
            (name, time), known, now = times.popitem(), self._fresh(), monotonic()
            skew = known.pop(name)[0] if name in known else Skew(monotonic)
            skew.observe(sent, time, now)
            self._known = dict([*known.items(), (name, (skew, now))][-_MOST_CLOCKS:])


@functools.lru_cache(_MOST_HOSTS)
def of(host: str, port: int) -> Clocks:
    return Clocks()


if hasattr(os, "register_at_fork"):  # another thread may hold a Skew's lock
    os.register_at_fork(after_in_child=of.cache_clear)
