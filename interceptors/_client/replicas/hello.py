"""The call by which a channel asks whether a connection is alive, and which process is behind it.

It is a health check, as proxies and authentication usually let those through. A guarded server answers it
at once with its id. Any other server's answer, even UNIMPLEMENTED, shows that the connection is alive.
"""

from __future__ import annotations

from dataclasses import dataclass

from ... import _wire
from ..._config.table import HEALTH_CHECK

PATIENCE = 2.0
METHOD, METADATA = HEALTH_CHECK, (_wire.HELLO,)
REQUEST = b"\n\x0bgrpc-guards"  # names a service that no health servicer knows, so none has work to do
_TO_BE_SURE = 6  # more hellos once the id has changed, which a connection that is renewed does once


@dataclass
class Replies:
    """To hellos in a row on one connection, for as long as more are `wanted`."""

    wanted: int
    answered: bool = False
    process: str | None = None  # None if it has not said, or if a proxy gives each hello to another
    draining: bool = False
    busy: bool = False  # the last got no answer in time, or was turned away for overload
    denied: bool = False
    _changed: bool = False

    def add(self, code: str, trailers: _wire.Pairs | None) -> None:
        found = _wire.first_values(trailers or ())
        process, before = _wire.parse_id(found.get(_wire.SERVER_ID)), self.process
        self.busy = code in ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
        self.denied = code in ("UNAUTHENTICATED", "PERMISSION_DENIED")
        if self.busy or code in ("UNAVAILABLE", "CANCELLED"):
            self.wanted, self.answered = 0, self.answered and self.busy
            return
        self.answered, self.draining, self.wanted = True, _wire.DRAINING in found, self.wanted - 1
        if process is None or (self._changed and process != before):
            process, self.wanted = None, 0
        elif before not in (None, process):
            self._changed, self.wanted = True, _TO_BE_SURE
        self.process = process
