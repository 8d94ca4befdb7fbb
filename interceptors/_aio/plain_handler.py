"""Runs a plain `def` handler of an aio server."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from time import thread_time
from typing import Any

import grpc

from .. import _grpcio, _threads
from .._server.call import ServerCall
from .._server.stream import Requests
from . import serving
from .contexts import AsyncContext, PlainContext
from .stream import AioStream

_CLOSERS = _threads.Workers("guard-closers", most=1000)  # they run the `finally` blocks of handlers
_END = object()
_LOOP_PATIENCE = 60.0  # a loop that has been stopped must not keep a thread for ever


class PlainHandler:
    """grpcio runs the handler on a thread and cannot cancel it, so it may outlive the call's task."""

    def __init__(self, call: ServerCall, handler: Any) -> None:
        self.call = call
        self._takes_a_stream = handler.request_streaming
        call.intake.calls.add(call)
        self._loop = asyncio.get_running_loop()
        self._variables = contextvars.copy_context()  # the threads are shared, and keep what is set on them
        self._owner = threading.Lock()  # taken by whoever is to end the call: its thread, or its task
        self._parked: queue.SimpleQueue[Iterator[Any]] = queue.SimpleQueue()  # the iterator, during a yield
        self._task = task = asyncio.current_task()
        if task is not None:
            task.add_done_callback(self._task_done)

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._task = None
        if _grpcio.handed_on(task):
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
                self._variables.run(responses.close)
        finally:
            self._leave()

    def parse(self, deserializer: Callable[[bytes], Any] | None, data: bytes) -> Any:
        assert self.call.admission is not None
        self.call.admission.got_request()
        return data if deserializer is None else deserializer(data)

    async def refuser(self, request: Any, native: Any) -> None:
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
                response = self._variables.run(self.call.behavior, self._open(request, context), context)
                self.call.check_cap()
            except Exception as error:
                if status := serving.raised(self.call, context, error):
                    return context.abort(*status)
                raise
            serving.returned(self.call, context)
            return response
        finally:
            self._leave()

    def generator(self, request: Any, native: Any) -> Iterator[Any]:
        """Ends with a code and not an abort, which would overtake the messages that grpcio has queued."""
        context, run = PlainContext(native, self.call), self._variables.run
        if not self._owner.acquire(blocking=False):
            return
        status, abandoned = None, False
        try:
            if not run(self._begin, context):
                status = self._refusal()
                return
            responses = run(lambda: iter(self.call.behavior(self._open(request, context), context)))
            if self.call.stream is not None and self.call.plan.idle_timeout is not None:
                responses = self.call.stream.responses(responses)
            while not self.call.caller_gone and (response := run(next, responses, _END)) is not _END:
                self.call.check_cap()
                if not self.call.has_answered:
                    self.call.answered()
                    context.has_headers = True
                self._parked.put(responses)
                try:
                    if not self.call.caller_gone:
                        yield response
                finally:
                    abandoned = self._unpark() is None
                if abandoned:
                    return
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
        call.stream = stream = AioStream(call, context, task)
        if call.plan.idle_timeout is None:
            return request
        self._loop.call_soon_threadsafe(stream.watch)
        return Requests(stream, request) if self._takes_a_stream else request

    def _peer(self, context: Any) -> str:
        """grpcio frees the call once its task has ended, and `peer` then crashes the process."""
        answer: Future[str] = Future()

        def ask() -> None:
            answer.set_result("" if self._task is None or self._task.done() else context.peer())

        self._loop.call_soon_threadsafe(ask)
        return answer.result(_LOOP_PATIENCE)

    def _begin(self, context: PlainContext) -> bool:
        call, admission = self.call, self.call.admission
        scope = call.read_deadline(context.time_remaining())
        if admission is not None and call.refused is None:
            admission.check_rate(lambda: self._peer(context))
            if admission.needs_shared_rate():
                admission.refused = admission.shared_rate()
            if not call.streams:  # grpcio may take each step of a stream on another thread
                admission.measure_cpu(thread_time)
        if call.start() is not None:
            return False
        call.enter_scope(scope)
        return True

    def _refusal(self) -> tuple[grpc.StatusCode, str]:
        assert self.call.refused is not None
        self.call.finish(self.call.refused.code.name)
        return self.call.refused.code, self.call.refused.details(self.call.method)

    def _leave(self) -> None:
        call = self.call
        call.finish("CANCELLED")
        pause = call.admission.pause(call.intake) if call.admission else None
        call.release()
        if pause is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(serving.sit_out, pause)
