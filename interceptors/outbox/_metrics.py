"""The relay's instruments. Gauges ask the database when collected, so they stay true if a relay is stuck."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from opentelemetry import metrics

from .._log import harmless
from .._telemetry.metrics import SCOPE
from ._status import OutboxStatus
from ._store import Batch

_GAUGES = {
    "backlog": ("{event}", "Events that wait to be sent"),
    "age": ("s", "How long the first event of the backlog has waited"),
    "dead_letters": ("{event}", "Events that expired or were refused for good"),
}


class _Instruments:
    """One set for each provider: an SDK ignores the callbacks of a gauge that is made twice."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(SCOPE)
        self.relays: set[RelayMetrics] = set()
        self.events = meter.create_counter("guard.outbox.events", "{event}", "Outcomes of sending an event")
        for name, (unit, description) in _GAUGES.items():
            observe = functools.partial(self._observe, name)
            meter.create_observable_gauge(f"guard.outbox.{name}", [observe], unit, description)

    def _observe(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        readings = [(relay.status(), relay.labels) for relay in list(self.relays)]
        return [metrics.Observation(getattr(status, name), labels) for status, labels in readings if status]


_instruments_of = functools.lru_cache(maxsize=16)(_Instruments)


class RelayMetrics:
    """Reports a relay's metrics for the length of a `with` block."""

    def __init__(
        self, provider: metrics.MeterProvider | None, table: str, read: Callable[[], OutboxStatus | None]
    ) -> None:
        self._instruments = _instruments_of(provider or metrics.get_meter_provider())
        self.labels = {"guard.outbox.table": table}
        self._read = read
        self._status: OutboxStatus | None = None
        self._stale_at = 0.0

    def __enter__(self) -> None:
        self._instruments.relays.add(self)

    def __exit__(self, *error: object) -> None:
        self._instruments.relays.discard(self)

    def status(self) -> OutboxStatus | None:
        if time.monotonic() >= self._stale_at:  # one query serves the three gauges
            self._status = self._read()
            self._stale_at = time.monotonic() + 0.5
        return self._status

    @harmless
    def count(self, batch: Batch) -> None:
        for outcome, events in ("delivered", batch.delivered), ("dead", batch.dead), ("retry", batch.failed):
            if events:
                self._instruments.events.add(len(events), {**self.labels, "guard.outbox.outcome": outcome})
