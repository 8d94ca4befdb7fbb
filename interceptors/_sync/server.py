"""The sync server's interceptor, and the routing of each call to the threads that should run it.

Everything here runs on gRPC's one serving thread until a job is handed to a worker, so none of it may block
or raise. Admission happens in `submit`, since that is the only point from which a release is certain: grpcio
skips the handler of a call that expired, was cancelled or has no valid message.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from .. import _grpcio, _threads
from .._config.table import HEALTH_CHECK
from .._plans.plans import Plans
from .._plans.server import ServerPlan
from .._server.handlers import behavior_of, with_behavior
from .._server.intake import Breather, Intake
from .server_call import SyncServerCall

# These calls take microseconds, unless a caller is slow to send the request that grpcio waits for.
_REFUSERS = _threads.Workers("guard-refusals", most=32, if_stuck=1000, daemon=True)
_HEALTH = _threads.Workers("guard-health", most=2, if_stuck=1000)


class _Route(ThreadPoolExecutor):
    """Stands in for one call's thread pool. grpcio accepts only this base class; none of it is used."""

    def __init__(self, call: SyncServerCall, workers: _threads.Workers) -> None:
        self._call = call
        self._workers = workers
        self._timer: _threads.Timer | None = None

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = self._call
        self._future: Future[Any] = Future()
        self._job = partial(fn, *args, **kwargs)
        future, call.submitted = self._future, True
        patience = call.enter(call.likely_deadline(), self._dispatch)
        if patience is None:
            self._dispatch()
        elif patience == 0:
            self._time_out()
        elif patience < math.inf:
            self._timer = _threads.later(patience, self._time_out)
        return future

    @property
    def taken(self) -> bool:
        return self._call.submitted

    def _time_out(self) -> None:
        if self._call.stop_waiting():
            self._dispatch()

    def _dispatch(self) -> None:
        call = self._call
        call.after_waiting()
        call.expect_request()
        (_REFUSERS if call.refused else self._workers).run(self._run)

    def _run(self) -> None:
        call, began = self._call, time.thread_time()
        try:
            self._job()
        finally:
            del self._job
            if self._timer is not None:
                self._timer.cancel()
            self._future.set_result(None)
            call.dropped()
            breather = call.breather(time.thread_time() - began)
            call.release()
        while breather is not None:
            time.sleep(Breather.TICK)
            if breather.caught_up():
                break


class _Routed:
    """The function that grpcio calls, with the pool to call it on. Apart, so that no cycle holds the call."""

    __name__ = SyncServerCall.__name__

    def __init__(self, call: SyncServerCall) -> None:
        self._call = call

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)


class DispatchingExecutor(ThreadPoolExecutor):
    """A server's pool that sends calls to their compartments even when an outer interceptor hides those."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # This follows `intercept_service` on the serving thread, so a thread-local carries the route.
        route: _Route | None = vars(_threads.local()).pop("route", None)
        if route is None or route.taken:
            return super().submit(fn, *args, **kwargs)
        return route.submit(fn, *args, **kwargs)


class ServerInterceptor(grpc.ServerInterceptor):
    def __init__(self, plans: Plans[ServerPlan]) -> None:
        self._plans = plans
        self._intake = Intake()

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None:
            _threads.local().route = None
            return None
        method, intake = handler_call_details.method, self._intake
        plan = self._plans[method]
        call = SyncServerCall(plan, method, handler_call_details.invocation_metadata or (), intake)
        call.behavior = behavior = behavior_of(handler)
        if handler.request_streaming or handler.response_streaming:
            call.streams, call.responds_once = True, not handler.response_streaming
        route = self._route(call) if plan.limited or method == HEALTH_CHECK else None
        _threads.local().route = route
        guarded: Any = call
        if route is None:
            intake.pooled = call.pooled = intake.pooled + 1
        else:
            guarded = _Routed(call)
        if route is not None or getattr(behavior, "__dict__", None):
            _grpcio.direct(guarded, behavior, route)
        return with_behavior(handler, guarded)

    def _route(self, call: SyncServerCall) -> _Route | None:
        plan, at = call.plan, call.check_rate_early()
        if not plan.enforce:
            call.enter(at, call.release)
            return None
        if plan.gate is not None:
            return _Route(call, plan.workers)
        if call.refused is not None:
            return _Route(call, _REFUSERS)
        return _Route(call, _HEALTH) if call.method == HEALTH_CHECK else None
