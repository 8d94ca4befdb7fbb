"""The two guards: a set of policies, their state, and the interceptors that apply them."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypedDict, TypeVar, Unpack, overload

import grpc
import pybreaker
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from . import _checks as checks
from ._aio import channel as aio_channel
from ._aio import client as aio_client
from ._aio import drain as aio_drain
from ._aio import server as aio_server
from ._aio import spread as aio_spread
from ._client.plan import ClientPlan, skew_of
from ._client.replicas import targets
from ._client.replicas.pools import Pools
from ._client.stages.breaker import BreakerStage
from ._config import document, service_config
from ._config.document import Document
from ._config.origin import Origin
from ._config.policy import ClientPolicy, Policy, ServerPolicy
from ._config.source import Paths, Source
from ._config.table import Table
from ._log import LOGGER
from ._plans.plans import Plan, Plans, States
from ._policies import Clock
from ._server.drain import GRACE, NOTICE
from ._server.plan import ServerPlan
from ._sync import client as sync_client
from ._sync import drain as sync_drain
from ._sync import server as sync_server
from ._sync import spread as sync_spread
from ._sync.admitting import DispatchingExecutor
from ._telemetry.providers import Telemetry

_Policy = TypeVar("_Policy", bound=Policy)
_Plan = TypeVar("_Plan", bound=Plan)

_GUARDS: weakref.WeakSet[Guard[Any, Any]] = weakref.WeakSet()


class _Options(TypedDict, total=False):
    name: str | None
    target: str | None
    clock: Clock
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None


class Guard(Generic[_Policy, _Plan]):
    _side: ClassVar[str]
    _policy_kind: type[_Policy]
    _plan_kind: type[_Plan]

    def __init__(
        self,
        policies: Mapping[str, _Policy] | None = None,
        *,
        name: str | None = None,
        target: str | None = None,
        clock: Clock = time.monotonic,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        """Takes policies by key: `"*"`, `"pkg.Service"` or `"pkg.Service/Method"`.

        `name` tells this guard's telemetry from that of others in the process. `clock` is for tests. The
        providers default to OpenTelemetry's global ones. A client's key may end in `@pattern`, which limits
        it to some targets; `target` says which one all of this guard's channels go to.
        """
        if name is not None and not isinstance(name, str):
            raise checks.wrong("name", name, "text or None")
        if target is not None and not (self._side == "client" and isinstance(target, str) and target):
            raise checks.wrong("target", target, 'None or, for a client, text such as "stock.internal:50051"')
        if not callable(clock):
            raise checks.wrong("clock", clock, "a function that returns seconds")
        telemetry = Telemetry(self._side, name, tracer_provider, meter_provider, self.snapshot)
        self._plans = Plans(self._plan_kind, Table(self._policy_kind, policies), States(clock, telemetry))
        self._plans.states.target = target
        self._base = Table(self._policy_kind, None)
        self._loaded, self._origin = Document(Source()), Origin()
        self._title = f"{self._side} guard" if name is None else f"{self._side} guard {name!r}"
        _GUARDS.add(self)

    @classmethod
    def from_toml(
        cls,
        path: Paths,
        *,
        base: Mapping[str, _Policy] | None = None,
        **options: Unpack[_Options],
    ) -> Self:
        """Makes a guard from its side's section of a policy file. `options` are the constructor's.

        `path` may be a list of files, in which later ones win field by field. `base` holds policies made in
        code, such as a fallback. The files, and every later update, are laid over them.
        """
        return cls._from(document.from_toml(path), base, options)

    @classmethod
    def from_dict(
        cls,
        data: Mapping[str, Any],
        *,
        base: Mapping[str, _Policy] | None = None,
        **options: Unpack[_Options],
    ) -> Self:
        """Like `from_toml`, for a parsed file or just this side's section of one."""
        return cls._from(document.from_dict(data, cls._side), base, options)

    @classmethod
    def _from(cls, loaded: Document, base: Mapping[str, _Policy] | None, options: _Options) -> Self:
        beneath = Table(cls._policy_kind, base)
        policies: Mapping[str, Any] = loaded.table(cls._side).over(beneath).policies
        guard = cls(policies, **options)
        guard._base, guard._loaded, guard._origin = beneath, loaded, Origin(loaded.files)
        guard._log_notes(loaded)
        return guard

    def update(self, policies: Mapping[str, _Policy]) -> None:
        """Replaces all policies at once. Running calls go on, and unchanged policies keep their state."""
        with self._origin.loading():
            if policies is None:
                raise checks.wrong("policies", policies, "a mapping ({} restores the defaults)")
            self._origin.loaded((), changed=self._apply(Table(self._policy_kind, policies)))
            self._loaded = Document(Source())

    def update_from_toml(self, path: Paths) -> None:
        """Like `update`, from a policy file or a list of them. A mistake in any of them changes nothing."""
        with self._origin.loading():
            self._update_from(document.from_toml(path))

    def update_from_dict(self, data: Mapping[str, Any]) -> None:
        """Like `update`, from what `from_dict` takes."""
        with self._origin.loading():
            self._update_from(document.from_dict(data, self._side))

    def _update_from(self, loaded: Document) -> None:
        loaded.check_replaces(self._loaded, self._side)
        if self._side not in loaded.tables and self._plans.table.policies != self._base.policies:
            raise checks.PolicyError(loaded.source.message((), document.no_section(self._side)))
        if changed := self._apply(loaded.table(self._side)):
            self._log_notes(loaded)
        self._loaded = loaded
        self._origin.loaded(loaded.files, changed=changed)

    def _apply(self, table: Table) -> bool:
        table = table.over(self._base)
        old, new = self._plans.table.policies, table.policies
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        if changed:
            self._plans.update_table(table)
            LOGGER.info("The %s has new policies for %s", self._title, checks.shown(", ".join(changed), str))
        return bool(changed)

    def _log_notes(self, loaded: Document) -> None:
        for place, text in loaded.notes:
            if not place or place[0] == self._side or place[0] not in loaded.tables:
                LOGGER.warning("%s", loaded.source.message(place, text))

    def snapshot(self) -> dict[str, Any]:
        """The state of every compartment and method, and the policies in force, as plain data."""
        return {**self._plans.snapshot(), "policies": self._origin.snapshot(self._plans.table)}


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
        return DispatchingExecutor(max_workers)

    def drain(
        self,
        server: grpc.Server,
        notice: checks.Duration = NOTICE,
        grace: checks.Duration = GRACE,
        health: object = None,
    ) -> int:
        """Stops a server without losing calls. Returns how many were cut after all.

        For `notice` seconds it goes on serving, marks its answers so that guarded callers move away, and has
        `health`, the server's `HealthServicer`, report NOT_SERVING. Then it stops accepting, and waits up to
        `grace` seconds for running and queued calls. It is safe to call twice, and in a signal handler.
        """
        return sync_drain.drain(self._plans, server, notice, grace, health)

    async def aio_drain(
        self,
        server: grpc.aio.Server,
        notice: checks.Duration = NOTICE,
        grace: checks.Duration = GRACE,
        health: object = None,
    ) -> int:
        """Like `drain`, for an aio server."""
        return await aio_drain.drain(self._plans, server, notice, grace, health)


class ClientGuard(Guard[ClientPolicy, ClientPlan]):
    """Guards the calls to one backend, over any number of channels."""

    _side = "client"
    _policy_kind = ClientPolicy
    _plan_kind = ClientPlan

    @classmethod
    def from_service_config(
        cls,
        config: Mapping[str, Any] | str | os.PathLike[str],
        *,
        base: Mapping[str, ClientPolicy] | None = None,
        hedging: bool = False,
        **options: Unpack[_Options],
    ) -> Self:
        """Imports the timeouts and retry policies of a gRPC service config: a dict, JSON text or a path.

        grpcio ignores `hedgingPolicy`, so that is imported only with `hedging`.
        """
        return cls._from(service_config.load(config, hedging=checks.flag("hedging", hedging)), base, options)

    @overload
    def intercept(self, channel: grpc.Channel) -> grpc.Channel: ...

    @overload
    def intercept(self, channel: grpc.aio.Channel) -> grpc.aio.Channel: ...

    def intercept(self, channel: grpc.Channel | grpc.aio.Channel) -> grpc.Channel | grpc.aio.Channel:
        """Returns the channel, sync or aio, guarded. Closing it closes the one that was given."""
        if isinstance(channel, grpc.aio.Channel):
            return aio_channel.Channel(self._plans, channel)
        return sync_client.Channel(self._plans, channel)

    def channel(
        self,
        target: targets.Given,
        credentials: grpc.ChannelCredentials | None = None,
        options: targets.Options | None = None,
        compression: grpc.Compression | None = None,
        *,
        connections: int = 1,
    ) -> grpc.Channel:
        """A guarded channel that spreads calls over a backend's replicas, and avoids those that are sick.

        `target` is `"host:port"`, which stands for every address of that name, a list of addresses, or a
        function that returns such a list. With no `credentials` the channel is insecure. `connections` is
        the most that are kept to each address, to reach the processes that share it.
        """
        settings = credentials, options, compression, connections
        return sync_spread.open_channel(self._plans.for_target(target), self._pools, target, *settings)

    def aio_channel(
        self,
        target: targets.Given,
        credentials: grpc.ChannelCredentials | None = None,
        options: targets.Options | None = None,
        compression: grpc.Compression | None = None,
        interceptors: Sequence[grpc.aio.ClientInterceptor] | None = None,
        *,
        connections: int = 1,
    ) -> grpc.aio.Channel:
        """Like `channel`, for asyncio. `interceptors` run beneath the guard, once for each attempt."""
        settings = credentials, options, compression, interceptors, connections
        return aio_spread.open_channel(self._plans.for_target(target), self._pools, target, *settings)

    @cached_property
    def _pools(self) -> Pools:
        return Pools()

    def interceptor(self) -> grpc.UnaryUnaryClientInterceptor:
        """For `grpc.intercept_channel`. It serves all four shapes; `intercept` is faster."""
        return sync_client.ClientInterceptor(self._plans)

    def aio_interceptors(self) -> list[grpc.aio.ClientInterceptor]:
        """For `grpc.aio.insecure_channel(target, interceptors=...)`. Prefer `intercept`, which is faster."""
        return aio_client.interceptors(self._plans)

    def breaker(self, method: str) -> pybreaker.CircuitBreaker:
        """The breaker of `"pkg.Service/Method"`."""
        if not isinstance(method, str) or method.removeprefix("/").count("/") != 1:
            raise checks.wrong("breaker: method", method, '"pkg.Service/Method"')
        if (stage := self._plans[method].stage(BreakerStage)) is None:
            raise checks.wrong("breaker: method", method, "one whose policy has a breaker")
        return stage.circuit

    def snapshot(self) -> dict[str, Any]:
        skew = skew_of(self._plans.states).shift
        return {**super().snapshot(), "clock_skew": skew, "replicas": self._pools.snapshot()}


def _after_fork() -> None:
    for guard in _GUARDS:
        guard._plans.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
