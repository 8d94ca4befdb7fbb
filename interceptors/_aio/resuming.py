"""An aio channel's response stream under `Resume`."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from typing import Any

from .. import _threads
from .._client.attempt import REQUEST_STREAM
from .._client.requests import Requests, copy_of
from .._client.resuming import Resumer
from .._private import grpcio
from . import handle
from .driver import Driver


def prepare(driver: Driver, request: Any, loop: asyncio.AbstractEventLoop) -> Any:
    """To be called before the driver starts. Returns the class of the caller's handle."""
    call, variables = driver.call, contextvars.copy_context()
    assert call.plan.resume is not None

    def soon(job: _threads.Job) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(job, context=variables.copy())

    if call.shape == REQUEST_STREAM:
        request = _Requests(request)
        driver.add_callback(request.close)
    call.resumer = Resumer(call.plan, call.plan.resume, request, soon)
    call.resumer.send_trial = driver.send_trial
    return StreamStreamCall if call.shape == REQUEST_STREAM else UnaryStreamCall


class _Resuming(handle._StreamResponse):
    """A caller that has read its last message may wait for the status, which the rest must bring."""

    def __del__(self) -> None:
        resumer: Any = self._driver.call.resumer
        resumer.dropped = True  # one that was never read runs on, as grpcio's own does
        super().__del__()

    async def _waiting(self, operation: Awaitable[Any]) -> Any:
        resumer: Any = self._driver.call.resumer
        resumer.waiters += 1
        try:
            self._driver.want_the_rest(reads=False)
            return await operation
        finally:
            resumer.waiters -= 1

    async def code(self) -> Any:
        return await self._waiting(super().code())

    async def details(self) -> Any:
        return await self._waiting(super().details())

    async def debug_error_string(self) -> Any:
        return await self._waiting(super().debug_error_string())

    async def trailing_metadata(self) -> Any:
        return await self._waiting(super().trailing_metadata())


class UnaryStreamCall(_Resuming, handle.UnaryStreamCall): ...


class StreamStreamCall(_Resuming, handle.StreamStreamCall):
    """grpcio always gets an iterator, so that a write and a resumed attempt's request keep their order."""

    def __del__(self) -> None:
        super().__del__()
        driver = self._driver
        resumer: Any = driver.call.resumer
        has_upload = resumer.requests.has_iterator  # else the one that grpcio reads is only ours
        if driver.call.committed and (driver.rpc is None or (grpcio.DROPPING_CANCELS and not has_upload)):
            driver.cancel()

    async def write(self, request: Any) -> None:
        resumer: Any = self._driver.call.resumer
        requests = resumer.requests
        if requests.has_iterator:
            return await super().write(request)  # which grpcio refuses
        if self._driver.over or requests.ended:
            why = (
                "RPC already finished."
                if self._driver.over
                else 'RPC is half closed after calling "done_writing".'
            )
            raise asyncio.InvalidStateError(why)
        requests.writer = asyncio.current_task()
        try:
            await self._waiting(requests.put(copy_of(request)))
        except asyncio.CancelledError:
            self.cancel()  # as grpcio does. The request might else be sent after all
            raise
        finally:
            requests.writer = None
        if self._driver.over:
            if self._driver.rpc.cancelled():
                raise asyncio.CancelledError
            await self._raise_final_error()

    async def done_writing(self) -> None:
        resumer: Any = self._driver.call.resumer
        if resumer.requests.has_iterator:
            await super().done_writing()
        else:
            resumer.requests.end()


class _Requests(Requests):
    """A task of its own reads the caller's iterator, since grpcio cancels its reader with the attempt."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.has_iterator = source is not None
        self.writer: asyncio.Task[Any] | None = None  # the task that waits in `write`
        self.ended = False
        self._waiting: deque[Any] = deque()
        self._error: BaseException | None = None  # of the caller's iterator
        self._changed, self._all_sent = asyncio.Event(), asyncio.Event()
        self._reader: asyncio.Task[None] | None = None

    def feed(self, first: Any) -> AsyncIterator[Any]:
        self._turn, self._on_hold = self._turn + 1, False
        self._changed.set()
        return self._feed(self._turn, first)

    async def put(self, request: Any) -> None:
        self._waiting.append(request)
        self._all_sent.clear()
        self._changed.set()
        await self._all_sent.wait()

    def end(self) -> None:
        self.ended = True
        self._changed.set()

    def close(self) -> None:
        self._turn += 1
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._changed.set()
            self._all_sent.set()
            if self._reader is not None:
                self._reader.cancel()

    async def _read(self) -> None:
        try:
            if isinstance(self._source, AsyncIterable):
                async for request in self._source:
                    await self.put(request)
            else:
                for request in self._source:
                    await self.put(request)
        except (Exception, asyncio.CancelledError) as error:
            self._error = error
        self.end()

    async def _feed(self, turn: int, first: Any) -> AsyncIterator[Any]:
        if first is not None:
            yield first
        while turn == self._turn and not self._on_hold:
            if self._waiting:
                self._count(self._waiting[0])
                yield self._waiting.popleft()
            elif self._error is not None:
                raise self._error
            else:
                self._all_sent.set()
                if self.ended:
                    return
                if self.has_iterator and self._reader is None:
                    self._reader = asyncio.create_task(self._read())
                self._changed.clear()
                await self._changed.wait()
