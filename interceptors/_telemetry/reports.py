"""The span and the measurements of one call. They exist only while an SDK is listening.

Each call into the SDK is costly, so a healthy call sets its span's attributes twice: at its start and end.
"""

from __future__ import annotations

import time

from opentelemetry import context as otel
from opentelemetry import metrics, trace
from opentelemetry.trace import SpanKind

from .._log import harmless
from .._wire import PRIORITIES, Pairs
from . import official
from .hub import Telemetry
from .metrics import Attributes, method_label
from .propagation import remote_context as remote_context
from .propagation import trace_headers as trace_headers

# As the semantic conventions have it, any other code is the caller's fault.
_SERVER_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")

_CLIENT, _SERVER, _INTERNAL = SpanKind.CLIENT, SpanKind.SERVER, SpanKind.INTERNAL


class Report:
    """A fault in the tracer leaves the metrics, and the other way round: each has its own `harmless` step."""

    context: otel.Context | None = None  # with our span current
    borrowed = False  # the span is the official instrumentation's, which ends it and sends its context
    _span: trace.Span = trace.INVALID_SPAN

    def __init__(self, telemetry: Telemetry, method: str, enforced: bool) -> None:
        self._telemetry = telemetry
        self._instruments = telemetry.instruments
        self._method = method
        self._enforced = enforced
        self._name = name = method_label(method)
        self._labels: Attributes = {**telemetry.labels, "rpc.system.name": "grpc", "rpc.method": name}
        self._at_end: Attributes = {}  # the span's attributes that are not yet set

    def _on_entry(self, left: float | None, source: str, priority: int) -> Attributes:
        attributes: Attributes = {
            "guard.deadline.source": "none" if left is None else source,
            "guard.priority": PRIORITIES[priority],
            "guard.enforced": self._enforced,
        }
        if left is not None:
            attributes["guard.time_left.entry"] = left
        return attributes

    def _borrow_span(self, kind: SpanKind, attributes: Attributes) -> bool:
        current = trace.get_current_span()
        if official.made(current, kind, self._method):
            self._span, self.borrowed = current, True
            self._annotate({**self._telemetry.labels, **attributes})
        return self.borrowed

    def _start_span(self, kind: SpanKind, attributes: Attributes, began: int | None = None) -> None:
        """Its parent is in `context`."""
        if (tracer := self._telemetry.tracer) is not None:
            span = tracer.start_span(
                self._name, self.context, kind, self._labels | attributes, start_time=began
            )
            if span.get_span_context().is_valid:  # a disabled SDK must not cut the trace
                self._span = span
                self.context = trace.set_span_in_context(span, self.context)

    @harmless
    def _annotate(self, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.set_attributes(attributes)

    @harmless
    def event(self, name: str, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.add_event(name, attributes)

    def waited(self, seconds: float) -> None:
        if self.borrowed:  # it may end before this report does
            self._annotate({"guard.queue_wait": seconds})
        else:
            self._at_end["guard.queue_wait"] = seconds
        if self._instruments:
            _record(
                self._instruments.queue_wait, seconds, {**self._labels, "guard.side": self._telemetry.side}
            )

    @harmless
    def refused(self, reason: str) -> None:
        labels: Attributes = {"guard.reason": reason, "guard.enforced": self._enforced}
        self._annotate({"guard.refused" if self._enforced else "guard.would_refuse": reason})
        self.event("guard.refusal", labels)
        if self._instruments:
            self._instruments.refusals.add(1, {**self._labels, **labels, "guard.side": self._telemetry.side})

    @harmless
    def _end_span(self, outcome: Attributes, left: float | None) -> None:
        span, attributes = self._span, self._at_end
        if left is not None:
            attributes["guard.time_left.exit"] = left
        if self.borrowed:
            self._annotate(attributes)
            return
        try:
            if span.is_recording():
                span.set_attributes({**attributes, **outcome})
            if "error.type" in outcome:
                span.set_status(trace.StatusCode.ERROR)
        finally:
            span.end()


def _outcome(status: str, failed: bool) -> Attributes:
    return {"rpc.status_code": status, "error.type": status} if failed else {"rpc.status_code": status}


@harmless
def _record(
    histogram: metrics.Histogram, value: float, labels: Attributes, context: otel.Context | None = None
) -> None:
    histogram.record(value, labels, context)


@harmless
def _add(counter: metrics.Counter, amount: float, labels: Attributes) -> None:
    counter.add(amount, labels)


class ServerReport(Report):
    def begin(self, metadata: Pairs, behavior: object, age: float) -> None:
        """`arrived` must follow. It starts the span, with all that is known by then."""
        self._call = metadata, behavior, time.time_ns() - int(age * 1e9)

    def arrived(self, left: float | None, source: str, priority: int, attempt: int, *, sent: bool) -> None:
        attributes = self._on_entry(left, source, priority)
        attributes["guard.attempt"] = attempt + 1
        self._begin_span(*self._call, attributes)
        if self._instruments and not sent:
            _add(self._instruments.no_deadline, 1, self._labels)
        elif self._instruments and left is not None:
            _record(self._instruments.time_left, max(0.0, left), self._labels)

    @harmless
    def _begin_span(self, metadata: Pairs, behavior: object, began: int, attributes: Attributes) -> None:
        if not (otel.get_current() and self._borrow_span(_SERVER, attributes)):
            self.context = remote_context(metadata)
            self._start_span(_INTERNAL if official.wraps(behavior) else _SERVER, attributes, began)

    @harmless
    def ignored_deadline(self) -> None:
        self._annotate({"guard.deadline.ignored": True})
        if self._instruments:
            self._instruments.ignored.add(1, self._labels)

    def end(self, status: str, duration: float, left: float | None, abandoned: float) -> None:
        outcome = _outcome(status, status in _SERVER_ERRORS)
        self._end_span(outcome, left)
        if self._instruments:
            _record(self._instruments.server_duration, duration, self._labels | outcome, self.context)
            if abandoned:
                _add(self._instruments.abandoned, abandoned, self._labels)


class ClientReport(Report):
    @harmless
    def begin(self, left: float | None, source: str, priority: int, *, spans_below: bool) -> None:
        attributes = self._on_entry(left, source, priority)
        if not (otel.get_current() and self._borrow_span(_CLIENT, attributes)):
            self._start_span(_INTERNAL if spans_below else _CLIENT, attributes)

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

    def end(self, status: str, duration: float, left: float | None, attempts: int) -> None:
        outcome = _outcome(status, status != "OK")
        self._at_end["guard.attempts"] = attempts
        self._end_span(outcome, left)
        if self._instruments:
            _record(self._instruments.client_duration, duration, self._labels | outcome, self.context)
