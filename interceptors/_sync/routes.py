"""Sends a call to the threads that should run it, or refuses it where it stands.

This runs on gRPC's one serving thread until a job is handed to a worker, so none of it may block or raise.
Admission happens in `submit`, since that is the only point from which a release is certain: grpcio skips
the handler of a call that expired, was cancelled or has no valid message.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .. import _grpcio, _threads, _wire
from .._exit import EXIT
from .._refusals import Refused
from .._server import answers
from .._server.call import ServerCall
from .._server.intake import Pause
from .handler import Handler

# These calls take microseconds, unless a caller is slow to send the request that grpcio waits for.
_REFUSERS = _threads.Workers("guard-refusals", most=32, if_stuck=1000, daemon=True)
_DONE: Future[None] = Future()
_DONE.set_result(None)


class Route(ThreadPoolExecutor):
    """Stands in for one call's thread pool. grpcio accepts only this base class; none of it is used."""

    taken = False
    _timer: _threads.Timer | None = None
    _native: _grpcio.SyncCall | None = None

    def __init__(self, call: ServerCall, workers: _threads.Workers | ThreadPoolExecutor) -> None:
        """`workers` are its compartment's, or else the server's own pool."""
        self._call = call
        self._workers = workers

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call, admission = self._call, self._call.admission
        self.taken = True
        self._native = native = _grpcio.sync_call(args, Handler)
        patience = None
        if admission is not None:
            at = call.likely_deadline(native.time_remaining() if native else None)
            if at is not None and at <= time.monotonic():
                admission.refused = Refused(_wire.EXPIRED, "the deadline had passed when it arrived")
            elif EXIT.refusing and self._workers is call.plan.workers:
                admission.refused = Refused(_wire.SHED, "the process is exiting")
            admission.check_rate(native.peer if native else None)
            if admission.refused is None and isinstance(self._workers, ThreadPoolExecutor):
                return self._workers.submit(fn, *args, **kwargs)
        self._job: tuple[Any, ...] | None = fn, args, kwargs
        self._done: Future[None] = Future()
        if admission is not None:
            patience = admission.enter(at, self._dispatch, unread=True)
        if patience is None:
            self._dispatch()
        elif patience == 0:
            self._time_out()
        elif patience < math.inf:
            self._timer = _threads.later(patience, self._time_out)
        return self._done

    def _time_out(self) -> None:
        assert self._call.admission is not None
        if self._call.admission.stop_waiting():
            self._dispatch()

    def _dispatch(self) -> None:
        call, admission = self._call, self._call.admission
        if admission is not None:
            admission.after_waiting()
        if admission is None or admission.refused is None:
            assert isinstance(self._workers, _threads.Workers)
            self._workers.run(self._run)
        elif self._native is None:
            _REFUSERS.run(self._run)
        elif call.plan.reports(admission.refused):  # an exporter or a log handler may block
            _REFUSERS.run(self._refuse)
        else:
            self._refuse()

    def _refuse(self) -> None:
        """Answers with no hand-off to another thread, and without waiting for the request."""
        call, native = self._call, self._native
        assert native is not None
        if native.is_active():
            call.read_deadline(native.time_remaining())
            refused = call.start()
            assert refused is not None
            call.finish(_wire.STATUS_OF[refused.reason])
            trailers = answers.trailers(call, None, failed=True)
            if not native.abort(refused.code, refused.details(call.method), trailers):
                _REFUSERS.run(self._run)
                return
        self._end()

    def _run(self) -> None:
        call = self._call
        try:
            assert self._job is not None
            self._job[0](*self._job[1], **self._job[2])
        finally:
            self._end()
            pause = call.admission.pause(call.intake) if call.admission else None
            call.release()
        while pause is not None:
            time.sleep(Pause.TICK)
            if pause.caught_up():
                break

    def _end(self) -> None:
        call, native = self._call, self._native
        if not call.finished:
            call.at = call.likely_deadline(native.time_remaining() if native else None)
            call.dropped()
        self._job = self._native = None  # they lead back to us, through the handler
        if self._timer is not None:
            self._timer.cancel()
        self._done.set_result(None)


class Refuser(ThreadPoolExecutor):
    """Both the handler and the pool of a call that was refused at first sight."""

    __name__ = Handler.__name__
    taken = False

    def __init__(self, refused: Refused, method: str, metadata: _wire.Pairs) -> None:
        self._answer = refused.code, refused.details(method), refused.trailers(method, metadata)

    @property
    def experimental_thread_pool(self) -> Refuser:
        return self

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.taken = True
        native = _grpcio.sync_call(args, Refuser)
        if native is None or not native.abort(*self._answer):
            _REFUSERS.run(lambda: fn(*args, **kwargs))
        return _DONE

    def __call__(self, request: Any, context: Any) -> None:
        code, details, trailers = self._answer
        own = _grpcio.status_set(context)[1]  # an outer interceptor may have set some
        context.set_trailing_metadata((*(() if own is _grpcio.UNKNOWN else own or ()), *trailers))
        context.abort(code, details)


class DispatchingExecutor(ThreadPoolExecutor):
    """A server's pool that sends calls to their compartments even when an outer interceptor hides those."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # This follows `intercept_service` on the serving thread, so a thread-local carries the route.
        route: Route | Refuser | None = vars(_threads.local()).pop("route", None)
        if route is None or route.taken:
            return super().submit(fn, *args, **kwargs)
        return route.submit(fn, *args, **kwargs)
