"""The aio client's interceptors. grpcio registers an object for one shape only, so there are four."""

from __future__ import annotations

import asyncio
import atexit
import functools
from collections.abc import Callable
from typing import Any

from grpc import aio

from .._client.attempt import REQUEST_STREAM, RESPONSE_STREAM, UNARY
from .._client.call import ClientCall
from .._client.outgoing import Method
from .._client.plan import ClientPlan
from .._plans.plans import Plans
from .._policies.skew import Skew
from .._private.aio_exit import keep_aio_running
from . import handle, resuming
from .driver import Calls, Driver
from .outcomes import Ended, refusing

atexit.register(keep_aio_running)


@functools.lru_cache(maxsize=1024)
def _method(path: str | bytes, shape: int, skew: Skew) -> Method:
    return Method(path, shape, refusing, skew=skew)


class _Interceptor:
    def __init__(self, plans: Plans[ClientPlan], calls: Calls) -> None:
        self._plans = plans
        self._calls = calls

    async def _begin(
        self, shape: int, kind: Any, continuation: Callable[..., Any], details: Any, request: Any
    ) -> Any:
        if self._calls.cancelled:
            self._calls.finish_cancelled()
        name, timeout, given = details.method, details.timeout, details.metadata or None
        method = _method(name, shape, self._calls.skew)
        call = ClientCall(self._plans[name], method, request, timeout, given, details.wait_for_ready)

        def send(request: Any, *, timeout: float | None, metadata: Any) -> Any:
            if metadata is None:
                if timeout == details.timeout and not given:
                    return continuation(details, request)
                metadata = aio.Metadata()
            rest = metadata, details.credentials, details.wait_for_ready
            return continuation(aio.ClientCallDetails(name, timeout, *rest), request)

        driver = Driver(call, send, request, given, loop := asyncio.get_running_loop(), self._calls)
        if call.plan.resume is not None and kind in (handle.UnaryStreamCall, handle.StreamStreamCall):
            kind = resuming.prepare(driver, request, loop)
        if (attempt := driver.start()) is not None:
            try:
                rpc = await driver.send(attempt)
            except aio.AioRpcError as error:
                rpc = Ended(error)
            except BaseException as fault:
                call.abort(attempt, fault)
                raise
            driver.follow(attempt, rpc)
        return kind(driver)


class _UnaryUnary(_Interceptor, aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await self._begin(UNARY, handle.UnaryUnaryCall, continuation, client_call_details, request)


class _UnaryStream(_Interceptor, aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        kind = handle.UnaryStreamCall
        return await self._begin(RESPONSE_STREAM, kind, continuation, client_call_details, request)


class _StreamUnary(_Interceptor, aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        kind = handle.StreamUnaryCall
        return await self._begin(REQUEST_STREAM, kind, continuation, client_call_details, request_iterator)


class _StreamStream(_Interceptor, aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        kind = handle.StreamStreamCall
        return await self._begin(REQUEST_STREAM, kind, continuation, client_call_details, request_iterator)


def interceptors(plans: Plans[ClientPlan]) -> list[aio.ClientInterceptor]:
    calls = Calls()
    return [kind(plans, calls) for kind in (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)]
