"""One response stream's use of its `Resume`: what the caller has been given, and the request for the rest.

Two rules keep the seam free of gaps and repeats.

- A message reaches the caller only through `take`. Once the rest has been asked for, `take` refuses what
  earlier attempts still deliver, since the next attempt brings it again.
- A stream that has given a message goes on only when its caller waits for it. gRPC drops the unread
  messages of a stream that fails, so attempts made for a reader that is away could never show progress.

A move off a draining replica must not lose a stream that could have finished there. So the rest is first
asked for in a trial, beside the attempt that runs, whose messages are `held` meanwhile. If the trial fails,
they go to the caller after all. A stream of requests can feed only one attempt, which ends first.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

from google.protobuf.message import Message

from .. import _log as log
from .. import _wire
from .._plans.plans import Plan
from .._policies.idle import SERVER
from .._policies.resume import Resume
from .attempt import Attempt
from .requests import Requests, copy_of

UNAVAILABLE, IDLE, DRAIN = "unavailable", "idle", "drain"

# A quiet watch shows no progress, but must outlive any number of restarts. So an attempt that stayed open for
# this many seconds counts as one that worked. The second outlasts gRPC's 20 s for making a connection.
_OPEN_BEFORE = {DRAIN: 1.0, UNAVAILABLE: 60.0}
# A trial that is silent for this many seconds is taken if the stream is too, as a quiet watch would be.
TRIAL = 2.0


def cause_of(attempt: Attempt) -> str | None:
    """What interrupted the attempt. None if it ended in a way that no `Resume` covers."""
    failure = attempt.failure
    if failure is None:
        return None
    if failure.unavailable:
        return DRAIN if attempt.draining else UNAVAILABLE
    return (
        IDLE if failure.code == "DEADLINE_EXCEEDED" and failure.trailers.get(_wire.IDLE) == SERVER else None
    )


def worked(attempt: Attempt, cause: str, now: float) -> bool:
    """Whether the next attempt starts afresh, at no cost."""
    stayed_open = cause in _OPEN_BEFORE and now - attempt.sent_at >= _OPEN_BEFORE[cause]
    return attempt.latency is not None or attempt.moved or stayed_open


def _like(request: Any, rest: Any) -> Any:
    """grpcio sends another kind of message as it is, and on aio what it cannot serialize as an empty one.

    A server would read either as a request for the whole stream.
    """
    if rest is None or not isinstance(request, Message):
        return rest
    if not isinstance(rest, Message) or rest.DESCRIPTOR.full_name != request.DESCRIPTOR.full_name:
        raise TypeError(f"it must return a {type(request).__name__} or None, not a {type(rest).__name__}")
    return rest


class Running(Protocol):
    """An attempt's stream, which can be ended from outside."""

    attempt: Attempt | None

    def leave(self) -> bool:
        """Ends it as a drain would. False if it had ended already."""


class Resumer:
    """`due`, `wanted` and `waiters` are under the adapter's lock. The user's function never runs under it."""

    running: Running | None = None
    send_trial: Callable[[Attempt, Any], None] | None = None  # the adapter's, while the call lasts
    on_release: Callable[[], object] | None = None
    slot: tuple[Any, Callable[[], None]] | None = None  # kept between attempts, and how to return it
    held = False
    keeps_back = False  # a message has come during the hold
    dropped = False  # by its caller, so that nobody could read the rest

    def __init__(
        self, plan: Plan, policy: Resume, request: Any, soon: Callable[[Callable[[], object]], None]
    ) -> None:
        """`request` is a `Requests` for a stream of them. `soon` runs a job where the function may run."""
        self._plan = plan
        self._function = policy.function
        self.requests = request if isinstance(request, Requests) else None
        self._request = copy_of(request) if self.requests is None else None  # of the latest attempt
        self.soon = soon
        self.started = False  # an attempt has given a message
        self.due = False  # the next attempt waits for `ask`
        self.wanted = True  # the caller waits for the next attempt's first message
        self.waiters = 0  # the caller's writes that wait, and its waits for the status
        self.has_asked = False
        self._lock = threading.Lock()
        self._last: Any = None
        self._kind: Any = object  # of `_last`
        self._rest: Any = None
        self._is_current = False  # `_rest` is the function's answer for `_last`
        self._spent = 0  # the number of the last attempt whose messages are refused

    @property
    def possible(self) -> bool:
        return not self.dropped and (self.requests is None or self.requests.sent == 1)

    def take(self, attempt: Attempt | None, message: Any) -> bool | None:
        """Whether the caller is to get this message. None while it is `held`."""
        with self._lock:
            if self.held:
                self.keeps_back = True
                return None
            if attempt is not None and attempt.number <= self._spent:
                return False
            # The caller may change its own. For a protobuf, serializing is the cheapest copy.
            self._is_current, self._kind = False, message.__class__
            self._last = (
                message.SerializePartialToString() if isinstance(message, Message) else copy_of(message)
            )
            return True

    def claim(self) -> bool:
        """Whether to call `ask` now. It is true once for each interruption."""
        if ready := self.due and (self.wanted or self.waiters > 0):
            self.due = False
        return ready

    def ask(self, sent: int, leave: Callable[[], bool] = lambda: True) -> bool:
        """Whether there is a request for the rest. If so, the `sent` attempts so far give no more."""
        with self._lock:
            if not self._has_rest() or not (self.requests is None or self.requests.hold()) or not leave():
                return False
            self._request, self._spent, self.has_asked = self._rest, sent, True
            return True

    def _has_rest(self) -> bool:
        if self.possible and not self._is_current:
            self._rest, self._is_current = self._call_function(), True
        return self.possible and self._rest is not None

    def _call_function(self) -> Any:
        request = self._request if self.requests is None or self.has_asked else self.requests.first
        try:
            last = self._kind.FromString(self._last) if issubclass(self._kind, Message) else self._last
            return _like(request, self._function(copy_of(request), last))
        except Exception:
            given = "" if self._last is not None else ", given None as no response had come"
            message = "The Resume function of %r failed%s; the stream is not resumed"
            topic = self._plan.telemetry.log_owner, self._plan.name, "resume"
            log.sparingly(topic, logging.ERROR, message, self._plan.name, given, trace=True)
            return None

    def move(self, attempt: Attempt) -> None:
        """Has another attempt follow a healthy one, but only once the function has said how."""
        if self.requests is not None:
            if (running := self.running) is not None and running.attempt is attempt and not attempt.moved:
                self.ask(attempt.number, running.leave)
            return
        with self._lock:
            send = self.send_trial
            if send is None or self.held or attempt.settled or attempt.was_tried or not self._has_rest():
                return
            self.held, self.keeps_back, rest = True, False, self._rest
        send(attempt, rest)

    def release(self, taken: Attempt | None = None) -> None:
        """Ends the hold, with the trial if it was taken. It needs no lock, as `take` tests `held` first."""
        if taken is not None:
            self._request, self._spent, self.has_asked = taken.rest, taken.number - 1, True
        self.held = False
        if (on_release := self.on_release) is not None:
            on_release()

    def close(self) -> None:
        """Drops what leads back to the call, and returns its slot."""
        self.send_trial = None
        if (slot := self.slot) is not None:
            self.slot = None
            slot[1]()

    def next_request(self, original: Any, attempt: Attempt) -> Any:
        """What an attempt sends."""
        if attempt.rest is not None:
            return attempt.rest
        if self.requests is not None:
            return self.requests.feed(self._request)
        return self._request if self.has_asked else original
