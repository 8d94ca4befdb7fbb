"""The span and the measurements of one call. They exist only while an SDK is listening.

Every function call here shows in the `cost` benchmark. So a healthy call sets its span's attributes only at
its start and its end, and its steps catch their own faults, which is cheaper than `harmless`.
"""

from __future__ import annotations

import time

from opentelemetry import context as otel
from opentelemetry import metrics, trace
from opentelemetry.trace import SpanKind

from .._log import fault, harmless
from .._wire import PRIORITIES, Pairs
from . import official
from .addresses import server_attributes
from .metrics import Attributes, method_label
from .propagation import remote_context
from .providers import Telemetry

# As the semantic conventions have it, any other code is the caller's fault.
_SERVER_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")

_CLIENT, _SERVER, _INTERNAL = SpanKind.CLIENT, SpanKind.SERVER, SpanKind.INTERNAL


@harmless
def _record(
    histogram: metrics.Histogram, value: float, labels: Attributes, context: otel.Context | None = None
) -> None:
    histogram.record(value, labels, context)


@harmless
def _add(counter: metrics.Counter, amount: float, labels: Attributes) -> None:
    counter.add(amount, labels)


class Report:
    """A fault in the tracer leaves the metrics, and a fault in the meter leaves the span."""

    def __init__(self, telemetry: Telemetry, method: str, enforced: bool) -> None:
        self._telemetry = telemetry
        self._instruments = telemetry.instruments
        self._method = method
        self._enforced = enforced
        self._span: trace.Span = trace.INVALID_SPAN
        self._at_end: Attributes = {}  # attributes of the span that are not yet set
        self.context: otel.Context | None = None  # with our span current
        self.borrowed = False  # the span is the official instrumentation's, which sends its own context
        if self._instruments:
            name = method_label(method)
            self._labels: Attributes = {**telemetry.labels, "rpc.system.name": "grpc", "rpc.method": name}

    def _open_span(
        self,
        attributes: Attributes,
        left: float | None,
        source: str,
        priority: int,
        kind: SpanKind,
        parent: otel.Context | None,
        began: int | None,
    ) -> None:
        """Adds what both sides know on entry to `attributes`, and starts a span unless one is borrowed."""
        telemetry = self._telemetry
        attributes["guard.deadline.source"] = "none" if left is None else source
        attributes["guard.priority"] = PRIORITIES[priority]
        attributes["guard.enforced"] = self._enforced
        if left is not None:
            attributes["guard.time_left.entry"] = left
        if telemetry.labels:
            attributes.update(telemetry.labels)
        if self.borrowed:
            self._annotate(attributes)
        elif telemetry.tracer is not None:
            attributes["rpc.system.name"] = "grpc"
            attributes["rpc.method"] = name = method_label(self._method)
            name = "grpc" if name == "_OTHER" else name  # as the semantic conventions say
            span = telemetry.tracer.start_span(name, parent, kind, attributes, start_time=began)
            if span.get_span_context().is_valid:  # a disabled SDK must not cut the trace
                self._span = span
                self.context = trace.set_span_in_context(span, parent)

    def _borrow_span(self, kind: SpanKind, ambient: otel.Context) -> None:
        if official.made(current := trace.get_current_span(ambient), kind, self._method):
            self._span, self.borrowed = current, True

    @harmless
    def _annotate(self, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.set_attributes(attributes)

    @harmless
    def event(self, name: str, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.add_event(name, attributes)

    def placed(self, tenant: str | None, request_age: float | None) -> None:
        facts = {"guard.tenant": tenant, "guard.request.age": request_age}
        self._annotate({name: value for name, value in facts.items() if value is not None})

    def waited(self, seconds: float) -> None:
        if self.borrowed:  # it may end before this report does
            self._annotate({"guard.queue_wait": seconds})
        else:
            self._at_end["guard.queue_wait"] = seconds
        if self._instruments:
            labels = {**self._labels, "guard.side": self._telemetry.side}
            _record(self._instruments.queue_wait, seconds, labels)

    @harmless
    def first_message(self, seconds: float) -> None:
        self._annotate({"guard.time_to_first_message": seconds})
        if self._instruments:
            labels = {**self._labels, "guard.side": self._telemetry.side}
            self._instruments.first_message.record(seconds, labels, self.context)

    @harmless
    def refused(self, reason: str) -> None:
        labels: Attributes = {"guard.reason": reason, "guard.enforced": self._enforced}
        self._annotate({"guard.refused" if self._enforced else "guard.would_refuse": reason})
        self.event("guard.refusal", labels)
        if self._instruments:
            self._instruments.refusals.add(1, {**self._labels, **labels, "guard.side": self._telemetry.side})

    @harmless
    def idle(self, awaited: str) -> None:
        self._annotate({"guard.idle": awaited})
        if self._instruments:
            labels: Attributes = {"guard.idle": awaited, "guard.enforced": self._enforced}
            self._instruments.idle.add(1, {**self._labels, **labels, "guard.side": self._telemetry.side})

    def _end_span(self, status: str, failed: bool, left: float | None) -> None:
        span, attributes = self._span, self._at_end
        if left is not None:
            attributes["guard.time_left.exit"] = left
        if self.borrowed:
            self._annotate(attributes)
            return
        attributes["rpc.status_code"] = status
        if failed:
            attributes["error.type"] = status
        try:
            try:
                span.set_attributes(attributes)
                if failed:
                    span.set_status(trace.StatusCode.ERROR)
            finally:
                span.end()
        except Exception:
            fault("Ending a span")

    def _outcome(self, status: str, failed: bool) -> Attributes:
        return {**self._labels, "rpc.status_code": status, **({"error.type": status} if failed else {})}


class ServerReport(Report):
    def begin(self, metadata: Pairs, behavior: object, arrived: float) -> None:
        """`arrived` must follow. It starts the span, with all that is known by then."""
        self._call = metadata, behavior, time.time_ns() - int((time.monotonic() - arrived) * 1e9)

    def arrived(self, left: float | None, source: str, priority: int, attempt: int, *, sent: bool) -> None:
        metadata, behavior, began = self._call
        try:
            if ambient := otel.get_current():
                self._borrow_span(_SERVER, ambient)
            self.context = parent = None if self.borrowed else remote_context(metadata)
            kind = _INTERNAL if official.wraps(behavior) else _SERVER
            self._open_span({"guard.attempt": attempt + 1}, left, source, priority, kind, parent, began)
        except Exception:
            fault("Starting a span")
        if self._instruments and not sent:
            _add(self._instruments.no_deadline, 1, self._labels)
        elif self._instruments and left is not None:
            _record(self._instruments.time_left, max(0.0, left), self._labels)

    @harmless
    def ignored_deadline(self) -> None:
        self._annotate({"guard.deadline.ignored": True})
        if self._instruments:
            self._instruments.ignored.add(1, self._labels)

    def end(self, status: str, duration: float, left: float | None, abandoned: float) -> None:
        failed = status in _SERVER_ERRORS
        self._end_span(status, failed, left)
        if self._instruments:
            _record(self._instruments.server_duration, duration, self._outcome(status, failed), self.context)
            if abandoned:
                _add(self._instruments.abandoned, abandoned, self._labels)


class ClientReport(Report):
    def begin(
        self, left: float | None, source: str, priority: int, target: str | None, *, spans_below: bool
    ) -> None:
        self._target = target
        try:
            if ambient := otel.get_current():
                self._borrow_span(_CLIENT, ambient)
            known = {} if target is None or self.borrowed else dict(server_attributes(target))
            kind = _INTERNAL if spans_below else _CLIENT
            self._open_span(known, left, source, priority, kind, ambient, None)
        except Exception:
            fault("Starting a span")

    def attempted(
        self, number: int, status: str, duration: float, refused: str | None, replica: str | None = None
    ) -> None:
        facts: Attributes = {"guard.attempt": number, "rpc.status_code": status, "guard.duration": duration}
        if refused:
            facts["guard.refused"] = refused
        if replica:
            facts["guard.replica"] = self._at_end["guard.replica"] = replica
            if self.borrowed:
                self._annotate({"guard.replica": replica})
            elif self._target is None:
                self._at_end.update(server_attributes(replica))
        try:
            if not self.borrowed or self._span.is_recording():
                self._span.add_event("guard.attempt", facts)
        except Exception:
            fault("Adding an attempt to a span")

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
    def resumed(self, cause: str, times: int) -> None:
        self._annotate({"guard.resumes": times})
        if self._instruments:
            self._instruments.resumes.add(1, {**self._labels, "guard.reason": cause})

    @harmless
    def hedged(self, outcome: str) -> None:
        self._annotate({"guard.hedge": outcome})
        if self._instruments:
            self._instruments.hedges.add(1, {**self._labels, "guard.outcome": outcome})

    @harmless
    def degraded(self, source: str) -> None:
        self._annotate({"guard.degraded": source})
        if self._instruments:
            self._instruments.fallbacks.add(1, {**self._labels, "guard.source": source})

    def end(self, status: str, duration: float, left: float | None, attempts: int) -> None:
        failed = status != "OK"
        self._at_end["guard.attempts"] = attempts
        self._end_span(status, failed, left)
        if self._instruments:
            _record(self._instruments.client_duration, duration, self._outcome(status, failed), self.context)
