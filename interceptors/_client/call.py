"""One outgoing call over all its attempts: a state machine that does no I/O and takes no lock of its own.

An adapter asks `next` what to do, and asks again after each wait and each `failed`. It reports on the
attempts that it sends, and cancels any that become `settled` while they run. A report on a settled attempt
is ignored. Once the call is `finished` it holds no permit, and `cancel` finishes it from any state.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from time import monotonic
from typing import Any

from opentelemetry.context import Context, get_current

from .. import _refusals, _sdks, _wire
from .._policies import Clock, Random
from .._policies.replicas.replica import Replica
from .._private import grpcio
from .._refusals import Failure, Refusal, Refused
from .._scope import CURRENT, EMPTY, current
from .._telemetry.propagation import with_trace_headers
from .._telemetry.reports import ClientReport
from .._wire import NORMAL
from ..deadline import Exceeded
from . import counting, outgoing
from .attempt import REQUEST_STREAM, RESPONSE_STREAM, Attempt
from .degrade import Degrader
from .plan import ClientPlan
from .requests import copy_of
from .resuming import Resumer
from .retrying import Retries

_CALLER_LEFT = Refused(_wire.CANCELLED, "not sent, as the inbound call that it serves was cancelled")
# A read of a message that has already arrived returns within this many seconds, even in a busy process.
_READ_AT_ONCE = 0.05


class ClientCall:
    __slots__ = (
        "_due", "_error", "_failure", "_made_in", "_never_ran", "_random", "_resume_at", "_retries",
        "_running", "_scope", "_sent_at", "_source", "_timeout", "_unsent", "at", "attempt_context",
        "attempts", "began", "clock", "committed", "degrader", "finished", "first_message_after",
        "has_waited", "limit", "metadata", "method", "on_wake", "plan", "priority", "report", "request",
        "resumer", "same_replica", "shape", "status", "tried", "wait_for_ready", "wants_more",
    )  # fmt: skip

    def __init__(
        self,
        plan: ClientPlan,
        method: outgoing.Method,
        request: Any,
        timeout: float | None,
        metadata: Any,
        wait_for_ready: bool | None = None,
        clock: Clock = monotonic,
        random: Random = random.random,
    ) -> None:
        self.began = now = clock()
        self.plan = plan
        self.method = method
        self.shape = shape = method.shape
        self.wait_for_ready = wait_for_ready
        self.clock = clock
        self._random = random
        self._timeout = timeout
        self.metadata: Any = ()
        self.priority = NORMAL
        self.at: float | None = None
        self._source = "call"  # of the deadline
        self.report: ClientReport | None = None
        self.attempt_context: Context | None = None  # to be current while sending, for spans made beneath us
        self.degrader: Degrader | None = None
        self.resumer: Resumer | None = None  # which an adapter gives a response stream

        self.wants_more = True  # another attempt is planned, and has yet to ask the stages
        self._due = now  # when it may ask them
        self._unsent: Attempt | None = None  # waiting for a stage
        self._running: list[Attempt] = []
        self.attempts = 0  # that have been sent
        self._never_ran = 0  # of those: refused before the handler ran, or stopped by a closed channel
        self._retries: Retries | None = None
        self.tried: tuple[Replica, ...] = ()
        self.same_replica = False
        self.on_wake: Callable[[], object] | None = None  # how an adapter's wait is ended
        self.has_waited = False  # for a stage or a retry
        self.committed = False  # the caller has seen a part of one attempt, so no other may follow
        self.first_message_after: float | None = None  # as an attempt's, but from the start of the call
        self._error: BaseException | None = None  # the latest
        self._failure: Failure | None = None
        self.limit = ""  # the policy's timeout that caused it, if any
        self.status = "CANCELLED"
        self.finished = False

        if plan.traffic is not None:
            self._made_in, self.request = current(), request
        scope = CURRENT.get() if plan.inherit else EMPTY
        self._scope = scope = scope if scope.owner is None else scope.now()
        if timeout is not None or scope.at is not None or plan.timeout is not None:
            self.at, self._source = outgoing.earliest_deadline(plan, shape, timeout, scope, now)
        if metadata or scope.priority is not None or plan.priority is not None:
            self.metadata, self.priority = outgoing.own_metadata(plan, metadata or (), scope, self.at)
        if scope.request is not None:
            scope.request.calling(method.skew)  # which stands for the channel
        if plan.fallback is not None and not shape:
            self.degrader = Degrader(plan.fallback, plan.last_good, request, self.metadata)
            if self.at is not None and self.at > now:
                self.at -= min(plan.fallback.reserve, (self.at - now) / 2)
        if plan.idempotency_key and not shape:
            self.metadata = outgoing.with_idempotency_key(self.metadata)
        if plan.budget is not None and not plan.budget.full:
            plan.budget.deposit()
        telemetry = plan.telemetry
        if now >= telemetry.look_at:
            telemetry.look(now)
        if telemetry.on:
            self._begin_report()
        elif get_current():
            self.metadata = with_trace_headers(self.metadata, None)

    def _begin_report(self) -> None:
        plan, spans_below = self.plan, self.method.spans_below
        self.report = report = ClientReport(plan.telemetry, plan.name, plan.enforce)
        report.begin(
            self.time_left(), self._source, self.priority, self.method.target, spans_below=spans_below
        )
        if self._scope.tenant is not None:
            report.placed(self._scope.tenant.digest, None)
        if not report.borrowed:
            self.metadata = with_trace_headers(self.metadata, report.context)
            self.attempt_context = report.context if spans_below else None

    def others_answer(self, attempt: Attempt) -> bool:
        return (route := self.method.route) is not None and route.others_answer(attempt)

    def time_left(self) -> float | None:
        return None if self.at is None else self.at - self.clock()

    def time_remaining(self) -> float | None:
        """As the caller is told it. An observed call has only its own timeout."""
        at = self.at if self.plan.enforce else None if self._timeout is None else self.began + self._timeout
        return None if at is None else max(0.0, at - self.clock())

    def keep(self, request: Any) -> Any:
        """A copy for attempts that are sent later, since a caller may reuse a request that it has passed."""
        if type(request) is bytes or self.shape == REQUEST_STREAM or not self.plan.enforce:
            return request
        return copy_of(request)

    @property
    def replaceable(self) -> bool:
        """Whether a response stream's attempt may still give way to another."""
        plan = self.plan
        return (
            self.shape == RESPONSE_STREAM and not self.committed and plan.enforce and plan.retry is not None
        )

    @property
    def awaits_reader(self) -> bool:
        """It will be resumed at its caller's next read. If the deadline comes first, that is its error."""
        return self.resumer is not None and self.resumer.due

    @property
    def may_be_resumed(self) -> bool:
        """It is a stream under `Resume` that has been sent, and is between attempts."""
        return self.resumer is not None and self.attempts > 0 and not (self._running or self.finished)

    @property
    def repeats(self) -> int:
        """Attempts after the first, less those that only continued a stream that worked."""
        return max(0, self.attempts - 1 - (0 if self._retries is None else self._retries.free_resumes))

    def wake(self) -> None:
        if (on_wake := self.on_wake) is not None:
            on_wake()

    def overlap(self, delay: float) -> None:
        if not self.shape and self.plan.enforce:
            self._due, self.wants_more = self.clock() + delay, True

    def trial(self, old: Attempt, rest: Any) -> Attempt | None:
        """An attempt to send beside `old` for a move, if one can go at once. Else the hold is over."""
        assert self.resumer is not None
        if not old.settled:
            self._due, self.wants_more = self.clock(), True
            if isinstance(attempt := self.next(), Attempt):
                if attempt.replica is not None:
                    attempt.rest, attempt.replaces = rest, old
                    attempt.wants_headers = old.was_tried = True
                    self._get_retries().tried()
                    return attempt
                self._settle(attempt)  # the channel has closed
        self.resumer.release()
        return None

    def end_trial(self, attempt: Attempt) -> None:
        """Settles either it or the attempt beside it. Does nothing to one that is no open trial."""
        if (old := attempt.replaces) is None or self.resumer is None:
            return
        if self.resumer.keeps_back and not attempt.has_headers and attempt.latency is None:
            self._settle(attempt)
        else:
            attempt.replaces, old.moved, old.draining, old.code = None, True, True, "CANCELLED"
            self._settle(old)
            self._get_retries().moved(attempt)
            self.resumer.release(attempt)

    # What to do

    def next(self) -> Attempt | float | BaseException:
        """An attempt to send, the seconds to wait for (infinite while only attempts run), or the error.

        A wait ends early by `on_wake`. An adapter that sets it only once told to wait must then ask again.
        After an error the call is finished, unless it has a `degrader`, whose answer goes to `degraded`.
        """
        if self.has_waited and (closed := self._end_if_closed()) is not None:
            return closed
        now, plan, at = self.clock(), self.plan, self.at
        if (attempt := self._unsent) is None:
            if not self.wants_more or now < self._due:
                return self._wait_or_give_up(now)
            self._unsent = attempt = Attempt(self, now)
            self.wants_more = False
            if self._running:
                attempt.is_hedge = not self.shape
        route = self.method.route
        if route is not None and (unrouted := route.admit(attempt, now)) is not None:
            return self._no_replica(unrouted)
        verdict: Refused | float | None = None
        if at is not None and not at > now:
            verdict = self._expired(now - at)
        elif self._scope.inbound is not None and self._scope.caller_left():
            verdict = _CALLER_LEFT
        else:
            for stage in plan.stages:
                if (verdict := stage.admit(attempt, now)) is not None:
                    if plan.enforce or isinstance(verdict, Refused):
                        attempt.give_back(plan.stages[plan.stages.index(stage) + 1 :])  # none held in a wait
                        break
                    verdict = None
        if verdict is not None:
            if (step := self._hold_back(attempt, verdict, now)) is not None:
                return step
        elif self.report is not None and (plan.queues or now > attempt.began):
            self.report.waited(now - attempt.began)

        attempt.metadata, attempt.sent_at, self._unsent = self.metadata, now, None
        if self.attempts or plan.attempt_timeout or not plan.enforce:
            self._stamp(attempt, now)
        elif at is not None:
            outgoing.add_deadline(attempt, self.method.skew, at - now, now)
        if (scope := self._scope) is not EMPTY:
            if (
                scope.request is not None
                and (stamp := scope.request.stamp(self.method.skew, now)) is not None
            ):
                attempt.metadata += ((_wire.RANK, stamp),)
            if scope.tenant is not None and plan.enforce:
                outgoing.add_tenant(attempt, self.method.skew, scope.tenant.digest, now)
        if attempt.skew is None and plan.enforce:
            outgoing.add_tag(attempt)
        attempt.number = self.attempts = self.attempts + 1
        self._running.append(attempt)
        if route is not None and attempt.replica is not None:
            self.tried += (attempt.replica,)
        return attempt

    def _will_wait(self) -> None:
        self.has_waited = True
        if self.method.waiting is not None:
            self.method.waiting.add(self)

    def _end_if_closed(self) -> BaseException | None:
        if (waiting := self.method.waiting) is None or not waiting.closed or self._running:
            return None
        self._drop_unsent()
        if self._error is None or self.awaits_reader:
            self._error, self.limit = waiting.error(), ""
            self._failure = Failure.of(self._error, None)
        return self._give_up(local=False)

    def _no_replica(self, verdict: Refused | float) -> float | BaseException:
        """No replica can take the attempt now. Even with `enforce=False`, a call must wait for one."""
        if self._running:
            self._drop_unsent()
            return math.inf
        remaining, enforce = self.time_remaining(), self.plan.enforce
        if remaining == 0:
            verdict = Refused(_wire.EXPIRED, "not sent, as no replica was connected by its deadline")
        elif enforce and self._scope.inbound is not None and self._scope.caller_left():
            verdict = _CALLER_LEFT
        if not isinstance(verdict, Refused):
            self._will_wait()
            return verdict if remaining is None else min(verdict, remaining)
        if enforce:
            self.plan.count(verdict, self.report)
        return self._refuse(verdict)

    def due_in(self) -> float:
        """The seconds until the next planned attempt."""
        return self._due - self.clock()

    def _wait_or_give_up(self, now: float) -> float | BaseException:
        if self.wants_more:
            return self._due - now
        return math.inf if self._running else self._give_up(local=False)

    def _expired(self, late: float) -> Refused:
        return Refused(
            _wire.EXPIRED, f"not sent, as the {self._source} deadline passed {late * 1000:.0f} ms ago"
        )

    def _hold_back(
        self, attempt: Attempt, verdict: Refused | float, now: float
    ) -> float | BaseException | None:
        """A stage refused the attempt or made it wait. None if it is sent anyway, with `enforce=False`."""
        if self._running:  # the running attempts decide the call, without this one
            self._drop_unsent()
            return math.inf
        if not isinstance(verdict, Refused):
            if self.method.route is not None:  # it chooses afresh after the wait
                attempt.give_back((self.method.route,))
            self._will_wait()
            return verdict if self.at is None else min(verdict, self.at - now)
        self.plan.count(verdict, self.report)
        if self.plan.enforce:
            return self._refuse(verdict)
        attempt.give_back(self.plan.stages)
        return None

    def _stamp(self, attempt: Attempt, now: float) -> None:
        """Gives an admitted attempt its timeout, and the metadata that differs between attempts."""
        plan, at = self.plan, self.at
        if not plan.enforce:
            attempt.timeout, self._sent_at = self._timeout, now
            if self.has_waited and self._timeout is not None:  # for a replica
                attempt.timeout = self.time_remaining()
            if _wire.value_of(attempt.metadata, _wire.DEADLINE) is not None:  # perhaps another call's
                outgoing.add_tag(attempt)
            return
        cap = plan.attempt_timeout
        if cap is not None and not self.shape and (at is None or now + cap < at):
            at, attempt.cut_short = now + cap, True
        if self.attempts:
            attempt.metadata += ((_wire.ATTEMPT, str(self.attempts)),)
            if self._retries is not None:
                self._retries.sent()
            if attempt.is_hedge:
                attempt.metadata = outgoing.as_hedge(attempt.metadata)
        if at is not None:
            outgoing.add_deadline(attempt, self.method.skew, at - now, now)

    # Reports on an attempt

    def heard(self, attempt: Attempt) -> None:
        """A stream's headers have come, and no status with them."""
        if not attempt.has_headers:
            attempt.has_headers = True
            for stage, permit in attempt.permits.items():
                stage.heard(attempt, permit)

    def commit(self) -> None:
        """No attempt may follow those that are running."""
        self.committed = True

    def answered(self, attempt: Attempt, asked_at: float | None = None) -> None:
        """The caller, which began to read at `asked_at`, has a stream's first message.

        The message may have been there long before that.
        """
        if attempt.latency is None and not attempt.settled:
            self.committed, now = True, self.clock()
            attempt.latency = took = now - (attempt.sent_at if asked_at is None else asked_at)
            resumed = False
            if (resumer := self.resumer) is not None:
                resumed, resumer.started, resumer.wanted = resumer.started, True, False
            if not resumed:  # the rest of a watch may rightly be long in coming
                self.plan.latency.record(took)
            if asked_at is not None and self.shape == RESPONSE_STREAM and not resumed:
                late = asked_at - attempt.sent_at
                if took >= min(late, _READ_AT_ONCE):  # the reader was there when it came, or all but
                    attempt.first_message_after = now - attempt.sent_at
                    self.first_message_after = now - self.began
                    if self.report is not None:
                        self.report.first_message(self.first_message_after)
            for stage, permit in attempt.permits.items():
                stage.answered(attempt, permit)

    def succeeded(self, attempt: Attempt, response: Any, trailers: Any) -> None:
        """`response` is needed only with a `degrader`, and `trailers` only if the attempt wants them."""
        if attempt.settled:
            return
        if self.shape:
            self.answered(attempt)
        else:
            attempt.latency = took = self.clock() - attempt.sent_at
            self.plan.latency.record(took)
        self.status = attempt.code = "OK"
        self._failure = None
        if trailers:
            self._read_trailers(attempt, _wire.first_values(trailers))
        self._settle(attempt)
        if self.degrader is not None:
            self.degrader.remember(response)
        self._finish()

    def failed(self, attempt: Attempt, error: BaseException, *, may_retry: bool = True) -> None:
        """Takes any exception. While another attempt runs, that one decides."""
        if attempt.settled:
            return
        attempt.error = error
        attempt.failure = failure = Failure.of(error, self.method.name, attempt.metadata)
        is_trial = attempt.replaces is not None
        if is_trial or (self._is_answered() and (attempt.is_hedge or failure is None or failure.outage)):
            may_retry = False
        else:
            self._error, self._failure, self.limit = error, failure, self._limit_reached(attempt)
        attempt.code = "UNKNOWN" if failure is None else failure.code
        self._never_ran += failure is not None and not failure.may_have_run
        # Another host may answer next, unless this one only passed on an outage from further down.
        if failure and failure.unavailable and attempt.skew and failure.pushback != _wire.NEVER:
            attempt.skew.compared = False
        skewed = failure is not None and self._read_trailers(attempt, failure.trailers)
        self._settle(attempt)
        attempt.error = None  # its traceback leads back to the attempt
        self._drop_unsent()
        if is_trial:
            return
        if self._running and self.shape:  # its trial, which gives way to the usual rules
            self._settle(self._running[0])
        retries = self._get_retries()
        if self._running:
            retries.keep_pushback(attempt)
        elif may_retry:
            delay = retries.delay(attempt, self.attempts, skewed=skewed, committed=self.committed)
            if delay is not None:
                self._due, self.wants_more = self.clock() + delay, True
                self._will_wait()
                if self.resumer is not None and self.resumer.due:  # only the deadline comes before `resume`
                    self._resume_at, self._due = self._due, math.inf if self.at is None else self.at

    def _get_retries(self) -> Retries:
        if self._retries is None:
            self._retries = Retries(self.plan, self.method.route, self.report, self._random, self.resumer)
        return self._retries

    def resume(self, has_request: bool) -> None:
        """Takes the answer of `resumer.ask`. With no request, the caller gets the error."""
        if has_request:
            self._due = self._resume_at
        else:
            self._drop_unsent()

    def _limit_reached(self, attempt: Attempt) -> str:
        """The setting whose timeout the attempt ran into. A server may give up a little before it."""
        failure, plan = attempt.failure, self.plan
        if failure is None or failure.code != "DEADLINE_EXCEEDED" or _wire.IDLE in failure.trailers:
            return ""
        if not failure.refused and self.clock() - attempt.sent_at < (attempt.timeout or 0) / 2:
            return ""
        return (
            f"Retry.attempt_timeout = {plan.attempt_timeout:g} s" if attempt.cut_short else self._own_limit()
        )

    def _own_limit(self) -> str:
        plan = self.plan
        if self._source != "policy" or not plan.enforce:
            return ""
        return f"ClientPolicy.timeout = {plan.stream_timeout if self.shape else plan.timeout:g} s"

    def _is_answered(self) -> bool:
        """An attempt that ran beside another gave an error such as NOT_FOUND, which must not be lost."""
        failure = self._failure
        return failure is not None and not failure.outage and failure.code not in self.plan.safe_codes

    def would_raise(self, error: BaseException) -> bool:
        """Whether this is the error that the caller gets, unless an attempt yet succeeds."""
        return error is self._error

    def closed(self, attempt: Attempt, cancelled: BaseException) -> None:
        """The channel has closed, so the attempt did not go. With no earlier error, the call's is this."""
        if not attempt.settled:
            self._never_ran += 1
            self._settle(attempt)
            self._drop_unsent()
            if self._error is None:
                self._error, self._failure = cancelled, Failure.of(cancelled, None)

    def _settle(self, attempt: Attempt) -> None:
        self._running.remove(attempt)
        attempt.settled = True
        permits = attempt.permits
        while permits:
            stage, permit = permits.popitem()
            stage.settle(attempt, permit)
        if self.report is not None and attempt.code is not None:
            refused = None if attempt.failure is None else attempt.failure.refused
            address = None if attempt.replica is None else attempt.replica.address
            took = self.clock() - attempt.sent_at
            self.report.attempted(attempt.number, attempt.code, took, refused, address)

    def _drop_unsent(self) -> None:
        attempt, self._unsent, self.wants_more = self._unsent, None, False
        if attempt is not None:
            attempt.give_back(tuple(attempt.permits))

    def _read_trailers(self, attempt: Attempt, trailers: dict[str, Any]) -> bool:
        """True if the server's clock proves that it saw too early a deadline."""
        if _wire.DRAINING in trailers:
            attempt.draining = True
        server = _wire.parse_time(trailers.get(_wire.SERVER_TIME))
        if server is None or attempt.skew is None:
            return False
        received = attempt.sent_wall + self.clock() - attempt.sent_at
        attempt.skew.observe(attempt.sent_wall, server, received)
        self.plan.skew.follow(attempt.sent_wall, server, received)
        return server - received > attempt.shift

    # The end

    def _refuse(self, refused: Refused) -> BaseException:
        """The caller gets the last real error, and our own refusal only if there is none."""
        self._drop_unsent()
        if self._error is not None and not self.awaits_reader:
            return self._give_up(local=False)
        self._error = self.method.refusing(refused, self.method.name)
        self._failure = Failure.of(self._error, None)
        self.limit = self._own_limit() if refused.reason == _wire.EXPIRED else ""
        error = self._give_up(local=True)
        for_good = refused is _CALLER_LEFT or (
            refused.reason == _wire.EXPIRED and self._source == "inherited"
        )
        return _sdks.ending_retries(error, Exceeded) if for_good and self.finished else error

    def _give_up(self, *, local: bool) -> BaseException:
        error, failure = self._error, self._failure
        assert error is not None, "a finished call has no next step"
        self.status = "UNKNOWN" if failure is None else failure.code
        if failure is not None:
            if self.limit and hasattr(error, "details"):
                grpcio.set_details(error, f"{error.details()} (the deadline was set by {self.limit})")
            refused = failure.refused
            _refusals.note(
                error, Refusal(refused, local, self.attempts > self._never_ran) if refused else None
            )
        if self.degrader is not None and not self.degrader.applies(failure):
            self.degrader = None
        if self.degrader is None:
            self._finish()
        return error

    def degraded(self, response: Any) -> tuple[_refusals.Metadatum, ...]:
        """Takes the fallback's answer, which may be None. Returns the trailers to give with it."""
        assert self.degrader is not None
        if response is not None and not self.finished:
            self.status = "OK"
            if self.report is not None:
                self.report.degraded(self.degrader.source)
        self._finish()
        return (_refusals.Metadatum(_wire.DEGRADED, self.degrader.source),)

    def abort(self, attempt: Attempt, error: BaseException) -> None:
        """Sending raised an error that goes straight to the caller, with no retry and no fallback."""
        if isinstance(error, Exception):
            self.failed(attempt, error, may_retry=False)
            self.status = attempt.code or self.status
        self._finish()

    def cancel(self) -> None:
        """Does nothing to a call that is finished."""
        self._finish()

    def _finish(self) -> None:
        if self.finished:
            return
        self.finished, self.wants_more, self.on_wake = True, False, None
        if self.has_waited and self.method.waiting is not None:
            self.method.waiting.calls.discard(self)
        if self._unsent is not None:
            self._drop_unsent()
        while self._running:
            self._settle(self._running[-1])
        if self._retries is not None:
            self._retries.finish()
        if self.resumer is not None:
            self.resumer.close()
        if not self.plan.enforce:
            self._count_overrun()
        failure = self._failure
        blames = failure is not None and failure.outage and failure.code == self.status
        if failure is not None and blames and (inbound := self._scope.now().inbound) is not None:
            inbound.blame_downstream(failure.refused or failure.downstream)
        if (request := self._scope.request) is not None:
            request.called(
                self.method.skew, answered=self.status == "OK" or (failure is not None and not failure.outage)
            )
        self._error = None  # its traceback leads back to us
        if (traffic := self.plan.traffic) is not None:
            counting.count(traffic, self, self._made_in, failure, ran=self.attempts > self._never_ran)
            self.request = None
        if self.report is not None:
            self.report.end(self.status, self.clock() - self.began, self.time_left(), self.attempts)

    def _count_overrun(self) -> None:
        """An observed call that was sent in time, and then ran past a deadline that we would have set."""
        if self._source != "call" and self.attempts and self.at and self._sent_at < self.at < self.clock():
            self.plan.count(Refused(_wire.EXPIRED, f"it ran past the {self._source} deadline"), self.report)
