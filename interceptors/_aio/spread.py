"""An aio channel that spreads its calls over a target's replicas."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias

import grpc
from grpc import aio

from .. import _threads
from .._client.plan import ClientPlan
from .._client.replicas import hello, service_config, targets
from .._client.replicas.pool import Pool
from .._client.replicas.pools import Pools
from .._plans.plans import Plans
from .._private import grpcio
from .channel import Channel

_State: TypeAlias = grpc.ChannelConnectivity

_POLL_CONNECTING, _POLL = 0.005, 0.05
_GREETING = "guard-hello"


def open_channel(
    plans: Plans[ClientPlan],
    pools: Pools,
    given: targets.Given,
    credentials: grpc.ChannelCredentials | None,
    options: targets.Options | None,
    compression: grpc.Compression | None,
    interceptors: Sequence[aio.ClientInterceptor] | None,
    connections: int = 1,
    makers: Any = aio,  # the launcher has the functions from before other tools wrapped them
) -> aio.Channel:
    given_now = None if interceptors is None else tuple(interceptors)  # replicas are dialled much later

    def dial(address: str, options: targets.Options) -> Any:
        beneath = None if given_now is None else list(given_now)  # instrumentation adds to the list
        if credentials is None:
            return makers.insecure_channel(address, options, compression, interceptors=beneath)
        return makers.secure_channel(address, credentials, options, compression, interceptors=beneath)

    targets.check_credentials(credentials)
    targets.check_connections(connections)
    options = targets.checked_options(options)
    if (target := targets.parse(given, connections)) is None:
        return Channel(plans, dial(str(given), options))
    defaults, options = service_config.read(options), target.options(options)
    unconnected = dial(targets.NOWHERE, options)
    transport = _Transport(dial, options, grpcio.loop_of(unconnected))
    channel = SpreadChannel(plans, unconnected, Pool(target, transport, pools, connections))
    channel._guard_transport, channel._guard_defaults = transport, defaults
    return channel


class _Transport:
    def __init__(
        self,
        dial: Callable[[str, targets.Options], aio.Channel],
        options: targets.Options,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._dial = dial
        self._options = options
        self._loop = loop
        self.tasks: set[asyncio.Task[None]] = set()

    def open(self, target: str, more: targets.Options) -> tuple[aio.Channel, Callable[[], _State]]:
        channel = self._dial(target, [*more, *self._options])
        return channel, partial(channel.get_state, True)

    def greet(self, channel: aio.Channel, replies: hello.Replies, then: _threads.Job) -> None:
        async def greet() -> None:
            while replies.wanted:
                await _ask(channel, replies)
            then()

        self._spawn(greet(), _GREETING)

    def close(self, channel: aio.Channel) -> None:
        self._spawn(channel.close(None), "guard-closing")

    def _spawn(self, job: Coroutine[Any, Any, None], name: str) -> None:
        task = self._loop.create_task(job, name=name, context=contextvars.Context())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def soon(self, job: _threads.Job) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and the channel is of no more use
            self._loop.call_soon_threadsafe(job, context=contextvars.Context())


async def _ask(channel: aio.Channel, replies: hello.Replies) -> None:
    method, request, pairs = replies.question
    try:
        send = grpcio.without_interceptors(channel.unary_unary(method))
        call = send(request, timeout=hello.PATIENCE, metadata=aio.Metadata(*pairs), wait_for_ready=False)
    except Exception:  # the channel has closed
        replies.add("CANCELLED", None)
    else:
        replies.add((await call.code()).name, await call.trailing_metadata())


class SpreadChannel(service_config.Configured, Channel):
    """The channel that it wraps never connects. It checks the settings, and answers calls after `close`."""

    _guard_pool: Pool
    _guard_transport: _Transport

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._guard_pool.state(connect=try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        wait = _POLL_CONNECTING if last_observed_state is grpc.ChannelConnectivity.CONNECTING else _POLL
        while self.get_state() is last_observed_state:
            self._check_open()
            await asyncio.sleep(wait)

    async def channel_ready(self) -> None:
        while (state := self.get_state(try_to_connect=True)) is not grpc.ChannelConnectivity.READY:
            await self.wait_for_state_change(state)

    def _check_open(self) -> None:
        if self._guard_pool.closed:
            raise aio.UsageError("Channel is closed.")

    async def _close_beneath(self, grace: float | None) -> None:
        await self._guarded.close(grace)
        channels, tasks = self._guard_pool.close(), self._guard_transport.tasks
        for task in tasks:
            if task.get_name() == _GREETING:
                task.cancel()
        if tasks:
            await asyncio.wait(tasks)
        await asyncio.gather(*(channel.close(grace) for channel in channels))
