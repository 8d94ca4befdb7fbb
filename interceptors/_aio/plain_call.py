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
from .contexts import PlainContext
from .server_call import AioCall, breathe

_CLOSERS = _threads.Workers("guard-closers", most=1000)  # they run the `finally` blocks of handlers
_END = object()
_LOOP_PATIENCE = 60.0  # a loop that has been stopped must not keep a thread for ever


class PlainCall(AioCall):
    """grpcio runs the handler on a thread and cannot cancel it, so it may outlive the call's task."""

    def watch(self) -> None:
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
        self.left = not self.finished
        if self._owner.acquire(blocking=False):
            self.drop()
        elif (responses := self._unpark()) is not None:
            # Once a caller has left, grpcio's thread may wait for ever to hand over a response.
            _CLOSERS.run(lambda: self._abandon(responses))

    def __del__(self) -> None:
        """The only sign of the end of a call that was handed on and never run."""
        if not self.finished:
            _threads.later(0, self.drop)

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
        self.got_request()
        return data if deserializer is None else deserializer(data)

    def unary(self, request: Any, native: Any) -> Any:
        context = PlainContext(native, self)
        if not self._owner.acquire(blocking=False):
            return None
        try:
            if not self._variables.run(self._begin, context):
                return context.abort(*self._refusal())
            try:
                response = self._variables.run(self.behavior, request, context)
                self.check_cap()
            except Exception as error:
                if status := self.raised(context, error):
                    return context.abort(*status)
                raise
            self.returned(context)
            return response
        finally:
            self._leave()

    def generator(self, request: Any, native: Any) -> Iterator[Any]:
        """Ends with a code and not an abort, which would overtake the messages that grpcio has queued."""
        context, run = PlainContext(native, self), self._variables.run
        if not self._owner.acquire(blocking=False):
            return
        status, abandoned = None, False
        try:
            if not run(self._begin, context):
                status = self._refusal()
                return
            responses = run(lambda: iter(self.behavior(request, context)))
            while not self.left and (response := run(next, responses, _END)) is not _END:
                self.check_cap()
                if not self.has_answered:
                    self.answered()
                self._parked.put(responses)
                try:
                    if not self.left:
                        yield response
                finally:
                    abandoned = self._unpark() is None
                if abandoned:
                    return
            if inspect.isgenerator(responses):
                run(responses.close)
            self.returned(context)
        except Exception as error:
            if (status := self.raised(context, error)) is None:
                raise
        finally:
            if status is not None:
                context.set_code(status[0])
                context.set_details(status[1])
                context.seal(failed=True)
            if not abandoned:
                self._leave()

    def peer(self, context: Any) -> str:
        """grpcio frees the call once its task has ended, and `peer` then crashes the process."""
        answer: Future[str] = Future()

        def ask() -> None:
            answer.set_result("" if self._task is None or self._task.done() else context.peer())

        self._loop.call_soon_threadsafe(ask)
        return answer.result(_LOOP_PATIENCE)

    def _begin(self, context: PlainContext) -> bool:
        scope = self.read_deadline(context.time_remaining())
        self.check_rate(context)
        if self.needs_shared_rate():
            self.refused = self.shared_rate()
        if self.start() is not None:
            return False
        self.enter_scope(scope)
        self.burn_from = thread_time()
        return True

    def _refusal(self) -> tuple[grpc.StatusCode, str]:
        assert self.refused is not None
        self.finish(self.refused.code.name)
        return self.refused.code, self.refused.details(self.method)

    def _leave(self) -> None:
        self.finish("CANCELLED")
        burnt = 0.0 if self.burn_from is None else thread_time() - self.burn_from
        breather = self.breather(burnt)
        self.release()
        if breather is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(breathe, breather)
