"""Takes a future or a stream through its attempts without blocking the thread that began it."""

from __future__ import annotations

import contextvars
import copy
import math
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import grpc
from opentelemetry import context as otel

from .. import _threads
from .._client.call import ClientCall
from .._client.outgoing import REQUEST_STREAM
from .._log import LOGGER
from .._plans.client import ClientPlan
from .outcomes import Cancelled, Ended, as_call

Send: TypeAlias = Callable[[Any, float | None, Any], Any]
"""Makes one attempt, given its request, timeout and metadata."""


def keep(plan: ClientPlan, shape: int, request: Any) -> Any:
    """The request for later attempts. grpcio serializes at once, so callers may change theirs afterwards."""
    if shape == REQUEST_STREAM or not plan.enforce:
        return request
    try:
        return copy.deepcopy(request)
    except Exception:  # with a serializer of the caller's own, it may be any object
        return request


class _Pause:
    """Resumes a driver once: at its timer or when woken, whichever comes first."""

    def __init__(self, resume: Callable[[], None]) -> None:
        self._resume = [resume]
        self._timer: _threads.Timer | None = None

    def start(self, seconds: float) -> None:
        if seconds < math.inf:
            self._timer = _threads.later(seconds, self.wake)

    def wake(self) -> None:
        if (resume := self.cancel()) is not None:
            _threads.BACKGROUND.run(resume)  # sending may block, and this may be the timers' thread

    def cancel(self) -> Callable[[], None] | None:
        if self._timer is not None:
            self._timer.cancel()
        try:
            return self._resume.pop()
        except IndexError:
            return None


class Driver:
    def __init__(self, call: ClientCall, send: Send, kept: Any) -> None:
        self.call = call
        self._kept = kept
        self._send = send
        self._variables = contextvars.copy_context()
        if call.attempt_context is not None:
            self._variables.run(otel.attach, call.attempt_context)
        self.changed = threading.Condition()
        self.attempt: Any = None  # under way
        self.outcome: Any = None  # what the caller sees in the end
        self._failed: Any = None  # the last attempt that failed
        self._pause: _Pause | None = None
        self._reading = self._cancelling = False
        self._callbacks: list[Callable[[], object]] = []

    def start(self, request: Any) -> None:
        """A fault in making the first attempt is raised, as it would be with no guard."""
        try:
            self._advance(request)
        except BaseException:
            self.call.finish()
            raise

    def _resume(self) -> None:
        try:
            self._advance(self._kept)
        except Exception as fault:
            closed = isinstance(fault, ValueError) and str(fault).startswith("Cannot invoke RPC")
            error = (
                Ended(grpc.StatusCode.CANCELLED, "Channel closed!") if closed else fault
            )  # as if in flight
            with self.changed:
                if self.outcome is None and self._failed is None:
                    self.call.failed(error, may_retry=False)
                self._give_up()
            self._run_callbacks()

    def _advance(self, request: Any) -> None:
        call = self.call
        with self.changed:
            if self.outcome is not None:
                return
            pause = _Pause(self._resume) if call.plan.limited else None
            wait = call.prepare(pause.wake if pause else None)
            if pause is not None and wait is not None:
                self._pause = pause
                pause.start(wait)
                return
            if call.refused is not None:
                self._give_up()
        if call.refused is not None:
            self._run_callbacks()
            return
        attempt = self._variables.copy().run(lambda: as_call(self._send(request, call.timeout, call.headers)))
        with self.changed:
            cancelled = self.outcome is not None
            self.attempt = None if cancelled else attempt
            self.changed.notify_all()
        if cancelled:
            attempt.cancel()
        else:
            attempt.add_done_callback(lambda _: self.settle(attempt))

    def settle(self, attempt: Any) -> None:
        """Acts on the end of an attempt, whoever sees it first."""
        call = self.call
        with self.changed:
            # Only a reader in the middle of its first read knows whether a message came before the end.
            if attempt is not self.attempt or (self._reading and not self._cancelling):
                return
            self.attempt = None
            if attempt.code() is grpc.StatusCode.OK:
                response = attempt.result() if call.degrader is not None else None
                call.succeeded(response, attempt.trailing_metadata())
                self._end(attempt)
            elif attempt.cancelled():
                self._end(attempt)
            else:
                self._failed = attempt
                delay = call.failed(attempt.exception(), may_retry=not self._cancelling)
                if delay is None:
                    self._give_up()
                else:
                    self._pause = _Pause(self._resume)
                    self._pause.start(delay)
        self._run_callbacks()

    def _give_up(self) -> None:
        if self.outcome is None:
            error = self.call.give_up(Ended.refusing)
            failed = Ended.raising(error) if self._failed is None else self._failed
            if self.call.degrader is None:
                self._end(failed)
            else:  # the user's function must not hold up the channel's one callback thread
                _threads.BACKGROUND.run(partial(self._variables.copy().run, self._degrade, error, failed))

    def _degrade(self, error: BaseException, failed: Any) -> None:
        assert self.call.degrader is not None
        response = self.call.degrader.answer(error)
        with self.changed:
            if self.outcome is None:
                ok = grpc.StatusCode.OK
                self._end(failed if response is None else Ended(ok, "", self.call.degraded(), response))
        self._run_callbacks()

    def _end(self, outcome: Any) -> None:
        self.call.finish()
        self.outcome = outcome
        self._failed = self._kept = None
        self.changed.notify_all()

    def cancel(self) -> bool:
        with self.changed:
            if self.outcome is not None:
                return False
            self._cancelling = True
            attempt = self.attempt
            if attempt is None:
                if self._pause is not None:
                    self._pause.cancel()
                self._end(Cancelled())
        if attempt is None:
            self._run_callbacks()
            return True
        cancelled: bool = attempt.cancel()
        if attempt.done():
            self.settle(attempt)
        return cancelled

    def current(self) -> tuple[Any, bool]:
        """Waits for an attempt or the outcome. Returns it, and whether it is the outcome."""
        with self.changed:
            self.changed.wait_for(lambda: self.attempt is not None or self.outcome is not None)
            return (self.attempt, False) if self.outcome is None else (self.outcome, True)

    def first_message(self) -> tuple[Any, Any]:
        """Returns the attempt that gave it, too. Until then, a failed attempt may be replaced."""
        while True:
            with self.changed:
                attempt, final = self.current()
                self._reading = not final
            if final:
                return attempt, next(attempt)
            asked = monotonic()
            try:
                message = next(attempt)
            except BaseException as error:
                self._reading = False
                if not attempt.done() or not isinstance(error, Exception):
                    raise
                error.__traceback__ = None  # we keep the error, and its frames would keep the caller's handle
                self.settle(attempt)
                continue
            with self.changed:
                self._reading = False
                if self.outcome is None:
                    self.call.answered(asked)
            if attempt.done():
                self.settle(attempt)
            return attempt, message

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self.changed:
            if self.outcome is None:
                self._callbacks.append(callback)
            return self.outcome is None

    def _run_callbacks(self) -> None:
        if self.outcome is not None and self._callbacks:
            with self.changed:
                callbacks, self._callbacks = self._callbacks, []
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    LOGGER.exception("A call's done callback failed")
