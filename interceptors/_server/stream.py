"""An inbound stream, which the server can end from outside its handler: when late, idle or in a drain."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator
from functools import partial
from time import monotonic
from typing import Any, Self

import grpc

from .. import _log as log
from .. import _wire
from .._plans import stalls
from .._plans.plans import Plan
from .._policies.idle import CLIENT, SERVER, IdleTimer, Later
from .._telemetry.reports import ServerReport

_END = object()


class Stream(IdleTimer):
    """An adapter gives it `_send_status`. With an idle timeout, the messages pass through it too."""

    cut_with: grpc.StatusCode | None = None
    reading = False  # the handler waits for a request
    writing = False  # a response waits for the caller to take it
    closed = has_begun = began_late = False
    _first_timer: Any = None

    def __init__(self, plan: Plan, report: ServerReport | None) -> None:
        self._plan = plan
        self.report = report

    def _send_status(self, code: grpc.StatusCode, details: str, trailers: _wire.Pairs) -> None:
        """Does not wait, and lets the handler find that its call is over."""
        raise NotImplementedError

    def is_open(self) -> bool:
        """False once the caller has left or has its status, though the handler may still run."""
        raise NotImplementedError

    def cut(self, code: grpc.StatusCode, details: str, trailers: _wire.Pairs) -> None:
        """Ends the stream with this status, unless it is over already."""
        if self.cut_with is None and self.is_open():
            self.cut_with = code
            self.stop_timer()
            self._send_status(code, details, trailers)

    def close(self) -> None:
        self.closed = True
        self.stop_timer()
        if self._first_timer is not None:
            self._first_timer.cancel()

    def expect_first_message(self, by: float, why: str, later: Later) -> None:
        """`why` is for the status of a stream that has sent nothing by then."""
        if not self.closed and not self.has_begun:
            self._first_timer = later(max(0.0, by - monotonic()), partial(self.first_message_overdue, why))

    def begins(self) -> bool:
        """Its first message is ready, on any thread. False if the caller will not get it."""
        self.has_begun = True
        return self.cut_with is None

    def first_message_overdue(self, why: str) -> None:
        if self.has_begun or not self.is_open():
            return
        plan, self.began_late = self._plan, True
        if plan.enforce:
            topic = plan.telemetry.log_owner, plan.name, "first message"
            log.sparingly(topic, logging.INFO, "The server ended a stream of %r: %s", plan.name, why)
            self.cut(grpc.StatusCode.DEADLINE_EXCEEDED, f"/{plan.name} sent {why}", ((_wire.IDLE, SERVER),))

    def awaited(self) -> str | None:
        return None if self.writing else CLIENT if self.reading else SERVER

    def expire(self, awaited: str) -> None:
        if self.is_open():
            details = stalls.record(self._plan, self.report, awaited)
            if self._plan.enforce:
                self.cut(grpc.StatusCode.DEADLINE_EXCEEDED, details, ((_wire.IDLE, awaited),))

    def responses(self, responses: Iterator[Any]) -> Iterator[Any]:
        """For a handler on a thread. grpcio asks for the next response once it has sent the last."""
        try:
            while (response := next(responses, _END)) is not _END:
                self.writing = True
                yield response
                self.moved = monotonic()
                self.writing = False
        finally:
            if isinstance(responses, Generator):
                responses.close()


class Requests:
    """The request iterator of a handler on a thread."""

    def __init__(self, stream: Stream, requests: Iterator[Any]) -> None:
        self._stream = stream
        self._requests = requests

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        stream = self._stream
        stream.reading = True
        try:
            return next(self._requests)
        finally:
            stream.moved = monotonic()
            stream.reading = False

    next = __next__
