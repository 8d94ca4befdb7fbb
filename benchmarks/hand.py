"""What a careful team assembles from grpc-interceptor, tenacity, pybreaker and a semaphore (unary calls)."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import grpc
import pybreaker
import tenacity
from grpc_interceptor import AsyncServerInterceptor, ClientCallDetails, ClientInterceptor, ServerInterceptor

from .retry_settings import ATTEMPTS, BACKOFF, RETRIED

_OUTAGES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


def _code(error: Any) -> grpc.StatusCode | None:
    return error.code() if isinstance(error, grpc.RpcError) else None


def _out_of_time(state: tenacity.RetryCallState) -> bool:
    deadline = state.kwargs["deadline"]
    return deadline is not None and time.monotonic() + state.upcoming_sleep >= deadline


_retrying = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: _code(error) in RETRIED),
    stop=lambda state: state.attempt_number >= ATTEMPTS or _out_of_time(state),
    wait=tenacity.wait_exponential(BACKOFF) + tenacity.wait_random(0, BACKOFF / 5),
    reraise=True,
)


class _Client:
    """One deadline over all attempts, and a breaker for each method that ignores refusals."""

    def __init__(self, breakers: bool) -> None:
        self._on = breakers
        self._breakers: dict[object, pybreaker.CircuitBreaker] = defaultdict(
            lambda: pybreaker.CircuitBreaker(
                10, 5, exclude=[lambda error: _code(error) not in _OUTAGES], throw_new_error_on_trip=False
            )
        )

    def _breaker(self, details: Any) -> AbstractContextManager[Any]:
        return self._breakers[details.method].calling() if self._on else nullcontext()


def _deadline(details: Any) -> float | None:
    return None if details.timeout is None else time.monotonic() + details.timeout


class SyncClient(_Client, ClientInterceptor):
    def intercept(self, method: Any, request_or_iterator: Any, call_details: Any) -> Any:
        return self._attempt(method, request_or_iterator, call_details, deadline=_deadline(call_details))

    @_retrying
    def _attempt(self, method: Any, request: Any, details: Any, *, deadline: float | None) -> Any:
        if deadline is not None:
            details = ClientCallDetails(*details)._replace(timeout=deadline - time.monotonic())
        with self._breaker(details):
            call = method(request, details)
            call.result()
        return call


class AioClient(_Client, grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        details = client_call_details
        try:
            return await self._attempt(continuation, request, details, deadline=_deadline(details))
        except pybreaker.CircuitBreakerError as error:
            empty = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, empty, empty, str(error)) from None

    @_retrying
    async def _attempt(self, continuation: Any, request: Any, details: Any, *, deadline: float | None) -> Any:
        if deadline is not None:
            details = details._replace(timeout=deadline - time.monotonic())
        with self._breaker(details):
            call = await continuation(details, request)
            await call
        return call


class _Server:
    """A semaphore for each service that never waits. It isolates, given a pool larger than `limit`."""

    def __init__(self, limit: int) -> None:
        self._slots: dict[str, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(limit))


class SyncServer(_Server, ServerInterceptor):
    def intercept(self, method: Any, request_or_iterator: Any, context: Any, method_name: str) -> Any:
        slots = self._slots[method_name.rpartition("/")[0]]
        if context.time_remaining() == 0:
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "expired")
        if not slots.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        try:
            return method(request_or_iterator, context)
        finally:
            slots.release()


class AioServer(_Server, AsyncServerInterceptor):
    async def intercept(self, method: Any, request_or_iterator: Any, context: Any, method_name: str) -> Any:
        slots = self._slots[method_name.rpartition("/")[0]]
        if context.time_remaining() == 0:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "expired")
        if not slots.acquire(blocking=False):
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        try:
            return await method(request_or_iterator, context)
        finally:
            slots.release()
