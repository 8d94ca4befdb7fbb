"""Runs one call's handler on a sync server's worker thread."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import grpc
from opentelemetry import context as otel

from .. import _log as log
from .. import _threads
from .._grpcio import UNKNOWN, status_set
from .._scope import CURRENT
from .._server.call import ServerCall

_OK = grpc.StatusCode.OK


class SyncServerCall(ServerCall):
    """It is itself the function that grpcio calls."""

    context: Any = None
    responds_once = True
    submitted = False  # it came through its compartment, which returns the slot
    __name__ = "guarded_handler"

    def caller_left(self) -> bool:
        context = self.context
        if context is not None and not context.is_active() and not self.finished:
            return True
        return self.left

    def __call__(self, request: Any, context: Any, *send: Callable[[Any], None]) -> Any:
        self.context = context
        scope = self.read_deadline(context.time_remaining())
        if self.plan.limited:
            self._admit(context)
        refused = self.start()
        if refused is not None:
            own = status_set(context)[1]
            self._seal(context, None if own is UNKNOWN else own, failed=True)
            self._end(refused.code.name)
            context.abort(refused.code, refused.details(self.method))
        # Each call has a contextvars.Context of its own, so nothing set here needs undoing.
        CURRENT.set(scope)
        if (self.traced or self.report is not None) and (trace := self.trace_context()) is not None:
            otel.attach(trace)
        try:
            if send:
                return self._push(request, context, *send)
            response = self.behavior(request, context)
            if not self.responds_once:
                return self._stream(response)
            if self.source == "server_policy":
                self.check_cap()
        except BaseException as error:
            self._fail(error)
            raise
        self._return()
        return response

    def _admit(self, context: Any) -> None:
        self.got_request()
        self.check_rate(context)
        if self.ticket is None and self.plan.gate is not None and self.refused is None:
            self._wait_on_this_thread()
        if self.needs_shared_rate():
            self.refused = self.shared_rate()

    def _wait_on_this_thread(self) -> None:
        if self.plan.enforce and not self.intake.warned_of_pool:
            self.intake.warned_of_pool = True
            message = (
                "An outer interceptor hides the threads of %r, so its waiting calls hold the server's. "
                "The cap holds, but the service is not isolated. "
                "Use grpc.server(guard.executor(max_workers=N), ...)"
            )
            log.sparingly(object(), logging.WARNING, message, self.plan.compartment)
        woken = threading.Event()
        patience = self.enter(self.at, woken.set)
        if patience is not None:
            self.context.add_callback(woken.set)
            woken.wait(min(patience, threading.TIMEOUT_MAX))
            self.stop_waiting()
            self.after_waiting()

    def _stream(self, responses: Iterator[Any]) -> Iterator[Any]:
        end = object()
        try:
            while (response := next(responses, end)) is not end and response is not None:
                if self.source == "server_policy":
                    self.check_cap()
                if not self.has_answered:
                    self.answered()
                yield response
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

    def _push(self, request: Any, context: Any, send: Callable[[Any], None]) -> None:
        """A handler marked `experimental_non_blocking`, such as health's Watch, goes on after it returns."""
        self.has_answered = self.was_heard = True

        def guarded_send(response: Any) -> None:
            if response is None:
                self._seal(context, status_set(context)[1], failed=False)
            send(response)

        self.behavior(request, context, guarded_send)
        self._return()

    def _seal(self, context: Any, own: Any, *, failed: bool) -> None:
        if own is not UNKNOWN:
            context.set_trailing_metadata(self.trailers(own, failed=failed))

    def _return(self) -> None:
        context = self.context
        code, own = status_set(context)
        good = code is None or code is _OK
        if own or self.server_time is not None or not good:
            self._seal(context, own, failed=not good)
        if good and not self.has_answered:
            self.answered()
        self._end("OK" if good else getattr(code, "name", "UNKNOWN"))

    def _fail(self, error: BaseException) -> None:
        context = self.context
        code, own = status_set(context)
        status = self.translate(error) if code is None or code is _OK else None
        self._seal(context, own, failed=True)
        self._end(getattr(code if status is None else status[0], "name", "UNKNOWN"))
        if status is not None:
            context.abort(*status)

    def _end(self, status: str) -> None:
        self.left = not self.context.is_active()
        self.finish(status)
        self.context = None  # it refers back to us through the call's contextvars
        if self.ticket is not None and not self.submitted:
            self.release()

    def __del__(self) -> None:
        """grpcio gives no other sign when it drops a call that waited for the server's own pool."""
        if not self.finished:
            _threads.later(0, self.drop)
