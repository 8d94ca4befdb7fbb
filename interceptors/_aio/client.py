"""The aio client's interceptors. grpcio registers an object for one shape only, so there are four."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from grpc import aio

from .._client.attempt import REQUEST_STREAM, RESPONSE_STREAM, UNARY, Attempt
from .._client.call import ClientCall
from .._client.outgoing import Method
from .._client.plan import ClientPlan
from .._plans.plans import Plans
from . import handle
from .driver import Calls, Driver
from .outcomes import Ended, refusing


class _Interceptor:
    def __init__(self, plans: Plans[ClientPlan]) -> None:
        self._plans = plans
        self._calls = Calls()

    async def _begin(
        self, shape: int, continuation: Callable[..., Any], details: Any, request: Any
    ) -> Driver:
        name, timeout, given = details.method, details.timeout, details.metadata
        method = Method(name, shape, refusing)
        call = ClientCall(self._plans[name], method, request, timeout, given, details.wait_for_ready)

        async def send(request: Any, attempt: Attempt) -> Any:
            if not (attempt.metadata or given or attempt.timeout != timeout):
                return await continuation(details, request)
            # An older grpcio passes a caller's pairs on as they are, and Metadata would sort them by key.
            as_given = given and not isinstance(given, aio.Metadata)
            metadata = attempt.metadata if as_given else aio.Metadata(*attempt.metadata)
            rest = details.credentials, details.wait_for_ready
            return await continuation(aio.ClientCallDetails(name, attempt.timeout, metadata, *rest), request)

        driver = Driver(call, send, request, asyncio.get_running_loop(), self._calls)
        if (attempt := driver.start()) is not None:
            try:
                rpc = await send(request, attempt)
            except aio.AioRpcError as error:
                rpc = Ended(error)
            except BaseException as fault:
                call.abort(attempt, fault)
                raise
            driver.follow(attempt, rpc)
        return driver


class _UnaryUnary(_Interceptor, aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return handle.UnaryUnaryCall(await self._begin(UNARY, continuation, client_call_details, request))


class _UnaryStream(_Interceptor, aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        driver = await self._begin(RESPONSE_STREAM, continuation, client_call_details, request)
        return handle.UnaryStreamCall(driver)


class _StreamUnary(_Interceptor, aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        driver = await self._begin(REQUEST_STREAM, continuation, client_call_details, request_iterator)
        return handle.StreamUnaryCall(driver)


class _StreamStream(_Interceptor, aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        driver = await self._begin(REQUEST_STREAM, continuation, client_call_details, request_iterator)
        return handle.StreamStreamCall(driver)


def interceptors(plans: Plans[ClientPlan]) -> list[aio.ClientInterceptor]:
    return [_UnaryUnary(plans), _UnaryStream(plans), _StreamUnary(plans), _StreamStream(plans)]
