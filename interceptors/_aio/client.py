"""The aio client's interceptors. grpcio registers an object for one shape only, so there are four."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from grpc import aio

from .. import _log as log
from .._client.call import ClientCall
from .._client.outgoing import REQUEST_STREAM, RESPONSE_STREAM, UNARY
from .._plans.client import ClientPlan
from .._plans.plans import Plans
from .outcomes import Ended, last_error
from .stream import Stream
from .waiting import Signal


async def _attempt(call: ClientCall, continuation: Callable[..., Any], details: Any, request: Any) -> Any:
    """Sends the next attempt, or returns None if it is refused."""
    if call.plan.limited:
        while (seconds := call.prepare((signal := Signal()).set)) is not None:
            await signal.wait(seconds)
    else:
        call.prepare()
    if call.refused is not None:
        return None
    if call.headers or call.timeout != details.timeout or details.metadata:
        # An older grpcio passes a caller's pairs on as they are, and Metadata would sort them by key.
        as_given = details.metadata and not isinstance(details.metadata, aio.Metadata)
        metadata = call.headers if as_given else aio.Metadata(*call.headers)
        details = aio.ClientCallDetails(
            details.method, call.timeout, metadata, details.credentials, details.wait_for_ready
        )
    return await continuation(details, request)


async def _degrade(call: ClientCall, error: BaseException) -> Any:
    assert call.degrader is not None
    response = call.degrader.answer(error, can_await=True)
    try:
        return await response if inspect.isawaitable(response) else response
    except Exception:
        log.sparingly("fallback", logging.ERROR, "The fallback of %r failed", call.plan.name, trace=True)
        return None


class _Interceptor:
    def __init__(self, plans: Plans[ClientPlan]) -> None:
        self._plans = plans

    async def _stream(
        self, shape: int, continuation: Any, details: Any, request: Any, *, responds_once: bool
    ) -> Any:
        call = ClientCall(
            self._plans[details.method], details.method, shape, request, details.timeout, details.metadata
        )
        send, stream = partial(_attempt, call, continuation, details, request), None
        try:
            if (attempt := await send()) is None:
                return Ended(last_error(call))
            stream = Stream(call, attempt, send, responds_once=responds_once)
            return stream
        finally:
            if stream is None:
                call.finish()


class _UnaryUnary(_Interceptor, aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        details = client_call_details
        call = ClientCall(
            self._plans[details.method], details.method, UNARY, request, details.timeout, details.metadata
        )
        try:
            while True:
                try:
                    if (attempt := await _attempt(call, continuation, details, request)) is None:
                        break
                    response = await attempt
                except aio.AioRpcError as error:
                    delay = call.failed(error)
                else:
                    call.succeeded(
                        response, await attempt.trailing_metadata() if call.wants_trailers else None
                    )
                    return attempt
                if delay is None:
                    break
                await asyncio.sleep(delay)
            last = last_error(call)
            if call.degrader is not None and (response := await _degrade(call, last)) is not None:
                return Ended(response=response, trailers=call.degraded())
            return Ended(last)
        finally:
            if not call.finished:
                call.finish()


class _UnaryStream(_Interceptor, aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await self._stream(
            RESPONSE_STREAM, continuation, client_call_details, request, responds_once=False
        )


class _StreamUnary(_Interceptor, aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        return await self._stream(
            REQUEST_STREAM, continuation, client_call_details, request_iterator, responds_once=True
        )


class _StreamStream(_Interceptor, aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        return await self._stream(
            REQUEST_STREAM, continuation, client_call_details, request_iterator, responds_once=False
        )


def interceptors(plans: Plans[ClientPlan]) -> list[aio.ClientInterceptor]:
    return [_UnaryUnary(plans), _UnaryStream(plans), _StreamUnary(plans), _StreamStream(plans)]
