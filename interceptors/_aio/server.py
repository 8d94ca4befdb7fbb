"""The aio server's interceptor. grpcio dispatches on the kind of a handler function, so wrappers keep it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import grpc

from .._config.table import HEALTH_CHECK
from .._plans.plans import Plans
from .._private import grpcio
from .._refusals import Refused
from .._server.admission import precheck
from .._server.call import ServerCall
from .._server.handlers import behavior_of, with_behavior
from .._server.hello import Hello, is_asked
from .._server.intake import Intake
from .._server.plan import ServerPlan
from .async_handler import AsyncHandler
from .plain_handler import PlainHandler

_STREAMING = SimpleNamespace(
    request_streaming=True, response_streaming=True, request_deserializer=None, response_serializer=None
)


def _refusing(code: grpc.StatusCode, refused: Refused, method: str, metadata: Any) -> Any:
    """It is declared to stream both ways, so that grpcio neither waits for a request nor sends a response."""

    async def refuse(requests: Any, context: Any) -> None:
        context.set_code(code)  # cheaper than `abort`, which raises
        context.set_details(refused.details(method))
        context.set_trailing_metadata(refused.trailers(method, metadata))

    return with_behavior(_STREAMING, refuse)


class ServerInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, plans: Plans[ServerPlan]) -> None:
        self._plans = plans
        self._intake = Intake(plans)

    async def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        if handler_call_details.method == HEALTH_CHECK and is_asked(handler_call_details.invocation_metadata):
            return Hello(self._intake).handler(aio=True)
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata or ()
        plan = self._plans[method]
        may_turn_away = plan.stages and not self._intake.draining
        if may_turn_away and grpcio.is_outermost() and (refused := precheck(plan, metadata)):
            self._intake.arrived += 1
            return _refusing(plan.refusal_codes[refused.reason], refused, method, metadata)
        streams = bool(handler.request_streaming or handler.response_streaming)
        behavior = behavior_of(handler) if streams else handler.unary_unary
        call = ServerCall(plan, method, metadata, self._intake, behavior, streams)
        if streams and handler.response_streaming:
            call.responds_with_a_stream()
        function = getattr(behavior, "__func__", behavior)  # `inspect` takes several calls to tell the usual
        is_async_def = type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE
        if is_async_def or inspect.iscoroutinefunction(behavior):
            guarded = AsyncHandler(call, handler)
            return with_behavior(handler, guarded.writer if handler.response_streaming else guarded.unary)
        if inspect.isasyncgenfunction(behavior):
            return with_behavior(handler, AsyncHandler(call, handler).generator)
        return await self._plain(handler, call)

    async def _plain(self, handler: Any, call: ServerCall) -> Any:
        plain, plan = PlainHandler(call, handler), call.plan
        if plan.stages:
            await plain.admit()
            if call.refused is not None and plan.enforce:
                return with_behavior(handler, plain.refuser)
        if plan.compartment is None or not plan.enforce:
            self._intake.pooled = call.pooled = self._intake.pooled + 1
        responder = plain.generator if call.first_by is None else plain.timed_generator
        guarded = with_behavior(handler, plain.unary if call.responds_once else responder)
        if plan.sheds and call.unread:  # the handler's start also waits for a thread
            return guarded._replace(request_deserializer=partial(plain.parse, handler.request_deserializer))
        return guarded
