"""Runs a plain `def` handler of an aio server."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable, Iterator
from time import monotonic, thread_time
from typing import Any

import grpc
from opentelemetry import context as otel

from .. import _threads
from .._private import executors, grpcio
from .._scope import CURRENT
from .._server.call import ServerCall
from .._server.stream import Requests
from . import serving
from .contexts import AsyncContext, PlainContext
from .stream import AioStream

_CLOSERS = _threads.Workers("guard-closers", most=1000)  # they run the `finally` blocks of handlers
_END = object()


class PlainHandler:
    """grpcio runs the handler on a thread and cannot cancel it, so it may outlive the call's task."""

    def __init__(self, call: ServerCall, handler: Any) -> None:
        self.call = call
        self._takes_a_stream = handler.request_streaming
        call.intake.calls.add(call)
        self._loop = asyncio.get_running_loop()
        self._variables = contextvars.copy_context()  # has an outer interceptor's span, if any
        self._owner = threading.Lock()  # taken by whoever is to end the call: its thread, or its task
        self._parked: queue.SimpleQueue[Iterator[Any]] = queue.SimpleQueue()  # the iterator, during a yield
        self._task = task = asyncio.current_task()
        if task is not None:
            task.add_done_callback(self._task_done)

    async def admit(self) -> None:
        """Waits on the loop, so that a waiting call holds no thread."""
        call, found = self.call, self._task and grpcio.aio_call(self._task)
        if found is not None:
            context, pool = found
            call.read_deadline(context.time_remaining())
            call.peer = context.peer
            if call.plan.sheds and (pool := pool or executors.default_executor(self._loop)) is not None:
                call.threads = call.plan.threads_of(pool)
                call.later = None if self._takes_a_stream else self._loop.call_later
        call.unread = not self._takes_a_stream
        if call.advance() is not None:
            await serving.wait(call)

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._task = None
        if grpcio.handed_on(task):
            return
        self.call.caller_gone = not self.call.finished
        if self._owner.acquire(blocking=False):
            self.call.drop()
        elif (responses := self._unpark()) is not None:
            # Once a caller has left, grpcio's thread may wait for ever to hand over a response.
            _CLOSERS.run(lambda: self._abandon(responses))

    def __del__(self) -> None:
        """The only sign of the end of a call that was handed on and never run."""
        if not self.call.finished:
            _threads.later(0, self.call.drop)

    def _unpark(self) -> Iterator[Any] | None:
        try:
            return self._parked.get_nowait()
        except queue.Empty:
            return None

    def _abandon(self, responses: Iterator[Any]) -> None:
        try:
            if inspect.isgenerator(responses):
                self._run(responses.close)
        finally:
            self._leave()

    def parse(self, deserializer: Callable[[bytes], Any] | None, data: bytes) -> Any:
        self.call.got_request()
        return data if deserializer is None else deserializer(data)

    async def refuser(self, request: Any, native: Any) -> None:
        if not self.call.has_read_deadline:
            self.call.read_deadline(native.time_remaining())
        self.call.start()
        await serving.refuse(self.call, AsyncContext(native, self.call))

    def unary(self, request: Any, native: Any) -> Any:
        context = PlainContext(native, self.call)
        if not self._owner.acquire(blocking=False):
            return None
        try:
            if not self._variables.run(self._begin, context):
                return context.abort(*self._refusal())
            try:
                response = self._run(self.call.behavior, self._open(request, context), context)
                self.call.check_cap()
            except Exception as error:
                if status := serving.raised(self.call, context, error):
                    return context.abort(*status)
                raise
            serving.returned(self.call, context)
            return response
        finally:
            self._leave()

    def timed_generator(self, request: Any, native: Any) -> Iterator[Any]:
        """grpcio calls this on the loop, so the first message is timed while the call waits for a thread."""
        context = PlainContext(native, self.call)
        if (task := self._task) is not None:
            self.call.stream = stream = AioStream(self.call, context, task)
            stream.time_first_message(self.call, self._loop)
        return self._generate(request, context)

    def generator(self, request: Any, native: Any) -> Iterator[Any]:
        yield from self._generate(request, PlainContext(native, self.call))

    def _generate(self, request: Any, context: PlainContext) -> Iterator[Any]:
        """Ends with a code and not an abort, which would overtake the messages that grpcio has queued."""
        run, progress = self._run, self.call.progress
        if not self._owner.acquire(blocking=False):
            return
        status, abandoned = None, False
        try:
            if not self._variables.run(self._begin, context):
                status = self._refusal()
                return
            responses = run(lambda: iter(self.call.behavior(self._open(request, context), context)))
            if self.call.stream is not None and self.call.plan.idle_timeout is not None:
                responses = self.call.stream.responses(responses)
            while not self.call.caller_gone and (response := run(next, responses, _END)) is not _END:
                self.call.check_cap()
                if not self.call.has_answered:
                    self.call.first_message()
                    context.has_headers = True
                self._parked.put(responses)
                if progress is not None:
                    progress.sending(monotonic)
                try:
                    if not self.call.caller_gone:
                        yield response
                finally:
                    abandoned = self._unpark() is None
                if abandoned:
                    return
                if progress is not None:
                    progress.sent()
            if inspect.isgenerator(responses):
                run(responses.close)
            serving.returned(self.call, context)
        except Exception as error:
            if (status := serving.raised(self.call, context, error)) is None:
                raise
        finally:
            if status is not None:
                context.set_code(status[0])
                context.set_details(status[1])
                context.seal(failed=True)
            if not abandoned:
                self._leave()

    def _open(self, request: Any, context: PlainContext) -> Any:
        """Lets a stream be cut, and starts its idle timeout. Returns the request for the handler."""
        call, task = self.call, self._task
        if not call.streams or task is None:
            return request
        if call.first_by is None or not isinstance(stream := call.stream, AioStream):
            call.stream = stream = AioStream(call, context, task)
        if call.plan.idle_timeout is None:
            return request
        self._loop.call_soon_threadsafe(stream.watch)
        return Requests(stream, request) if self._takes_a_stream else request

    def _begin(self, context: PlainContext) -> bool:
        call = self.call
        if not call.has_read_deadline:
            call.read_deadline(context.time_remaining())
        call.got_request()
        if call.permits and not call.streams:  # grpcio may take each step of a stream on another thread
            call.measure_cpu(thread_time)
        if call.start() is not None:
            return False
        call.enter_scope()
        self._scope, self._trace = CURRENT.get(), otel.get_current()
        return True

    def _run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """The thread's context variables are the program's, so ours are set on it only during a step."""
        scope, trace = CURRENT.set(self._scope), otel.attach(self._trace) if self._trace else None
        try:
            return step(*arguments)
        finally:
            self._scope = CURRENT.get()  # a generator may be inside a block of its own
            CURRENT.reset(scope)
            if trace is not None:
                self._trace = otel.get_current()
                otel.detach(trace)

    def _refusal(self) -> tuple[grpc.StatusCode, str]:
        assert self.call.refused is not None
        self.call.finish(self.call.refusal_code.name)
        return self.call.refusal_code, self.call.refused.details(self.call.method)

    def _leave(self) -> None:
        call = self.call
        call.finish("CANCELLED")
        call.release()
        if self._task is not None:
            self._owner.release()  # an outer interceptor may run the handler again
        if call.pause is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(serving.sit_out, call)
