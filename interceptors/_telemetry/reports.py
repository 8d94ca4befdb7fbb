"""The span and the measurements of one call. They exist only while an SDK is listening."""

from __future__ import annotations

import time
from collections.abc import Mapping

from opentelemetry import context as otel
from opentelemetry import propagate, trace
from opentelemetry.trace import SpanKind

from .._wire import PRIORITIES, Pairs
from . import official
from .hub import Telemetry
from .log import harmless
from .metrics import Attributes

# As the semantic conventions have it, any other code is the caller's fault.
_SERVER_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")


@harmless
def remote_context(metadata: Pairs) -> otel.Context | None:
    """The caller's trace context, unless an outer interceptor has already begun a span under it."""
    remote = propagate.extract({key: value for key, value in metadata if isinstance(value, str)})
    theirs = trace.get_current_span(remote).get_span_context()
    ours = trace.get_current_span().get_span_context()
    return None if ours.is_valid and ours.trace_id == theirs.trace_id else remote


@harmless
def trace_headers(context: otel.Context | None) -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers, context)
    return {key.lower(): value for key, value in headers.items()}


class Report:
    def __init__(self, telemetry: Telemetry, method: str, enforced: bool) -> None:
        self._telemetry = telemetry
        self._instruments = telemetry.instruments
        self._method = method
        self._enforced = enforced
        self._labels: Attributes = {**telemetry.labels, "rpc.system.name": "grpc", "rpc.method": method}
        self._span: trace.Span = trace.INVALID_SPAN
        self._owned = False
        self.context: otel.Context | None = None  # with our span current

    def _start_span(self, kind: SpanKind, parent: otel.Context | None, age: float) -> None:
        if (tracer := self._telemetry.tracer) is not None:
            began = time.time_ns() - int(age * 1e9)
            self._span = tracer.start_span(self._method, parent, kind, self._labels, start_time=began)
            self._owned = True
            parent = trace.set_span_in_context(self._span, parent)
        self.context = parent

    def _annotate(self, attributes: Mapping[str, str | float | None]) -> None:
        if self._span.is_recording():
            self._span.set_attributes(
                {name: value for name, value in attributes.items() if value is not None}
            )

    def _describe(self, left: float | None, source: str, priority: int) -> None:
        self._annotate(
            {
                "guard.time_left.entry": left,
                "guard.deadline.source": "none" if left is None else source,
                "guard.priority": PRIORITIES[priority],
                "guard.enforced": self._enforced,
            }
        )

    @harmless
    def event(self, name: str, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.add_event(name, attributes)

    @harmless
    def waited(self, seconds: float) -> None:
        self._annotate({"guard.queue_wait": seconds})
        if self._instruments:
            self._instruments.queue_wait.record(seconds, {**self._labels, "guard.side": self._telemetry.side})

    @harmless
    def refused(self, reason: str) -> None:
        labels: Attributes = {"guard.reason": reason, "guard.enforced": self._enforced}
        self._annotate({"guard.refused" if self._enforced else "guard.would_refuse": reason})
        self.event("guard.refusal", labels)
        if self._instruments:
            self._instruments.refusals.add(1, {**self._labels, **labels, "guard.side": self._telemetry.side})

    @harmless
    def _end_span(self, status: str, failed: bool, attributes: Mapping[str, str | float | None]) -> None:
        self._annotate(attributes)
        if self._owned:
            self._annotate({"rpc.status_code": status, "error.type": status if failed else None})
            if failed:
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()

    def _outcome(self, status: str, failed: bool) -> Attributes:
        return {**self._labels, "rpc.status_code": status, **({"error.type": status} if failed else {})}


class ServerReport(Report):
    @harmless
    def begin(self, metadata: Pairs, behavior: object, age: float) -> None:
        current = trace.get_current_span()
        if official.made(current, SpanKind.SERVER, self._method):
            self._span = current
        else:
            kind = SpanKind.INTERNAL if official.wraps(behavior) else SpanKind.SERVER
            self._start_span(kind, remote_context(metadata), age)

    @harmless
    def arrived(self, left: float | None, source: str, priority: int, attempt: int, *, sent: bool) -> None:
        self._describe(left, source, priority)
        self._annotate({"guard.attempt": attempt + 1})
        if self._instruments and not sent:
            self._instruments.no_deadline.add(1, self._labels)
        elif self._instruments and left is not None:
            self._instruments.time_left.record(max(0.0, left), self._labels)

    @harmless
    def ignored_deadline(self) -> None:
        self._annotate({"guard.deadline.ignored": True})
        if self._instruments:
            self._instruments.ignored.add(1, self._labels)

    @harmless
    def end(self, status: str, duration: float, left: float | None, abandoned: float) -> None:
        failed = status in _SERVER_ERRORS
        self._end_span(status, failed, {"guard.time_left.exit": left})
        if self._instruments:
            self._instruments.server_duration.record(duration, self._outcome(status, failed))
            if abandoned:
                self._instruments.abandoned.add(abandoned, self._labels)


class ClientReport(Report):
    borrowed = False  # the official instrumentation's span is above us, and has sent its own context

    @harmless
    def begin(self, left: float | None, source: str, priority: int, *, spans_below: bool) -> None:
        current = trace.get_current_span()
        self.borrowed = official.made(current, SpanKind.CLIENT, self._method)
        if self.borrowed:
            self._span = current
        else:
            self._start_span(SpanKind.INTERNAL if spans_below else SpanKind.CLIENT, None, 0)
        self._describe(left, source, priority)

    def attempted(self, number: int, status: str, duration: float, refused: str | None) -> None:
        facts: Attributes = {"guard.attempt": number, "rpc.status_code": status, "guard.duration": duration}
        self.event("guard.attempt", {**facts, "guard.refused": refused} if refused else facts)

    @harmless
    def retried(self) -> None:
        if not self._enforced:
            self._annotate({"guard.would_retry": True})
        if self._instruments:
            self._instruments.retries.add(1, {**self._labels, "guard.enforced": self._enforced})

    @harmless
    def withheld(self, reason: str) -> None:
        self._annotate({"guard.retry.withheld": reason})
        if self._instruments:
            self._instruments.withheld.add(1, {**self._labels, "guard.reason": reason})

    @harmless
    def degraded(self, source: str) -> None:
        self._annotate({"guard.degraded": source})
        if self._instruments:
            self._instruments.fallbacks.add(1, {**self._labels, "guard.source": source})

    @harmless
    def end(self, status: str, duration: float, left: float | None, attempts: int) -> None:
        self._end_span(status, status != "OK", {"guard.time_left.exit": left, "guard.attempts": attempts})
        if self._instruments:
            self._instruments.client_duration.record(duration, self._outcome(status, status != "OK"))
