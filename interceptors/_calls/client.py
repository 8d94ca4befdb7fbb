"""One outgoing call over all its attempts. It owns its permits and decides; an adapter sends and waits.

An adapter loops: `prepare` until it stops asking to wait; unless `refused`, send with `timeout` and
`headers`; then `succeeded` or `failed`. It calls `finish` on every path.
"""

from __future__ import annotations

import math
import random
import uuid
from collections.abc import Callable
from time import monotonic, time
from typing import Any

from opentelemetry.context import Context, get_current

from .. import _grpcio, _refusals, _wire
from .._policies import retry
from .._policies.breaker import HALF_OPEN, Permit
from .._policies.line import Place, Ticket
from .._policies.skew import LISTEN_EVERY
from .._refusals import Failure, Refusal, Refused
from .._scope import CURRENT, EMPTY
from .._telemetry.reports import ClientReport, trace_headers
from .._wire import DEADLINE, NORMAL
from .client_plan import ClientPlan
from .degrade import Degrader

UNARY, RESPONSE_STREAM, REQUEST_STREAM = range(3)  # the last is either shape with a stream of requests

_NO_DEADLINE = 1e9  # what a sync server reports for none; sent on, it would fail the call at once
_SKEW_REPEATS = 2
_CROWDED = (_wire.BULKHEAD_FULL, _wire.SHED, _wire.CANNOT_FINISH)
_OVERLOAD = (*_CROWDED, _wire.RATE_LIMITED, _wire.THROTTLED)


class ClientCall:
    # Defaults live on the class, so that the common call sets few of them.
    at: float | None = None
    source = "call"
    priority = NORMAL
    metadata: Any = ()
    attempts = 0
    skew_repeats = 0
    limiting = False  # past the breaker, and on its way through the limits
    permit: Permit | None = None
    turn: float | None = None  # under the rate limit, while it waits for it
    ticket: Ticket | None = None
    refused: Refused | None = None
    sent_wall: float | None = None  # set when an absolute deadline went out
    wants_trailers = False  # of a good answer: fetching them is a large part of our cost
    cut_short = False  # by attempt_timeout
    has_answered = False
    _first_answer = 0.0
    may_have_run = False
    error: BaseException | None = None
    failure: Failure | None = None
    degrader: Degrader | None = None
    report: ClientReport | None = None
    attempt_context: Context | None = None  # to be current while sending, for spans made beneath us
    status = "CANCELLED"
    finished = False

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

    # Before an attempt

    def prepare(self, wake: Callable[[], object] | None = None) -> float | None:
        """A number means: wait that long, or until `wake`, and ask again. A limited plan needs `wake`."""
        plan, at, now = self.plan, self.at, monotonic()
        refused = None
        if at is not None and not at > now:
            late = (now - at) * 1000
            refused = Refused(
                _wire.EXPIRED, f"not sent, as the {self.source} deadline passed {late:.0f} ms ago"
            )
        elif self.inbound is not None and self.inbound.caller_left():
            refused = Refused(_wire.CANCELLED, "not sent, as the inbound call that it serves was cancelled")
        elif plan.circuit is not None and not self.limiting:
            self.permit = plan.circuit.admit()
            if self.permit is None:
                why = f"the circuit breaker is open; next probe in {plan.circuit.reopens_in():.1f} s"
                refused = Refused(_wire.BREAKER_OPEN, why)
            elif self.permit.probe:
                self._report_breaker(HALF_OPEN)
        if refused is None and plan.limited:
            assert wake is not None
            verdict = self._pass_limits(now, wake)
            if isinstance(verdict, float):
                return verdict
            refused = verdict
        if refused is not None:
            plan.count(refused, self.report)
            self._return_permits()
            if plan.enforce:
                self.refused = refused
                return None

        self.sent = now
        self.headers = self.metadata
        if plan.enforce:
            if plan.attempt_timeout is not None and not self.shape:
                self.cut_short = at is None or now + plan.attempt_timeout < at
                at = now + plan.attempt_timeout if self.cut_short else at
            if self.attempts:
                self.headers += ((_wire.ATTEMPT, str(self.attempts)),)
            if at is None:
                self.timeout = None
            else:
                self.timeout = left = at - now
                self.sent_wall = wall = time()
                skew = plan.skew
                self.shift = shift = skew.shift
                self.headers += ((DEADLINE, str(int((wall + left + shift) * 1e6))),)
                if shift or now >= skew.listen_at:
                    skew.listen_at, self.wants_trailers = now + LISTEN_EVERY, True
        self.attempts += 1
        return None

    def _pass_limits(self, now: float, wake: Callable[[], object]) -> Refused | float | None:
        plan = self.plan
        left = math.inf if self.at is None else self.at - now
        self.turn = None
        if not self.limiting:
            self.limiting, self._queued_at = True, now
            if plan.throttler is not None and not plan.throttler.admit(self.priority):
                share = plan.throttler.share(self.priority)
                return Refused(
                    _wire.THROTTLED, f"the server is overloaded, so {share:.0%} of calls are held back"
                )
            if plan.pacer is not None:
                turn, wait = plan.pacer.book(left if plan.enforce else min(left, 1.0))
                if turn is None and (plan.enforce or wait > left):
                    return plan.over_rate(plan.pacer.buckets, wait)
                if wait and plan.enforce:
                    self.turn = turn
                    return wait
        if (gate := plan.gate) is not None:
            if self.ticket is None:
                per = gate.bulkhead and gate.bulkhead.per
                key = hash(dict(self.metadata).get(per)) if per else None
                self.ticket = Ticket(self.priority, key, wake if plan.enforce else lambda: None)
                if gate.enter(self.ticket) is Place.WAITING and plan.enforce:
                    return min(left, gate.max_wait(self.priority))
            if plan.enforce:
                gate.give_up(self.ticket)
            if self.ticket.place is Place.REFUSED:
                return plan.full(gate)
        if self.report is not None:
            self.report.waited(now - self._queued_at)
        return None

    # After an attempt

    def answered(self, asked: float | None = None) -> None:
        """The response, or a stream's first message, has come. That settles a probe.

        `asked` is when a caller began to read. The message may have been there for any time before that.
        """
        self.has_answered = True
        plan, took = self.plan, monotonic() - (self.sent if asked is None else asked)
        plan.latency.record(took)
        if self.permit is not None and (self.permit.probe or not self.shape):
            self._judge_good(took)
        elif self.permit is not None:
            self._first_answer = took
        if self.ticket is not None and plan.gate is not None:
            plan.gate.answered(self.ticket, late=False)

    def _judge_good(self, took: float) -> None:
        permit, circuit, self.permit = self.permit, self.plan.circuit, None
        assert permit is not None and circuit is not None
        slow = circuit.policy.slow_call
        if slow is not None and took > slow and self.shape != REQUEST_STREAM:
            changed = circuit.failed(permit, TimeoutError(f"a slow call: {took:.3f} s"))
        else:
            changed = circuit.succeeded(permit)
        if changed is not None:
            self._report_breaker(changed)

    def succeeded(self, response: Any, trailers: Any) -> None:
        self.status = "OK"
        if not self.has_answered:
            self.answered()
        if self.permit is not None:
            self._judge_good(self._first_answer)
        if trailers:
            self._read_server_time(dict(iter(trailers)))
        if self.plan.throttler is not None:
            self.plan.throttler.record(self.priority, accepted=True)
        if self.degrader is not None:
            self.degrader.remember(response)
        if self.report is not None:
            self.report.attempted(self.attempts, "OK", monotonic() - self.sent, None)
        self.finish()

    def failed(self, error: BaseException, *, may_retry: bool = True) -> float | None:
        """Returns the seconds until the next attempt, or None if there is none."""
        self.may_have_run |= self.error is not None and not (self.failure and self.failure.refused)
        self.error = error
        self.failure = failure = Failure.of(error, self.method)
        if failure is not None:
            self._judge(failure, error)
        self._return_permits()
        if failure is None:
            return None
        if self.report is not None:
            self.report.attempted(self.attempts, failure.code, monotonic() - self.sent, failure.refused)
        skewed = self._read_server_time(failure.trailers)
        if not may_retry or not (failure.outage or failure.code in self.plan.safe_codes):
            return None
        if self.has_answered or self.shape == REQUEST_STREAM:
            return self._withhold("stream")
        timed_out = failure.refused in (_wire.EXPIRED, _wire.CANNOT_FINISH)
        if skewed and timed_out and self.skew_repeats < _SKEW_REPEATS:
            self.skew_repeats += 1
            return 0.0
        return self._retry_delay(failure)

    def _judge(self, failure: Failure, error: BaseException) -> None:
        plan, permit, code = self.plan, self.permit, failure.code
        refusal = failure.refused or failure.downstream
        if plan.throttler is not None and code != "CANCELLED":
            overloaded = refusal in _OVERLOAD or code == "RESOURCE_EXHAUSTED"
            plan.throttler.record(self.priority, accepted=not overloaded)
        if plan.circuit is not None and refusal in _CROWDED:
            plan.circuit.note_overload()
        if permit is None or plan.circuit is None or refusal is not None or code == "CANCELLED":
            return
        if code == "INTERNAL" and _grpcio.is_serialization_failure(error):
            return
        hurried = self.timeout is not None and self.timeout < plan.latency.quantiles(monotonic())[1]
        if code == "DEADLINE_EXCEEDED" and (self.has_answered or hurried or plan.circuit.overloaded()):
            return  # a stream that ran until its deadline, or a call that had little chance
        if code not in plan.circuit.policy.codes:
            self._judge_good(self._first_answer if self.has_answered else monotonic() - self.sent)
            return
        self.permit = None
        if changed := plan.circuit.failed(permit, error, in_run=code != "UNKNOWN"):
            self._report_breaker(changed)

    def _retry_delay(self, failure: Failure) -> float | None:
        plan, policy = self.plan, self.plan.retry
        if policy is None:
            return None
        cut_short = self.cut_short and failure.code == "DEADLINE_EXCEEDED"
        safe = failure.code in plan.safe_codes or (cut_short and "UNAVAILABLE" in plan.safe_codes)
        left, attempts = self.time_left(), self.attempts - self.skew_repeats
        if failure.pushback == _wire.NEVER:
            return self._withhold("pushback")
        if not safe and failure.refused is None:
            return self._withhold("not_safe") if cut_short or failure.code == "UNAVAILABLE" else None
        if attempts >= policy.max_attempts:
            return self._withhold("attempts")
        if left is None and (failure.pushback or 0) > policy.max_backoff:
            return self._withhold("pushback")
        delay = retry.delay(policy, attempts, failure.pushback, random.random)
        if left is not None and delay + plan.latency.quantiles(monotonic())[0] >= left:
            return self._withhold("deadline")
        if plan.budget is not None and not plan.budget.withdraw():
            return self._withhold("budget")
        plan.counts["retries" if plan.enforce else "would_retry"] += 1
        if self.report is not None:
            self.report.retried()
        return delay if plan.enforce else None

    def _withhold(self, reason: str) -> float | None:
        if self.report is not None:
            self.report.withheld(reason)
        return None

    def _read_server_time(self, trailers: dict[str, Any]) -> bool:
        """True if the server's clock proves that it saw too early a deadline."""
        server = _wire.parse_time(trailers.get(_wire.SERVER_TIME))
        if server is None or self.sent_wall is None:
            return False
        return self.plan.skew.observe(
            self.sent_wall, server, self.sent_wall + monotonic() - self.sent, self.shift
        )

    def _report_breaker(self, state: str) -> None:
        if self.report is not None:
            self.report.event("guard.breaker", {"guard.breaker.state": state})

    # The end

    def give_up(self, local_error: Callable[[Refused, str], BaseException]) -> BaseException:
        """The error for the caller: the last real one, or else our own refusal."""
        local = self.error is None
        if self.error is None:
            assert self.refused is not None
            self.error = local_error(self.refused, self.method)
            self.failure = Failure.of(self.error, None)
        failure, error = self.failure, self.error
        self.status = "UNKNOWN" if failure is None else failure.code
        if failure is not None:
            _refusals.note(
                error, Refusal(failure.refused, local, self.may_have_run) if failure.refused else None
            )
        if self.degrader is not None and not (failure and failure.outage and failure.code != "CANCELLED"):
            if failure is not None and failure.code != "CANCELLED":
                self.degrader.forget()
            self.degrader = None
        return error

    def degraded(self) -> tuple[tuple[str, str], ...]:
        """The fallback has answered. Returns the trailers of that answer."""
        assert self.degrader is not None
        self.status = "OK"
        if self.report is not None:
            self.report.degraded(self.degrader.source)
        return ((_wire.DEGRADED, self.degrader.source),)

    def _return_permits(self) -> None:
        permit, turn, ticket, plan = self.permit, self.turn, self.ticket, self.plan
        self.permit, self.turn, self.ticket, self.limiting = None, None, None, False
        if turn is not None and plan.pacer is not None:
            plan.pacer.vacate(turn)
        if permit is not None and plan.circuit is not None:
            plan.circuit.release(permit)
        if ticket is not None and plan.gate is not None:
            plan.gate.leave(ticket)

    def _count_overrun(self) -> None:
        """An observed call that was sent in time, and then ran past a deadline that we would have set."""
        if (
            self.source != "call"
            and self.at is not None
            and self.attempts
            and self.sent < self.at < monotonic()
        ):
            self.plan.count(Refused(_wire.EXPIRED, f"it ran past the {self.source} deadline"), self.report)

    def finish(self) -> None:
        """Returns what is still held and ends the report. Safe to call twice."""
        if self.finished:
            return
        self.finished = True
        if not self.plan.enforce:
            self._count_overrun()
        if self.permit is not None or self.limiting:
            self._return_permits()
        if (failure := self.failure) is not None:
            if failure.outage and failure.code == self.status and self.inbound is not None:
                self.inbound.blame_downstream(failure.refused or failure.downstream)
            self.error = None  # its traceback leads back to us
        if self.report is not None:
            self.report.end(self.status, monotonic() - self.began, self.time_left(), self.attempts)
