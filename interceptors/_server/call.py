"""One inbound call, from its arrival to its end. An adapter runs the handler, and reports each step here.

The steps are `read_deadline`, `advance` if it has stages, `start`, `answered`, `finish` and `release`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic, time
from typing import Any

import grpc
from opentelemetry import context as otel

from .. import _wire
from .._policies.compartment.queue import ANSWER_TIME
from .._private.grpcio import NO_DEADLINE
from .._refusals import Refused
from .._request import Tenant
from .._scope import CURRENT, Scope
from .._telemetry import limits
from .._telemetry.propagation import remote_context
from .._telemetry.reports import ServerReport
from .._wire import DEADLINE, PRIORITY, RANK, TAG, TENANT
from ..deadline import Exceeded
from .admission import Admission
from .deadlines import callers_time_left, no_first_message, relative_time_left, set_by_policy
from .intake import Intake
from .plan import ServerPlan
from .stream import Stream

_PROMPT = 0.005  # a call that gets a worker this soon is always tried, which keeps its latency known
_IGNORED_CLAIM = (
    "A caller of %r sent %s, which is ignored. To heed callers that you trust, set "
    "ServerPolicy(trust_priority=True)"
)
# A Deduplicator collects here the calls of the guards that come after it in a server's list.
MADE: ContextVar[list[ServerCall] | None] = ContextVar("interceptors.made", default=None)


class ServerCall(Admission):
    # What every call uses has a slot, which is quicker to read than a default on the class.
    __slots__ = (
        "arrived", "at", "behavior", "caller_gone", "callers_at", "finished", "has_answered",
        "has_read_deadline", "header", "ignored_deadline", "intake", "is_active", "metadata", "method",
        "permits", "plan", "pooled", "priority", "refused", "report", "sent_deadline", "server_time",
        "source", "started", "stream", "streams", "tenant", "timeout", "traced",
    )  # fmt: skip
    plan: ServerPlan
    first_message_after: float | None = None  # seconds from its arrival, once a response stream has sent one
    was_heard = False  # a stream gave a message while its caller was there
    blamed = False  # a call of its own met an outage
    downstream: str | None = None  # the refusal that this outage was, if any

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
        self.permits = {}
        self.at = self.refused = self.tenant = None
        self.header: str | bytes | None = None  # the absolute deadline, as it came
        self.timeout: float | None = None  # the relative one, from a caller that has yet to learn our clock
        self.priority: int | None = None  # to pass on
        self.source = "relative"  # of the deadline
        self.callers_at: float | None = None  # gRPC's own deadline
        self.has_read_deadline = self.sent_deadline = self.ignored_deadline = self.traced = False
        self.server_time: float | None = None  # to tell a caller whose clock disagrees with ours
        self.pooled: int | None = None  # its number among the calls that wait for the server's own pool
        self.started: float | None = None
        self.is_active: Callable[[], bool] | None = None  # where an adapter must ask if the caller is there
        self.has_answered = self.caller_gone = self.finished = False
        self.report: ServerReport | None = None
        self.stream: Stream | None = None  # once a streaming call has a context
        intake.arrived += 1
        if (made := MADE.get()) is not None:
            made.append(self)
        telemetry = plan.telemetry
        if now >= telemetry.look_at:
            telemetry.look(now, self)
        for key, value in metadata:
            if key == DEADLINE:
                self.header = value if self.header is None else "twice"
            elif key == TAG and " " in str(value) and plan.absolute and self.timeout is None:
                self.timeout, self.server_time = _wire.parse_timeout(value), time()
            elif key == PRIORITY:
                self._read_priority(value)
            elif key in telemetry.trace_keys:
                self.traced = True
            elif plan.trust_priority and key == RANK:
                self.inherit(value)
            elif plan.trust_priority and key == TENANT:
                self.tenant = self.tenant or Tenant.parse(value)
            elif plan.compartment is not None and key in (RANK, TENANT):
                self._log_ignored(key)
        if plan.priority is not None:
            self.priority = self.rank = plan.priority
        if plan.stages and (outer := CURRENT.get()).tenant is not None and outer.owner is None:
            self.tenant = outer.tenant  # an outer interceptor has named it

    def _read_priority(self, claim: str | bytes) -> None:
        plan = self.plan
        if self.priority is None:
            self.priority = self.rank = plan.rank_of(claim)
            if self.rank is _wire.UNTRUSTED and claim in ("critical", "high"):
                self._log_ignored(PRIORITY)

    def _log_ignored(self, key: str) -> None:
        if key not in self.plan.ignored_claims:
            self.plan.ignored_claims.add(key)
            limits.warn(object(), _IGNORED_CLAIM, self.plan.name, key)

    def responds_with_a_stream(self) -> None:
        self.responds_once = False
        if (seconds := self.plan.first_message_timeout) is not None:
            self.first_by = self.arrived + seconds

    @property
    def refusal_code(self) -> grpc.StatusCode:
        assert self.refused is not None
        return self.plan.refusal_codes[self.refused.reason]

    # What outgoing calls ask of it

    def caller_left(self) -> bool:
        is_active = self.is_active
        return self.caller_gone or (is_active is not None and not is_active() and not self.finished)

    def blame_downstream(self, refusal: str | None) -> None:
        self.blamed, self.downstream = True, refusal

    # The deadline

    def read_deadline(self, relative: float | None) -> None:
        """Settles the deadline, given gRPC's own time left, and refuses the call if that has passed."""
        plan, now, self.has_read_deadline = self.plan, monotonic(), True
        if relative is not None and relative > NO_DEADLINE:
            relative = None
        if relative is not None:
            self.callers_at = now + relative
            if self.timeout is not None:
                relative = relative_time_left(relative, self.arrived + self.timeout - now)
        left = relative
        if self.header is not None:
            left, self.source, self.ignored_deadline, skewed = callers_time_left(plan, relative, self.header)
            if skewed:
                self.server_time = time() - (now - self.arrived)
            if self.ignored_deadline:
                plan.counts["ignored_deadlines"] += 1
        self.sent_deadline = left is not None
        cap = plan.stream_timeout if self.streams else plan.timeout
        if cap is not None and (left is None or self.arrived + cap - now < left):
            left, self.source = self.arrived + cap - now, "server_policy"
        if left is not None:
            self.at = now + left
            if left <= 0 and self.refused is None:
                why = f"the {self.source} deadline passed {-left * 1e3:.0f} ms ago"
                self.refused = Refused(_wire.EXPIRED, why)

    @property
    def capped(self) -> bool:
        """The deadline is the policy's, so gRPC will not end the call at it."""
        return self.source == "server_policy" and self.plan.enforce

    def check_cap(self) -> None:
        if self.capped and self.at is not None and monotonic() > self.at:
            raise Exceeded

    def _begin_report(self) -> None:
        self.report = report = ServerReport(self.plan.telemetry, self.plan.name, self.plan.enforce)
        if self.stream is not None:  # an async handler's is open while the call waits
            self.stream.report = report
        report.begin(self.metadata, self.behavior, self.arrived)
        left = None if self.at is None else self.at - self.arrived
        attempt = _wire.parse_attempt(_wire.value_of(self.metadata, _wire.ATTEMPT))
        report.arrived(left, self.source, self.rank, attempt, sent=self.sent_deadline)
        if self.tenant is not None or self.begun:
            report.placed(self.tenant and self.tenant.digest, self.age if self.begun else None)
        if self.ignored_deadline:
            report.ignored_deadline()

    # The handler

    def start(self) -> Refused | None:
        """The last look before the handler. Returns the refusal to answer with, if any."""
        now, plan = monotonic(), self.plan
        if self.finished and self.started is not None:  # an outer interceptor runs the handler again
            self.finished, self.started, self.report, self.pooled = False, None, None, None
        if plan.telemetry.on and self.report is None:
            self._begin_report()
        if self.refused is None and now - self.arrived > _PROMPT:
            self.refused = self._too_late(now)
        if self.refused is None and self.permits:
            self.refused = self._last_word(now)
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

    def _too_late(self, now: float) -> Refused | None:
        if self.at is not None and now >= self.at:
            return Refused(
                _wire.EXPIRED, f"the {self.source} deadline passed {(now - self.at) * 1e3:.0f} ms ago"
            )
        if self.first_by is not None and now >= self.first_by:
            return Refused(_wire.EXPIRED, no_first_message(self.plan))
        if self.pooled is None:
            return None
        queued = now - self.arrived > self.plan.latency.quantiles(now)[0] / 4
        return self.cannot_finish(now) if queued and self.intake.pooled > self.pooled else None

    def enter_scope(self) -> None:
        """Each call has a `contextvars.Context` of its own, so nothing set here needs undoing."""
        outer = CURRENT.get()
        tenant = self.tenant if outer.tenant is None or outer.owner is not None else outer.tenant
        if self.plan.enforce:
            CURRENT.set(Scope(self.at, self.source, self.priority, self, self, self, tenant))
        else:
            CURRENT.set(Scope(self.callers_at, "relative", self.priority, None, self, self, tenant))
        if self.report is not None or self.traced:
            trace = remote_context(self.metadata) if self.report is None else self.report.context
            if trace is not None:
                otel.attach(trace)

    def first_message(self) -> None:
        if self.stream is None or self.stream.begins():
            self.first_message_after = monotonic() - self.arrived
            if self.report is not None:
                self.report.first_message(self.first_message_after)
        self.answered()

    def answered(self) -> None:
        """The handler has given its response, or the first of them."""
        self.has_answered = True
        assert self.started is not None
        now = monotonic()
        self.plan.latency.record(now - self.started)
        if self.streams and self.report is not None:
            self.was_heard = not self.caller_left()
        if self.permits:
            due = self.at if self.first_by is None else self.answer_by
            self._tell_answered(late=due is not None and now >= due, cut=False)

    # The end

    def _ran_out(self, now: float) -> bool:
        """The deadline has passed, or is so near that it is why the caller or a call of our own gave up."""
        at = self.at if self.has_answered else self.answer_by
        return at is not None and at - now < min(2 * ANSWER_TIME, (at - self.arrived) / 4)

    def finish(self, status: str) -> None:
        """Ends the report. Safe to call twice. The adapter calls `release` once the handler is out."""
        if self.finished:
            return
        self.finished = True
        self.intake.calls.discard(self)
        stream = self.stream
        if stream is not None:
            stream.close()
            if self.progress is not None:
                self.completed = status == "OK" and not self.caller_gone and stream.cut_with is None
                self.ran_out = not self.completed and self._ran_out(monotonic())
        if self.started is not None:
            if not self.plan.enforce and self.refused is None:
                self._count_in_hindsight()
            # An error is an answer too, and takes as long. A cancelled call says nothing of the handler.
            if self.permits and not self.has_answered:
                cut = self._ran_out(monotonic())
                if cut or not self.caller_gone:
                    self.refused_below = self.calls_made > 1 and self.downstream in _wire.OVERLOADS
                    self._tell_answered(late=cut, cut=cut)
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
                first = self.first_message_after
                traffic.ended(status, took if ran else None, had, first, streams=self.streams, ran=ran)
            if self.report is not None:
                self.report.end(status, took, None if at is None else at - now, abandoned)

    def _count_in_hindsight(self) -> None:
        """An observed call that lost its place in the queue, or ran past a deadline of ours."""
        if (refused := self._refused_in_hindsight()) is not None:
            self.plan.count(refused, self.report)
        elif self.source != "relative" and self.at is not None and monotonic() > self.at:
            self.plan.count(Refused(_wire.EXPIRED, f"it ran past the {self.source} deadline"), self.report)
        elif self.stream is not None and self.stream.began_late:
            self.plan.count(Refused(_wire.EXPIRED, no_first_message(self.plan)), self.report)

    def dropped(self) -> None:
        """gRPC ended the call before its handler: it expired, was cancelled or had no valid message."""
        if self.finished:
            return
        if not self.has_read_deadline:
            self.read_deadline(None if self.timeout is None else self.arrived + self.timeout - monotonic())
            self.sent_deadline = True  # unknown, and not to be counted as a call with none
        if self.report is None and self.plan.telemetry.on:
            self._begin_report()
        late, refused = self._ran_out(monotonic()), self.refused
        if refused is None and late:
            refused = Refused(_wire.EXPIRED, "the deadline passed while it waited")
        if refused is not None:
            self.plan.count(refused, self.report)
        self.finish("DEADLINE_EXCEEDED" if late else "CANCELLED")

    def drop(self) -> None:
        self.dropped()
        self.release()
