"""Tells when no message has moved on a stream for its idle timeout.

A message only notes the time. The stream's one timer is set again when it fires early, so a busy stream
touches it once in each timeout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

from . import Clock

SERVER, CLIENT = "server", "client"  # the side that is awaited

_RECHECK = 0.05  # seconds after which a stream that seems idle is checked once more


class _Timer(Protocol):
    def cancel(self) -> object: ...


Later: TypeAlias = Callable[[float, Callable[[], None]], _Timer]


class IdleTimer:
    """A subclass sets `moved` at each message, and before `awaited` stops returning None."""

    moved = 0.0
    looks = 1  # in each timeout, while nothing is awaited
    _timer: _Timer | None = None
    _stopped = False
    _overdue: float | None = None  # `moved`, when the stream was last found idle

    def awaited(self) -> str | None:
        """The side that the stream waits for, or None while it waits for its reader."""
        raise NotImplementedError

    def expire(self, awaited: str) -> None:
        """Called at most once, by the timer."""
        raise NotImplementedError

    def start_timer(self, timeout: float, clock: Clock, later: Later) -> None:
        self._timeout, self._clock, self._later = timeout, clock, later
        self.moved = clock()
        self._check_in(timeout)

    def stop_timer(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _check_in(self, seconds: float) -> None:
        self._timer = self._later(seconds, self._check)
        if self._stopped:  # by another thread, which may have cancelled the last timer and not this one
            self._timer.cancel()

    def _check(self) -> None:
        if self._stopped:
            return
        awaited = self.awaited()
        moved = self.moved
        if awaited is None:
            self._overdue = None
            self._check_in(self._timeout / self.looks)
        elif (left := moved + self._timeout - self._clock()) > 0:
            self._check_in(left)
        elif self._overdue != moved:  # if this process was held up, a message may be about to be delivered
            self._overdue = moved
            self._check_in(min(_RECHECK, self._timeout / 4))
        else:
            self._stopped = True
            self.expire(awaited)
