"""Takes a future or a stream through its attempts without blocking the thread that began it."""

from __future__ import annotations

import contextvars
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
from opentelemetry import context as otel

from .. import _threads
from .._client.attempt import Attempt
from .._client.call import ClientCall
from .._client.resuming import TRIAL, Resumer
from .._log import LOGGER
from .._private import grpcio
from .._refusals import forget_frames
from .outcomes import Cancelled, Ended, as_call

Send: TypeAlias = Callable[[Any, Attempt], Any]
"""Makes one attempt, given its request."""

# Thousands of futures may wake together, and each has only microseconds of work.
_QUICK = _threads.Workers("guard-background", most=8, if_stuck=1000, daemon=True)
# The trial of a quiet watch waits for its headers until the watch's next message.
_TRIALS = _threads.Workers("guard-trials", most=1000, daemon=True)


def closed_channel() -> Ended:
    return Ended(grpc.StatusCode.CANCELLED, "Channel closed!")


def report_failure(call: ClientCall, attempt: Attempt, error: BaseException, may_retry: bool = True) -> bool:
    """False if the channel closed while the attempt waited. The call then ends as one in flight would."""
    if call.has_waited and grpcio.is_closed_channel(error):
        call.closed(attempt, closed_channel())
        return False
    call.failed(attempt, error, may_retry=may_retry)
    return True


class Driver:
    """An `rpc` is grpcio's call object for one attempt. The lock of `changed` guards the call."""

    def __init__(self, call: ClientCall, send: Send, request: Any) -> None:
        self.call = call
        self._kept = call.keep(request)
        self._send = send
        call.on_wake = self._resume
        self._variables = contextvars.copy_context()
        if call.attempt_context is not None:
            self._variables.run(otel.attach, call.attempt_context)
        self.changed = threading.Condition()
        self.outcome: Any = None  # what the caller sees in the end
        self._rpcs: dict[Attempt, Any] = {}  # under way
        self._failed: Any = None  # the last rpc that failed
        self._timer: _threads.Timer | None = None
        self._reading: Attempt | None = None  # the caller is in its first read
        self._cancelling = self._given_up = False
        self._callbacks: list[Callable[[], object]] = []

    # Sending

    def advance(self, request: Any, *, first: bool = False) -> None:
        """A fault in sending on the caller's own thread is raised, as it would be with no guard."""
        call = self.call
        if call.resumer is not None:
            self._ask_for_the_rest(call.resumer)
        with self.changed:
            if self.outcome is not None or self._given_up:
                return
            step = call.next()
            if isinstance(step, BaseException):
                self._give_up(step)
            elif not isinstance(step, Attempt):
                self._wait(step)
        if isinstance(step, Attempt):
            self.send(step, request, first=first)
        else:
            self._announce()

    def _ask_for_the_rest(self, resumer: Resumer) -> None:
        with self.changed:
            if self.outcome is not None or not resumer.claim():
                return
        has_request = self._variables.copy().run(resumer.ask, self.call.attempts)
        with self.changed:
            self.call.resume(has_request)

    def send(self, step: Attempt, request: Any, *, first: bool) -> None:
        call = self.call
        try:
            rpc = self._variables.copy().run(lambda: as_call(self._send(request, step)))
        except BaseException as fault:
            if first:
                call.abort(step, fault)
                raise
            rpc = Ended.raising(fault)
        with self.changed:
            self._rpcs[step] = rpc
            self._drop_settled()
            self.changed.notify_all()
        if step.settled:  # the caller cancelled while it was being sent
            self._announce()
            return
        rpc.add_done_callback(lambda _: self.settle(step, on_callers_thread=False))
        if step.wants_headers and call.shape:
            (_threads.BACKGROUND if step.rest is None else _TRIALS).run(partial(self._listen, step, rpc))
        if call.wants_more:
            with self.changed:
                if call.wants_more:
                    self._wait(call.due_in())

    def send_trial(self, old: Attempt, rest: Any) -> None:
        with self.changed:
            trial = self.call.trial(old, rest)
        if trial is not None:
            self.send(trial, rest, first=False)
            _threads.later(TRIAL, partial(_QUICK.run, partial(self._end_trial, trial)))

    def _end_trial(self, attempt: Attempt) -> None:
        with self.changed:
            if not self._cancelling:
                self.call.end_trial(attempt)
                self._drop_settled()

    def _drop_settled(self) -> None:
        """Of a trial and the attempt beside it, cancels the one that lost. The lock must be held."""
        if self.call.resumer is not None:
            for attempt in [each for each in self._rpcs if each.settled]:
                _QUICK.run(self._rpcs.pop(attempt).cancel)

    def _resume(self) -> None:
        """Sending may block, and this may be the timers' thread or the channel's."""
        quick = (waiting := self.call.method.waiting) is not None and waiting.sends_at_once
        (_QUICK if quick else _threads.BACKGROUND).run(partial(self.advance, self._kept))

    def _wait(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if seconds < math.inf:
            self._timer = _threads.later(seconds, self._resume)

    # The end of an attempt, and of the call

    def settle(self, attempt: Attempt, *, on_callers_thread: bool = True) -> None:
        """Acts on the end of an attempt, whoever sees it first."""
        call = self.call
        with self.changed:
            # Only a reader in the middle of its first read knows whether a message came before the end.
            if attempt.settled or (self._reading is attempt and not self._cancelling):
                return
            rpc = self._rpcs.pop(attempt)
            if rpc.code() is grpc.StatusCode.OK:
                response = rpc.result() if call.degrader is not None else None
                call.succeeded(attempt, response, rpc.trailing_metadata())
                self._end(rpc)
            elif rpc.cancelled():
                self._end(rpc)
            else:
                error = rpc.exception()
                if report_failure(call, attempt, error, not self._cancelling) and call.would_raise(error):
                    self._failed = rpc
                self._drop_settled()
                self.changed.notify_all()
                if call.wants_more:
                    self._resume()
                elif isinstance(step := call.next(), BaseException):
                    self._give_up(step)
        self._announce(inline=not on_callers_thread)

    def _give_up(self, error: BaseException) -> None:
        self._given_up = True
        failed = Ended.raising(error) if self._failed is None or self.call.awaits_reader else self._failed
        if self.call.finished:
            self._end(failed)
        else:  # the user's fallback must not hold up the channel's one callback thread
            _threads.BACKGROUND.run(partial(self._variables.copy().run, self._degrade, error, failed))

    def _degrade(self, error: BaseException, failed: Any) -> None:
        assert self.call.degrader is not None
        response = self.call.degrader.answer(error)
        with self.changed:
            if self.outcome is None:
                trailers = self.call.degraded(response)
                self._end(failed if response is None else Ended(grpc.StatusCode.OK, "", trailers, response))
        self._announce(inline=True)

    def _end(self, outcome: Any) -> None:
        self.call.cancel()
        if self._timer is not None:
            self._timer.cancel()
        self.outcome = outcome
        self._failed = self._kept = None
        self.changed.notify_all()

    def cancel(self) -> bool:
        with self.changed:
            if self.outcome is not None:
                return False
            self._cancelling = True
            if len(self._rpcs) == 1:
                ((attempt, rpc),) = self._rpcs.items()
            else:
                attempt = None
                self._end(Cancelled())
        if attempt is None:
            self._announce()
            return True
        cancelled: bool = rpc.cancel()
        if rpc.done():
            self.settle(attempt)
        return cancelled

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self.changed:
            if self.outcome is None:
                self._callbacks.append(partial(contextvars.copy_context().run, callback))
            return self.outcome is None

    def _announce(self, *, inline: bool = False) -> None:
        """Once the call is over, cancels the attempts that lost and has the callbacks run.

        As with grpcio, they never run on the caller's thread, which may hold a lock that they take.
        """
        if self.outcome is None or not (self._rpcs or self._callbacks):
            return
        with self.changed:
            losers, self._rpcs = self._rpcs, {}
            callbacks, self._callbacks = self._callbacks, []
        for rpc in losers.values():
            rpc.cancel()
        if inline:
            _run_all(callbacks)
        elif callbacks:
            _QUICK.run(partial(_run_all, callbacks))

    # What comes before the end

    def _current(self) -> tuple[Attempt | None, Any]:
        """Waits for an attempt and its rpc, or else for None and the outcome. The lock must be held."""
        self.changed.wait_for(lambda: self._rpcs or self.outcome is not None)
        return next(iter(self._rpcs.items())) if self.outcome is None else (None, self.outcome)

    def headers(self) -> Any:
        """The caller sees one attempt only, so the one whose headers it gets is the last."""
        while True:
            with self.changed:
                attempt, rpc = self._current()
            headers = rpc.initial_metadata()
            if attempt is None:
                return headers
            if rpc.done():
                self.settle(attempt)
            with self.changed:
                if self.call.replaceable and not headers:
                    self._await_status(attempt)
                if not attempt.settled:
                    self.call.commit()
                    return headers

    def _listen(self, attempt: Attempt, rpc: Any) -> None:
        headers = rpc.initial_metadata()
        with self.changed:
            if not headers:
                self._await_status(attempt)
            if headers or not (rpc.done() or isinstance(rpc, Ended)):
                self.call.heard(attempt)
                self._end_trial(attempt)

    def _await_status(self, attempt: Attempt) -> None:
        self.changed.wait_for(lambda: attempt.settled or attempt.latency is not None, grpcio.STATUS_LAG)

    def first_message(self) -> tuple[Attempt | None, Any, Any]:
        """Returns the attempt and the rpc that gave it, too. Until then, a failed attempt may be replaced."""
        while True:
            with self.changed:
                if (resumer := self.call.resumer) is not None and not resumer.wanted:
                    resumer.wanted = True
                    if resumer.due:
                        self._resume()
                attempt, rpc = self._current()
                self._reading = attempt
            if attempt is None:
                return None, rpc, next(rpc)
            asked_at = self.call.clock()
            try:
                message = next(rpc)
            except BaseException as error:
                self._reading = None
                if not rpc.done() or not isinstance(error, Exception):
                    raise
                forget_frames(error)
                self.settle(attempt)
                continue
            with self.changed:
                self._reading = None
                self.call.answered(attempt, asked_at)
                self.changed.notify_all()
            if rpc.done():
                self.settle(attempt)
            return attempt, rpc, message


def _run_all(callbacks: list[Callable[[], object]]) -> None:
    local = _threads.local()
    local.in_callback = True
    try:
        for callback in callbacks:
            try:
                callback()
            except Exception:
                LOGGER.exception("A call's done callback failed")
    finally:
        local.in_callback = False


def in_callback() -> bool:
    """This may be the channel's one callback thread, which cannot wait for a future of that channel."""
    return getattr(_threads.local(), "in_callback", False)
