"""A streaming aio call over its attempts. A task sees it to its end, whether or not anyone reads it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any

import grpc
from grpc import aio

from .. import _threads
from .._client.call import ClientCall
from .._client.outgoing import REQUEST_STREAM
from .._log import LOGGER
from .outcomes import AnyShape, Ended, last_error
from .status import ServerStatus

_NONE = object()


class Stream(AnyShape):
    """The task reads the first message ahead, since only that tells whether an attempt may be replaced."""

    def __init__(
        self, call: ClientCall, attempt: Any, again: Callable[[], Awaitable[Any]], *, responds_once: bool
    ) -> None:
        self._call = call
        self._attempt = attempt
        self._again = again
        self._status = ServerStatus(attempt) if call.shape == REQUEST_STREAM else None
        self._responds_once = responds_once
        self._first: Any = _NONE
        self._rest: Any = None
        self._messages: AsyncIterator[Any] | None = None
        self._outcome: Any = None
        self._committed = asyncio.Event()  # no other attempt will follow
        self._ended = asyncio.Event()
        self._callbacks: list[Callable[[Any], None]] = []
        self._task = asyncio.create_task(self._drive())
        self._task.add_done_callback(self._end)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attempt, name)

    async def _drive(self) -> None:
        call = self._call
        try:
            while (error := await self._follow(self._attempt)) is not None:
                if self._status is not None:
                    error = await self._status.behind(error, self._attempt)
                if (delay := call.failed(error)) is not None:
                    await asyncio.sleep(delay)
                    if (attempt := await self._again()) is not None:
                        self._attempt = attempt
                        continue
                self._outcome = Ended(last_error(call))
                break
        except Exception as fault:
            call.status, self._outcome = "UNKNOWN", Ended(fault)
        self._end()

    async def _follow(self, attempt: Any) -> aio.AioRpcError | None:
        """Waits for the attempt's end, and returns its error."""
        try:
            if self._responds_once:
                await attempt
            else:
                self._rest = aiter(attempt)
                self._first = await anext(self._rest, _NONE)
        except aio.AioRpcError as error:
            return error
        if self._first is not _NONE:
            self._call.answered()
            self._committed.set()
        code, trailers = await attempt.code(), await attempt.trailing_metadata()
        if code is grpc.StatusCode.OK:
            self._call.succeeded(None, trailers)
        elif not attempt.cancelled():
            details, debug = await attempt.details(), await attempt.debug_error_string()
            return aio.AioRpcError(code, await attempt.initial_metadata(), trailers, details, debug)
        self._outcome = attempt
        return None

    def _end(self, _: object = None) -> None:
        self._call.finish()
        self._tell_caller()

    def _tell_caller(self) -> None:
        if self._ended.is_set():
            return
        if self._outcome is None:
            self._attempt.cancel()
            self._first = _NONE
            self._outcome = self._attempt if self._attempt.cancelled() else Ended()
        self._committed.set()
        self._ended.set()
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                LOGGER.exception("A call's done callback failed")

    async def _wait(self, event: asyncio.Event) -> None:
        """As with grpcio's own calls, cancelling a task that waits for a response cancels the call."""
        try:
            await event.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise

    async def _result(self) -> Any:
        await self._wait(self._ended)
        return await self._outcome

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _read_all(self) -> AsyncIterator[Any]:
        await self._wait(self._committed)
        if self._first is not _NONE:
            first, self._first = self._first, _NONE
            yield first
            try:
                async for message in self._rest:
                    yield message
            except aio.AioRpcError:
                await self._wait(self._ended)  # so that it has been counted
                if not isinstance(self._outcome, Ended):
                    raise
            await self._wait(self._ended)
        if isinstance(self._outcome, Ended):
            await self._outcome
        elif self._outcome.cancelled():
            raise asyncio.CancelledError

    def __aiter__(self) -> AsyncIterator[Any]:
        if self._messages is None:
            self._messages = self._read_all()
        return self._messages

    async def read(self) -> Any:
        return await anext(aiter(self), aio.EOF)

    async def write(self, request: Any) -> None:
        await self._attempt.write(request)

    async def done_writing(self) -> None:
        await self._attempt.done_writing()

    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> bool:
        if self._ended.is_set():
            return False
        # The collector cancels a dropped call, and may have interrupted a lock that `finish` takes.
        try:
            self._task.get_loop().call_soon_threadsafe(self._call.finish)
        except RuntimeError:  # the loop has closed
            _threads.later(0, self._call.finish)
            return False
        self._task.cancel()
        self._tell_caller()
        return True

    def cancelled(self) -> bool:
        return self._ended.is_set() and bool(self._outcome.cancelled())

    def time_remaining(self) -> float | None:
        left = self._call.time_left()
        return None if left is None else max(0.0, left)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if self._ended.is_set():
            callback(self)
        else:
            self._callbacks.append(callback)

    async def _ask_early(self, name: str) -> Any:
        """Asks the attempt under way, or the last one if that has failed."""
        attempt = self._attempt
        try:
            answer = await getattr(attempt, name)()
            if answer or not attempt.done():
                return answer
        except aio.AioRpcError:
            pass
        await self._committed.wait()
        return await getattr(self._outcome or self._attempt, name)()

    async def _ask_at_end(self, name: str) -> Any:
        await self._ended.wait()
        return await getattr(self._outcome, name)()

    async def wait_for_connection(self) -> None:
        await self._ask_early("wait_for_connection")

    async def initial_metadata(self) -> Any:
        return await self._ask_early("initial_metadata")

    async def trailing_metadata(self) -> Any:
        return await self._ask_at_end("trailing_metadata")

    async def code(self) -> Any:
        return await self._ask_at_end("code")

    async def details(self) -> Any:
        return await self._ask_at_end("details")

    async def debug_error_string(self) -> Any:
        return await self._ask_at_end("debug_error_string")
