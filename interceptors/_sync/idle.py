"""A sync channel's stream that a timeout or a move may end."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any, Self

import grpc

from .. import _threads
from .._client.attempt import REQUEST_STREAM, Attempt
from .._client.call import ClientCall
from .._client.idle import Watch, is_needed
from .._plans.stalls import EXPIRIES
from .._refusals import Metadatum, forget_frames
from .driver import Send
from .outcomes import Ended, as_call


def watching(call: ClientCall, send: Send, *, responds_once: bool) -> Send:
    """`send` itself, unless the call is a stream that may be ended early."""
    if not (call.shape and call.plan.watches_streams):
        return send

    def send_watched(request: Any, attempt: Attempt) -> Any:
        if not is_needed(call, attempt):
            return send(request, attempt)
        watch = _Watch(call)
        watch.responds_once = responds_once
        if call.shape == REQUEST_STREAM:
            request = watch.requests(request)
        watch.rpc = rpc = as_call(send(request, attempt))
        if rpc.done():
            return rpc
        watch.start(attempt, _threads.later)
        rpc.add_done_callback(watch.stop)
        return _Watched(watch)

    return send_watched


def unwatched(rpc: Any) -> Any:
    """What is cheapest to read after the first message. Its errors may not be the attempt's status."""
    return rpc._watch.rpc if isinstance(rpc, _Watched) and rpc._watch.only_until_first else rpc


class _Watch(Watch):
    def aside(self, job: Callable[[], object]) -> None:
        EXPIRIES.run(job)

    def _cut(self, code: grpc.StatusCode, details: str, mark: Metadatum) -> bool:
        self.failure = self.failure or Ended(code, details, (mark,))
        return bool(self.rpc.cancel())

    def outcome(self) -> Any:
        """The rpc may have ended by itself just before it was cancelled."""
        return self.failure if self.failure is not None and self.rpc.cancelled() else self.rpc


class _Watched:
    """Wraps grpcio's call: it notes when the caller waits, and gives the status of a cut."""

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
        except grpc.RpcError as error:
            if watch.outcome() is watch.rpc:
                raise
            forget_frames(error)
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
