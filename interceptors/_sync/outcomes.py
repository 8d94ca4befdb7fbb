"""Call objects for what grpcio did not produce: refusals, fallbacks, and what other wrappers hand back."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc

from .._private import grpcio
from .._refusals import Refused


class Ended(grpcio.SyncError):
    """A call that is over. Like grpcio's own, it is at once error, call, future and stream."""

    def __init__(
        self,
        code: grpc.StatusCode,
        details: str = "",
        trailers: Any = (),
        response: Any = None,
        cause: BaseException | None = None,
    ) -> None:
        grpc.RpcError.__init__(self, code, details, trailers)
        self._code = code
        self._details = details
        self._trailers = trailers
        self._response = response
        self._cause = cause

    @classmethod
    def refusing(cls, refused: Refused, method: str) -> Ended:
        return cls(refused.code, refused.details(method), refused.trailers(method))

    @classmethod
    def raising(cls, error: BaseException) -> Any:
        if isinstance(error, grpc.Future) and isinstance(error, grpc.Call):
            if isinstance(error, Iterator):
                return error
            # As a stream's stub raises for a request that cannot be serialized.
            return cls(error.code(), error.details(), error.trailing_metadata(), cause=error)
        code = error.code() if hasattr(error, "code") and callable(error.code) else grpc.StatusCode.INTERNAL
        return cls(code, str(error), cause=error)

    def __str__(self) -> str:
        return f"<RPC that ended with {self._code}: {self._details}>"

    __repr__ = __str__

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def debug_error_string(self) -> str:
        return self._details

    def initial_metadata(self) -> Any:
        return ()

    def trailing_metadata(self) -> Any:
        return self._trailers

    def is_active(self) -> bool:
        return not self.done()

    def running(self) -> bool:
        return not self.done()

    def done(self) -> bool:
        return True

    def time_remaining(self) -> Any:
        return None

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return False

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        fn(self)

    def exception(self, timeout: float | None = None) -> Any:
        if self.cancelled():
            raise grpc.FutureCancelledError
        return None if self._code is grpc.StatusCode.OK else self._cause or self

    def traceback(self, timeout: float | None = None) -> Any:
        return getattr(self.exception(), "__traceback__", None)

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception()) is not None:
            raise error
        return self._response

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise StopIteration if self._code is grpc.StatusCode.OK else self._cause or self


class Cancelled(Ended):
    """Cancelled between attempts."""

    def __init__(self) -> None:
        super().__init__(grpc.StatusCode.CANCELLED, "Locally cancelled by application!")

    def cancelled(self) -> bool:
        return True


class Unwrapped(Ended):
    """A response stream that a wrapper beneath us reduced to an iterator. Its status is known at its end."""

    def __init__(self, responses: Iterator[Any]) -> None:
        super().__init__(grpc.StatusCode.OK)
        self._responses = responses
        self._variables = contextvars.copy_context()  # such a wrapper starts its span on the first read
        self._done = self._cancelled = False

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        return self._cancelled

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        """Only its reader can learn of its end."""

    def cancel(self) -> bool:
        if self._done:
            return False
        self._code, self._details = grpc.StatusCode.CANCELLED, Cancelled().details()
        self._done = self._cancelled = True
        if inspect.isgenerator(self._responses) and not self._responses.gi_running:
            self._variables.run(self._responses.close)
        return True

    def __next__(self) -> Any:
        if not self._done:
            try:
                response = self._variables.run(next, self._responses)
                if not self._cancelled:
                    return response
                if inspect.isgenerator(self._responses):  # `cancel` could not close it during the read
                    self._variables.run(self._responses.close)
            except StopIteration:
                pass
            except Exception as error:
                ended = Ended.raising(error)
                self._code, self._details, self._trailers = (
                    ended.code(),
                    ended.details(),
                    ended.trailing_metadata(),
                )
                self._cause = error
            self._done = True
        return super().__next__()


def as_call(returned: Any) -> Any:
    if hasattr(returned, "add_done_callback"):
        return returned
    return Ended.raising(returned) if isinstance(returned, BaseException) else Unwrapped(iter(returned))
