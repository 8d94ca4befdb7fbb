"""One run of a handler. It notes the outcome, and holds an abort back until that is stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from .. import _wire
from .._refusals import Failure
from ..deadline import Exceeded
from ._format import Outcome

_Code = grpc.StatusCode
_RUN: ContextVar[Run | None] = ContextVar("interceptors.idempotency", default=None)


def current_key() -> str | None:
    """64 hex digits for this caller, method and key: the value for a unique column. None with no key."""
    run = _RUN.get()
    return None if run is None else run.key


def nothing_committed() -> None:
    """Says that the handler has had no effect. If it now fails, the key is freed and a retry runs it anew."""
    if (run := _RUN.get()) is not None:
        run.committed = False


class Run:
    code = _Code.OK
    details = ""
    trailers: tuple[tuple[str, str | bytes], ...] = ()
    aborted = False
    committed = True  # for all we know
    response: Any = None
    error: BaseException | None = None

    def __init__(self, key: str) -> None:
        self.key = key

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _RUN.set(self)
        try:
            yield
        except GeneratorExit:  # the loop has gone, and this is another context
            raise
        except BaseException as error:
            self.error = error
        _RUN.reset(token)

    def outcome(self, serialize: Callable[[Any], bytes] | None) -> Outcome:
        if not all(isinstance(key, str) and isinstance(value, str | bytes) for key, value in self.trailers):
            return Outcome(_Code.INTERNAL, "the handler's trailers could not be serialized")
        if self.code is not _Code.OK:
            return Outcome(self.code, self.details, self.trailers)
        if self.error is not None:
            failure = Failure.of(self.error, None)
            if isinstance(self.error, Exceeded) or (failure and failure.code == "DEADLINE_EXCEEDED"):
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


class _Noting:
    def __init__(self, context: Any, run: Run) -> None:
        self._context = context
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: Any) -> None:
        self._context.set_code(code)
        self._run.code = next((known for known in _Code if code in (known, known.value[0])), _Code.UNKNOWN)

    def set_details(self, details: str | bytes) -> None:
        self._context.set_details(details)
        self._run.details = details.decode(errors="replace") if isinstance(details, bytes) else details or ""

    def set_trailing_metadata(self, metadata: _wire.Pairs | None) -> None:
        pairs: Any = metadata or ()  # grpcio takes names as bytes too
        self._run.trailers = tuple((k.decode() if isinstance(k, bytes) else k, v) for k, v in pairs)
        self._context.set_trailing_metadata(self._run.trailers)

    def _abort(self, code: Any, details: str, trailers: _wire.Pairs | None) -> NoReturn:
        self.set_code(code)
        if self._run.code is _Code.OK:
            self.set_code(_Code.UNKNOWN)
        if details:
            self.set_details(details)
        if trailers:
            self.set_trailing_metadata(trailers)
        self._run.aborted = True
        raise grpc.aio.AbortError("Locally aborted.")


class PlainContext(_Noting):
    def abort(self, code: Any, details: str = "", trailing_metadata: _wire.Pairs = ()) -> NoReturn:
        self._abort(code, details, trailing_metadata)

    def abort_with_status(self, status: Any) -> NoReturn:
        self._abort(status.code, status.details, status.trailing_metadata)


class AsyncContext(_Noting):
    async def abort(self, code: Any, details: str = "", trailing_metadata: _wire.Pairs = ()) -> NoReturn:
        self._abort(code, details, trailing_metadata)

    async def abort_with_status(self, status: Any) -> NoReturn:
        self._abort(status.code, status.details, status.trailing_metadata)
