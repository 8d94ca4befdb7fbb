"""The chain with guards off, as such code is often written: fixed timeouts, retry loops, errors passed up.

These are interceptors so that the services are the same code either way. They also make spans.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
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
_PAUSE = 0.005


@contextmanager
def _attempt(method: str, timeout: float) -> Iterator[tuple[Span, list[tuple[str, str]]]]:
    attributes: dict[str, str | float] = {TIME_LEFT: timeout, STATUS: "CANCELLED"}
    with TRACER.start_as_current_span(method[1:], None, SpanKind.CLIENT, attributes) as span:
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield span, list(headers.items())


class Client(grpc.UnaryUnaryClientInterceptor):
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
    waited = (time.time_ns() - arrived) / 1e9
    with TRACER.start_as_current_span(
        details.method[1:],
        propagate.extract(dict(details.invocation_metadata)),
        SpanKind.SERVER,
        {TIME_LEFT: (context.time_remaining() or 0) + waited, QUEUE_WAIT: waited},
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
        if handler is None or handler.unary_unary is None:
            return handler

        def behavior(request: Any, context: Any) -> Any:
            with _serving(handler_call_details, context, arrived):
                try:
                    return handler.unary_unary(request, context)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

        return handler._replace(unary_unary=behavior)


class AioServer(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, arrived = await continuation(handler_call_details), time.time_ns()
        if handler is None or handler.unary_unary is None:
            return handler

        async def behavior(request: Any, context: Any) -> Any:
            with _serving(handler_call_details, context, arrived):
                try:
                    return await handler.unary_unary(request, context)
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details())

        return handler._replace(unary_unary=behavior)
