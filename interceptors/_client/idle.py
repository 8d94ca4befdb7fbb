"""What may end one attempt of an outgoing stream early: its two timeouts, and a move off a draining replica.

An adapter puts a `Watch` between the driver and grpcio's call. It cancels that call, and reports it as failed
with the status that a server would have sent, so that retries and breakers see an ordinary failure.

A client cannot see a message that nobody reads. So no timeout ends a stream whose caller is not waiting for
one: it is waiting in a read or for the headers, or on a stream-unary call for the response or in a write.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import grpc

from .. import _log as log
from .. import _wire
from .._plans import stalls
from .._policies.idle import CLIENT, SERVER, IdleTimer, Later
from .._refusals import Metadatum
from .attempt import REQUEST_STREAM, Attempt
from .call import ClientCall

_END = object()


def is_needed(call: ClientCall, attempt: Attempt) -> bool:
    plan = call.plan
    may_leave = call.resumer is not None and call.shape == REQUEST_STREAM and attempt.replica is not None
    return may_leave or plan.idle_timeout is not None or plan.first_message_timeout is not None


class _FirstMessage(IdleTimer):
    """No request puts it off. A caller that begins to read late gets a moment to find the message."""

    looks = 4

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def awaited(self) -> str | None:
        watch = self._watch
        if (attempt := watch.attempt) is None or attempt.latency is not None or watch.rpc.done():
            self.stop_timer()
        elif watch.reading or watch.listening:
            return SERVER
        return None

    def expire(self, awaited: str) -> None:
        self._watch.aside(self._watch.miss_first_message)


class Watch(IdleTimer):
    rpc: Any = None
    attempt: Attempt | None = None  # while it runs
    _first_message: _FirstMessage | None = None
    failure: Any = None  # a call object that has ended with the idle status
    responds_once = False  # gRPC itself reads a single response, so no slow reader can hold the stream up
    reading = False  # the caller waits for a message
    listening = False  # the caller waits for the headers
    producing = False  # gRPC waits for the caller's next request

    def __init__(self, call: ClientCall) -> None:
        self._plan = call.plan
        self._report = call.report
        self.only_until_first = call.plan.idle_timeout is None  # no later read can be cut
        if call.resumer is not None and call.shape == REQUEST_STREAM:
            call.resumer.running, self.only_until_first = self, False

    def _cut(self, code: grpc.StatusCode, details: str, mark: Metadatum) -> bool:
        """Sets `failure` and cancels the rpc. False if that had ended already."""
        raise NotImplementedError

    def aside(self, job: Callable[[], object]) -> None:
        """Runs a timer's job where it may log."""
        job()

    def start(self, attempt: Attempt, later: Later) -> None:
        self.attempt, plan = attempt, self._plan
        if plan.idle_timeout is not None:
            self.start_timer(plan.idle_timeout, monotonic, later)
        if plan.first_message_timeout is not None and not self.responds_once:
            self._first_message = timer = _FirstMessage(self)
            timer.start_timer(plan.first_message_timeout, monotonic, later)

    def stop(self, rpc: object = None) -> None:
        self.stop_timer()
        timer, self._first_message, self.attempt = self._first_message, None, None
        if timer is not None:
            timer.stop_timer()

    def leave(self) -> bool:
        if (attempt := self.attempt) is None or self.rpc.done():
            return False
        attempt.moved = True
        details = f"/{self._plan.name} was ended to move it off a replica that is shutting down"
        return self._cut(grpc.StatusCode.UNAVAILABLE, details, Metadatum(_wire.DRAINING, "1"))

    def miss_first_message(self) -> None:
        plan, attempt = self._plan, self.attempt
        if attempt is None or attempt.latency is not None or self.rpc.done():
            return
        why = f"no message within {plan.first_message_timeout:g} s"
        plan.counts["idle_timeouts"] += 1
        if self._report is not None:
            self._report.idle("first_message")
        topic, verb = (
            (plan.telemetry.log_owner, plan.name, "idle"),
            "ended" if plan.enforce else "would have ended",
        )
        log.sparingly(topic, logging.INFO, "The client %s a stream of %r: %s", verb, plan.name, why)
        if plan.enforce:
            details = f"/{plan.name} gave {why} (the client guard's first_message_timeout)"
            self._cut(grpc.StatusCode.DEADLINE_EXCEEDED, details, Metadatum(_wire.IDLE, SERVER))

    def awaited(self) -> str | None:
        if self.rpc.done():
            self.stop_timer()
            return None
        if self.responds_once:
            return CLIENT if self.producing else SERVER
        return SERVER if self.reading or self.listening else None

    def expire(self, awaited: str) -> None:
        self.aside(lambda: self._end_idle(awaited))

    def _end_idle(self, awaited: str) -> None:
        if self.rpc.done():
            return
        details = stalls.record(self._plan, self._report, awaited)
        if self.producing and awaited == SERVER:
            details += "; the client had no request to send either"
        if self._plan.enforce:
            self._cut(grpc.StatusCode.DEADLINE_EXCEEDED, details, Metadatum(_wire.IDLE, awaited))

    def requests(self, requests: Iterator[Any]) -> Iterator[Any]:
        """grpcio asks for the next request once it has sent the last. It too uses only `next`."""
        self.producing = True
        try:
            while (request := next(requests, _END)) is not _END:
                self.moved, self.producing = monotonic(), False
                yield request
                self.moved, self.producing = monotonic(), True
        finally:
            self.moved, self.producing = monotonic(), False
