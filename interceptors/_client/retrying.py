"""Whether an outgoing call is sent again after a failed attempt, and when."""

from __future__ import annotations

import math

from .. import _wire
from .._policies import Random, retry
from .._refusals import Failure
from .._telemetry.reports import ClientReport
from . import resuming
from .attempt import REQUEST_STREAM, Attempt
from .plan import ClientPlan
from .replicas.stage import ReplicaStage

_SKEW_REPEATS = 2
_RESUME_JITTER = 0.1  # seconds, so that the streams of a replica that died do not all arrive together
_SLOW = 0.2  # of an attempt's time


class Retries:
    """One call's retries, made at its first failure. One that is not sent after all costs nothing."""

    def __init__(
        self,
        plan: ClientPlan,
        route: ReplicaStage | None,
        report: ClientReport | None,
        random: Random,
        resumer: resuming.Resumer | None,
    ) -> None:
        self._plan = plan
        self._route = route
        self._report = report
        self._random = random
        self._resumer = resumer
        self._resumes = 0
        self.free_resumes = 0  # that were no retries
        self._cause: str | None = None  # of the interruption that the planned attempt resumes from
        self._before = 0  # attempts up to the last that worked, which count no more
        self._skew_repeats = 0
        self._unsent = False
        self._not_before = -math.inf  # by the pushback of an attempt that failed while another ran

    def keep_pushback(self, attempt: Attempt) -> None:
        """The other attempt may yet fail, and the server's word then still holds (gRFC A6)."""
        if attempt.failure is not None and (wait := attempt.failure.pushback) is not None:
            self._not_before = math.inf if wait == _wire.NEVER else attempt.call.clock() + wait

    def delay(self, attempt: Attempt, sent: int, *, skewed: bool, committed: bool) -> float | None:
        """The seconds until the next attempt, or None if there is none.

        The call has `sent` attempts so far. `skewed` says that the server saw too early a deadline, and
        `committed` that the caller has seen a part of this attempt.
        """
        failure, attempt.call.same_replica = attempt.failure, False
        if failure is None or not (
            failure.outage or failure.code in self._plan.safe_codes or self._grpc_retries(attempt, failure)
        ):
            return None
        resumer, replaceable = self._resumer, not committed and attempt.call.shape != REQUEST_STREAM
        if resumer is None or not resumer.possible:
            return self._retry(attempt, failure, sent, skewed) if replaceable else self._withhold("stream")
        cause = resuming.cause_of(attempt)
        if cause is not None and resuming.worked(attempt, cause, attempt.call.clock()):
            delay = self._start_afresh(attempt, failure, sent)
        elif attempt.latency is not None:
            return self._withhold("stream")
        elif replaceable and not resumer.has_asked and self._safe(attempt, failure):
            return self._retry(attempt, failure, sent, skewed)
        else:
            self._cause = cause
            delay = self._retry(attempt, failure, sent, skewed)
        resumer.due, self._cause = delay is not None, cause
        return delay

    def _start_afresh(self, attempt: Attempt, failure: Failure, sent: int) -> float | None:
        """The rest is no repeat, so a server's "do not retry" does not cover it. A pause does."""
        call = attempt.call
        self._before, self._skew_repeats, call.tried = sent, 0, call.tried[-1:]
        pause = 0.0 if failure.pushback in (None, _wire.NEVER) else failure.pushback or 0.0
        left = math.inf if call.at is None else call.at - call.clock() - pause
        if left <= 0:
            return self._withhold("deadline")
        return pause + (0.0 if attempt.moved else min(_RESUME_JITTER, left / 2) * self._random())

    def _retry(self, attempt: Attempt, failure: Failure, sent: int, skewed: bool) -> float | None:
        held = self._not_before - attempt.call.clock()
        if held == math.inf:
            return self._withhold("pushback")
        if held > 0 and failure.pushback != _wire.NEVER:
            failure = failure._replace(pushback=max(held, failure.pushback or 0))
        timed_out = failure.refused in (_wire.EXPIRED, _wire.CANNOT_FINISH)
        # Its clock has jumped, or it is not the server that we met.
        stepped = skewed and timed_out and held <= 0
        if stepped and self._skew_repeats < _SKEW_REPEATS and self._safe(attempt, failure):
            self._skew_repeats += 1
            attempt.call.same_replica = True
            return 0.0
        return self._backoff(attempt, failure, sent - self._before - self._skew_repeats)

    def sent(self) -> None:
        unsent, self._unsent = self._unsent, False
        if unsent and self._report is not None:
            self._report.retried()
        cause, self._cause = self._cause, None
        if cause is not None:
            self.free_resumes += not unsent
            self._count_resume(cause)

    def tried(self) -> None:
        """A trial was sent, which is no retry."""
        self._before += 1
        self.free_resumes += 1

    def moved(self, trial: Attempt) -> None:
        self._before, self._skew_repeats, trial.call.tried = trial.number - 1, 0, trial.call.tried[-1:]
        self._count_resume(resuming.DRAIN)

    def _count_resume(self, cause: str) -> None:
        self._resumes += 1
        self._plan.counts["resumes"] += 1
        if self._report is not None:
            self._report.resumed(cause, self._resumes)

    def finish(self) -> None:
        if self._unsent:
            self._plan.counts["retries"] -= 1
            if self._plan.budget is not None:
                self._plan.budget.refund()

    def _grpc_retries(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether a plain channel, under the same service config, would have gone on to another replica."""
        route = self._route
        return (
            route is not None and failure.code in route.retry_codes and route.goes_elsewhere(attempt, failure)
        )

    def _safe(self, attempt: Attempt, failure: Failure) -> bool:
        if self._cause is not None:  # `Resume.function` will say what may be sent
            return True
        if self._grpc_retries(attempt, failure):
            return True
        codes = self._plan.safe_codes
        like_an_outage = failure.refused is not None or _cut_short(attempt)
        return (
            not failure.may_have_run or failure.code in codes or (like_an_outage and "UNAVAILABLE" in codes)
        )

    def _backoff(self, attempt: Attempt, failure: Failure, attempts: int) -> float | None:
        plan, policy, at, now = self._plan, self._plan.retry, attempt.call.at, attempt.call.clock()
        if policy is None:
            return None
        if failure.pushback == _wire.NEVER:
            return self._withhold("pushback")
        if not self._safe(attempt, failure):
            expected = failure.refused or failure.code == "UNAVAILABLE" or _cut_short(attempt)
            return self._withhold("not_safe") if expected else None
        if attempts >= policy.max_attempts:
            return self._withhold("attempts")
        elsewhere = self._route is not None and self._route.goes_elsewhere(attempt, failure)
        elsewhere = elsewhere and now >= self._not_before
        if at is None and (failure.pushback or 0) > policy.max_backoff and not elsewhere:
            return self._withhold("pushback")
        delay = 0.0 if elsewhere else retry.delay(policy, attempts, failure.pushback, self._random)
        if at is not None and now + delay + plan.latency.quantiles(now)[0] >= at:
            return self._withhold("deadline")
        if plan.budget is not None and not plan.budget.withdraw(slow=_was_slow(attempt, now)):
            return self._withhold("budget")
        plan.counts["retries" if plan.enforce else "would_retry"] += 1
        self._unsent = True
        if plan.enforce:
            return delay
        self.sent()
        return None

    def _withhold(self, reason: str) -> float | None:
        if self._report is not None:
            self._report.withheld(reason)
        return None


def _cut_short(attempt: Attempt) -> bool:
    """By `Retry.attempt_timeout`, or by a stream's own timeouts while the server was awaited."""
    stalled = attempt.failure is not None and attempt.failure.trailers.get(_wire.IDLE) == "server"
    return (attempt.cut_short or stalled) and attempt.code == "DEADLINE_EXCEEDED"


def _was_slow(attempt: Attempt, now: float) -> bool:
    """It may have stood in a queue, which retries would lengthen until every call is late."""
    timeout = attempt.timeout
    return timeout is not None and not _cut_short(attempt) and now - attempt.sent_at > _SLOW * timeout
