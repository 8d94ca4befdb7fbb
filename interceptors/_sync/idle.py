"""The idle timeout of a sync channel's stream."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Self

import grpc

from .. import _threads
from .._client.attempt import REQUEST_STREAM, Attempt
from .._client.call import ClientCall
from .._client.idle import Watch
from .._plans.stalls import EXPIRIES
from .._refusals import Metadatum
from .driver import Send
from .outcomes import Ended, as_call


def watching(call: ClientCall, send: Send, *, responds_once: bool) -> Send:
    """`send` itself, unless the call is a stream with an idle timeout."""
    timeout = call.plan.idle_timeout
    if timeout is None or not call.shape:
        return send

    def send_watched(request: Any, attempt: Attempt) -> Any:
        watch = _Watch(call)
        watch.responds_once = responds_once
        if call.shape == REQUEST_STREAM:
            request = watch.requests(request)
        watch.rpc = rpc = as_call(send(request, attempt))
        if rpc.done():
            return rpc
        watch.start_timer(timeout, monotonic, _threads.later)
        rpc.add_done_callback(lambda _: watch.stop_timer())
        return _Watched(watch)

    return send_watched


class _Watch(Watch):
    def expire(self, awaited: str) -> None:
        EXPIRIES.run(partial(super().expire, awaited))

    def _cut(self, details: str, trailers: tuple[Metadatum, ...]) -> None:
        self.failure = Ended(grpc.StatusCode.DEADLINE_EXCEEDED, details, trailers)
        self.rpc.cancel()

    def outcome(self) -> Any:
        """The rpc may have ended by itself just before it was cancelled."""
        return self.failure if self.failure is not None and self.rpc.cancelled() else self.rpc


class _Watched:
    """Wraps grpcio's call: it notes when the caller waits, and reports idleness as DEADLINE_EXCEEDED."""

    def __init__(self, watch: _Watch) -> None:
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watch.outcome(), name)

    def __repr__(self) -> str:
        return repr(self._watch.outcome())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        watch = self._watch
        watch.moved, watch.reading = monotonic(), True
        try:
            return next(watch.rpc)
        except grpc.RpcError:
            if watch.outcome() is watch.rpc:
                raise
        finally:
            watch.reading = False
        raise watch.failure

    def initial_metadata(self) -> Any:
        watch = self._watch
        watch.moved, watch.listening = monotonic(), True
        try:
            return watch.rpc.initial_metadata()
        finally:
            watch.listening = False

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        self._watch.rpc.add_done_callback(lambda _: fn(self))
