"""OpenTelemetry's Prometheus exporter, kept apart from whatever telemetry the program has.

Its public reader joins prometheus_client's global registry, which is the program's. Nor is that library
imported before the first scrape, since programs set variables for it that it reads on import.
"""

from __future__ import annotations

from typing import Any


def families(data: Any) -> list[Any]:
    """An SDK's `MetricsData`, as prometheus_client's metrics."""
    from opentelemetry.exporter.prometheus import _CustomCollector

    collector = _CustomCollector(disable_target_info=True)
    collector.add_metrics_data(data)
    return list(collector.collect())


def enable(provider: Any) -> None:
    """OTEL_SDK_DISABLED is meant for the program's own telemetry."""
    provider._disabled = False
