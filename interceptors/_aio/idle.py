"""An aio channel's stream that a timeout or a move may end."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Generator
from functools import partial
from time import monotonic
from typing import Any, Self

import grpc
from grpc import aio

from .._client.attempt import REQUEST_STREAM, Attempt
from .._client.call import ClientCall
from .._client.idle import Watch
from .._policies.idle import SERVER
from .._refusals import Metadatum
from .outcomes import Ended
from .waiting import later_on


def send_watched(
    call: ClientCall,
    attempt: Attempt,
    loop: asyncio.AbstractEventLoop,
    send: Callable[..., Any],
    request: Any,
    **options: Any,
) -> Any:
    """Like `send`, it returns a call, or an interceptor's coroutine."""
    watch = _Watch(call)
    if call.shape == REQUEST_STREAM:
        watch.fed = call.resumer and call.resumer.requests
        watch.producing = True
        watch.writes = request is None or not (watch.fed is None or watch.fed.has_iterator)
        if isinstance(request, AsyncIterable):
            request = watch.async_requests(request)
        elif request is not None:
            request = watch.requests(itertools.chain(request))  # unlike `iter`, it leaves errors to grpcio
    sent = send(request, **options)
    return (watch.follow_later if inspect.iscoroutine(sent) else watch.follow)(sent, attempt, loop)


class _Watch(Watch):
    writes = False  # the caller uses `write`, and not an iterator
    reader: asyncio.Task[Any] | None = None  # the task that read last
    writer: asyncio.Task[Any] | None = None  # the task that waits in `write`
    fed: Any = None  # under `Resume`, the requests that its writes go through, which know that task
    is_over = False  # nothing can cut it any more, so reads go straight to grpcio

    def follow(self, rpc: Any, attempt: Attempt, loop: asyncio.AbstractEventLoop) -> Any:
        self.rpc, self.responds_once = rpc, isinstance(rpc, aio.StreamUnaryCall)
        self.start(attempt, partial(later_on, loop))
        with contextlib.suppress(NotImplementedError):  # an interceptor beneath us has answered by itself
            rpc.add_done_callback(self.stop)
        return _Watched(self)

    async def follow_later(
        self, sent: Awaitable[Any], attempt: Attempt, loop: asyncio.AbstractEventLoop
    ) -> Any:
        return self.follow(await sent, attempt, loop)

    def awaited(self) -> str | None:
        """A write that waits counts too, unless another task reads, whose slowness may be the cause."""
        writer = (self.fed or self).writer
        stuck = writer is not None and self.reader in (None, writer)
        return super().awaited() or (SERVER if stuck else None)

    def _cut(self, code: grpc.StatusCode, details: str, mark: Metadatum) -> bool:
        self.failure = Ended(aio.AioRpcError(code, aio.Metadata(), aio.Metadata(mark), details, details))
        self.rpc.cancel()
        return True  # its callers have just seen that it was not done

    def raise_if_cut(self) -> None:
        """Replaces the CancelledError of a cut, unless the task itself is being cancelled."""
        if self.failure is not None and not ((task := asyncio.current_task()) and task.cancelling()):
            raise self.failure.error from None

    async def async_requests(self, requests: AsyncIterable[Any]) -> AsyncIterator[Any]:
        try:
            async for request in requests:
                self.moved, self.producing = monotonic(), False
                yield request
                self.moved, self.producing = monotonic(), True
        finally:
            self.moved, self.producing = monotonic(), False

    async def read(self, read: Callable[[], Awaitable[Any]]) -> Any:
        self.moved, self.reading = monotonic(), True
        if self.writes:
            self.reader = asyncio.current_task()
        try:
            message = await read()
        except (Exception, asyncio.CancelledError):
            self.raise_if_cut()
            raise
        finally:
            self.reading = False
        self.is_over = self.only_until_first and self.failure is None
        return message

    async def wait(self, operation: Awaitable[Any]) -> Any:
        try:
            return await operation
        except (Exception, asyncio.CancelledError):
            self.raise_if_cut()
            raise


class _Watched:
    """Wraps grpcio's call: it notes when the caller waits, and gives the status of a cut."""

    _STATUS = ("done", "cancelled", "code", "details", "trailing_metadata", "debug_error_string")

    def __init__(self, watch: _Watch) -> None:
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        watch = self._watch
        return getattr(
            watch.rpc if watch.failure is None or name not in self._STATUS else watch.failure, name
        )

    def __repr__(self) -> str:
        return repr(self._watch.rpc if self._watch.failure is None else self._watch.failure.error)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._watch.wait(self._watch.rpc).__await__()

    def __aiter__(self) -> _Messages:
        return _Messages(self._watch)

    def read(self) -> Awaitable[Any]:
        watch = self._watch
        reading: Awaitable[Any] = watch.rpc.read() if watch.is_over else watch.read(watch.rpc.read)
        return reading

    async def write(self, request: Any) -> None:
        watch = self._watch
        watch.moved, watch.producing, watch.writer = monotonic(), False, asyncio.current_task()
        try:
            await watch.wait(watch.rpc.write(request))
        finally:
            watch.moved, watch.producing, watch.writer = monotonic(), True, None

    async def done_writing(self) -> None:
        watch = self._watch
        if watch.producing:
            watch.moved, watch.producing = monotonic(), False
        await watch.wait(watch.rpc.done_writing())

    async def initial_metadata(self) -> Any:
        return await self._listen(self._watch.rpc.initial_metadata())

    async def wait_for_connection(self) -> None:
        await self._listen(self._watch.rpc.wait_for_connection())

    async def _listen(self, operation: Awaitable[Any]) -> Any:
        watch = self._watch
        watch.moved, watch.listening = monotonic(), True
        try:
            return await watch.wait(operation)
        finally:
            watch.listening = False


class _Messages:
    def __init__(self, watch: _Watch) -> None:
        self._watch = watch
        self._next = aiter(watch.rpc).__anext__

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Any]:
        watch = self._watch
        return self._next() if watch.is_over else watch.read(self._next)
