"""Servicer contexts for an aio server. Its `abort` sends at once, so they add our trailers first."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from time import monotonic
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
    has_headers = False  # the send that carries them has begun, and has not failed

    def __init__(self, context: Any, call: ServerCall) -> None:
        self.native = context
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.native, name)

    def set_code(self, code: Any) -> None:
        self.native.set_code(code)
        if not self.aborted:
            self.status = _name(code)

    def set_trailing_metadata(self, metadata: Pairs) -> None:
        self.native.set_trailing_metadata(metadata)
        self.trailers = tuple(metadata)

    def seal(self, *, failed: bool) -> tuple[Any, ...]:
        """Puts in the trailers that the caller will get."""
        own = self.trailers
        if own is None and hasattr(self.native, "trailing_metadata"):
            own = self.native.trailing_metadata()  # an outer interceptor may have set some
        trailers = answers.trailers(self._call, own, failed=failed)
        if trailers or own:
            self.native.set_trailing_metadata(trailers)
        return trailers

    def _abort(self, code: Any, details: str, trailing_metadata: Pairs) -> Any:
        if trailing_metadata:
            self.trailers = tuple(trailing_metadata)
        if not self.aborted:  # only the first abort is sent
            self.status, self.aborted = _name(code), True
        return self.native.abort(code, details, self.seal(failed=True))


class AsyncContext(_Context):
    first_send: asyncio.Future[None] | None = None  # while it is under way, a status would be lost

    async def abort(self, code: Any, details: str = "", trailing_metadata: Pairs = ()) -> None:
        await self.finish_first_send()
        await self._abort(code, details, trailing_metadata)

    async def abort_with_status(self, status: Any) -> None:
        await self.abort(status.code, status.details, status.trailing_metadata or ())

    async def send_initial_metadata(self, metadata: Pairs) -> None:
        sending = self.native.send_initial_metadata(metadata)
        await (sending if self.has_headers else self._with_headers(sending))

    async def finish_first_send(self) -> None:
        if self.first_send is not None:
            await asyncio.wait([self.first_send])

    async def _with_headers(self, sending: Awaitable[None]) -> None:
        """Keeps the policy's timeout from cancelling the send that has the headers (see `headers_sent`)."""
        self.has_headers = True
        if self._call.capped:
            self.first_send = send = asyncio.ensure_future(sending)
            send.add_done_callback(self._first_send_ended)
            await asyncio.wait([send])
            return send.result()
        try:
            await sending
        except BaseException:
            self.has_headers = False
            raise

    def _first_send_ended(self, send: asyncio.Future[None]) -> None:
        self.first_send = None
        self.has_headers = not send.cancelled() and send.exception() is None


class WritingContext(AsyncContext):
    async def write(self, message: Any) -> None:
        call = self._call
        if not call.has_answered:
            call.first_message()
        sending = self.native.write(message)
        if (progress := call.progress) is None:
            await (sending if self.has_headers else self._with_headers(sending))
            return
        progress.sending(monotonic)
        try:
            await (sending if self.has_headers else self._with_headers(sending))
        finally:
            progress.sent()


class WatchedContext(WritingContext):
    """Tells a stream's idle timer of the messages that do not pass through an iterator."""

    async def read(self) -> Any:
        stream = self._call.stream
        assert stream is not None
        stream.reading = True
        try:
            return await self.native.read()
        finally:
            stream.moved = monotonic()
            stream.reading = False

    async def write(self, message: Any) -> None:
        stream = self._call.stream
        assert stream is not None
        stream.writing = True
        try:
            await super().write(message)
        finally:
            stream.moved = monotonic()
            stream.writing = False


class PlainContext(_Context):
    def abort(self, code: Any, details: str = "", trailing_metadata: Pairs = ()) -> None:
        self._abort(code, details, trailing_metadata)

    def send_initial_metadata(self, metadata: Pairs) -> None:
        had_headers, self.has_headers = self.has_headers, True
        try:
            self.native.send_initial_metadata(metadata)
        except BaseException:
            self.has_headers = had_headers
            raise


def _name(code: Any) -> str:
    """grpcio takes a member of StatusCode or its number."""
    return next((known.name for known in grpc.StatusCode if code in (known, known.value[0])), "UNKNOWN")
