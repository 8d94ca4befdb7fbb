"""Finds out whether an OpenTelemetry SDK is listening, so that calls pay nothing when none is."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

from opentelemetry import metrics, propagate, trace

from .. import _checks as checks
from .._log import harmless
from .._policies.compartment.limiter import NO_LIMIT
from .._policies.replicas.replica import STATES
from .both import Both
from .metrics import SCOPE, Attributes, Instruments, Readings, instruments_of, method_label
from .utilization import Utilization

_LOOK_EVERY = 1.0
_BREAKER_STATES = {"closed": 0, "half-open": 1, "open": 2}

_Provider = TypeVar("_Provider")


def _is_real(provider: object) -> bool:
    """The API's own providers are proxies and no-ops."""
    return not type(provider).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))


def _chosen(setting: str, provider: _Provider | None, member: str, kind: str) -> _Provider | None:
    """None means the global one. So does the API's proxy, which stands in for it until an SDK is set."""
    if provider is not None and not hasattr(provider, member):
        raise checks.wrong(setting, provider, f"an OpenTelemetry {kind} or None")
    is_off = isinstance(provider, trace.NoOpTracerProvider | metrics.NoOpMeterProvider)
    return provider if is_off or _is_real(provider) else None


class Telemetry:
    scraped: ClassVar[metrics.MeterProvider | None] = None
    """The launcher's provider. Guards record in it as well as in the program's."""

    def __init__(
        self,
        side: str,
        name: str | None,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        snapshot: Callable[[], dict[str, Any]],
    ) -> None:
        self.side = side
        self.labels: Attributes = {} if name is None else {"guard.name": name}
        self.log_owner = object()  # for log topics, which must neither keep a guard alive nor share its id
        self._tracer_provider = _chosen("tracer_provider", tracer_provider, "get_tracer", "TracerProvider")
        self._meter_provider = _chosen("meter_provider", meter_provider, "get_meter", "MeterProvider")
        self._snapshot = snapshot
        self.tracer: trace.Tracer | None = None
        self.instruments: Instruments | None = None
        self._meters: list[metrics.MeterProvider] = []
        self._utilization = Utilization() if side == "server" else None
        self.trace_keys: frozenset[str] = frozenset()
        self.on = False
        self.look_at = -math.inf

    def look(self, now: float, inbound: object = None) -> None:
        """Providers may be set after a guard is made, and asking for them is too slow for every call."""
        self.look_at = now + _LOOK_EVERY
        self._find_trace_keys()
        if self.tracer is None:
            self._find_tracer()
        if self.instruments is None or self.scraped is not None:
            self._find_meter()
        if self.instruments is not None and self._utilization is not None and inbound is not None:
            self._utilization.notice(inbound)

    @harmless
    def _find_trace_keys(self) -> None:
        self.trace_keys = frozenset(key.lower() for key in propagate.get_global_textmap().fields)

    @harmless
    def _find_tracer(self) -> None:
        if _is_real(tracers := self._tracer_provider or trace.get_tracer_provider()):
            self.tracer = tracers.get_tracer(SCOPE)
            self.on = True

    @harmless
    def _find_meter(self) -> None:
        own = self._meter_provider or metrics.get_meter_provider()
        meters = [own] if _is_real(own) else []
        if self.scraped is not None and not isinstance(self._meter_provider, metrics.NoOpMeterProvider):
            meters.insert(0, self.scraped)
        if meters and meters != self._meters:
            found = list(map(instruments_of, meters))
            for each in found:
                each.sources[self] = Telemetry._readings
            self.instruments = found[0] if len(found) == 1 else cast(Instruments, Both(*found))
            self._meters, self.on = meters, True

    def _readings(self) -> Readings:
        snapshot = self._snapshot()
        if self._utilization is not None:
            yield "guard.server.utilization", self._utilization.value(), self.labels
        for name, compartment in snapshot["compartments"].items():
            labels = {**self.labels, "guard.side": self.side, "guard.compartment": name}
            yield "guard.slots.in_use", compartment["in_use"], labels
            if compartment["limit"] < NO_LIMIT:
                yield "guard.slots.limit", compartment["limit"], labels
            for limited, limit in compartment.get("method_limits", {}).items():
                yield "guard.server.method_limit", limit, {**labels, "rpc.method": method_label(limited)}
            yield "guard.queue.length", compartment["waiting"], labels
        for name, method in snapshot["methods"].items():
            labels = {**self.labels, "rpc.method": method_label(name)}
            if method.get("breaker") is not None:
                state = _BREAKER_STATES[method["breaker"]]
                yield "guard.client.breaker.state", state, {**labels, "guard.enforced": method["enforce"]}
            if method.get("retry_budget") is not None:
                yield "guard.client.retry_budget", method["retry_budget"], labels
        for replica in snapshot.get("replicas", ()):
            labels = {**self.labels, "guard.replica.slot": replica["slot"]}
            yield "guard.client.replica.share", replica["share"], labels
            yield "guard.client.replica.state", STATES.index(replica["state"]), labels
            if replica["latency"] is not None:
                yield "guard.client.replica.latency", replica["latency"], labels
        if "clock_skew" in snapshot:
            yield "guard.client.clock_skew", snapshot["clock_skew"], self.labels
