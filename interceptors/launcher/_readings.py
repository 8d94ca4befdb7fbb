"""A worker's metrics as plain data, which can be added up, stored and sent, and then exported."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from .._private import prometheus

Readings: TypeAlias = dict[str, dict[str, Any]]
"""By name: a `kind`, `description`, `unit`, `bounds` and `series`. The last has a list of numbers for each
set of attributes, as JSON: one value, or else a histogram's sum and then its buckets."""


def of(data: Any) -> Readings:
    """From an SDK's `MetricsData`, or None."""
    found: Readings = {}
    scopes = (scope for each in data.resource_metrics for scope in each.scope_metrics) if data else ()
    for metric in (metric for scope in scopes for metric in scope.metrics):
        kind = type(metric.data).__name__
        found[metric.name] = entry = {"kind": kind, "description": metric.description, "unit": metric.unit}
        entry["series"] = series = {}
        for point in metric.data.data_points:
            entry["bounds"] = getattr(point, "explicit_bounds", None)
            numbers = [point.sum, *point.bucket_counts] if kind == "Histogram" else [point.value]
            series[json.dumps(dict(point.attributes), sort_keys=True)] = numbers
    return found


def totals(readings: Readings) -> Readings:
    """Leaves out the gauges, which end with their process."""
    return {name: entry for name, entry in readings.items() if entry["kind"] != "Gauge"}


def added(earlier: Readings, later: Readings) -> Readings:
    both = earlier | later
    for name in earlier.keys() & later.keys():
        old, new = earlier[name]["series"], later[name]["series"]
        sums = {key: list(map(sum, zip(old[key], new[key], strict=False))) for key in old.keys() & new.keys()}
        both[name] = later[name] | {"series": old | new | sums}
    return both


def families(workers: Mapping[int, Readings]) -> Iterator[Any]:
    """As prometheus_client's metrics, with a `worker` label."""
    from prometheus_client import Metric

    joined: dict[str, Metric] = {}
    for worker, readings in workers.items():
        # OpenTelemetry's translation of names, which the dashboard expects, has this suffix.
        ratios = {name.replace(".", "_") for name, entry in readings.items() if entry["unit"] == "1"}
        for each in prometheus.families(_metrics_data(readings)):
            name = each.name + (suffix := "_ratio" if each.name in ratios else "")
            family = joined.setdefault(name, Metric(name, each.documentation, each.type))
            for sample in each.samples:
                kept = {key: text for key, text in sample.labels.items() if text and "otel_scope" not in key}
                family.add_sample(sample.name + suffix, {**kept, "worker": str(worker)}, sample.value)
    return iter(joined.values())


def _metrics_data(readings: Readings) -> Any:
    from opentelemetry.sdk.metrics import export
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    cumulative, metrics = export.AggregationTemporality.CUMULATIVE, []
    for name, entry in readings.items():
        series = [(json.loads(key), numbers) for key, numbers in entry["series"].items()]
        data: Any
        if entry["kind"] == "Histogram":
            spreads = [
                export.HistogramDataPoint(labels, 0, 0, sum(buckets), total, buckets, entry["bounds"], 0, 0)
                for labels, (total, *buckets) in series
            ]
            data = export.Histogram(spreads, cumulative)
        else:
            points = [export.NumberDataPoint(labels, 0, 0, value) for labels, [value] in series]
            data = export.Gauge(points) if entry["kind"] == "Gauge" else export.Sum(points, cumulative, True)
        metrics.append(export.Metric(name, entry["description"], entry["unit"], data))
    scope = export.ScopeMetrics(InstrumentationScope(""), metrics, "")
    return export.MetricsData([export.ResourceMetrics(Resource.get_empty(), [scope], "")])
