"""Runs one call's handler on a sync server's worker thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import grpc

from .. import _log as log
from .. import _threads
from .._private.grpcio import UNKNOWN, is_untouched, status_set
from .._server import answers
from .._server.call import ServerCall
from .._server.stream import Requests
from .stream import SyncStream

_OK = grpc.StatusCode.OK
_HIDDEN = (
    "An outer interceptor hides the guard's handler from grpcio, so waiting calls of %r hold the server's "
    "threads. Its limits hold, but it is not isolated. Use grpc.server(guard.executor(max_workers=N), ...)"
)


def sit_out(call: ServerCall) -> None:
    """Sees the pause that a call's release has begun, if any, to its end."""
    pause, call.pause = call.pause, None
    while pause is not None:
        time.sleep(pause.TICK)
        if pause.caught_up():
            break


class Handler:
    """The function that grpcio calls in place of the user's."""

    takes_a_stream = False
    experimental_thread_pool: Any = None  # an `AdmittingExecutor`, if the call has stages
    __name__ = "guarded_handler"

    def __init__(self, call: ServerCall) -> None:
        self.call = call
        self.context: Any = None
        self._releases = False  # otherwise its `AdmittingExecutor` does, once the thread is free
        call.intake.calls.add(call)

    def __call__(self, request: Any, context: Any, *send: Callable[[Any], None]) -> Any:
        call, self.context = self.call, context
        call.is_active = context.is_active
        if not call.has_read_deadline:
            call.read_deadline(context.time_remaining())
            if call.plan.stages:
                self._admit_on_this_thread(context)
        if call.permits:
            call.got_request()
            call.measure_cpu(time.thread_time)
        refused = call.start()
        if refused is not None:
            own = status_set(context)[1]
            self._seal(context, None if own is UNKNOWN else own, failed=True)
            self._end(call.refusal_code.name)
            context.abort(call.refusal_code, refused.details(call.method))
        call.enter_scope()
        try:
            if call.streams:
                call.stream = stream = SyncStream(call, context)
                watched = call.plan.idle_timeout is not None
                if watched and self.takes_a_stream:
                    request = Requests(stream, request)
                if send:
                    return self._push(stream, request, context, *send)
                if not call.responds_once:
                    responses = call.behavior(request, context)
                    return self._stream(stream.responses(responses) if watched else responses)
            response = call.behavior(request, context)
            if call.source == "server_policy":
                call.check_cap()
        except BaseException as error:
            self._fail(error)
            raise
        self._return()
        return response

    def _admit_on_this_thread(self, context: Any) -> None:
        """For a call that did not come through its `AdmittingExecutor`."""
        call, woken = self.call, threading.Event()
        self._releases = True
        if call.plan.compartment and call.plan.enforce and not call.intake.warned_of_pool:
            call.intake.warned_of_pool = True
            log.sparingly(object(), logging.WARNING, _HIDDEN, call.plan.compartment_name)
        call.peer, call.on_wake, call.threads = context.peer, woken.set, None
        context.add_callback(woken.set)
        while (seconds := call.advance()) is not None:
            if not context.is_active():
                call.dropped()
                self._end("CANCELLED")
                context.abort(grpc.StatusCode.CANCELLED, "")
            woken.wait(min(seconds, threading.TIMEOUT_MAX))
            woken.clear()

    def _stream(self, responses: Iterator[Any]) -> Iterator[Any]:
        call, end, progress = self.call, object(), self.call.progress
        try:
            while (response := next(responses, end)) is not end and response is not None:
                if call.source == "server_policy":
                    call.check_cap()
                if not call.has_answered:
                    call.first_message()
                if progress is None:
                    yield response
                else:
                    progress.sending(time.monotonic)
                    yield response
                    progress.sent()
        except GeneratorExit:  # grpcio has let go of the stream
            try:
                if isinstance(responses, Generator):
                    responses.close()
            finally:
                self._end("CANCELLED")
            raise
        except BaseException as error:
            self._fail(error)
            raise
        self._return()

    def _push(self, stream: SyncStream, request: Any, context: Any, send: Callable[[Any], None]) -> None:
        """A handler marked `experimental_non_blocking`, such as health's Watch, goes on after it returns."""
        call = self.call
        call.has_answered = call.was_heard = True
        call.stream = call.progress = None
        stream.outlive(call)

        def guarded_send(response: Any) -> None:
            if response is None:
                self._seal(context, status_set(context)[1], failed=False)
            stream.push(send, response)

        call.behavior(request, context, guarded_send)
        self._return()

    def _seal(self, context: Any, own: Any, *, failed: bool) -> None:
        if own is not UNKNOWN:
            context.set_trailing_metadata(answers.trailers(self.call, own, failed=failed))

    def _return(self) -> None:
        call, context = self.call, self.context
        untouched = is_untouched(context)
        code, own = (None, None) if untouched else status_set(context)
        good = code is None or code is _OK
        if own or call.server_time is not None or not good or call.intake.draining:
            self._seal(context, own, failed=not good)
        if good and not call.has_answered:
            call.answered()
        self._end("OK" if good else getattr(code, "name", "UNKNOWN"), untouched)

    def _fail(self, error: BaseException) -> None:
        context = self.context
        code, own = status_set(context)
        status = answers.status_for(self.call, error) if code is None or code is _OK else None
        self._seal(context, own, failed=True)
        self._end(getattr(code if status is None else status[0], "name", "UNKNOWN"))
        if status is not None:
            context.abort(*status)

    def _end(self, status: str, known_active: bool = False) -> None:
        call = self.call
        call.caller_gone = not (known_active or self.context.is_active())
        call.finish(status)
        self.context = call.is_active = None  # they refer back to the call through its contextvars
        if self._releases:
            call.release()
            sit_out(call)

    def __del__(self) -> None:
        """grpcio gives no other sign when it drops a call that waited for the server's own pool."""
        if not self.call.finished:
            _threads.later(0, self.call.drop)
