"""The two guards: a set of policies, their state, and the interceptors that apply them."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Generic, TypeVar

import grpc
import pybreaker
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from ._aio import client as aio_client
from ._aio import server as aio_server
from ._calls.client_plan import ClientPlan, skew_of
from ._calls.plans import Plan, Plans, States
from ._calls.server_plan import ServerPlan
from ._config import checks
from ._config.policy import ClientPolicy, Policy, ServerPolicy
from ._config.table import Table
from ._policies import Clock
from ._sync import client as sync_client
from ._sync import server as sync_server
from ._telemetry.hub import Telemetry
from ._telemetry.log import LOGGER

_Policy = TypeVar("_Policy", bound=Policy)
_Plan = TypeVar("_Plan", bound=Plan)

_GUARDS: weakref.WeakSet[Guard[Any, Any]] = weakref.WeakSet()


class Guard(Generic[_Policy, _Plan]):
    _side: ClassVar[str]
    _policy_kind: type[_Policy]
    _plan_kind: type[_Plan]

    def __init__(
        self,
        policies: Mapping[str, _Policy] | None = None,
        *,
        name: str | None = None,
        clock: Clock = time.monotonic,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        """Takes policies by key: `"*"`, `"pkg.Service"` or `"pkg.Service/Method"`.

        `name` tells this guard's telemetry from that of others in the process. `clock` is for tests. The
        providers default to OpenTelemetry's global ones.
        """
        if name is not None and not isinstance(name, str):
            raise checks.wrong("name", name, "text or None")
        if not callable(clock):
            raise checks.wrong("clock", clock, "a function that returns seconds")
        telemetry = Telemetry(self._side, name, tracer_provider, meter_provider, self.snapshot)
        self._plans = Plans(self._plan_kind, Table(self._policy_kind, policies), States(clock, telemetry))
        _GUARDS.add(self)

    def update(self, policies: Mapping[str, _Policy]) -> None:
        """Replaces all policies at once. Running calls go on, and unchanged policies keep their state."""
        self._plans.update_table(Table(self._policy_kind, policies))
        LOGGER.info("The %s guard's policies were updated: %d keys", self._side, len(policies))

    def snapshot(self) -> dict[str, Any]:
        """The state of every compartment and method, as plain data."""
        return self._plans.snapshot()


class ServerGuard(Guard[ServerPolicy, ServerPlan]):
    """Guards the inbound calls of a server."""

    _side = "server"
    _policy_kind = ServerPolicy
    _plan_kind = ServerPlan

    def interceptor(self) -> grpc.ServerInterceptor:
        """For `grpc.server(pool, interceptors=[...])`."""
        return sync_server.ServerInterceptor(self._plans)

    def aio_interceptor(self) -> grpc.aio.ServerInterceptor:
        """For `grpc.aio.server(interceptors=[...])`."""
        return aio_server.ServerInterceptor(self._plans)

    def executor(self, max_workers: int | None = None) -> ThreadPoolExecutor:
        """A pool for `grpc.server` that keeps compartments apart when an outer interceptor hides them."""
        if max_workers is not None:
            checks.whole("executor: max_workers", max_workers, 1)
        return sync_server.DispatchingExecutor(max_workers)


class ClientGuard(Guard[ClientPolicy, ClientPlan]):
    """Guards the calls to one backend, over any number of channels."""

    _side = "client"
    _policy_kind = ClientPolicy
    _plan_kind = ClientPlan

    def intercept(self, channel: grpc.Channel) -> grpc.Channel:
        """Returns the sync channel, guarded."""
        if isinstance(channel, grpc.aio.Channel):
            allowed = "a sync channel (make an aio one with interceptors=guard.aio_interceptors())"
            raise checks.wrong("intercept: channel", channel, allowed)
        return sync_client.Channel(self._plans, channel)

    def interceptor(self) -> grpc.UnaryUnaryClientInterceptor:
        """For `grpc.intercept_channel`. It serves all four shapes; `intercept` is faster."""
        return sync_client.ClientInterceptor(self._plans)

    def aio_interceptors(self) -> list[grpc.aio.ClientInterceptor]:
        """For `grpc.aio.insecure_channel(target, interceptors=...)` and `secure_channel`."""
        return aio_client.interceptors(self._plans)

    def breaker(self, method: str) -> pybreaker.CircuitBreaker:
        """The breaker of `"pkg.Service/Method"`."""
        if not isinstance(method, str) or method.removeprefix("/").count("/") != 1:
            raise checks.wrong("breaker: method", method, '"pkg.Service/Method"')
        circuit = self._plans[method].circuit
        if circuit is None:
            raise checks.wrong("breaker: method", method, "one whose policy has a breaker")
        return circuit

    def snapshot(self) -> dict[str, Any]:
        return {**super().snapshot(), "clock_skew": skew_of(self._plans.states).shift}


def _after_fork() -> None:
    for guard in _GUARDS:
        guard._plans.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
