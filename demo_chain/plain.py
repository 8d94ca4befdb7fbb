"""The chain with guards off, as such code is often written: fixed timeouts, retry loops, errors passed up.

These are interceptors so that the services are the same code either way. They also make spans.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from opentelemetry import propagate
from opentelemetry.trace import Span, SpanKind

from .plan import Plain
from .telemetry import TRACER

TIME_LEFT = "demo.time_left"
QUEUE_WAIT = "demo.queue_wait"
STATUS = "rpc.status_code"

_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_NO_DEADLINE = 1e9  # seconds; a sync server gives more than this for none
_PAUSE = 0.005


@contextmanager
def _attempt(method: str, timeout: float) -> Iterator[tuple[Span, list[tuple[str, str]]]]:
    attributes: dict[str, str | float] = {TIME_LEFT: timeout, STATUS: "CANCELLED"}
    with TRACER.start_as_current_span(method[1:], None, SpanKind.CLIENT, attributes) as span:
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield span, list(headers.items())


def _with_trace_headers(details: Any) -> Any:
    """All that a stream needs: it has no timeout that would suit, and nothing to retry it by."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return details._replace(metadata=list(headers.items()))


class Client(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, hop: Plain) -> None:
        self._hop = hop

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        details, timeout = client_call_details, self._hop.timeout
        for attempt in range(self._hop.attempts):
            if attempt:
                time.sleep(_PAUSE)
            with _attempt(details.method, timeout) as (span, headers):
                call = continuation(details._replace(timeout=timeout, metadata=headers), request)
                span.set_attribute(STATUS, call.code().name)
            if call.code() not in _RETRIED:
                break
        return call

    def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return continuation(_with_trace_headers(client_call_details), request)


class AioStreamClient(grpc.aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await continuation(_with_trace_headers(client_call_details), request)


class AioClient(grpc.aio.UnaryUnaryClientInterceptor):
    def __init__(self, hop: Plain) -> None:
        self._hop = hop

    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        details, began = client_call_details, time.monotonic()
        for attempt in range(self._hop.attempts):
            if attempt:
                await asyncio.sleep(_PAUSE)
            timeout = self._hop.timeout
            if details.timeout is not None:  # the load generator's, over all attempts
                timeout = min(timeout, began + details.timeout - time.monotonic())
                if attempt and timeout <= 0:
                    break
            with _attempt(details.method.decode(), timeout) as (span, headers):
                metadata = grpc.aio.Metadata(*headers)
                call = await continuation(details._replace(timeout=timeout, metadata=metadata), request)
                try:
                    await call
                    code = grpc.StatusCode.OK
                except grpc.aio.AioRpcError as error:
                    code = error.code()
                span.set_attribute(STATUS, code.name)
            if code not in _RETRIED:
                break
        return call


@contextmanager
def _serving(details: Any, context: Any, arrived: int) -> Iterator[None]:
    waited, left = (time.time_ns() - arrived) / 1e9, context.time_remaining()
    times = {QUEUE_WAIT: waited} | ({} if left is None or left > _NO_DEADLINE else {TIME_LEFT: left + waited})
    with TRACER.start_as_current_span(
        details.method[1:],
        propagate.extract(dict(details.invocation_metadata)),
        SpanKind.SERVER,
        times,
        start_time=arrived,
        record_exception=False,
    ) as span:
        status = "CANCELLED"
        try:
            yield
            status = "OK"
        except Exception:
            status = (context.code() or grpc.StatusCode.UNKNOWN).name
            raise
        finally:
            span.set_attribute(STATUS, status)


class Server(grpc.ServerInterceptor):
    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, arrived = continuation(handler_call_details), time.time_ns()
        if handler is None or not handler_call_details.method.startswith("/demo."):
            return handler

        def stream(request: Any, context: Any) -> Iterator[Any]:
            with _serving(handler_call_details, context, arrived):
                try:
                    yield from handler.unary_stream(request, context)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

        def behavior(request: Any, context: Any) -> Any:
            with _serving(handler_call_details, context, arrived):
                try:
                    return handler.unary_unary(request, context)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

        return handler._replace(unary_unary=behavior, unary_stream=stream)


class AioServer(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, arrived = await continuation(handler_call_details), time.time_ns()
        if handler is None or not handler_call_details.method.startswith("/demo."):
            return handler

        async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
            with _serving(handler_call_details, context, arrived):
                try:
                    async for response in handler.unary_stream(request, context):
                        yield response
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details())

        async def behavior(request: Any, context: Any) -> Any:
            with _serving(handler_call_details, context, arrived):
                try:
                    return await handler.unary_unary(request, context)
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details())

        return handler._replace(unary_unary=behavior, unary_stream=stream)
