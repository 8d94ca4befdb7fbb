"""The sync server's interceptor. It runs on gRPC's one serving thread, so none of it may block or raise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import grpc

from .. import _threads
from .._config.table import HEALTH_CHECK
from .._plans.plans import Plans
from .._private import grpcio
from .._server.admission import precheck
from .._server.call import ServerCall
from .._server.handlers import behavior_of, with_behavior
from .._server.hello import Hello, is_asked
from .._server.intake import Intake
from .._server.plan import ServerPlan
from .admitting import AdmittingExecutor, DispatchingExecutor, Refuser
from .executors import PROBES, Feeder
from .handler import Handler

_STATUS = "/grpc_guards.v1.Status/Get"
_PROBES = frozenset({HEALTH_CHECK, _STATUS})  # these must answer under overload


class ServerInterceptor(grpc.ServerInterceptor):
    def __init__(self, plans: Plans[ServerPlan]) -> None:
        self._plans = plans
        self._intake = Intake(plans)

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        if handler_call_details.method == HEALTH_CHECK and is_asked(handler_call_details.invocation_metadata):
            _threads.local().executor = hello = Hello(self._intake)
            return hello.handler(aio=False)
        handler = continuation(handler_call_details)
        if DispatchingExecutor.exists:
            _threads.local().executor = None
        if handler is None:
            return None
        method, intake = handler_call_details.method, self._intake
        plan, metadata = self._plans[method], handler_call_details.invocation_metadata or ()
        if plan.stages and not intake.draining and (refused := precheck(plan, metadata)):
            intake.arrived += 1
            _threads.local().executor = refuser = Refuser(
                plan.refusal_codes[refused.reason], refused, method, metadata
            )
            return with_behavior(handler, refuser)
        streams = bool(handler.request_streaming or handler.response_streaming)
        behavior = behavior_of(handler) if streams else handler.unary_unary
        call = ServerCall(plan, method, metadata, intake, behavior, streams)
        guarded = Handler(call)
        if streams:
            guarded.takes_a_stream = bool(handler.request_streaming)
            if handler.response_streaming:
                call.responds_with_a_stream()
        executor = None
        if plan.stages or method in _PROBES or (streams and call.first_by is not None):
            local = _threads.local()
            local.executor = executor = _executor(call, local)
        if executor is None or (not plan.compartment and executor.feeder is not PROBES) or not plan.enforce:
            intake.pooled = call.pooled = intake.pooled + 1
        if executor is not None or getattr(behavior, "__dict__", None):
            grpcio.direct(guarded, behavior, executor)
        return with_behavior(handler, guarded)


def _executor(call: ServerCall, local: Any) -> AdmittingExecutor | None:
    """Decides where the call is to run. None leaves that to grpcio."""
    plan, behavior = call.plan, call.behavior
    if not hasattr(local, "pool"):  # each server has a serving thread of its own
        local.pool = grpcio.servers_pool()
    if (pool := grpcio.own_pool(behavior) or local.pool) is None:
        return None
    if call.method in _PROBES and _is_stock(call) and plan.enforce and not plan.has_own_threads:
        return AdmittingExecutor(call, PROBES, pool)
    if not plan.stages and call.first_by is None:
        return None
    feeder = plan.kept_for(pool, Feeder)
    if plan.compartment is not None and plan.compartment.bulkhead is None:
        call.threads = plan.threads_of(pool)
    elif plan.compartment is not None and plan.has_own_threads:
        feeder = feeder.for_bulkhead(plan.compartment, plan.compartment_name)
    return AdmittingExecutor(call, feeder, pool)


def _is_stock(call: ServerCall) -> bool:
    """A health check that the program wrote or wrapped may rely on its executor, like any other handler."""
    module = getattr(call.behavior, "__globals__", {}).get("__name__")  # a wrapper may copy `__module__`
    return call.method == _STATUS or module == "grpc_health.v1.health"
