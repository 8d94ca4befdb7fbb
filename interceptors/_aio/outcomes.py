"""aio call objects for what grpcio did not produce. Returned, not raised, as outer interceptors expect."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

import grpc
from grpc import aio

from .._client.call import ClientCall
from .._refusals import Refused, refusal


class AioRpcError(aio.AioRpcError):
    """grpcio's own leaves out of a copy or a pickle what `refusal` knows about it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__()[:2], vars(self))


def last_error(call: ClientCall) -> BaseException:
    error = call.give_up(_refusing)
    noted = refusal(error)
    if type(error) is aio.AioRpcError and noted is not None and (noted.local or noted.may_have_run):
        error.__class__ = AioRpcError
    return error


def _refusing(refused: Refused, method: str) -> aio.AioRpcError:
    details = refused.details(method)
    return aio.AioRpcError(
        refused.code, aio.Metadata(), aio.Metadata(*refused.trailers(method)), details, details
    )


class AnyShape(aio.UnaryUnaryCall, aio.UnaryStreamCall, aio.StreamUnaryCall, aio.StreamStreamCall):  # type: ignore[type-arg]
    """grpcio rewraps whatever an interceptor returns unless it has the base class of the call's shape."""


class Ended(AnyShape):
    """A call that is over: with an error, with a response, or else cancelled."""

    def __init__(self, error: Any = None, response: Any = None, trailers: Any = ()) -> None:
        self._error = error
        self._response = response
        self._trailers = trailers

    def _raise_for_status(self) -> None:
        if self._error is not None:
            raise self._error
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
        raise asyncio.InvalidStateError("RPC already finished.")

    async def done_writing(self) -> None:
        pass

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        if isinstance(self._error, aio.AioRpcError):  # grpcio's own calls say so whoever cancelled
            return self._error.code() is grpc.StatusCode.CANCELLED
        return self._error is None and self._response is None

    def time_remaining(self) -> float | None:
        return None

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        callback(self)

    def _ask(self, name: str, otherwise: Any) -> Any:
        if self._error is not None and not hasattr(self._error, name):
            raise self._error  # no status, so grpcio's own calls raise it here too
        return otherwise if self._error is None else getattr(self._error, name)()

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
