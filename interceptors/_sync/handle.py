"""What the caller holds of a future or a stream: one call, whichever attempt is under way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import grpc

from .. import _threads
from .._client.attempt import Attempt
from .driver import Driver


class Handle(grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """The driver never refers to it, so that dropping it cancels the call, as with grpcio's own."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver
        self._attempt: Attempt | None = None  # that gave the first message
        self._stream: Any = None

    def __del__(self) -> None:
        if self._driver.outcome is None:
            _threads.later(0, self._driver.cancel)  # the collector may have interrupted one of our locks

    def __repr__(self) -> str:
        return "<guarded RPC under way>" if self._driver.outcome is None else repr(self._driver.outcome)

    __str__ = __repr__

    def _outcome(self, timeout: float | None = None) -> Any:
        driver = self._driver
        with driver.changed:
            if not driver.changed.wait_for(lambda: driver.outcome is not None, timeout):
                raise grpc.FutureTimeoutError
        return driver.outcome

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._stream is None:
            self._attempt, self._stream, message = self._driver.first_message()
            return message
        try:
            return next(self._stream)
        except Exception:
            if self._attempt is not None and self._stream.done():
                self._driver.settle(self._attempt)
            raise

    next = __next__

    def initial_metadata(self) -> Any:
        return self._driver.headers()

    def trailing_metadata(self) -> Any:
        return self._outcome().trailing_metadata()

    def code(self) -> Any:
        return self._outcome().code()

    def details(self) -> Any:
        return self._outcome().details()

    def debug_error_string(self) -> Any:
        return self._outcome().debug_error_string()

    def result(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).result()

    def exception(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).exception()

    def traceback(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).traceback()

    def done(self) -> bool:
        return self._driver.outcome is not None

    def running(self) -> bool:
        return self._driver.outcome is None

    is_active = running

    def cancelled(self) -> bool:
        return self._driver.outcome is not None and bool(self._driver.outcome.cancelled())

    def cancel(self) -> bool:
        return self._driver.cancel()

    def time_remaining(self) -> Any:
        return self._driver.call.time_remaining()

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return self._driver.add_callback(callback)

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        if not self._driver.add_callback(partial(fn, self)):
            fn(self)

    @property
    def _guard_refusal(self) -> Any:
        """Lets `refusal` take the call in place of its error."""
        return self._driver.outcome._guard_refusal
