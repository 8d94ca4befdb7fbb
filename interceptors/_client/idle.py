"""The idle timeout of one attempt of an outgoing stream.

An adapter puts it between the driver and grpcio's call. When it expires it cancels that call, and reports it
as failed with DEADLINE_EXCEEDED, so that retries and breakers see an ordinary failure.
"""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic
from typing import Any

from .. import _wire
from .._plans import stalls
from .._policies.idle import CLIENT, SERVER, IdleTimer
from .._refusals import Metadatum
from .call import ClientCall

_END = object()


class Watch(IdleTimer):
    rpc: Any = None
    failure: Any = None  # a call object that has ended with the idle status
    responds_once = False  # gRPC itself reads a single response, so no slow reader can hold the stream up
    reading = False  # the caller waits for a message
    listening = False  # the caller waits for the headers
    producing = False  # gRPC waits for the caller's next request

    def __init__(self, call: ClientCall) -> None:
        self._plan = call.plan
        self._report = call.report

    def _cut(self, details: str, trailers: tuple[Metadatum, ...]) -> None:
        """Sets `failure` and cancels the rpc."""
        raise NotImplementedError

    def awaited(self) -> str | None:
        if self.rpc.done():
            self.stop_timer()
            return None
        if self.responds_once:
            return CLIENT if self.producing else SERVER
        return SERVER if self.reading or self.listening else None

    def expire(self, awaited: str) -> None:
        if self.rpc.done():
            return
        details = stalls.record(self._plan, self._report, awaited)
        if self.producing and awaited == SERVER:
            details += "; the client had no request to send either"
        if self._plan.enforce:
            self._cut(details, (Metadatum(_wire.IDLE, awaited),))

    def requests(self, requests: Iterator[Any]) -> Iterator[Any]:
        """grpcio asks for the next request once it has sent the last. It too uses only `next`."""
        self.producing = True
        try:
            while (request := next(requests, _END)) is not _END:
                self.moved, self.producing = monotonic(), False
                yield request
                self.moved, self.producing = monotonic(), True
        finally:
            self.moved, self.producing = monotonic(), False
