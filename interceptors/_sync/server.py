"""The sync server's interceptor. It runs on gRPC's one serving thread, so none of it may block or raise."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

import grpc

from .. import _grpcio, _threads
from .._config.table import HEALTH_CHECK
from .._plans.plans import Plans
from .._plans.server import ServerPlan
from .._server import turnaway
from .._server.call import ServerCall
from .._server.handlers import behavior_of, with_behavior
from .._server.intake import Intake
from .handler import Handler
from .routes import Refuser, Route

_OWN_THREADS = frozenset({HEALTH_CHECK, "/grpc_guards.v1.Status/Get"})  # these must answer under overload
_HEALTH = _threads.Workers("guard-health", most=2, if_stuck=1000)


class ServerInterceptor(grpc.ServerInterceptor):
    def __init__(self, plans: Plans[ServerPlan]) -> None:
        self._plans = plans
        self._intake = Intake(plans)

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler, local = continuation(handler_call_details), _threads.local()
        if handler is None:
            local.route = None
            return None
        method, intake = handler_call_details.method, self._intake
        plan, metadata = self._plans[method], handler_call_details.invocation_metadata or ()
        if plan.limited and not intake.draining and (refused := turnaway.refusal(plan, metadata)):
            intake.arrived += 1
            local.route = refuser = Refuser(refused, method, metadata)
            return with_behavior(handler, refuser)
        behavior = behavior_of(handler)
        streams = bool(handler.request_streaming or handler.response_streaming)
        call = ServerCall(plan, method, metadata, intake, behavior, streams)
        guarded = Handler(call)
        if streams:
            guarded.takes_a_stream = bool(handler.request_streaming)
            guarded.responds_once = not handler.response_streaming
        local.route = route = _route(call, local) if plan.limited or method in _OWN_THREADS else None
        if route is None or (plan.gate is None and method not in _OWN_THREADS):
            intake.pooled = call.pooled = intake.pooled + 1
        if route is not None or getattr(behavior, "__dict__", None):
            _grpcio.direct(guarded, behavior, route)
        return with_behavior(handler, guarded)


def _route(call: ServerCall, local: Any) -> Route | None:
    plan, admission = call.plan, call.admission
    if admission is None:
        return Route(call, _HEALTH) if plan.enforce else None
    if not hasattr(local, "pool"):  # each server has a serving thread of its own
        local.pool = _grpcio.servers_pool()
    pool = getattr(call.behavior, "experimental_thread_pool", None) or local.pool
    if plan.gate is not None:
        admission.threaded = True
        plan.gate.start_from(_grpcio.pool_size(local.pool))
    if plan.enforce and plan.gate is not None:
        return Route(call, plan.workers)
    at = call.likely_deadline()
    if at is None or at > monotonic():  # an expired call uses no token
        admission.check_rate()
    if not plan.enforce:
        admission.blind = True
        admission.enter(at, call.release)
        return None
    if call.method in _OWN_THREADS or admission.refused is not None:
        return Route(call, _HEALTH)
    # Only `submit` can tell the peer.
    return Route(call, pool) if pool and plan.buckets and plan.buckets.policy.per == "peer" else None
