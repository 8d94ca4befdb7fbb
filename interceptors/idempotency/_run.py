"""One run of a handler. It notes the status, trailers, response or exception that the handler gives."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.message import Message

from .. import _sdks, _wire
from .._refusals import Failure
from ..deadline import Exceeded
from ._format import Outcome
from ._shield import shielded

_Code = grpc.StatusCode
_RUN: ContextVar[Run | None] = ContextVar("interceptors.idempotency", default=None)


def current_key() -> str | None:
    """64 hex digits for this caller, method and key: the value for a unique column. None with no key."""
    run = _RUN.get()
    return None if run is None or run.ended else run.key


def nothing_committed() -> None:
    """Says that the handler has had no effect. If it now fails, the key is freed and a retry runs it anew."""
    if (run := _RUN.get()) is not None and not run.ended:
        run.committed = False


class Run:
    code = _Code.OK
    details = ""
    trailers: tuple[tuple[str, str | bytes], ...] = ()
    sent = False  # an aio server sends the first abort, and nothing after it
    committed = True  # unless the handler says otherwise
    ended = False  # a task that the handler started may go on, and do other calls' work
    response: Any = None
    error: BaseException | None = None

    def __init__(self, key: str) -> None:
        self.key = key

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _RUN.set(self)
        try:
            with shielded():
                yield
        except GeneratorExit:  # the loop has gone, and this is another context
            raise
        except BaseException as error:
            self.error = error
        self.ended = True
        _RUN.reset(token)

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.response

    def outcome(self, serialize: Callable[[Any], bytes] | None) -> Outcome:
        if not all(isinstance(key, str) and isinstance(value, str | bytes) for key, value in self.trailers):
            return Outcome(_Code.INTERNAL, "the handler's trailers could not be serialized")
        if self.code is not _Code.OK:
            return Outcome(self.code, self.details, self.trailers)
        if self.error is not None:
            error = _sdks.first_of_group(self.error)
            failure = Failure.of(_sdks.unwrapped(error), None)
            if isinstance(error, Exceeded) or (failure and failure.code == "DEADLINE_EXCEEDED"):
                return Outcome(_Code.DEADLINE_EXCEEDED, "the handler ran out of time", self.trailers)
            return Outcome(_Code.UNKNOWN, "the handler failed", self.trailers)
        response = self.response
        try:
            if isinstance(response, Message):
                data, kind = response.SerializeToString(), response.DESCRIPTOR.full_name
            else:
                data, kind = bytes(memoryview(serialize(response) if serialize else response)), None
        except Exception:  # gRPC meets the same fault, and reports it
            return Outcome(_Code.INTERNAL, "the handler's response could not be serialized", self.trailers)
        return Outcome(_Code.OK, self.details, self.trailers, data, kind)


def code_of(code: Any) -> grpc.StatusCode:
    """grpcio takes a member of StatusCode or its number, and gives None for one that is not set."""
    if code is None:
        return _Code.OK
    return next((known for known in _Code if code in (known, known.value[0])), _Code.UNKNOWN)


def text_of(details: str | bytes | None) -> str:
    return details.decode(errors="replace") if isinstance(details, bytes) else details or ""


def trailers_of(metadata: Any) -> tuple[tuple[str, str | bytes], ...]:
    """grpcio takes names as bytes too."""
    return tuple((key.decode() if isinstance(key, bytes) else key, value) for key, value in metadata or ())


class _Noting:
    """A servicer context that passes everything on, and notes the status in a `Run`."""

    def __init__(self, context: Any, run: Run) -> None:
        self._context = context
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: Any) -> None:
        if not self._run.sent:
            self._context.set_code(code)
            self._run.code = code_of(code)

    def set_details(self, details: str | bytes) -> None:
        if not self._run.sent:
            self._context.set_details(details)
            self._run.details = text_of(details)

    def set_trailing_metadata(self, metadata: _wire.Pairs | None) -> None:
        if not self._run.sent:
            self._run.trailers = trailers_of(metadata)
            self._context.set_trailing_metadata(self._run.trailers)

    def _note_aio_abort(self, code: Any, details: str, trailers: _wire.Pairs | None) -> None:
        if self._run.sent:
            raise grpc.aio.UsageError("Abort already called!")
        self.set_code(_Code.UNKNOWN if code_of(code) is _Code.OK else code)
        if details:
            self.set_details(details)
        if trailers:
            self.set_trailing_metadata(trailers)
        self._run.sent = True


class SyncContext(_Noting):
    """A sync server sends nothing until the handler has ended, so the last abort counts."""

    def abort(self, code: Any, details: str = "") -> None:
        self._note_abort(code, details)
        self._context.abort(code, details)

    def abort_with_status(self, status: Any) -> None:
        self._note_abort(status.code, status.details)
        self._run.trailers = trailers_of(status.trailing_metadata)
        self._context.abort_with_status(status)

    def _note_abort(self, code: Any, details: str) -> None:
        ok = code_of(code) is _Code.OK
        self._run.code, self._run.details = (_Code.UNKNOWN, "") if ok else (code_of(code), text_of(details))


class PlainContext(_Noting):
    """For a plain `def` handler of an aio server. `send` stores the status that was noted, and aborts."""

    def __init__(self, context: Any, run: Run, send: Callable[[], None]) -> None:
        super().__init__(context, run)
        self._send = send

    def abort(self, code: Any, details: str = "", trailing_metadata: _wire.Pairs = ()) -> None:
        self._note_aio_abort(code, details, trailing_metadata)
        self._send()

    def abort_with_status(self, status: Any) -> None:
        self.abort(status.code, status.details, status.trailing_metadata)


class AsyncContext(_Noting):
    """`send` stores the status that was noted, and aborts."""

    def __init__(self, context: Any, run: Run, send: Callable[[], Awaitable[None]]) -> None:
        super().__init__(context, run)
        self._send = send

    async def abort(self, code: Any, details: str = "", trailing_metadata: _wire.Pairs = ()) -> None:
        self._note_aio_abort(code, details, trailing_metadata)
        await self._send()

    async def abort_with_status(self, status: Any) -> None:
        await self.abort(status.code, status.details, status.trailing_metadata)
