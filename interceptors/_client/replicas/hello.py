"""The call by which a channel asks whether a connection is alive, and which process is behind it.

It is a health check, as proxies and authentication usually let those through. A guarded server answers it
at once with its id. Any other server's answer, even UNIMPLEMENTED, shows that the connection is alive.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ... import _wire
from ..._config.table import HEALTH_CHECK

PATIENCE = 2.0
METHOD, METADATA = HEALTH_CHECK, (_wire.HELLO,)
REQUEST = b"\n\x0bgrpc-guards"  # names a service that no health servicer knows, so none has work to do


@dataclass
class Replies:
    """To up to `wanted` hellos in a row, on one connection."""

    wanted: int
    processes: set[str | None] = field(default_factory=set)  # None for an answer with no id
    draining: bool = False
    busy: bool = False  # one got no answer in time, or was turned away
    failed: bool = False

    def add(self, code: str, trailers: _wire.Pairs | None) -> None:
        found = _wire.first_values(trailers or ())
        process = _wire.parse_id(found.get(_wire.SERVER_ID))
        if process is None and code in ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"):
            self.busy = True
        elif process is None and code in ("UNAVAILABLE", "CANCELLED"):
            self.failed = True
        else:
            self.processes.add(process)
        self.draining |= _wire.DRAINING in found
        self.wanted = self.wanted - 1 if process is not None and len(self.processes) == 1 else 0
