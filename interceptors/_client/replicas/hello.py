"""The calls by which a channel asks which process is behind a connection, or only whether it is alive.

A hello is a health check, as proxies and authentication usually let those through. A guarded server answers
it at once with its id. Only a channel with `connections` sends it.

A ping is for a method that no server has, and any answer will do. A health check would wait for a busy
server's threads, and take one of its `maximum_concurrent_rpcs`. An unknown method is refused without either.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ... import _wire
from ..._config.table import HEALTH_CHECK

PATIENCE = 2.0
_TO_BE_SURE = 6  # more hellos once the id has changed, which a connection that is renewed does once


class Question(NamedTuple):
    method: str
    request: bytes
    metadata: tuple[tuple[str, str], ...]


# It names a service that no health servicer knows, so none has work to do.
HELLO = Question(HEALTH_CHECK, b"\n\x0bgrpc-guards", (_wire.HELLO,))
PING = Question("/grpc_guards.Connection/Ping", b"", ())


@dataclass
class Replies:
    """To a question that is asked on one connection, for as long as more are `wanted`."""

    wanted: int
    question: Question = HELLO
    answered: bool = False
    process: str | None = None  # None if it has not said, or if a proxy gives each hello to another
    draining: bool = False
    busy: bool = False  # the last got no answer in time, or was turned away for overload
    timed_out: bool = False
    denied: bool = False
    _changed: bool = False

    def add(self, code: str, trailers: _wire.Pairs | None) -> None:
        found = _wire.first_values(trailers or ())
        process, before = _wire.parse_id(found.get(_wire.SERVER_ID)), self.process
        self.timed_out = code == "DEADLINE_EXCEEDED"
        self.busy = self.timed_out or code == "RESOURCE_EXHAUSTED"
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
