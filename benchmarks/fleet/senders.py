"""The contenders that call workers, each in a `Host`. A channel is new when its first call is made."""

from __future__ import annotations

import asyncio
import gc
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

import grpc

from interceptors import ClientGuard, ClientPolicy

from ..clients import address
from ..host import on_loop
from ..stats import Call
from ..tables import PLAIN
from .callers import AIO, HAPROXY, ROUND_ROBIN, SYNC, run_aio, run_sync
from .replica import SERVICE
from .worker import BURNS, KEY, NOTHING

MANY, RING_HASH = "32 plain channels", "ring hash"
_POLICIES = {
    ROUND_ROBIN: {"round_robin": {}},
    RING_HASH: {"ring_hash_experimental": {"requestHashHeader": KEY}},
}
_PATIENCE = 10.0  # the deadline of calls whose time is not measured


class Sender(NamedTuple):
    """One of SYNC, AIO, PLAIN, MANY, HAPROXY, ROUND_ROBIN and RING_HASH, with its settings."""

    client: str
    connections: int = 1
    affinity: bool = False

    @property
    def name(self) -> str:
        connections = f", `connections={self.connections}`" * (self.connections > 1)
        return self.client + connections + ", `affinity`" * self.affinity

    @property
    def method(self) -> str:
        return f"/{SERVICE}/Do{self.name.encode().hex()}"

    def open(self, ports: Sequence[int], api: Any = grpc.aio) -> list[Any]:
        """`api` is for the contenders that are not ours."""
        addresses = [*map(address, ports)]
        if self.client in (SYNC, AIO):
            guard = ClientGuard({"*": ClientPolicy(affinity=KEY if self.affinity else None)})
            make = guard.channel if self.client == SYNC else guard.aio_channel
            return [make(addresses, connections=self.connections)]
        if self.client in _POLICIES:
            config = json.dumps({"loadBalancingConfig": [_POLICIES[self.client]]})
            return [api.insecure_channel(f"ipv4:{','.join(addresses)}", [("grpc.service_config", config)])]
        assert self.client in (PLAIN, MANY, HAPROXY)
        apart = [("grpc.use_local_subchannel_pool", 1)]
        return [api.insecure_channel(addresses[0], apart) for _ in range(32 if self.client == MANY else 1)]


_Send = Callable[[float], Any]  # takes the timeout


def _sending(sender: Sender, channels: list[Any], request: bytes, keys: Sequence[str]) -> _Send:
    stubs = itertools.cycle([channel.unary_unary(sender.method) for channel in channels])
    metadata = itertools.cycle([((KEY, key),) for key in keys] or [None])
    return lambda timeout: next(stubs)(request, timeout=timeout, metadata=next(metadata))


@contextmanager
def _sync(sender: Sender, ports: Sequence[int], request: bytes, keys: Sequence[str] = ()) -> Iterator[_Send]:
    (channel,) = sender.open(ports)
    with channel:
        yield _sending(sender, [channel], request, keys)


@asynccontextmanager
async def _aio(
    sender: Sender, ports: Sequence[int], request: bytes, keys: Sequence[str] = ()
) -> AsyncIterator[_Send]:
    channels = sender.open(ports)
    try:
        yield _sending(sender, channels, request, keys)
    finally:
        await asyncio.gather(*(channel.close() for channel in channels))


def prepare() -> None:
    """Has the process started, before any clock runs."""
    gc.collect()
    gc.freeze()


def run(
    sender: Sender,
    ports: Sequence[int],
    request: bytes,
    began: float,
    planned: Sequence[float],
    keys: Sequence[str] = (),
) -> list[Call]:
    """Open-loop, with these keys in turn. Nothing is retried that may have run."""

    async def with_aio() -> list[Call]:
        async with _aio(sender, ports, request, keys) as send:
            return await run_aio(send, began, planned)

    if sender.client != SYNC:
        return on_loop(with_aio())
    with _sync(sender, ports, request, keys) as send:
        return run_sync(send, began, planned)


def throughput(sender: Sender, ports: Sequence[int], callers: int, warm_up: float, seconds: float) -> float:
    """Answers a second after the warm-up, to callers that each send one call after another."""
    start = time.monotonic() + warm_up
    end = start + seconds

    def sync_caller(send: _Send) -> int:
        count = 0
        while time.monotonic() < end:
            send(_PATIENCE)
            count += start <= time.monotonic() < end
        return count

    async def aio_caller(send: _Send) -> int:
        count = 0
        while time.monotonic() < end:
            await send(_PATIENCE)
            count += start <= time.monotonic() < end
        return count

    async def with_aio() -> list[int]:
        async with _aio(sender, ports, BURNS) as send:
            return await asyncio.gather(*(aio_caller(send) for _ in range(callers)))

    if sender.client != SYNC:
        return sum(on_loop(with_aio())) / seconds
    with _sync(sender, ports, BURNS) as send, ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(sync_caller, [send] * callers)) / seconds


def homes(sender: Sender, ports: Sequence[int], keys: Sequence[str], settle: float = 0) -> list[int]:
    """The process that answers each key, from `settle` seconds after a first call."""

    async def with_aio() -> list[bytes]:
        async with _aio(sender, ports, NOTHING, [keys[0], *keys]) as send:
            await send(_PATIENCE)
            await asyncio.sleep(settle)
            return [await send(_PATIENCE) for _ in keys]

    if sender.client != SYNC:
        return [*map(int, on_loop(with_aio()))]
    with _sync(sender, ports, NOTHING, [keys[0], *keys]) as send:
        send(_PATIENCE)
        time.sleep(settle)
        return [int(send(_PATIENCE)) for _ in keys]


_KEYS = itertools.cycle([((KEY, f"user-{n}"),) for n in range(1000)])
_echoes: dict[tuple[object, ...], tuple[Any, Any]] = {}


def cpu(kind: str, sender: Sender, ports: tuple[int, ...], keyed: bool, count: int) -> float:
    """This process's CPU seconds for each of `count` empty calls, made one after another."""
    metadata = _KEYS if keyed else itertools.repeat(None)

    def stub() -> Any:
        if (name := (kind, sender, ports)) not in _echoes:
            (channel,) = sender.open(ports, grpc if kind == "sync" else grpc.aio)
            _echoes[name] = channel, channel.unary_unary(f"/{SERVICE}/Echo")
        return _echoes[name][1]

    async def aio_turn() -> None:
        echo = stub()
        for _ in range(count):
            await echo(b"", metadata=next(metadata))

    began = time.process_time()
    if kind == "sync":
        echo = stub()
        for _ in range(count):
            echo(b"", metadata=next(metadata))
    else:
        on_loop(aio_turn())
    return (time.process_time() - began) / count
