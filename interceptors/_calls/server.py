"""One inbound call: its deadline, its admission, and what it tells its caller. It owns its slot."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from time import monotonic, time
from typing import Any

import grpc
from opentelemetry import context as otel

from .. import _threads, _wire
from .._config.checks import LONGEST
from .._policies.gate import Gate
from .._policies.line import Place, Ticket
from .._policies.skew import disagree
from .._refusals import Failure, Refused
from .._scope import Scope
from .._telemetry import log
from .._telemetry.reports import ServerReport, remote_context
from .._wire import DEADLINE, NORMAL, PRIORITY, parse_time
from ..deadline import Exceeded
from .intake import Breather, Intake
from .server_plan import ServerPlan

_NO_DEADLINE = 1e9  # a sync server reports none as about 9e18 seconds
_ANSWER_TIME = 0.01  # for a refusal to reach the caller before its deadline
_SETTLED_STREAM = 1.0
_OURS = (_wire.REFUSED, _wire.REFUSED_DOWNSTREAM, _wire.SERVER_TIME)


class ServerCall:
    # Defaults live on the class, so that the common call sets few of them.
    header: str | bytes | None = None
    priority: int | None = None
    traced = False
    streams = False
    at: float | None = None
    source = "relative"
    server_time: float | None = None
    refused: Refused | None = None
    rated = False
    gate: Gate | None = None
    ticket: Ticket | None = None
    timer: _threads.Timer | None = None
    pooled: int | None = None  # its number among the calls that wait for the server's own pool
    started: float | None = None
    has_answered = False
    was_heard = False  # a stream gave a message while its caller was there
    blamed = False
    downstream: str | None = None
    left = False  # the caller has gone
    report: ServerReport | None = None
    finished = False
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

    # What outgoing calls ask of it

    def caller_left(self) -> bool:
        return self.left

    def blame_downstream(self, refusal: str | None) -> None:
        self.blamed, self.downstream = True, refusal

    # The deadline

    def read_deadline(self, relative: float | None) -> Scope:
        """Settles the deadline, given gRPC's own time left, and refuses the call if that has passed."""
        plan, now = self.plan, monotonic()
        if relative is not None and relative > _NO_DEADLINE:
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

    # Admission. Each step leaves its verdict in `refused`.

    @property
    def rank(self) -> int:
        return NORMAL if self.priority is None else self.priority

    def _value(self, key: str | None) -> str | bytes | None:
        return next((value for found, value in self.metadata if found == key), None)

    def check_rate(self, context: Any = None) -> None:
        """The local limit. One for each peer has to wait for a call that has a `context`."""
        buckets = self.plan.buckets
        if buckets is None or self.rated or self.refused is not None:
            return
        if buckets.policy.per != "peer":
            self.rate_key: object = self._value(buckets.policy.per)
        elif context is None:
            return
        else:
            peer = self.peer(context)  # such as ipv4:10.0.0.1:5000
            self.rate_key = peer.rpartition(":")[0] if peer.startswith("ipv") else peer
        self.rated = True
        taken, wait = buckets.take(self.rate_key)
        if not taken:
            self.refused = self.plan.over_rate(buckets, wait)

    def peer(self, context: Any) -> str:
        return str(context.peer())

    def needs_shared_rate(self) -> bool:
        shared = self.plan.shared
        return shared is not None and self.rated and self.refused is None and shared.worth_asking()

    def shared_rate(self) -> Refused | None:
        """Blocks while it asks Redis."""
        assert self.plan.shared is not None and self.plan.buckets is not None
        wait = self.plan.shared.take(self.rate_key)
        return None if wait is None else self.plan.over_rate(self.plan.buckets, wait)

    def enter(self, at: float | None, wake: Callable[[], object]) -> float | None:
        """Asks for a slot. A number means: wait that long at most for `wake`, then call `stop_waiting`."""
        plan, gate = self.plan, self.plan.gate
        if gate is None or self.refused is not None:
            return None
        now, rank = monotonic(), self.rank
        if plan.ceilings is not None:
            self.refused = plan.ceilings.refusal(rank, now, idle=not gate.running)
            if self.refused is not None:
                return None
        per = gate.bulkhead and gate.bulkhead.per
        self.gate = gate
        self.ticket = Ticket(
            rank, hash(self._value(per)) if per else None, wake if plan.enforce else _nothing
        )
        place = gate.enter(self.ticket)
        if place is Place.REFUSED:
            self.refused = plan.full(gate)
        if place is not Place.WAITING or not plan.enforce:
            return None
        self._hopeless_at = math.inf
        if at is not None:
            self._hopeless_at = at - max(_ANSWER_TIME, plan.latency.needed(now, at - self.arrived))
        return max(0.0, min(gate.max_wait(rank), self._hopeless_at - now))

    def stop_waiting(self) -> bool:
        """The wait has run out. True if this ended it; otherwise `wake` has been or is being called."""
        assert self.gate is not None and self.ticket is not None
        if not self.gate.give_up(self.ticket):
            return False
        if monotonic() >= self._hopeless_at - 0.001:
            waited = (monotonic() - self.arrived) * 1000
            why = f"after {waited:.0f} ms in the queue of {self.plan.compartment}, too little time is left"
            self.refused = Refused(_wire.CANNOT_FINISH, why)
        return True

    def after_waiting(self) -> None:
        if self.refused is None and self.gate and self.ticket and self.ticket.place is Place.REFUSED:
            self.refused = self.plan.full(self.gate)

    def start(self) -> Refused | None:
        """The last look before the handler. Returns the refusal to answer with, if any."""
        now, plan, at = monotonic(), self.plan, self.at
        # A call that went straight to a worker is always tried, which keeps the estimate fresh.
        if at is not None and now - self.arrived > 0.005 and self.refused is None:
            self._check_time(now, at)
        if self.report is not None:
            self.report.waited(now - self.arrived)
        if self.refused is not None:
            plan.count(self.refused, self.report)
            if plan.enforce:
                if self.source == "absolute":
                    self.server_time = time() - (now - self.arrived)
                return self.refused
        self.started = now
        if self.streams and plan.sheds and self.ticket is not None:
            self.timer = _threads.later(_SETTLED_STREAM, self._mark_lasting)
        return None

    def _check_time(self, now: float, at: float) -> None:
        if now >= at:
            self.refused = Refused(_wire.EXPIRED, f"the deadline passed {(now - at) * 1000:.0f} ms ago")
            return
        latency = self.plan.latency
        if self.gate is not None and self.ticket is not None and self.plan.enforce:
            crowded = self.ticket.waited and self.gate.waiting > 0
        else:
            others = self.pooled is not None and self.intake.pooled > self.pooled
            crowded = others and now - self.arrived > latency.quantiles(now)[0] / 4
        if crowded and at - now < (needed := latency.needed(now, at - self.arrived)):
            why = (
                f"{(at - now) * 1000:.0f} ms left, {needed * 1000:.0f} ms needed, and other calls are waiting"
            )
            self.refused = Refused(_wire.CANNOT_FINISH, why)

    # The handler's outcome

    def answered(self) -> None:
        """The handler has given its response, or the first of them."""
        self.has_answered = True
        assert self.started is not None
        now = monotonic()
        self.plan.latency.record(now - self.started)
        if self.streams and self.report is not None:
            self.was_heard = not self.caller_left()
        if self.gate is not None and self.ticket is not None:
            self.gate.answered(self.ticket, late=self.at is not None and now >= self.at)
            if self.timer is not None:
                self._mark_lasting()

    def _mark_lasting(self) -> None:
        assert self.gate is not None and self.ticket is not None
        self.gate.mark_lasting(self.ticket)

    def translate(self, error: BaseException) -> tuple[grpc.StatusCode, str] | None:
        """The status for an error that left the handler, or None to leave it to gRPC."""
        if isinstance(error, Exceeded):
            return grpc.StatusCode.DEADLINE_EXCEEDED, f"{self.method} ran out of time"
        failure = Failure.of(error, None) if self.plan.enforce else None
        if failure is None or not failure.outage:
            return None
        refusal = failure.refused or failure.downstream
        self.blame_downstream(refusal)
        topic, name = (self.plan.telemetry.log_owner, self.plan.name, "escaped"), self.plan.name
        details = getattr(error, "details", str)()
        log.sparingly(topic, logging.WARNING, "A call by %r failed with %s: %r", name, failure.code, details)
        if failure.code == "DEADLINE_EXCEEDED":
            return grpc.StatusCode.DEADLINE_EXCEEDED, f"{self.method} ran out of time in a call of its own"
        # Proxies retry UNAVAILABLE, and this handler may have had an effect.
        code = grpc.StatusCode.UNAVAILABLE if self.plan.idempotent else grpc.StatusCode.UNKNOWN
        return code, f"{self.method} failed because a service that it calls is not available"

    def trailers(self, own: _wire.Pairs | None, *, failed: bool) -> tuple[tuple[str, str | bytes], ...]:
        """The handler's trailers, less any that only a guard may set, plus ours."""
        if not self.plan.enforce:
            return tuple(own or ())
        trailers = [pair for pair in own or () if pair[0] not in _OURS]
        if self.started is None and self.refused is not None:
            trailers += self.refused.trailers(self.method)
        elif failed and self.blamed:
            if self.downstream is not None:
                trailers.append((_wire.REFUSED_DOWNSTREAM, self.downstream))
            if all(key != _wire.PUSHBACK for key, _ in trailers):
                trailers.append((_wire.PUSHBACK, "-1"))
        if self.server_time is not None:
            trailers.append((_wire.SERVER_TIME, _wire.format_time(self.server_time)))
        return tuple(trailers)

    def _count_in_hindsight(self) -> None:
        """An observed call that lost its place in line, or ran past a deadline that we would have set."""
        if self.gate is not None and self.ticket is not None and self.ticket.place is Place.REFUSED:
            self.plan.count(self.plan.full(self.gate), self.report)
        elif self.source != "relative" and self.at is not None and monotonic() > self.at:
            self.plan.count(Refused(_wire.EXPIRED, f"it ran past the {self.source} deadline"), self.report)

    def finish(self, status: str) -> None:
        """Ends the report. Safe to call twice. The adapter calls `release` once the handler is out."""
        if self.finished:
            return
        self.finished = True
        if not self.plan.enforce and self.refused is None and self.started is not None:
            self._count_in_hindsight()
        if self.report is None and self.ticket is None:
            return
        now, at = monotonic(), self.at
        late = at is not None and at - now < 2 * _ANSWER_TIME
        if self.timer is not None:
            self.timer.cancel()
        if self.gate and self.ticket and late and self.started is not None and not self.has_answered:
            self.gate.answered(self.ticket, late=True)
        if self.report is not None:
            abandoned = 0.0
            if self.left and self.started is not None:
                status = "DEADLINE_EXCEEDED" if late else "CANCELLED"
                abandoned = 0.0 if self.was_heard else now - self.started
            self.report.end(status, now - self.arrived, None if at is None else at - now, abandoned)

    def dropped(self) -> None:
        """gRPC ended the call before its handler: it expired, was cancelled or had no valid message."""
        if not self.finished:
            if self.report is None:
                self.at = self.likely_deadline()
                if self.plan.telemetry.on:
                    self._begin_report(monotonic(), sent=True, ignored=False)
            late = self.at is not None and self.at - monotonic() < 2 * _ANSWER_TIME
            if self.refused is None and late:
                self.refused = Refused(_wire.EXPIRED, "the deadline passed while it waited")
            if self.refused is not None:
                self.plan.count(self.refused, self.report)
            self.finish("DEADLINE_EXCEEDED" if late else "CANCELLED")

    def breather(self, burnt: float) -> Breather | None:
        """Given the CPU time that the handler took. The adapter must see a breather to its end."""
        if burnt > Breather.WORTH_IT and self.gate is not None and self.plan.sheds and self.plan.enforce:
            return Breather(self.intake, self.gate, burnt)
        return None

    def release(self) -> None:
        """Returns the slot or the place in line. Safe to call twice."""
        if self.gate is not None and self.ticket is not None:
            self.gate.leave(self.ticket)


def _nothing() -> None:
    pass
