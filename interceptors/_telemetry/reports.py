"""The span and the measurements of one call. They exist only while an SDK is listening."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Mapping

from opentelemetry import context as otel
from opentelemetry import propagate, trace
from opentelemetry.trace import SpanKind

from .._log import harmless, sparingly
from .._wire import PRIORITIES, Pairs
from . import official
from .hub import Telemetry
from .metrics import Attributes, method_label

# As the semantic conventions have it, any other code is the caller's fault.
_SERVER_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")

_LISTS = ("tracestate", "baggage")  # W3C lets a sender split these over several entries

# gRPC fails a call whose metadata has other characters, or passes 8 KB in all.
_SENDABLE_KEY = re.compile(r"[a-z0-9_.-]+(?<!-bin)")
_SENDABLE_VALUE = re.compile(r"[ -~]{0,4096}")


@harmless
def remote_context(metadata: Pairs) -> otel.Context | None:
    """The caller's trace context, unless an outer interceptor has already begun a span for this call.

    Any other current span is one that an aio server inherited from the code that started it.
    """
    carrier: dict[str, str] = {}
    for key, value in metadata:
        if isinstance(value, str):
            carrier[key] = f"{carrier[key]},{value}" if key in _LISTS and key in carrier else value
    remote = propagate.extract(carrier)
    theirs = trace.get_current_span(remote).get_span_context()
    outer = trace.get_current_span()
    if theirs.is_valid:
        begun = outer.get_span_context().trace_id == theirs.trace_id
    else:
        begun = getattr(outer, "kind", None) is SpanKind.SERVER and outer.is_recording()
    return None if begun else remote


@harmless
def trace_headers(context: otel.Context | None) -> dict[str, str]:
    injected: dict[str, str] = {}
    propagate.inject(injected, context)
    headers = {}
    for key, value in injected.items():
        if _SENDABLE_KEY.fullmatch(key := key.lower()) and _SENDABLE_VALUE.fullmatch(value):
            headers[key] = value
        else:
            message = "The trace header %r was not sent: it must be printable ASCII of at most 4096 bytes"
            sparingly("trace header", logging.WARNING, message, key)
    return headers


class Report:
    def __init__(self, telemetry: Telemetry, method: str, enforced: bool) -> None:
        self._telemetry = telemetry
        self._instruments = telemetry.instruments
        self._method = method
        self._enforced = enforced
        self._name = name = method_label(method)
        self._labels: Attributes = {**telemetry.labels, "rpc.system.name": "grpc", "rpc.method": name}
        self._span: trace.Span = trace.INVALID_SPAN
        self._owned = False
        self.context: otel.Context | None = None  # with our span current

    @harmless
    def _start_span(self, kind: SpanKind, parent: otel.Context | None, age: float) -> None:
        self.context = parent
        if (tracer := self._telemetry.tracer) is not None:
            began = time.time_ns() - int(age * 1e9)
            span = tracer.start_span(self._name, parent, kind, self._labels, start_time=began)
            if span.get_span_context().is_valid:  # a disabled SDK must not cut the trace
                self._span, self._owned = span, True
                self.context = trace.set_span_in_context(span, parent)

    @harmless
    def _annotate(self, attributes: Mapping[str, str | float | None]) -> None:
        if self._span.is_recording():
            self._span.set_attributes(
                {name: value for name, value in attributes.items() if value is not None}
            )

    def _describe(self, left: float | None, source: str, priority: int) -> None:
        self._annotate(
            {
                **self._telemetry.labels,  # for a span that is not ours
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
            self._instruments.server_duration.record(duration, self._outcome(status, failed), self.context)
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
        failed = status != "OK"
        self._end_span(status, failed, {"guard.time_left.exit": left, "guard.attempts": attempts})
        if self._instruments:
            self._instruments.client_duration.record(duration, self._outcome(status, failed), self.context)
