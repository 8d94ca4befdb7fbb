"""The instruments. docs/metrics.md describes each."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from opentelemetry import metrics

Attributes: TypeAlias = dict[str, str | bool | int | float]
Readings: TypeAlias = Iterator[tuple[str, float, Attributes]]

SCOPE = "grpc-guards"

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
_LONG_SECONDS = (*_SECONDS, 30.0, 60.0, 300.0)
# Unit, description, and how to join the readings of guards that share a name and so their attributes.
_GAUGES: dict[str, tuple[str, str, Callable[[list[float]], float]]] = {
    "guard.slots.in_use": ("{call}", "Calls that hold a slot of a compartment", sum),
    "guard.slots.limit": ("{call}", "Slots of a compartment", sum),
    "guard.server.method_limit": ("{call}", "Calls that Shed lets an overloaded method run at once", sum),
    "guard.server.utilization": ("1", "The fullest of slots, threads, event loop and interpreter", max),
    "guard.queue.length": ("{call}", "Calls that wait for a slot", sum),
    "guard.client.breaker.state": ("{state}", "0 closed, 1 half-open, 2 open", max),
    "guard.client.retry_budget": ("{retry}", "Retries that the budget would allow at once", min),
    "guard.client.clock_skew": ("s", "Shift of the absolute deadlines sent", functools.partial(max, key=abs)),
    "guard.client.replica.share": ("1", "A replica's share of its channel's recent attempts", max),
    "guard.client.replica.latency": ("s", "A replica's recent mean time to answer a unary call", max),
    "guard.client.replica.state": ("{state}", "0 ready, 1 warming, 2 shunned, 3 draining, 4 down", max),
}


def method_label(method: str) -> str:
    """The conventions have one name for every method that is not recognised."""
    return "_OTHER" if method.endswith("/_OTHER") else method


class Instruments:
    """One set for each provider: an SDK ignores the callbacks of a gauge that is made twice."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(SCOPE)
        self.sources: weakref.WeakKeyDictionary[Any, Callable[[Any], Readings]] = weakref.WeakKeyDictionary()

        def histogram(name: str, description: str, bounds: Sequence[float] = _SECONDS) -> metrics.Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=bounds)

        counter = meter.create_counter
        self.server_duration = histogram("rpc.server.call.duration", "From arrival to the handler's end")
        self.client_duration = histogram("rpc.client.call.duration", "A whole call, over all its attempts")
        self.time_left = histogram("guard.server.time_left", "Time left on arrival", _LONG_SECONDS)
        self.queue_wait = histogram("guard.queue.wait", "Time spent waiting for a worker, slot or token")
        self.first_message = histogram(
            "guard.time_to_first_message",
            "From a response stream's start to its first message",
            _LONG_SECONDS,
        )
        self.refusals = counter("guard.refusals", "{call}", "Calls refused, or that would have been")
        self.idle = counter("guard.idle_timeouts", "{call}", "Streams idle for their whole idle_timeout")
        self.no_deadline = counter("guard.server.no_deadline", "{call}", "Calls that came with no deadline")
        self.ignored = counter("guard.server.ignored_deadlines", "{call}", "Unusable absolute deadlines")
        self.abandoned = counter("guard.server.abandoned_time", "s", "Handler time whose caller had left")
        self.limit_changes = counter(
            "guard.server.limit_changes", "{change}", "Limits started or ended by Shed"
        )
        self.retries = counter("guard.client.retries", "{retry}", "Retries made, or that would have been")
        self.withheld = counter("guard.client.retries_withheld", "{retry}", "Retries not made")
        self.resumes = counter("guard.client.resumes", "{resume}", "Response streams continued, by cause")
        self.hedges = counter("guard.client.hedges", "{hedge}", "Hedges that were due, by outcome")
        self.fallbacks = counter("guard.client.fallbacks", "{call}", "Degraded answers")
        for name, (unit, description, _) in _GAUGES.items():
            meter.create_observable_gauge(name, [functools.partial(self._observe, name)], unit, description)

    def _observe(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        sources = [(source, self.sources[source]) for ref in self.sources.keyrefs() if (source := ref())]
        readings: dict[tuple[Any, ...], list[float]] = {}
        for source, read in sources:
            for gauge, value, attributes in read(source):
                if gauge == name:
                    readings.setdefault(tuple(attributes.items()), []).append(value)
        join = _GAUGES[name][2]
        return [metrics.Observation(join(values), dict(labels)) for labels, values in readings.items()]


_MADE: weakref.WeakKeyDictionary[metrics.MeterProvider, Instruments] = weakref.WeakKeyDictionary()
_MAKING: weakref.WeakKeyDictionary[metrics.MeterProvider, threading.Lock] = weakref.WeakKeyDictionary()


def instruments_of(provider: metrics.MeterProvider) -> Instruments:
    if provider not in _MADE:
        with _MAKING.setdefault(provider, threading.Lock()):  # not made at import, which may precede gevent
            if provider not in _MADE:
                _MADE[provider] = Instruments(provider)
    return _MADE[provider]
