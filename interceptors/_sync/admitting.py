"""Has a sync server's call wait with no thread, and then hands it to an executor or refuses it.

This runs on gRPC's one serving thread until a job is handed to a worker, so none of it may block or raise.
Admission happens in `submit`, since that is the only point from which a release is certain: grpcio skips
the handler of a call that expired, was cancelled or has no valid message.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from time import monotonic
from typing import Any

import grpc

from .. import _threads, _wire
from .._private import grpcio
from .._refusals import Refused
from .._server import answers
from .._server.call import ServerCall
from .._server.deadlines import no_first_message
from .executors import Feeder
from .handler import Handler, sit_out

# These calls take microseconds, unless a caller is slow to send the request that grpcio waits for.
_REFUSERS = _threads.Workers("guard-refusals", most=32, if_stuck=1000, daemon=True)
_SHUT_DOWN = Refused(_wire.SHED, "its executor has been shut down, or the process is exiting")
_DONE: Future[None] = Future()
_DONE.set_result(None)


class AdmittingExecutor(ThreadPoolExecutor):
    """Stands in for one call's thread pool. grpcio accepts only this base class; none of it is used."""

    taken = False
    _timer: _threads.Timer | None = None

    def __init__(self, call: ServerCall, feeder: Feeder, pool: Executor) -> None:
        self._call = call
        self.feeder = feeder
        self._pool = pool

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = self._call
        self.taken, native = True, grpcio.sync_call(args, Handler)
        if native is None:  # its handler does the admitting
            return self._pool.submit(fn, *args, **kwargs)
        self._native, self._function, self.arguments = native, fn, args
        self._done: Future[None] = Future()
        call.read_deadline(native.time_remaining())
        if self.feeder.closed:
            self.abandon()
            return self._done
        call.peer, call.on_wake, call.unread = native.peer, self._advance, True
        self._advancing = threading.Lock()
        self._advance()
        return self._done

    def _advance(self) -> None:
        """Any thread may wake the call. One at a time takes it on, and none waits for another."""
        call, self._woken = self._call, True
        while self._woken and self._advancing.acquire(blocking=False):
            self._woken = False
            seconds = call.advance()
            if self._timer is not None:
                self._timer.cancel()
            if seconds is None:
                return self._dispatch()  # with the lock, so that a late wake does nothing
            self._timer = None if seconds == math.inf else _threads.later(seconds, self._advance)
            self.feeder.watch(self._pool, call.threads)
            self._advancing.release()

    def _dispatch(self) -> None:
        call, threads = self._call, self._call.threads
        if call.refused is None or not call.plan.enforce:
            if call.first_by is not None and call.plan.enforce:
                self._timer = _threads.later(max(0.0, call.first_by - monotonic()), self._overdue)
            self.feeder.feed(self._pool, self)
            self.feeder.watch(self._pool, threads, anew=True)
        elif call.plan.reports(call.refused):  # an exporter or a log handler may block
            _REFUSERS.run(self._refuse)
        else:
            self._refuse()

    def _overdue(self) -> None:
        """A stream's first message is due. If it still waits for a thread, nothing else could end it."""
        if self.feeder.claim(self):
            self._call.refused = Refused(_wire.EXPIRED, no_first_message(self._call.plan))
            _REFUSERS.run(self._refuse)

    def abandon(self) -> None:
        self._call.refused = _SHUT_DOWN
        _REFUSERS.run(self._refuse)  # on this thread, a long queue would be refused by recursion

    def _refuse(self) -> None:
        """Answers with no hand-off to another thread, and without waiting for the request."""
        call, native = self._call, self._native
        if not call.plan.enforce:
            return self._end()  # as with no guard, a call that its executor dropped gets no answer
        if native.is_wrapped:  # the outer interceptor must see the refusal
            return _REFUSERS.run(self.run)
        if native.is_active():
            refused = call.start()
            assert refused is not None
            call.finish((code := call.refusal_code).name)
            trailers = answers.trailers(call, None, failed=True)
            if not native.abort(code, refused.details(call.method), trailers):
                return _REFUSERS.run(self.run)
        self._end()

    def run(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        try:
            self._function(*self.arguments)
        finally:
            self._end()
        sit_out(self._call)

    def _end(self) -> None:
        self._call.dropped()
        del self._function, self.arguments, self._native  # they lead back to us, through the handler
        self._done.set_result(None)
        self._call.release()


class Refuser(ThreadPoolExecutor):
    """Both the handler and the pool of a call that was refused at first sight."""

    __name__ = Handler.__name__
    taken = False

    def __init__(self, code: grpc.StatusCode, refused: Refused, method: str, metadata: _wire.Pairs) -> None:
        self._answer = code, refused.details(method), refused.trailers(method, metadata)

    @property
    def experimental_thread_pool(self) -> Refuser:
        return self

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.taken = True
        native = grpcio.sync_call(args, Refuser)
        if native is None or native.is_wrapped or not native.abort(*self._answer):
            _REFUSERS.run(lambda: fn(*args, **kwargs))
        return _DONE

    def __call__(self, request: Any, context: Any) -> None:
        code, details, trailers = self._answer
        own = grpcio.status_set(context)[1]  # an outer interceptor may have set some
        context.set_trailing_metadata((*(() if own is grpcio.UNKNOWN else own or ()), *trailers))
        context.abort(code, details)


class DispatchingExecutor(ThreadPoolExecutor):
    """A server's pool that sends calls to their compartments even when an outer interceptor hides those."""

    exists = False  # until one does, nothing reads the stand-in, and calls need not clear it

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        DispatchingExecutor.exists = True

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # This follows `intercept_service` on the serving thread, so a thread-local carries the stand-in.
        stand_in: AdmittingExecutor | Refuser | None = vars(_threads.local()).pop("executor", None)
        if stand_in is None or stand_in.taken:
            return super().submit(fn, *args, **kwargs)
        return stand_in.submit(fn, *args, **kwargs)
