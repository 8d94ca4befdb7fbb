"""An OpenTelemetry SDK in memory, for guards to report to."""

import grpc
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.components import eventually

METHOD = "rig.Service/UU"
AIO_TELLS_ITS_TARGET = tuple(map(int, grpc.__version__.split(".")[:2])) >= (1, 86)


class Sdk:
    def __init__(self, **tracing):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False, **tracing)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracer = self.tracers.get_tracer("application")
        self.providers = {"tracer_provider": self.tracers, "meter_provider": self.meters}

    def clear(self):
        self._exporter.clear()

    def ended(self, kind=None):
        spans = [span for span in self._exporter.get_finished_spans() if kind in (None, span.kind.name)]
        return sorted(spans, key=lambda span: span.start_time)

    def spans(self, count, kind=None):
        """Waits for exactly this many, and returns them in the order that they began."""
        eventually(lambda: len(self.ended(kind)) >= count)
        spans = self.ended(kind)
        assert len(spans) == count, [(span.name, span.kind) for span in spans]
        return spans

    def span(self, kind):
        return self.spans(1, kind)[0]

    def metrics(self):
        data = self._reader.get_metrics_data()
        scopes = [scope for each in (data.resource_metrics if data else ()) for scope in each.scope_metrics]
        return {metric.name: metric for scope in scopes for metric in scope.metrics}

    def points(self, name, **labels):
        """In `labels`, `guard_side` stands for `guard.side`."""
        wanted = {key.replace("_", ".", 1): value for key, value in labels.items()}
        metric = self.metrics().get(name)
        points = metric.data.data_points if metric else ()
        return [point for point in points if wanted.items() <= dict(point.attributes).items()]

    def point(self, name, **labels):
        (point,) = eventually(lambda: self.points(name, **labels))
        return point


def events(span, name):
    return [dict(event.attributes) for event in span.events if event.name == name]
