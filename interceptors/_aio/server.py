"""The aio server's interceptor. grpcio dispatches on the kind of a handler function, so wrappers keep it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from .._plans.plans import Plans
from .._plans.server import ServerPlan
from .._server.handlers import behavior_of, with_behavior
from .._server.intake import Intake
from .async_call import AsyncCall
from .plain_call import PlainCall


class ServerInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, plans: Plans[ServerPlan]) -> None:
        self._plans = plans
        self._intake = Intake()

    async def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        method, behavior = handler_call_details.method, behavior_of(handler)
        metadata = handler_call_details.invocation_metadata or ()
        plan = self._plans[method]
        guarded: Any
        if inspect.iscoroutinefunction(behavior):
            call = AsyncCall(plan, method, metadata, self._intake)
            guarded = call.writer if handler.response_streaming else call.unary
        elif inspect.isasyncgenfunction(behavior):
            call = AsyncCall(plan, method, metadata, self._intake)
            guarded = call.generator
        else:
            return await self._plain(handler, PlainCall(plan, method, metadata, self._intake))
        call.behavior = behavior
        if handler.request_streaming or handler.response_streaming:
            call.streams = True
        return with_behavior(handler, guarded)

    async def _plain(self, handler: Any, call: PlainCall) -> Any:
        """Waits here, on the loop, so that a waiting call holds no thread."""
        call.behavior = behavior_of(handler)
        call.streams = handler.request_streaming or handler.response_streaming
        call.watch()
        await call.wait_for_slot(call.check_rate_early())
        if call.refused is not None and call.plan.enforce:
            return with_behavior(handler, call.refuser)
        if call.ticket is None or not call.plan.enforce:
            self._intake.pooled = call.pooled = self._intake.pooled + 1
        guarded = with_behavior(handler, call.generator if handler.response_streaming else call.unary)
        if not handler.request_streaming and call.expect_request():
            # Not the handler's start, which also waits for a thread.
            return guarded._replace(request_deserializer=partial(call.parse, handler.request_deserializer))
        return guarded
