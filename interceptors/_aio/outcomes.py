"""aio call objects for what grpcio did not produce."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

import grpc
from grpc import aio

from .._refusals import Refusal, Refused, by_trailers, note


class AioRpcError(aio.AioRpcError):
    """grpcio's own leaves out of a copy or a pickle what `refusal` knows about it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__()[:2], vars(self))


def noted(error: BaseException, refused: Refusal | None) -> BaseException:
    """Tells `refusal` what the guard knows. grpcio makes a new error each time that a call is awaited."""
    if isinstance(error, aio.AioRpcError):
        note(error, refused)
        if type(error) is aio.AioRpcError and refused != by_trailers(error):
            error.__class__ = AioRpcError
    return error


def refusing(refused: Refused, method: str) -> aio.AioRpcError:
    details = refused.details(method)
    return aio.AioRpcError(
        refused.code, aio.Metadata(), aio.Metadata(*refused.trailers(method)), details, details
    )


class Ended:
    """A call that is over: with an error, with a response, or else cancelled."""

    def __init__(self, error: Any = None, response: Any = None, trailers: Any = ()) -> None:
        self.error = error
        self._response = response
        self._trailers = trailers

    def _raise_for_status(self) -> None:
        if self.error is not None:
            raise self.error
        if self._response is None:
            raise asyncio.CancelledError

    async def _result(self) -> Any:
        self._raise_for_status()
        return self._response

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def __aiter__(self) -> AsyncIterator[Any]:
        yield await self._result()

    async def read(self) -> Any:
        return await self._result()

    async def wait_for_connection(self) -> None:
        self._raise_for_status()

    async def write(self, request: Any) -> None:
        if self.error is not None:  # as for a write that was waiting for the call to begin
            raise self.error
        raise asyncio.InvalidStateError("RPC already finished.")

    async def done_writing(self) -> None:
        pass

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        if isinstance(self.error, aio.AioRpcError):  # grpcio's own calls say so whoever cancelled
            return self.error.code() is grpc.StatusCode.CANCELLED
        return self.error is None and self._response is None

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        callback(self)

    def _ask(self, name: str, otherwise: Any) -> Any:
        if self.error is not None and not hasattr(self.error, name):
            raise self.error  # no status, so grpcio's own calls raise it here too
        return otherwise if self.error is None else getattr(self.error, name)()

    async def code(self) -> Any:
        return self._ask("code", grpc.StatusCode.CANCELLED if self.cancelled() else grpc.StatusCode.OK)

    async def details(self) -> Any:
        return self._ask("details", "Locally cancelled by application!" if self.cancelled() else "")

    async def debug_error_string(self) -> Any:
        return self._ask("debug_error_string", "")

    async def initial_metadata(self) -> Any:
        return self._ask("initial_metadata", aio.Metadata())

    async def trailing_metadata(self) -> Any:
        return self._ask("trailing_metadata", aio.Metadata(*self._trailers))
