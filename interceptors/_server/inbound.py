"""An inbound call as it arrives: its metadata and its deadline."""

from __future__ import annotations

from time import monotonic, time
from typing import Any

from opentelemetry import context as otel

from .. import _wire
from .._checks import LONGEST
from .._grpcio import NO_DEADLINE
from .._plans.server import ServerPlan
from .._policies.skew import disagree
from .._refusals import Refused
from .._scope import Scope
from .._telemetry.reports import ServerReport, remote_context
from .._wire import DEADLINE, NORMAL, PRIORITY, parse_time
from ..deadline import Exceeded
from .intake import Intake


class Inbound:
    # Defaults live on the class, so that the common call sets few of them.
    header: str | bytes | None = None
    priority: int | None = None
    traced = False
    streams = False
    at: float | None = None
    source = "relative"
    server_time: float | None = None
    refused: Refused | None = None
    blamed = False
    downstream: str | None = None
    left = False  # the caller has gone
    report: ServerReport | None = None
    behavior: Any = None

    def __init__(self, plan: ServerPlan, method: str, metadata: _wire.Pairs, intake: Intake) -> None:
        self.arrived = now = monotonic()
        self.plan = plan
        self.method = method
        self.metadata = metadata
        self.intake = intake
        intake.arrived += 1
        telemetry = plan.telemetry
        if now >= telemetry.look_at:
            telemetry.look(now)
        for key, value in metadata:
            if key == DEADLINE:
                self.header = value if self.header is None else "twice"
            elif key == PRIORITY:
                self.priority = _wire.parse_priority(value) if plan.trust_priority else NORMAL
            elif key in telemetry.trace_keys:
                self.traced = True

    @property
    def rank(self) -> int:
        return NORMAL if self.priority is None else self.priority

    def _value(self, key: str | None) -> str | bytes | None:
        return next((value for found, value in self.metadata if found == key), None)

    # What outgoing calls ask of it

    def caller_left(self) -> bool:
        return self.left

    def blame_downstream(self, refusal: str | None) -> None:
        self.blamed, self.downstream = True, refusal

    # The deadline

    def read_deadline(self, relative: float | None) -> Scope:
        """Settles the deadline, given gRPC's own time left, and refuses the call if that has passed."""
        plan, now = self.plan, monotonic()
        if relative is not None and relative > NO_DEADLINE:
            relative = None
        left, ignored = relative, False
        if self.header is not None and plan.absolute and relative != 0:
            absolute, wall = parse_time(self.header), time()
            if absolute is None:
                ignored = True
            else:
                absolute -= wall
                if relative is None:
                    ignored = not -plan.max_clock_skew <= absolute <= LONGEST
                else:
                    ignored = not -plan.max_clock_skew <= relative - absolute <= plan.max_clock_skew
                    if disagree(relative, absolute):
                        self.server_time = wall - (now - self.arrived)
                if not ignored and (left is None or absolute < left):
                    left, self.source = absolute, "absolute"
        sent = left is not None
        cap = plan.stream_timeout if self.streams else plan.timeout
        if cap is not None and (left is None or self.arrived + cap - now < left):
            left, self.source = self.arrived + cap - now, "server_policy"
        if ignored:
            plan.counts["ignored_deadlines"] += 1
        if left is not None:
            self.at = now + left
        if plan.telemetry.on:
            self._begin_report(now, sent=sent, ignored=ignored)
        if left is not None and left <= 0:
            self.refused = Refused(
                _wire.EXPIRED, f"the {self.source} deadline passed {-left * 1e3:.0f} ms ago"
            )
        if plan.enforce:
            return Scope(self.at, self.source, self.priority, self)
        return Scope(None if relative is None else now + relative, "relative", self.priority, None)

    def likely_deadline(self) -> float | None:
        """Before a worker has the call, gRPC's own deadline cannot be seen. This is the best guess."""
        plan, guesses = self.plan, []
        if (absolute := parse_time(self.header) if plan.absolute else None) is not None:  # noqa: SIM102
            if (left := absolute - time()) >= -plan.max_clock_skew:
                guesses.append(monotonic() + left)
        if (cap := plan.stream_timeout if self.streams else plan.timeout) is not None:
            guesses.append(self.arrived + cap)
        return min(guesses, default=None)

    @property
    def capped(self) -> bool:
        """The deadline is the policy's, so gRPC will not end the call at it."""
        return self.source == "server_policy" and self.plan.enforce

    def check_cap(self) -> None:
        if self.capped and self.at is not None and monotonic() > self.at:
            raise Exceeded

    def trace_context(self) -> otel.Context | None:
        return self.report.context if self.report is not None else remote_context(self.metadata)

    def _begin_report(self, now: float, *, sent: bool, ignored: bool) -> None:
        self.report = report = ServerReport(self.plan.telemetry, self.plan.name, self.plan.enforce)
        report.begin(self.metadata, self.behavior, now - self.arrived)
        left = None if self.at is None else self.at - self.arrived
        report.arrived(
            left, self.source, self.rank, _wire.parse_attempt(self._value(_wire.ATTEMPT)), sent=sent
        )
        if ignored:
            report.ignored_deadline()
