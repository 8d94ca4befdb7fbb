"""Runs a handler that is a coroutine function or an async generator."""

from __future__ import annotations

import asyncio
import sys
import types
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Generator
from contextvars import Context
from time import monotonic
from typing import Any

import grpc

from .._server.call import ServerCall
from ..deadline import Exceeded
from . import serving
from .contexts import AsyncContext, WatchedContext, WritingContext
from .stream import AioStream, AsyncRequests

_END = object()
_CLOSING: set[asyncio.Future[None]] = set()  # a loop holds its tasks weakly


class AsyncHandler:
    _responses: AsyncGenerator[Any, None] | None = None  # whoever takes it from here closes it
    _closing = _has_left = False
    _cap_timer: asyncio.TimerHandle | None = None

    def __init__(self, call: ServerCall, handler: Any) -> None:
        self.call = call
        self._handler = handler

    async def unary(self, request: Any, native: Any, kind: type[AsyncContext] = AsyncContext) -> Any:
        call, self._has_left = self.call, False
        call.read_deadline(native.time_remaining())
        context = self._open_stream(native, kind) if call.streams else kind(native, call)
        call.intake.calls.add(call)
        try:
            if call.plan.stages and self._must_wait(native):
                await serving.wait(call)
            if call.start() is not None:
                await serving.refuse(call, context)
            call.enter_scope()
            if call.streams:
                request = self._watch_stream(request)
            try:
                if call.source == "server_policy" or call.plan.sheds:
                    response = await self._watched(call.behavior(request, context))
                else:
                    response = await call.behavior(request, context)
            except Exception as error:
                await self._end(context, serving.raised(call, context, error))
                raise
            serving.returned(call, context)
            if context.first_send is not None:
                await self._end(context, None)
            return response
        finally:
            if not call.finished or call.permits:
                self._leave()

    async def writer(self, request: Any, native: Any) -> Any:
        return await self.unary(request, native, WritingContext)

    async def generator(self, request: Any, native: Any) -> AsyncIterator[Any]:
        call, self._has_left = self.call, False
        call.read_deadline(native.time_remaining())
        context = self._open_stream(native, AsyncContext)
        call.intake.calls.add(call)
        if (task := asyncio.current_task()) is not None:
            task.add_done_callback(self._task_done)
        if call.plan.stages and self._must_wait(native):
            await serving.wait(call)
        if call.start() is not None:
            await serving.refuse(call, context)
        call.enter_scope()
        try:
            self._responses = responses = call.behavior(self._watch_stream(request), context)
            stream = None if call.plan.idle_timeout is None else call.stream
            watched, progress = call.capped or call.plan.sheds, call.progress
            try:
                async for response in self._each_watched(responses) if watched else responses:
                    if not call.has_answered:
                        call.first_message()
                        context.has_headers = True
                    if progress is not None:
                        progress.sending(monotonic)
                    if stream is None:
                        yield response
                    else:
                        stream.writing = True
                        yield response
                        stream.moved = monotonic()
                        stream.writing = False
                    if progress is not None:
                        progress.sent()
            finally:
                if self._responses is not None:
                    self._responses = None
                    await responses.aclose()
        except Exception as error:
            await self._end(context, serving.raised(call, context, error))
            raise
        serving.returned(call, context)
        if context.first_send is not None:
            await self._end(context, None)

    async def _end(self, context: AsyncContext, status: tuple[Any, str] | None) -> None:
        """Sends the status, or with none waits until gRPC can send its own."""
        if not self._closing:
            self._leave()  # the status may wait behind responses that the caller does not read
        await (context.abort(*status) if status else context.finish_first_send())

    def _open_stream(self, native: Any, kind: type[AsyncContext]) -> AsyncContext:
        call, task = self.call, asyncio.current_task()
        assert task is not None
        context = (kind if call.plan.idle_timeout is None else WatchedContext)(native, call)
        call.stream = self._stream = AioStream(call, context, task)
        return context

    def _watch_stream(self, request: Any) -> Any:
        """Starts its timeouts, if it has any. Returns the request that the handler is to get."""
        self._stream.time_first_message(self.call, asyncio.get_running_loop())
        if self.call.plan.idle_timeout is None:
            return request
        self._stream.watch()
        return AsyncRequests(self._stream, request) if self._handler.request_streaming else request

    def _task_done(self, _: object) -> None:
        """Cancelled at a yield, a generator is left open."""
        if self._cap_timer is not None:
            self._cap_timer.cancel()
        if self._responses is not None:
            self.call.caller_gone = True
            self._close(self._responses)
        elif not self._closing:
            self._leave()

    def _time_out_at_yield(self, variables: Context | None) -> None:
        """The caller has not taken a response. It gets its status if it ever does."""
        if self._responses is not None:
            self.call.finish("DEADLINE_EXCEEDED")
            self._close(self._responses, variables)

    def _close(self, responses: AsyncGenerator[Any, None], variables: Context | None = None) -> None:
        """The slot is held until the generator has cleaned up."""
        self._responses, self._closing = None, True
        _CLOSING.add(closing := asyncio.create_task(responses.aclose(), context=variables))
        closing.add_done_callback(_CLOSING.discard)
        closing.add_done_callback(self._leave)

    def _must_wait(self, native: Any) -> bool:
        self.call.peer = native.peer
        return self.call.advance() is not None

    async def _watched(self, step: Awaitable[Any]) -> Any:
        """Awaits the handler's next step, within the policy's timeout, and times it for `Shed`."""
        call = self.call
        if call.plan.sheds and not call.has_answered:
            step = _timed(step, call)
        if not call.capped or call.at is None:
            return await step
        limit = asyncio.timeout(call.at - monotonic())
        try:
            async with limit:
                return await step
        except (TimeoutError, grpc.aio.InternalError):  # the latter from a write behind a cancelled one
            if limit.expired():
                raise Exceeded from None
            raise

    async def _each_watched(self, responses: AsyncIterator[Any]) -> AsyncIterator[Any]:
        call, loop, variables = self.call, asyncio.get_running_loop(), _variables_of_task()
        while (response := await self._watched(anext(responses, _END))) is not _END:
            if not call.capped or call.at is None:
                yield response
                async for response in responses:  # only the first is timed
                    yield response
                return
            call.check_cap()
            self._cap_timer = timer = loop.call_later(
                call.at - monotonic(), self._time_out_at_yield, variables
            )
            yield response
            timer.cancel()
            if self._closing:
                raise Exceeded

    def _leave(self, _: object = None) -> None:
        if self._has_left:
            return
        call, self._has_left = self.call, True
        if not call.finished:
            call.caller_gone = True
            if call.started is None:
                call.dropped()
            call.finish("CANCELLED")
        call.release()
        if call.pause is not None:
            serving.sit_out(call)


def _variables_of_task() -> Context | None:
    """The task's own context, in which alone a generator can reset the variables that it has set."""
    if sys.version_info >= (3, 12) and (task := asyncio.current_task()) is not None:
        return task.get_context()
    return None


@types.coroutine
def _timed(awaitable: Awaitable[Any], call: ServerCall) -> Generator[Any, Any, Any]:
    """Like `await`, but adds up the time for which the awaitable holds the loop, computing or blocked."""
    steps = awaitable.__await__()
    resume: Any = steps.send
    value: Any = None
    while True:
        began = monotonic()
        try:
            waits_for = resume(value)
        except StopIteration as end:
            return end.value
        finally:
            value = None  # an exception would otherwise hold this frame, and the frame it
            call.interpreter_seconds += monotonic() - began
        try:
            resume, value = steps.send, (yield waits_for)
        except BaseException as error:
            resume, value = steps.throw, error
