"""Keeps recent spans for the waterfalls, and exports to OTLP when the standard variables ask for it."""

from __future__ import annotations

import importlib
import logging
import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from .plan import DemoError

TRACER = trace.get_tracer("demo-chain")

_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}
_KEPT_SPANS = 20_000
_FLUSH_TIME = 3.0


class Event(NamedTuple):
    name: str
    at: float
    attributes: dict[str, Any]


class Span(NamedTuple):
    """A finished span, as plain data that can cross a pipe."""

    trace_id: int
    id: int
    parent: int | None
    hop: str
    name: str
    kind: str
    start: float
    end: float
    attributes: dict[str, Any]
    events: tuple[Event, ...] = ()


def start_logging(hop: str, guard_level: str) -> None:
    logging.basicConfig(format=f"{hop}: %(message)s")
    logging.getLogger("interceptors").setLevel(guard_level)
    # grpc.aio logs a traceback when a caller leaves just as its answer is sent, which here is routine.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not record.getMessage().startswith("ExecuteBatchError")
    )


def otlp_protocol(signal: str) -> str | None:
    """How to export TRACES or METRICS, or None if the environment does not ask for it."""

    def setting(name: str) -> str:
        own, general = f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return (os.environ.get(own) or os.environ.get(general) or "").strip()

    exporters = os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().replace(",", " ").split()
    if not ("otlp" in exporters if exporters else setting("ENDPOINT")):
        return None
    protocol = setting("PROTOCOL").lower() or "grpc"
    if protocol not in _PACKAGES:
        raise DemoError(f"the OTLP protocol for {signal.lower()} is {protocol!r}; use grpc or http/protobuf")
    return protocol


def _exporter(protocol: str, module: str, name: str) -> Any:
    package = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}"
    return getattr(importlib.import_module(f"{package}.{module}"), name)()


class Telemetry(SpanProcessor):
    """Sets this process's global providers, so there is one for each process."""

    def __init__(self, hop: str) -> None:
        self._hop = hop
        self._spans: deque[ReadableSpan] = deque(maxlen=_KEPT_SPANS)
        resource = Resource.create({"service.name": f"demo-{hop.lower()}"})
        tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        tracers.add_span_processor(self)
        trace.set_tracer_provider(tracers)
        self._providers: list[TracerProvider | MeterProvider] = [tracers]
        if protocol := otlp_protocol("TRACES"):
            tracers.add_span_processor(
                BatchSpanProcessor(_exporter(protocol, "trace_exporter", "OTLPSpanExporter"))
            )
        if protocol := otlp_protocol("METRICS"):
            reader = PeriodicExportingMetricReader(
                _exporter(protocol, "metric_exporter", "OTLPMetricExporter"),
                # The SDK's default of a minute is as long as the whole demo.
                export_interval_millis=None if os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") else 5000,
            )
            meters = MeterProvider([reader], resource, shutdown_on_exit=False)
            metrics.set_meter_provider(meters)
            self._providers.append(meters)

    def on_end(self, span: ReadableSpan) -> None:
        self._spans.append(span)

    def take_traces(self, trace_ids: list[int] | None) -> list[Span]:
        """This process's part of some traces, or of all. All other spans are forgotten."""
        spans = [self._spans.popleft() for _ in range(len(self._spans))]
        return [
            self._plain(span) for span in spans if trace_ids is None or span.context.trace_id in trace_ids
        ]

    def _plain(self, span: ReadableSpan) -> Span:
        return Span(
            trace_id=span.context.trace_id,
            id=span.context.span_id,
            parent=span.parent.span_id if span.parent else None,
            hop=self._hop,
            name=span.name,
            kind=span.kind.name,
            start=(span.start_time or 0) / 1e9,
            end=(span.end_time or 0) / 1e9,
            attributes=dict(span.attributes or {}),
            events=tuple(Event(e.name, e.timestamp / 1e9, dict(e.attributes or {})) for e in span.events),
        )

    def close(self) -> None:
        """Sends what is left, but does not wait long for a collector that is down."""
        threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in self._providers]
        until = time.monotonic() + _FLUSH_TIME
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(until - time.monotonic())
