"""The instruments. docs/metrics.md describes each."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from opentelemetry import metrics

Attributes: TypeAlias = dict[str, str | bool | int | float]
Readings: TypeAlias = Iterator[tuple[str, float, Attributes]]

SCOPE = "grpc-guards"

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
_GAUGES = {
    "guard.slots.in_use": ("{call}", "Calls that hold a slot of a compartment"),
    "guard.slots.limit": ("{call}", "Slots of a compartment"),
    "guard.queue.length": ("{call}", "Calls that wait for a slot"),
    "guard.client.breaker.state": ("{state}", "0 closed, 1 half-open, 2 open"),
    "guard.client.retry_budget": ("{retry}", "Retries that the budget would allow at once"),
    "guard.client.clock_skew": ("s", "Shift applied to the absolute deadlines sent to a backend"),
}


class Instruments:
    """One set for each provider: an SDK ignores the callbacks of a gauge that is made twice."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(SCOPE)
        self.sources: weakref.WeakKeyDictionary[Any, Callable[[Any], Readings]] = weakref.WeakKeyDictionary()

        def histogram(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
            )

        counter = meter.create_counter
        self.server_duration = histogram("rpc.server.call.duration", "From arrival to the handler's end")
        self.client_duration = histogram("rpc.client.call.duration", "A whole call, over all its attempts")
        self.time_left = histogram("guard.server.time_left", "Time left on arrival")
        self.queue_wait = histogram("guard.queue.wait", "Time spent waiting for a worker, slot or token")
        self.refusals = counter("guard.refusals", "{call}", "Calls refused, or that would have been")
        self.no_deadline = counter("guard.server.no_deadline", "{call}", "Calls that came with no deadline")
        self.ignored = counter("guard.server.ignored_deadlines", "{call}", "Unusable absolute deadlines")
        self.abandoned = counter("guard.server.abandoned_time", "s", "Handler time whose caller had left")
        self.retries = counter("guard.client.retries", "{retry}", "Retries made, or that would have been")
        self.withheld = counter("guard.client.retries_withheld", "{retry}", "Retries not made")
        self.fallbacks = counter("guard.client.fallbacks", "{call}", "Degraded answers")
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [functools.partial(self._observe, name)], unit, description)

    def _observe(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        sources = [(source, self.sources[source]) for ref in self.sources.keyrefs() if (source := ref())]
        return [
            metrics.Observation(value, attributes)
            for source, read in sources
            for gauge, value, attributes in read(source)
            if gauge == name
        ]


instruments_of = functools.lru_cache(maxsize=16)(Instruments)
