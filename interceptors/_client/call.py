"""One outgoing call over all its attempts. It owns its permits and decides; an adapter sends and waits.

An adapter loops: `prepare` until it stops asking to wait; unless `refused`, send with `timeout` and
`headers`; then `succeeded` or `failed`. It calls `finish` on every path.

Its other parts are base classes, and not objects that it holds, so that they cost a call nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic, time
from typing import Any

from .. import _grpcio, _refusals, _wire
from .._policies.breaker import HALF_OPEN, Permit
from .._policies.line import Place, Ticket
from .._policies.skew import LISTEN_EVERY
from .._refusals import Failure, Refusal, Refused
from .._wire import DEADLINE
from .outgoing import REQUEST_STREAM
from .retrying import Retrying

_CROWDED = (_wire.BULKHEAD_FULL, _wire.SHED, _wire.CANNOT_FINISH)
_OVERLOAD = (*_CROWDED, _wire.RATE_LIMITED, _wire.THROTTLED)


class ClientCall(Retrying):
    limiting = False  # past the breaker, and on its way through the limits
    permit: Permit | None = None
    turn: float | None = None  # under the rate limit, while it waits for it
    ticket: Ticket | None = None
    refused: Refused | None = None
    wants_trailers = False  # of a good answer: fetching them is a large part of our cost
    _first_answer = 0.0
    may_have_run = False
    error: BaseException | None = None
    failure: Failure | None = None
    status = "CANCELLED"
    finished = False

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
        return self._next_attempt(failure, may_retry=may_retry)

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
        if code in ("INTERNAL", "UNKNOWN") and _grpcio.is_callers_fault(error):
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
                error,
                Refusal(failure.refused, local, self.may_have_run or failure.may_have_run)
                if failure.refused
                else None,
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
