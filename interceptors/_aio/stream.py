"""An inbound stream on an aio server."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from time import monotonic
from typing import Any, Self

import grpc

from .. import _threads, _wire
from .._private import grpcio
from .._server.call import ServerCall
from .._server.deadlines import no_first_message
from .._server.stream import Stream
from .contexts import AsyncContext, PlainContext
from .waiting import later_on

_ABORTING: set[asyncio.Task[None]] = set()  # a loop holds its tasks weakly
_TICK = 0.05


class AioStream(Stream):
    """Made on any thread, but ended only on the loop, since grpcio frees the call when its task ends."""

    def __init__(
        self, call: ServerCall, context: AsyncContext | PlainContext, task: asyncio.Task[Any]
    ) -> None:
        super().__init__(call.plan, call.report)
        self._context: Any = context
        self._task: Any = task

    def watch(self) -> None:
        """Starts the idle timeout, on the loop."""
        if self._plan.idle_timeout is not None and not self.closed:
            self.start_timer(
                self._plan.idle_timeout, monotonic, partial(later_on, asyncio.get_running_loop())
            )

    def time_first_message(self, call: ServerCall, loop: asyncio.AbstractEventLoop) -> None:
        if call.first_by is not None:
            self.expect_first_message(call.first_by, no_first_message(call.plan), partial(later_on, loop))

    def close(self) -> None:
        super().close()
        self._context = self._task = None

    def is_open(self) -> bool:
        context, task = self._context, self._task
        return context is not None and task is not None and not (context.aborted or task.done())

    def _send_status(self, code: grpc.StatusCode, details: str, trailers: _wire.Pairs) -> None:
        _ABORTING.add(aborting := asyncio.create_task(self._abort(code, details, trailers)))
        aborting.add_done_callback(_ABORTING.discard)

    async def _abort(self, code: grpc.StatusCode, details: str, trailers: _wire.Pairs) -> None:
        context, task = self._context, self._task
        if context is None or task is None or not self.is_open():
            return
        native = context.native
        if isinstance(context, PlainContext) and (native := grpcio.async_context(native)) is None:
            context.aborted = True
            _threads.BACKGROUND.run(lambda: context.native.abort(code, details, trailers))
            return
        while context.has_headers and not grpcio.headers_sent(native):
            await asyncio.sleep(_TICK)
            if not self.is_open():
                return
        context.aborted = True
        task.cancel()  # grpcio does not, once a status has been sent
        with contextlib.suppress(Exception):  # `abort` raises even when it succeeds
            await native.abort(code, details, trailers)


class AsyncRequests:
    """The request iterator of an async handler."""

    def __init__(self, stream: Stream, requests: AsyncIterator[Any]) -> None:
        self._stream = stream
        self._requests = requests
        self._iterator: AsyncIterator[Any] | None = None  # grpcio's warns if it is made and never used

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        stream = self._stream
        if self._iterator is None:
            self._iterator = aiter(self._requests)
        stream.reading = True
        try:
            return await anext(self._iterator)
        finally:
            stream.moved = monotonic()
            stream.reading = False
