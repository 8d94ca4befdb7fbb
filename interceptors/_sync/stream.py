"""An inbound stream on a sync server."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import grpc

from .. import _threads, _wire
from .._plans.stalls import EXPIRIES
from .._private import grpcio
from .._server.call import ServerCall
from .._server.deadlines import no_first_message
from .._server.drain import HEALTH_WATCH
from .._server.stream import Stream

# The stock health service holds a lock while it sends to its watchers, and takes it on gRPC's serving thread
# when one leaves. A watcher that leaves on NOT_SERVING would so freeze the server, unless another thread
# does the sending. There is one, which keeps the order.
_WATCHES = _threads.Workers("guard-watches", most=1, daemon=True)


class _Pushed:
    """The open call of a handler that sends from elsewhere, and holds no thread."""

    started: float | None = None

    def __init__(self, method: str, stream: Stream) -> None:
        self.method = method
        self.stream: Stream | None = stream

    def caller_left(self) -> bool:
        return False


class SyncStream(Stream):
    def __init__(self, call: ServerCall, context: Any) -> None:
        super().__init__(call.plan, call.report)
        self._context = context
        self._intake = call.intake
        self._is_watch = call.method == HEALTH_WATCH
        if call.plan.idle_timeout is not None:
            self.start_timer(call.plan.idle_timeout, monotonic, _threads.later)
        if call.first_by is not None:
            self.expect_first_message(call.first_by, no_first_message(call.plan), _threads.later)

    def is_open(self) -> bool:
        context = self._context
        return context is not None and context.is_active()

    def close(self) -> None:
        super().close()
        self._context = None  # it refers back to the call through its contextvars

    def expire(self, awaited: str) -> None:
        EXPIRIES.run(partial(super().expire, awaited))

    def first_message_overdue(self, why: str) -> None:
        if not self.has_begun:
            EXPIRIES.run(partial(super().first_message_overdue, why))

    def _send_status(self, code: grpc.StatusCode, details: str, trailers: _wire.Pairs) -> None:
        if (context := self._context) is not None:
            self._in_turn(partial(grpcio.end_call, context, code, details, trailers))

    def outlive(self, call: ServerCall) -> None:
        """Stays among the server's open calls until the RPC ends, and not only until its handler returns."""
        calls, pushed = self._intake.calls, _Pushed(call.method, self)

        def end() -> None:
            calls.discard(pushed)
            self.close()

        calls.add(pushed)
        if not self._context.add_callback(end):
            end()

    def push(self, send: Callable[[Any], None], response: Any) -> None:
        """Sends a response of a handler that is marked `experimental_non_blocking`."""
        self.writing = self.has_begun = True
        try:
            self._in_turn(partial(send, response))
        finally:
            self.moved = monotonic()
            self.writing = False

    def _in_turn(self, send: Callable[[], None]) -> None:
        if self._is_watch and self._intake.draining:
            _WATCHES.run(send)
        else:
            send()
