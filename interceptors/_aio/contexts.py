"""Servicer contexts for an aio server. Its `abort` sends at once, so our trailers must go in on the way."""

from __future__ import annotations

from typing import Any

import grpc

from .._server import answers
from .._server.call import ServerCall
from .._wire import Pairs


class _Context:
    """Notes the handler's status and trailers, which the context of a plain `def` handler cannot tell."""

    status: str | None = None
    trailers: Pairs | None = None
    aborted = False

    def __init__(self, context: Any, call: ServerCall) -> None:
        self._context = context
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: Any) -> None:
        self._context.set_code(code)
        self.status = _name(code)

    def set_trailing_metadata(self, metadata: Pairs) -> None:
        self._context.set_trailing_metadata(metadata)
        self.trailers = tuple(metadata)

    def seal(self, *, failed: bool) -> tuple[Any, ...]:
        """Puts in the trailers that the caller will get."""
        own = self.trailers
        if own is None and hasattr(self._context, "trailing_metadata"):
            own = self._context.trailing_metadata()  # an outer interceptor may have set some
        trailers = answers.trailers(self._call, own, failed=failed)
        if trailers or own:
            self._context.set_trailing_metadata(trailers)
        return trailers

    def _abort(self, code: Any, details: str, trailing_metadata: Pairs) -> Any:
        if trailing_metadata:
            self.trailers = tuple(trailing_metadata)
        self.status, self.aborted = _name(code), True
        return self._context.abort(code, details, self.seal(failed=True))


class AsyncContext(_Context):
    async def abort(self, code: Any, details: str = "", trailing_metadata: Pairs = ()) -> None:
        await self._abort(code, details, trailing_metadata)

    async def abort_with_status(self, status: Any) -> None:
        await self._abort(status.code, status.details, status.trailing_metadata or ())


class WritingContext(AsyncContext):
    async def write(self, message: Any) -> None:
        if not self._call.has_answered:
            self._call.answered()
        await self._context.write(message)


class PlainContext(_Context):
    def abort(self, code: Any, details: str = "", trailing_metadata: Pairs = ()) -> None:
        self._abort(code, details, trailing_metadata)


def _name(code: Any) -> str:
    """grpcio takes a member of StatusCode or its number."""
    return next((known.name for known in grpc.StatusCode if code in (known, known.value[0])), "UNKNOWN")
