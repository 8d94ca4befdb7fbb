"""One inbound call: how its handler ended, and what it tells its caller. It owns its slot.

Its other parts are base classes, and not objects that it holds, so that they cost a call nothing.
"""

from __future__ import annotations

import logging
from time import monotonic

import grpc

from .. import _log as log
from .. import _wire
from .._policies.line import Place
from .._refusals import Failure, Refused
from ..deadline import Exceeded
from .admission import ANSWER_TIME, Admission

_OURS = (_wire.REFUSED, _wire.REFUSED_RETRY, _wire.REFUSED_DOWNSTREAM, _wire.SERVER_TIME)


class ServerCall(Admission):
    has_answered = False
    was_heard = False  # a stream gave a message while its caller was there
    finished = False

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

    def translate(self, error: BaseException) -> tuple[grpc.StatusCode, str] | None:
        """The status for an error that left the handler, or None to leave it to gRPC."""
        if isinstance(error, Exceeded):
            return grpc.StatusCode.DEADLINE_EXCEEDED, f"{self.method} ran out of time"
        failure = Failure.of(error, None) if self.plan.enforce else None
        if failure is None or not failure.outage:
            return None
        refusal = failure.refused or failure.downstream
        self.blame_downstream(refusal)
        topic, name = (self.plan.telemetry.log_owner, self.plan.name, failure.code), self.plan.name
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
            trailers += self.refused.trailers(self.method, self.metadata)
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
        late = at is not None and at - now < 2 * ANSWER_TIME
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
            late = self.at is not None and self.at - monotonic() < 2 * ANSWER_TIME
            if self.refused is None and late:
                self.refused = Refused(_wire.EXPIRED, "the deadline passed while it waited")
            if self.refused is not None:
                self.plan.count(self.refused, self.report)
            self.finish("DEADLINE_EXCEEDED" if late else "CANCELLED")

    def drop(self) -> None:
        self.dropped()
        self.release()
