"""One inbound call, from its arrival to its end. An adapter runs the handler, and reports each step here.

The steps are `read_deadline`, the `admission` if there are limits, `start`, `answered` and `finish`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic, time
from typing import Any

from opentelemetry import context as otel

from .. import _wire
from .._grpcio import NO_DEADLINE
from .._plans.server import ServerPlan
from .._policies.lane import ANSWER_TIME
from .._refusals import Refused
from .._scope import CURRENT, Scope
from .._telemetry.propagation import remote_context
from .._telemetry.reports import ServerReport
from .._wire import DEADLINE, NORMAL, PRIORITY, TAG
from ..deadline import Exceeded
from .admission import Admission
from .deadlines import callers_time_left, relative_time_left, set_by_policy
from .intake import Intake
from .stream import Stream


class ServerCall:
    # Defaults live on the class, so that the common call sets few of them.
    header: str | bytes | None = None  # the absolute deadline, as it came
    timeout: float | None = None  # the relative one, from a caller that has yet to learn our clock
    priority: int | None = None
    traced = False
    at: float | None = None  # the deadline, on the monotonic clock
    source = "relative"
    server_time: float | None = None  # to tell a caller whose clock disagrees with ours
    admission: Admission | None = None
    pooled: int | None = None  # its number among the calls that wait for the server's own pool
    refused: Refused | None = None
    started: float | None = None
    has_answered = False
    was_heard = False  # a stream gave a message while its caller was there
    blamed = False  # a call of its own met an outage
    downstream: str | None = None  # the refusal that this outage was, if any
    is_active: Callable[[], bool] | None = None  # where an adapter must ask whether the caller is there
    caller_gone = False
    finished = False
    report: ServerReport | None = None
    stream: Stream | None = None  # once a streaming call has a context

    def __init__(
        self,
        plan: ServerPlan,
        method: str,
        metadata: _wire.Pairs,
        intake: Intake,
        behavior: Any,
        streams: bool,
    ) -> None:
        self.arrived = now = monotonic()
        self.plan = plan
        self.method = method
        self.metadata = metadata
        self.intake = intake
        self.behavior = behavior
        self.streams = streams
        intake.arrived += 1
        telemetry = plan.telemetry
        if now >= telemetry.look_at:
            telemetry.look(now)
        for key, value in metadata:
            if key == DEADLINE:
                self.header = value if self.header is None else "twice"
            elif key == TAG and " " in str(value) and plan.absolute and self.timeout is None:
                self.timeout, self.server_time = _wire.parse_timeout(value), time()
            elif key == PRIORITY:
                self.priority = _wire.parse_priority(value) if plan.trust_priority else NORMAL
            elif key in telemetry.trace_keys:
                self.traced = True
        if plan.limited:
            self.admission = Admission(plan, metadata, self.rank, now, streams=streams)

    @property
    def rank(self) -> int:
        return NORMAL if self.priority is None else self.priority

    # What outgoing calls ask of it

    def caller_left(self) -> bool:
        is_active = self.is_active
        return self.caller_gone or (is_active is not None and not is_active() and not self.finished)

    def blame_downstream(self, refusal: str | None) -> None:
        self.blamed, self.downstream = True, refusal

    # The deadline

    def read_deadline(self, relative: float | None) -> Scope:
        """Settles the deadline, given gRPC's own time left, and refuses the call if that has passed."""
        plan, now = self.plan, monotonic()
        if relative is not None and relative > NO_DEADLINE:
            relative = None
        if relative is not None and self.timeout is not None:
            relative = relative_time_left(relative, self.arrived + self.timeout - now)
        left, ignored = relative, False
        if self.header is not None:
            left, self.source, ignored, skewed = callers_time_left(plan, relative, self.header)
            if skewed:
                self.server_time = time() - (now - self.arrived)
            if ignored:
                plan.counts["ignored_deadlines"] += 1
        sent = left is not None
        cap = plan.stream_timeout if self.streams else plan.timeout
        if cap is not None and (left is None or self.arrived + cap - now < left):
            left, self.source = self.arrived + cap - now, "server_policy"
        if left is not None:
            self.at = now + left
        if self.admission is not None and self.admission.blind:
            plan.last_timeout = math.inf if self.at is None else self.at - self.arrived
        if plan.telemetry.on:
            self._begin_report(sent=sent, ignored=ignored)
        if left is not None and left <= 0:
            why = f"the {self.source} deadline passed {-left * 1e3:.0f} ms ago"
            self.refused = Refused(_wire.EXPIRED, why)
        if plan.enforce:
            return Scope(self.at, self.source, self.priority, self, self)
        return Scope(None if relative is None else now + relative, "relative", self.priority, None, self)

    def likely_deadline(self, relative: float | None = None) -> float | None:
        """For a call that has no context yet, whose `relative` time left may be unknown. Reports nothing."""
        if self.timeout is not None:
            relative = relative_time_left(relative, self.arrived + self.timeout - monotonic())
        plan, left = self.plan, relative
        if self.header is not None:
            left = callers_time_left(plan, relative, self.header)[0]
        at = None if left is None else monotonic() + left
        cap = plan.stream_timeout if self.streams else plan.timeout
        return self.arrived + cap if cap is not None and (at is None or self.arrived + cap < at) else at

    @property
    def capped(self) -> bool:
        """The deadline is the policy's, so gRPC will not end the call at it."""
        return self.source == "server_policy" and self.plan.enforce

    def check_cap(self) -> None:
        if self.capped and self.at is not None and monotonic() > self.at:
            raise Exceeded

    def _begin_report(self, *, sent: bool, ignored: bool) -> None:
        self.report = report = ServerReport(self.plan.telemetry, self.plan.name, self.plan.enforce)
        report.begin(self.metadata, self.behavior, self.arrived)
        left = None if self.at is None else self.at - self.arrived
        attempt = _wire.parse_attempt(_wire.value_of(self.metadata, _wire.ATTEMPT))
        report.arrived(left, self.source, self.rank, attempt, sent=sent)
        if ignored:
            report.ignored_deadline()

    # The handler

    def start(self) -> Refused | None:
        """The last look before the handler. Returns the refusal to answer with, if any."""
        now, plan, at = monotonic(), self.plan, self.at
        if self.admission is not None and self.refused is None:
            self.refused = self.admission.refused
        # A call that went straight to a worker is always tried, which keeps the latency estimate fresh.
        if at is not None and now - self.arrived > 0.005 and self.refused is None:
            self.refused = self._too_late(now, at)
        if self.report is not None:
            self.report.waited(now - self.arrived)
        if self.refused is not None:
            if not self.finished:  # as it is if a quicker way to refuse it has failed
                plan.count(self.refused, self.report)
            if plan.enforce:
                if self.source == "absolute":
                    self.server_time = time() - (now - self.arrived)
                elif self.capped and self.refused.reason in (_wire.EXPIRED, _wire.CANNOT_FINISH):
                    why = self.refused.why + set_by_policy(plan, streams=self.streams)
                    self.refused = self.refused._replace(why=why)
                return self.refused
        self.started = now
        if plan.traffic is not None and not self.finished:
            plan.traffic.started(self.behavior)
        return None

    def _too_late(self, now: float, at: float) -> Refused | None:
        if now >= at:
            return Refused(_wire.EXPIRED, f"the deadline passed {(now - at) * 1000:.0f} ms ago")
        latency = self.plan.latency
        if self.admission is not None and self.admission.ticket is not None and self.plan.enforce:
            crowded = self.admission.keeps_others_waiting()
        else:
            others = self.pooled is not None and self.intake.pooled > self.pooled
            crowded = others and now - self.arrived > latency.quantiles(now)[0] / 4
        if not crowded or at - now >= (needed := latency.needed(now, at - self.arrived)):
            return None
        why = f"{(at - now) * 1000:.0f} ms left, {needed * 1000:.0f} ms needed, and other calls are waiting"
        return Refused(_wire.CANNOT_FINISH, why)

    def enter_scope(self, scope: Scope) -> None:
        """Each call has a `contextvars.Context` of its own, so nothing set here needs undoing."""
        CURRENT.set(scope)
        if self.report is not None or self.traced:
            trace = remote_context(self.metadata) if self.report is None else self.report.context
            if trace is not None:
                otel.attach(trace)

    def answered(self) -> None:
        """The handler has given its response, or the first of them."""
        self.has_answered = True
        assert self.started is not None
        now = monotonic()
        self.plan.latency.record(now - self.started)
        if self.streams and self.report is not None:
            self.was_heard = not self.caller_left()
        if self.admission is not None:
            self.admission.answered(late=self.at is not None and now >= self.at)

    # The end

    def _ran_out(self, now: float) -> bool:
        """The deadline has passed, or is so near that it is why the caller or a call of our own gave up."""
        return self.at is not None and self.at - now < min(2 * ANSWER_TIME, (self.at - self.arrived) / 4)

    def finish(self, status: str) -> None:
        """Ends the report. Safe to call twice. The adapter calls `release` once the handler is out."""
        if self.finished:
            return
        self.finished = True
        self.intake.calls.discard(self)
        stream = self.stream
        if stream is not None:
            stream.close()
        if self.started is not None:
            if not self.plan.enforce and self.refused is None:
                self._count_in_hindsight()
            # An error is an answer too, and takes as long. A cancelled call says nothing of the handler.
            if self.admission is not None and not self.has_answered:
                cut = self._ran_out(monotonic())
                if cut or not self.caller_gone:
                    self.admission.answered(late=cut, cut=cut)
        if self.report is not None or self.plan.traffic is not None:
            now, abandoned = monotonic(), 0.0
            if self.caller_gone and self.started is not None:
                status = "DEADLINE_EXCEEDED" if self._ran_out(now) else "CANCELLED"
                abandoned = 0.0 if self.was_heard else now - self.started
            if stream is not None and stream.cut_with is not None:
                status = stream.cut_with.name
            took, at, ran = now - self.arrived, self.at, self.started is not None
            if (traffic := self.plan.traffic) is not None:
                had = None if at is None else at - self.arrived
                traffic.ended(status, took if ran else None, had, streams=self.streams, ran=ran)
            if self.report is not None:
                self.report.end(status, took, None if at is None else at - now, abandoned)

    def _count_in_hindsight(self) -> None:
        """An observed call that lost its place in the queue, or ran past a deadline of ours."""
        if self.admission is not None and (refused := self.admission.pushed_out()) is not None:
            self.plan.count(refused, self.report)
        elif self.source != "relative" and self.at is not None and monotonic() > self.at:
            self.plan.count(Refused(_wire.EXPIRED, f"it ran past the {self.source} deadline"), self.report)

    def dropped(self) -> None:
        """gRPC ended the call before its handler: it expired, was cancelled or had no valid message."""
        if self.finished:
            return
        if self.report is None:
            self.at = self.at or self.likely_deadline()
            if self.plan.telemetry.on:
                self._begin_report(sent=True, ignored=False)
        late = self._ran_out(monotonic())
        refused = self.refused or (self.admission.refused if self.admission else None)
        if refused is None and late:
            refused = Refused(_wire.EXPIRED, "the deadline passed while it waited")
        if refused is not None:
            self.plan.count(refused, self.report)
        self.finish("DEADLINE_EXCEEDED" if late else "CANCELLED")

    def release(self) -> None:
        """Returns the slot or the place in the queue. Safe to call twice."""
        if self.admission is not None:
            self.admission.release()

    def drop(self) -> None:
        self.dropped()
        self.release()
