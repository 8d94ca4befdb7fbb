"""Tools for testing your own policies: a clock that you move, and a server that fails on demand."""

from __future__ import annotations

import asyncio
import inspect
import random
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

import grpc

from . import _checks as checks
from ._private import grpcio
from ._server.handlers import behavior_of, with_behavior

__all__ = ["Faults", "ManualClock"]

_DETAILS = "injected fault"


class ManualClock:
    """A guard's `clock=` that moves only when told to.

    It drives the state of policies: breakers, budgets and rate limits. Deadlines and waits are real time.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._lock = threading.Lock()

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: checks.Duration) -> None:
        """Moves the clock forward."""
        step = checks.seconds("ManualClock.advance: seconds", seconds, zero=True)
        with self._lock:
            self._now += step


class _Fault(NamedTuple):
    delay: float
    status: grpc.StatusCode | None

    def inject(self, context: Any) -> bool:
        """Whether the handler may run. On an aio server, an older grpcio's `abort` does not raise."""
        status = self.status
        if self.delay:
            ended, left = threading.Event(), context.time_remaining()
            if context.add_callback(ended.set) is False:
                ended.set()
            expires = left is not None and left < self.delay
            if ended.wait(left if expires else self.delay) or expires:
                status = grpc.StatusCode.DEADLINE_EXCEEDED
        if status is not None:
            context.abort(status, _DETAILS)
        return status is None

    async def inject_async(self, context: Any) -> None:
        if self.delay:
            await asyncio.sleep(self.delay)
        if self.status is not None:
            await context.abort(self.status, _DETAILS)


class Faults:
    """Makes a `share` of a server's calls wait `delay` seconds, and then fail if a `status` is given.

    The fault comes just before the handler. The same `seed` picks the same calls, by order of arrival.
    `calls` counts the calls that arrived, and `injected` those that were picked.
    """

    def __init__(
        self,
        *,
        delay: checks.Duration = 0.0,
        status: str | grpc.StatusCode | None = None,
        share: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.calls = 0
        self.injected = 0
        self._random = random.Random(checks.whole("Faults.seed", seed, 0, 2**64))
        self._lock = threading.Lock()
        self.set(delay=delay, status=status, share=share)

    def set(
        self, *, delay: checks.Duration = 0.0, status: str | grpc.StatusCode | None = None, share: float = 1.0
    ) -> None:
        """Replaces the fault for calls that arrive from now on. With no arguments, the server is healthy."""
        code = None if status is None else grpc.StatusCode[checks.code("Faults.status", status)]
        fault = _Fault(checks.seconds("Faults.delay", delay, zero=True), code)
        share = checks.number("Faults.share", share, 0, 1)
        with self._lock:
            self._fault, self._share = fault, share if any(fault) else 0.0

    def interceptor(self) -> grpc.ServerInterceptor:
        """For `grpc.server`. List it after a guard's, so that the guard takes the fault for the handler's."""
        return _Interceptor(self._pick)

    def aio_interceptor(self) -> grpc.aio.ServerInterceptor:
        """For `grpc.aio.server`. List it after a guard's."""
        return _AioInterceptor(self._pick)

    def _pick(self) -> _Fault | None:
        with self._lock:
            self.calls += 1
            if self._random.random() >= self._share:
                return None
            self.injected += 1
            return self._fault


class _Interceptor(grpc.ServerInterceptor):
    def __init__(self, pick: Callable[[], _Fault | None]) -> None:
        self._pick = pick

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None or (fault := self._pick()) is None:
            return handler
        return with_behavior(handler, _plain(fault, behavior_of(handler)))


class _AioInterceptor(grpc.aio.ServerInterceptor):
    """grpcio dispatches on the kind of a handler function, so the wrapper is of the same kind."""

    def __init__(self, pick: Callable[[], _Fault | None]) -> None:
        self._pick = pick

    async def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or (fault := self._pick()) is None:
            return handler
        behavior = behavior_of(handler)

        async def coroutine(request: Any, context: Any) -> Any:
            await fault.inject_async(context)
            return await behavior(request, context)

        async def async_generator(request: Any, context: Any) -> AsyncIterator[Any]:
            await fault.inject_async(context)
            async for response in behavior(request, context):
                yield response

        def generator(request: Any, context: Any) -> Iterator[Any]:
            if fault.inject(context):
                yield from behavior(request, context)

        if inspect.iscoroutinefunction(behavior):
            return with_behavior(handler, coroutine)
        if inspect.isasyncgenfunction(behavior):
            return with_behavior(handler, async_generator)
        return with_behavior(handler, generator if handler.response_streaming else _plain(fault, behavior))


def _plain(fault: _Fault, behavior: Callable[..., Any]) -> Callable[..., Any]:
    def faulty(request: Any, context: Any, *rest: Any) -> Any:
        return behavior(request, context, *rest) if fault.inject(context) else None

    grpcio.direct(faulty, behavior, None)
    return faulty
