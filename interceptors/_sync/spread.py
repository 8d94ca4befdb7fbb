"""A sync channel that spreads its calls over a target's replicas."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import grpc

from .. import _threads
from .._client.plan import ClientPlan
from .._client.replicas import hello, service_config, targets
from .._client.replicas.pool import Pool
from .._client.replicas.pools import Pools
from .._log import LOGGER
from .._plans.plans import Plans
from .._private import grpcio
from .client import Channel

_State: TypeAlias = grpc.ChannelConnectivity
_Subscriber: TypeAlias = Callable[[_State], object]

_POLL_CONNECTING, _POLL = 0.005, 0.05
_WATCH = 0.01  # seconds for which a thread waits in gRPC at a time, and so may hold up a fork
_CANCELLING = 0.1  # seconds in which gRPC finishes with a call that was cancelled
_GREETERS = _threads.Workers("guard-dial", most=16, if_stuck=256, daemon=True)
_ALL_SUBSCRIBERS: weakref.WeakSet[_Subscribers] = weakref.WeakSet()


def open_channel(
    plans: Plans[ClientPlan],
    pools: Pools,
    given: targets.Given,
    credentials: grpc.ChannelCredentials | None,
    options: targets.Options | None,
    compression: grpc.Compression | None,
    connections: int = 1,
    makers: Any = grpc,  # the launcher has the functions from before other tools wrapped them
) -> grpc.Channel:
    def dial(address: str, options: targets.Options) -> Any:
        if credentials is None:
            return makers.insecure_channel(address, options, compression)
        return makers.secure_channel(address, credentials, options, compression)

    targets.check_credentials(credentials)
    targets.check_connections(connections)
    options = targets.checked_options(options)
    if (target := targets.parse(given, connections)) is None:
        return Channel(plans, dial(str(given), options))
    defaults = service_config.read(options)
    transport = _Transport(dial, target.options(options))
    unconnected, _ = transport.open(targets.NOWHERE, ())
    channel = SpreadChannel(plans, unconnected, Pool(target, transport, pools, connections))
    channel._guard_defaults = defaults
    return channel


class _Transport:
    def __init__(
        self, dial: Callable[[str, targets.Options], grpc.Channel], options: targets.Options
    ) -> None:
        self._dial = dial
        self._options = options
        self._watched_until = 0.0

    def open(self, target: str, more: targets.Options) -> tuple[grpc.Channel, Callable[[], _State]]:
        channel = self._dial(target, [*more, *self._options])
        return channel, partial(self._state, channel, grpcio.connectivity_of(channel))

    def _state(self, channel: grpc.Channel, ask: Callable[[], _State]) -> _State:
        """Keeps one thread waiting in grpcio meanwhile, or an older grpcio takes seconds to connect."""
        state = ask()
        if state is not _State.READY and monotonic() >= self._watched_until:
            self._watched_until = monotonic() + _POLL
            _threads.BACKGROUND.run(partial(self._watch, channel, state, self._watched_until))
        return state

    def _watch(self, channel: grpc.Channel, state: _State, until: float) -> None:
        wait = partial(grpcio.await_change, channel, state, _WATCH)
        while not _threads.between_forks(wait) and monotonic() < until:
            pass
        self._watched_until = 0.0

    def greet(self, channel: grpc.Channel, replies: hello.Replies, then: _threads.Job) -> None:
        def greet() -> None:
            while replies.wanted:
                ask = partial(
                    _ask, grpcio.beneath_interceptors(channel), replies, monotonic() + hello.PATIENCE
                )
                while not _threads.between_forks(ask):
                    pass
            _threads.between_forks(then)

        _GREETERS.run(greet)

    def close(self, channel: grpc.Channel) -> None:
        channel.close()

    def soon(self, job: _threads.Job) -> None:
        _threads.BACKGROUND.run(partial(_threads.between_forks, job))


def _ask(channel: grpc.Channel, replies: hello.Replies, until: float) -> bool:
    """False if it made way for a fork, and must be run again."""
    (method, request, metadata), ended = replies.question, threading.Event()
    try:
        send: Any = channel.unary_unary(method)
        call = send.future(request, until - monotonic(), metadata, wait_for_ready=False)
    except Exception:  # the channel has closed
        replies.add("CANCELLED", None)
        return True
    if call.add_callback(ended.set):
        while not ended.wait(_WATCH) and not call.done():
            if _threads.is_forking() and call.cancel():
                ended.wait(_CANCELLING)
                return False
    replies.add(call.code().name, call.trailing_metadata())
    return True


class SpreadChannel(service_config.Configured, Channel):
    """The channel that it wraps never connects. It checks the settings, and answers calls after `close`."""

    def __init__(self, plans: Plans[ClientPlan], unconnected: grpc.Channel, pool: Pool) -> None:
        super().__init__(plans, unconnected, pool)
        self._subscribers = _Subscribers(pool)

    def subscribe(self, callback: Any, try_to_connect: bool = False) -> None:
        self._subscribers.add(callback, bool(try_to_connect))

    def unsubscribe(self, callback: Any) -> None:
        self._subscribers.remove(callback)

    def _close(self) -> None:
        """It waits for no lock of the pool's, one of which a signal may have interrupted a call under."""
        assert self._pool is not None
        self._pool.closed = True
        super()._close()
        for channel in self._pool.channels():
            channel.close()
        _threads.BACKGROUND.run(partial(_threads.between_forks, self._close_the_rest))

    def _close_the_rest(self) -> None:
        assert self._pool is not None
        for channel in self._pool.close():
            channel.close()


class _Subscribers:
    """Polls the pool's state while anyone listens, and tells each of every change, one at a time."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._told: list[list[Any]] = []  # each subscriber, with the state that it last heard
        self.reset()
        _ALL_SUBSCRIBERS.add(self)

    def reset(self) -> None:
        """A forked child has no poll running, so its first subscriber must start one."""
        self._lock = threading.Lock()
        self._polling = False

    def add(self, callback: _Subscriber, connect: bool) -> None:
        if connect:
            self._pool.start()
        with self._lock:
            self._told.append([callback, None])
            idle, self._polling = not self._polling, True
        if idle:
            _threads.BACKGROUND.run(self._poll)

    def remove(self, callback: _Subscriber) -> None:
        with self._lock:
            if found := [index for index, entry in enumerate(self._told) if entry[0] == callback]:
                del self._told[found[0]]

    def _poll(self) -> None:
        state = _threads.between_forks(partial(self._pool.state, connect=False))
        with self._lock:
            self._polling = bool(self._told) and not self._pool.closed
            if not self._polling:
                return
            entries = [entry for entry in self._told if entry[1] is not state]
        for entry in entries:
            entry[1] = state
            try:
                entry[0](state)
            except Exception:
                LOGGER.exception("A channel's subscriber failed")
        wait = _POLL_CONNECTING if state is _State.CONNECTING else _POLL
        _threads.later(wait, partial(_poll_again, weakref.ref(self)))


def _poll_again(ref: weakref.ref[_Subscribers]) -> None:
    if (subscribers := ref()) is not None:
        _threads.BACKGROUND.run(subscribers._poll)


def _after_fork() -> None:
    for subscribers in _ALL_SUBSCRIBERS:
        subscribers.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
