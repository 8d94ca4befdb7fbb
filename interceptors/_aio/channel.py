"""A guarded aio channel. Unlike an interceptor, it costs no task and leaves grpcio's calls as they are."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from operator import methodcaller
from typing import Any, ClassVar, Self

import grpc
from grpc import aio
from opentelemetry import context as otel

from .._client.attempt import REQUEST_STREAM, RESPONSE_STREAM, UNARY
from .._client.call import ClientCall
from .._client.outgoing import Method
from .._client.plan import ClientPlan
from .._client.replicas.pool import Pool
from .._client.replicas.stage import ReplicaStage
from .._plans.plans import Plans
from .._private import grpcio
from .._telemetry import official
from . import handle, resuming
from .driver import Calls, Driver
from .outcomes import refusing


class _MultiCallable:
    _shape: ClassVar[int]
    _handle: ClassVar[Any]

    def __init__(self, channel: Channel, path: str, make: Callable[[aio.Channel], Any]) -> None:
        self._plans = channel._guard_plans
        self._calls = channel._guard_calls
        self._loop = grpcio.loop_of(channel)
        self._inner = make(channel._guarded)
        self._path = path
        spans_below = any(map(official.wraps, grpcio.interceptors_of(channel)))
        route = None if channel._guard_pool is None else ReplicaStage(channel._guard_pool, make)
        target = grpcio.target_of(channel._guarded) if route is None else route.target
        self._method = Method(
            path, self._shape, refusing, spans_below, route, self._calls.skew, target, channel._guard_pool
        )

    def __call__(
        self,
        request: Any,
        *,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: Any = None,
        wait_for_ready: bool | None = None,
        compression: Any = None,
    ) -> Any:
        if self._calls.closed:
            raise aio.UsageError("Channel is closed.")
        if self._calls.cancelled:
            self._calls.finish_cancelled()
        call = ClientCall(self._plans[self._path], self._method, request, timeout, metadata, wait_for_ready)
        driver = Driver(call, self._inner, request, metadata, self._loop, self._calls)
        if credentials is not None or wait_for_ready is not None or compression is not None:
            driver.options = {
                "credentials": credentials,
                "wait_for_ready": wait_for_ready,
                "compression": compression,
            }
        kind = self._handle
        if call.plan.resume is not None and kind in (handle.UnaryStreamCall, handle.StreamStreamCall):
            kind = resuming.prepare(driver, request, self._loop)
        if (attempt := driver.start()) is not None:
            token = None if call.attempt_context is None else otel.attach(call.attempt_context)
            try:
                rpc = driver.send(attempt)
            except BaseException as fault:
                call.abort(attempt, fault)
                raise
            finally:
                if token is not None:
                    otel.detach(token)
            driver.follow(attempt, rpc)
        return kind(driver)


class _StreamRequest(_MultiCallable):
    _shape = REQUEST_STREAM

    def __call__(
        self,
        request_iterator: Any = None,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: Any = None,
        wait_for_ready: bool | None = None,
        compression: Any = None,
    ) -> Any:
        return super().__call__(
            request_iterator,
            timeout=timeout,
            metadata=metadata,
            credentials=credentials,
            wait_for_ready=wait_for_ready,
            compression=compression,
        )


class _UnaryUnary(_MultiCallable, aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    _shape, _handle = UNARY, handle.UnaryUnaryCall


class _UnaryStream(_MultiCallable, aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    _shape, _handle = RESPONSE_STREAM, handle.UnaryStreamCall


class _StreamUnary(_StreamRequest, aio.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    _handle = handle.StreamUnaryCall


class _StreamStream(_StreamRequest, aio.StreamStreamMultiCallable):  # type: ignore[type-arg]
    _handle = handle.StreamStreamCall


class Channel(aio.Channel):
    def __init__(self, plans: Plans[ClientPlan], channel: aio.Channel, pool: Pool | None = None) -> None:
        self._guard_plans = plans
        self._guard_pool = pool
        self._guard_calls = Calls()
        self._guarded = channel

    def __getattr__(self, name: str) -> Any:
        """Google's generated clients add their interceptors to a private list of the channel."""
        return getattr(object.__getattribute__(self, "_guarded"), name)

    def unary_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _UnaryUnary(self, method, methodcaller("unary_unary", method, *arguments, **named))

    def unary_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _UnaryStream(self, method, methodcaller("unary_stream", method, *arguments, **named))

    def stream_unary(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _StreamUnary(self, method, methodcaller("stream_unary", method, *arguments, **named))

    def stream_stream(self, method: str, *arguments: Any, **named: Any) -> Any:
        return _StreamStream(self, method, methodcaller("stream_stream", method, *arguments, **named))

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._guarded.get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._guarded.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._guarded.channel_ready()

    async def close(self, grace: float | None = None) -> None:
        """Calls that are queued or between attempts get the same grace as those in flight."""
        calls = self._guard_calls
        if grace is None or grace >= 0:  # grpcio refuses any other, and stays open
            calls.closed = True
            if grace and calls.waiting:
                loop = asyncio.get_running_loop()
                until = loop.time() + grace
                await asyncio.wait([loop.create_task(each.final()) for each in calls.waiting], timeout=grace)
                grace = max(0.0, until - loop.time())
            for driver in list(calls.waiting):
                driver.cancel()
        await self._close_beneath(grace)

    async def _close_beneath(self, grace: float | None) -> None:
        await self._guarded.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
