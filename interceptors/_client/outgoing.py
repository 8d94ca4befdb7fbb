"""What an outgoing call starts with, whatever its attempts: its deadline, its metadata and its report."""

from __future__ import annotations

import uuid
from time import monotonic
from typing import Any

from opentelemetry.context import Context, get_current

from .. import _wire
from .._plans.client import ClientPlan
from .._scope import CURRENT, EMPTY
from .._telemetry.reports import ClientReport, trace_headers
from .._wire import DEADLINE, NORMAL
from .degrade import Degrader

UNARY, RESPONSE_STREAM, REQUEST_STREAM = range(3)  # the last is either shape with a stream of requests

_NO_DEADLINE = 1e9  # what a sync server reports for none; sent on, it would fail the call at once


class Outgoing:
    # Defaults live on the class, so that the common call sets few of them.
    at: float | None = None
    source = "call"
    priority = NORMAL
    metadata: Any = ()
    degrader: Degrader | None = None
    report: ClientReport | None = None
    attempt_context: Context | None = None  # to be current while sending, for spans made beneath us

    def __init__(
        self,
        plan: ClientPlan,
        method: str | bytes,
        shape: int,
        request: Any,
        timeout: float | None,
        metadata: Any,
        spans_below: bool = False,
    ) -> None:
        self.began = now = monotonic()
        self.plan = plan
        self._method = method
        self.shape = shape
        self.timeout = timeout
        scope = CURRENT.get()
        self.inbound = scope.inbound

        at = None if timeout is None or timeout > _NO_DEADLINE else now + timeout
        cap = plan.stream_timeout if shape else plan.timeout
        if cap is not None and (at is None or now + cap < at):
            at, self.source = now + cap, "policy"
        if scope.at is not None and (at is None or scope.at - plan.margin < at):
            at, self.source = scope.at - plan.margin, "inherited"
        self.at = at

        if metadata or scope.priority is not None:
            self._take_metadata(metadata or (), scope.priority)
        if not shape and (plan.idempotency_key or plan.fallback is not None):
            self._prepare_unary(request, now)
        if plan.budget is not None and not plan.budget.full:
            plan.budget.deposit()
        telemetry = plan.telemetry
        if now >= telemetry.look_at:
            telemetry.look(now)
        if telemetry.on or get_current():
            self._trace(spans_below)

    @property
    def method(self) -> str:
        return self._method if isinstance(self._method, str) else self._method.decode(errors="replace")

    def _take_metadata(self, metadata: Any, priority: int | None) -> None:
        """A handler may pass on all the metadata it got, including what described that other call."""
        stale = [_wire.ATTEMPT] if self.plan.enforce else []
        if (self.at is not None or CURRENT.get() is not EMPTY) and self.plan.enforce:
            stale.append(DEADLINE)
        pairs = [(key, value) for key, value in metadata if key not in stale]
        if priority is not None:
            pairs = [pair for pair in pairs if pair[0] != _wire.PRIORITY]
            pairs.append((_wire.PRIORITY, _wire.PRIORITIES[priority]))
        for key, value in pairs:
            if key == _wire.PRIORITY and (rank := _wire.parse_priority(value)) is not None:
                self.priority = rank
        self.metadata = tuple(pairs)

    def _prepare_unary(self, request: Any, now: float) -> None:
        plan = self.plan
        if plan.fallback is not None:
            self.degrader = Degrader(plan.fallback, plan.last_good, request, self.metadata)
            if self.at is not None and self.at > now:
                self.at -= min(plan.fallback.reserve, (self.at - now) / 2)
        if plan.idempotency_key and all(key != _wire.IDEMPOTENCY_KEY for key, _ in self.metadata):
            self.metadata += ((_wire.IDEMPOTENCY_KEY, str(uuid.uuid4())),)

    def _trace(self, spans_below: bool) -> None:
        context = None
        if self.plan.telemetry.on:
            self.report = report = ClientReport(self.plan.telemetry, self.plan.name, self.plan.enforce)
            report.begin(self.time_left(), self.source, self.priority, spans_below=spans_below)
            if report.borrowed:
                return
            context = report.context
            if spans_below:
                self.attempt_context = context
        if headers := trace_headers(context):
            self.metadata = (*(pair for pair in self.metadata if pair[0] not in headers), *headers.items())

    def time_left(self) -> float | None:
        return None if self.at is None else self.at - monotonic()
