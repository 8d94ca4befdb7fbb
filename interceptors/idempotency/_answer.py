"""The answer that gRPC sends, which interceptors outside the Deduplicator may have changed.

Those interceptors act after ours has returned. So the first call's answer is read back from gRPC once it has
been sent, and a repeat's answer is put in where they can no longer change it.

So the store is written twice: the handler's outcome before the caller is answered, and what gRPC really sent
just afterwards. A repeat that comes in between waits for that, for up to a second or half of its time left. A
success needs no second write if only a guard wraps the handler, except for a plain `def` handler on aio.

A repeat gets the handler's own outcome, which those interceptors treat like a first answer, when:

- The handler succeeded, but its caller had left, or got UNAVAILABLE, DEADLINE_EXCEEDED or CANCELLED. Those
  statuses mean that the answer was lost, which is what a repeat is for.
- The process died between the two writes, or the repeat could not wait for the second.
- An interceptor replaced the response serializer, or passed on a context that hides gRPC's own.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from .. import _threads
from .._log import harmless
from .._private import grpcio
from .._wire import Pairs
from ._format import Outcome, Serialized
from ._run import code_of, text_of, trailers_of

_Code = grpc.StatusCode
_FIRST_LOOK, _LONGEST_PAUSE = 0.001, 0.05
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_AFTER_LEAVING = 0.05  # seconds for outer interceptors to turn an error into a status that nobody waits for


class Seen:
    """What a Deduplicator's interceptor has learned, from earlier calls, about the outer interceptors."""

    serializer = False  # True once gRPC has used our response serializer, so no interceptor replaces it


class Answer:
    """Reads back a first call's answer, or fixes a repeat's. `task` is the call's task on an aio server."""

    context: Any = None
    interrupted = False  # the call's task was cancelled
    wrapped = True  # another party's interceptor may be waiting for the handler's response
    _aborted_with: Outcome | None = None
    _serialized: tuple[bytes, str | None] | None = None
    _replay: Outcome | None = None

    def __init__(self, serializer: Any, task: asyncio.Task[Any] | None, seen: Seen) -> None:
        self.serializer = serializer
        self._task = task
        self._seen = seen

    def begin(self, context: Any) -> None:
        """On an aio server, the context of a plain `def` handler cannot tell what has been set."""
        self.context = self._readable = context
        if self._task is not None and not hasattr(context, "done"):
            self._readable = _async_context_under(context)

    def detect_wrappers(self, *, on_loop: bool) -> None:
        """Finds out from the stack whether gRPC called the handler directly, or only through a guard."""
        frame: Any = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__", "").startswith("interceptors."):
            frame = frame.f_back
        if self._task is None:
            self.wrapped = frame is None or not frame.f_globals.get("__name__", "").startswith("grpc.")
        elif on_loop and asyncio.current_task() is self._task:
            self.wrapped = frame is not None and bool(frame.f_code.co_flags & _SUSPENDS)

    def serialize(self, response: Any) -> Any:
        """gRPC calls this last, with whatever the outermost interceptor returned."""
        self._seen.serializer = True
        if (replay := self._replay) is not None:
            self._set_trailers(replay)
            return replay.response if replay.sent is None else replay.sent
        if isinstance(response, Serialized):
            return bytes(response)
        data = self.serializer(response) if self.serializer else response
        if isinstance(data, bytes):
            self._serialized = data, response.DESCRIPTOR.full_name if isinstance(response, Message) else None
        return data

    # A repeat

    def prepare(self, outcome: Outcome) -> None:
        """Comes before returning the outcome's message, or aborting with its status."""
        self._set_trailers(outcome)
        if outcome.details and outcome.code is _Code.OK:
            self.context.set_details(outcome.details)
        if outcome.final and outcome.code is _Code.OK:
            self._replay = outcome
        elif outcome.final and self._task is None:  # an aio server sends an abort's status at once
            grpcio.fix_status(self.context, outcome.code, outcome.details, partial(_merged, outcome))

    def _set_trailers(self, outcome: Outcome) -> None:
        if outcome.trailers:
            current: Pairs | None = getattr(self._readable, "trailing_metadata", tuple)()
            self.context.set_trailing_metadata(_merged(outcome, current))

    # The first call

    def caller_left(self) -> bool:
        if self._task is None:
            return not self.context.is_active()
        return self.interrupted or self._task.done()

    @harmless
    def aborted(self) -> None:
        """An aio server has just sent an abort's status. What is set on its context later is not sent."""
        self._aborted_with = self._status()

    def when_known(self, outcome: Outcome, keep: Callable[[Outcome], object], patience: float) -> None:
        """Calls `keep`, which must not block, with the answer as sent, or with `outcome` if that is unknown.

        It polls, since grpcio has no callback for this that works for every kind of handler.
        """

        def look(waited: float, since_leaving: float) -> None:
            pause = min(max(waited, _FIRST_LOOK), _LONGEST_PAUSE)
            try:
                left = self.caller_left()
                if self._was_sent():
                    known = self._as_sent(outcome)
                elif waited < patience and since_leaving < _AFTER_LEAVING:
                    _threads.later(pause, lambda: look(waited + pause, since_leaving + left * pause))
                    return
                else:
                    status = self._status()
                    known = status if _Code.OK not in (outcome.code, status.code) else outcome
            except Exception:  # an outer interceptor passed on a context that does not report its status
                known = outcome
            keep(known)

        _threads.later(_FIRST_LOOK, lambda: look(_FIRST_LOOK, 0.0))

    def _was_sent(self) -> bool:
        return grpcio.status_sent(self.context) if self._task is None else bool(self._readable.done())

    def _status(self) -> Outcome:
        context = self._readable
        trailers = trailers_of(context.trailing_metadata())
        return Outcome(code_of(context.code()), text_of(context.details()), trailers, final=True)

    def _as_sent(self, outcome: Outcome) -> Outcome:
        status = self._aborted_with or self._status()
        if status.code is not _Code.OK:
            return status
        if self._serialized is not None:
            data, kind = self._serialized
            if outcome.code is not _Code.OK:
                return status._replace(response=data, type=kind)
            sent = None if data == outcome.response else data
            return status._replace(response=outcome.response, type=outcome.type, sent=sent)
        # No status was set and no response serialized, so an exception reached gRPC.
        if outcome.code is not _Code.OK:
            known = outcome._replace(trailers=status.trailers, final=True)
            return outcome if outcome.code is _Code.INTERNAL else known  # bad trailers may have caused it
        # Or else an outer interceptor replaced our serializer. A success never becomes a failure on a guess.
        if self._seen.serializer:
            return status._replace(code=_Code.UNKNOWN, details="the handler failed")
        return outcome


def _async_context_under(context: Any) -> Any:
    """A guard's context, and those of most other interceptors, keep the one that they wrap as a field."""
    found = grpcio.async_context(context)
    if found is None:
        fields = getattr(context, "__dict__", {}).values()
        inner = next((each for each in fields if hasattr(each, "invocation_metadata")), None)
        return None if inner is None else _async_context_under(inner)
    return found


def _merged(outcome: Outcome, current: Pairs | None) -> tuple[tuple[str, str | bytes], ...]:
    stored = dict(outcome.trailers)
    return (*(pair for pair in trailers_of(current) if pair[0] not in stored), *outcome.trailers)
