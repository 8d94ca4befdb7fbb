"""The sync client: a channel wrapper, and an interceptor with the same policies.

The wrapper is the cheaper of the two, and can tell a blocking call from `future()`. An interceptor cannot,
so there every wait and every retry goes through a driver and its threads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from operator import methodcaller
from time import monotonic
from typing import Any, NamedTuple, Self

import grpc
from opentelemetry import context as otel

from .. import _threads
from .._client.attempt import REQUEST_STREAM, RESPONSE_STREAM, UNARY, Attempt
from .._client.call import ClientCall
from .._client.outgoing import Method
from .._client.plan import ClientPlan
from .._client.replicas.pool import Pool
from .._client.replicas.stage import ReplicaStage
from .._client.waiting import Waiting
from .._plans.plans import Plans
from .._policies.skew import Skew
from .._private import grpcio
from .._telemetry import official
from . import resuming
from .driver import Driver, Send, closed_channel, in_callback, report_failure
from .handle import Handle
from .idle import watching
from .outcomes import Ended


def _wait(call: ClientCall) -> Attempt | BaseException:
    """Returns the call's next step that is not a wait."""
    while True:
        woken = threading.Event()
        call.on_wake = woken.set
        if isinstance(step := call.next(), Attempt | BaseException):
            return step
        woken.wait(min(step, threading.TIMEOUT_MAX))


def _await_either(driver: Driver, first: Attempt, request: Any, with_call: bool) -> Any:
    driver.send(first, request, first=True)
    with driver.changed:
        driver.changed.wait_for(lambda: driver.outcome is not None)
    outcome = driver.outcome
    return (outcome.result(), outcome) if with_call else outcome.result()


def _start(call: ClientCall, send: Send, request: Any, *, responds_once: bool) -> Handle:
    if not responds_once and call.plan.resume is not None:
        return resuming.start(call, send, request)
    driver = Driver(call, watching(call, send, responds_once=responds_once), request)
    driver.advance(request, first=True)
    return Handle(driver)


class _Method:
    def __init__(self, channel: Channel, path: str, shape: int, make: Callable[[grpc.Channel], Any]) -> None:
        self._plans = channel._plans
        self._path = path
        self._inner = make(channel._channel)
        route = None if channel._pool is None else ReplicaStage(channel._pool, make)
        target = grpcio.target_of(channel._channel) if route is None else route.target
        self._method = Method(
            path, shape, Ended.refusing, channel._spans_below, route, channel._skew, target, channel._pool
        )
        self._method.waiting = channel._waiting

    def _sender(self, future: bool, options: tuple[Any, ...]) -> Send:
        def send(request: Any, attempt: Attempt) -> Any:
            inner = attempt.via or self._inner
            return (inner.future if future else inner)(request, attempt.timeout, attempt.metadata, *options)

        return send

    def _begin(self, future: bool, request: Any, timeout: float | None, metadata: Any, *options: Any) -> Any:
        call = ClientCall(self._plans[self._path], self._method, request, timeout, metadata, options[1])
        return _start(call, self._sender(future, options), request, responds_once=future)

    def _block(
        self, with_call: bool, request: Any, timeout: float | None, metadata: Any, *options: Any
    ) -> Any:
        call = ClientCall(self._plans[self._path], self._method, request, timeout, metadata, options[1])
        token = None if call.attempt_context is None else otel.attach(call.attempt_context)
        driver = None
        try:
            while True:
                step = call.next()
                if not isinstance(step, Attempt):
                    step = step if isinstance(step, BaseException) else _wait(call)
                    if isinstance(step, BaseException):
                        break
                if call.wants_more and not in_callback():  # a hedge may follow, so the attempt is a future
                    driver = Driver(call, self._sender(True, options), request)
                    return _await_either(driver, step, request, with_call)
                inner = step.via or self._inner
                try:
                    if with_call or step.wants_trailers:
                        response, ended = inner.with_call(request, step.timeout, step.metadata, *options)
                    else:
                        response = inner(request, step.timeout, step.metadata, *options)
                except Exception as error:
                    report_failure(call, step, error)
                else:
                    call.succeeded(step, response, ended.trailing_metadata() if step.wants_trailers else None)
                    return (response, ended) if with_call else response
            if call.degrader is not None:
                trailers = call.degraded(response := call.degrader.answer(step))
                if response is not None:
                    ended = Ended(grpc.StatusCode.OK, "", trailers, response)
                    return (response, ended) if with_call else response
            raise step
        finally:
            step = 0.0  # an error's traceback leads back to this frame
            if not call.finished:
                (driver or call).cancel()
            if token is not None:
                otel.detach(token)


class _UnaryUnary(_Method, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(
        self,
        request: Any,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: Any = None,
        wait_for_ready: bool | None = None,
        compression: Any = None,
    ) -> Any:
        return self._block(False, request, timeout, metadata, credentials, wait_for_ready, compression)

    def with_call(self, request: Any, *arguments: Any, **named: Any) -> Any:
        return self._block(True, request, *_options(*arguments, **named))

    def future(self, request: Any, *arguments: Any, **named: Any) -> Any:
        return self._begin(True, request, *_options(*arguments, **named))


class _UnaryStream(_Method, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *arguments: Any, **named: Any) -> Any:
        return self._begin(False, request, *_options(*arguments, **named))


class _StreamUnary(_Method, grpc.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: Any, *arguments: Any, **named: Any) -> Any:
        return self._block(False, request_iterator, *_options(*arguments, **named))

    def with_call(self, request_iterator: Any, *arguments: Any, **named: Any) -> Any:
        return self._block(True, request_iterator, *_options(*arguments, **named))

    def future(self, request_iterator: Any, *arguments: Any, **named: Any) -> Any:
        return self._begin(True, request_iterator, *_options(*arguments, **named))

    def _block(self, with_call: bool, request: Any, *options: Any) -> Any:
        if self._plans[self._path].idle_timeout is None or in_callback():
            return super()._block(with_call, request, *options)
        handle = self._begin(True, request, *options)  # only a future can be cancelled
        try:
            return (handle.result(), handle) if with_call else handle.result()
        finally:
            handle.cancel()


class _StreamStream(_Method, grpc.StreamStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: Any, *arguments: Any, **named: Any) -> Any:
        return self._begin(False, request_iterator, *_options(*arguments, **named))


def _options(
    timeout: float | None = None,
    metadata: Any = None,
    credentials: Any = None,
    wait_for_ready: bool | None = None,
    compression: Any = None,
) -> tuple[Any, ...]:
    return timeout, metadata, credentials, wait_for_ready, compression


class Channel(grpc.Channel):
    def __init__(self, plans: Plans[ClientPlan], channel: grpc.Channel, pool: Pool | None = None) -> None:
        self._plans = plans
        self._pool = pool
        self._channel = channel
        self._skew = Skew(monotonic)
        self._waiting = Waiting(closed_channel, sends_at_once=grpcio.is_plain_channel(channel))
        self._spans_below = official.wraps(channel) or official.wraps_sync_channels()

    def unary_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _UnaryUnary(self, method, UNARY, methodcaller("unary_unary", method, *arguments, **named))

    def unary_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _UnaryStream(
            self, method, RESPONSE_STREAM, methodcaller("unary_stream", method, *arguments, **named)
        )

    def stream_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _StreamUnary(
            self, method, REQUEST_STREAM, methodcaller("stream_unary", method, *arguments, **named)
        )

    def stream_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _StreamStream(
            self, method, REQUEST_STREAM, methodcaller("stream_stream", method, *arguments, **named)
        )

    def subscribe(self, callback: Any, try_to_connect: bool = False) -> None:
        self._channel.subscribe(callback, try_to_connect=try_to_connect)

    def unsubscribe(self, callback: Any) -> None:
        self._channel.unsubscribe(callback)

    def close(self) -> None:
        self._waiting.closed = True
        _threads.safe_in_a_signal_handler(self._close)

    def _close(self) -> None:
        self._waiting.close()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Fields(NamedTuple):
    method: str
    timeout: float | None
    metadata: Any
    credentials: Any
    wait_for_ready: bool | None
    compression: Any


class _Details(_Fields, grpc.ClientCallDetails):
    __slots__ = ()


class ClientInterceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def __init__(self, plans: Plans[ClientPlan]) -> None:
        self._plans = plans
        self._skew = Skew(monotonic)

    def _drive(
        self, shape: int, continuation: Callable[..., Any], details: Any, request: Any, once: bool = False
    ) -> Any:
        method = details.method
        timeout, metadata, *options = [getattr(details, name, None) for name in _Fields._fields[1:]]
        described = Method(method, shape, Ended.refusing, official.wraps_sync_channels(), None, self._skew)
        call = ClientCall(self._plans[method], described, request, timeout, metadata, options[1])

        def send(sent: Any, attempt: Attempt) -> Any:
            return continuation(_Details(method, attempt.timeout, attempt.metadata, *options), sent)

        handle = _start(call, send, request, responds_once=once)
        return (once and handle._driver.outcome) or handle

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return self._drive(UNARY, continuation, client_call_details, request, once=True)

    def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return self._drive(RESPONSE_STREAM, continuation, client_call_details, request)

    def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        return self._drive(REQUEST_STREAM, continuation, client_call_details, request_iterator, once=True)

    def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        return self._drive(REQUEST_STREAM, continuation, client_call_details, request_iterator)
