"""One worker process of a guarded service, in a `Host`, on a port of its own and on one that it shares.

Each contender calls a method of its own, and has its own queue, cache and arrivals. A request names its work.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import random
import time
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Any, NamedTuple

import grpc

from interceptors import ServerGuard

from ..clients import address
from ..host import on_loop

KEY = "x-user"
QUEUES, CACHES, BURNS, NOTHING = b"queues", b"caches", b"burns", b""
CAPACITY = 25  # calls a second that it serves when it `QUEUES` them
CACHED_KEYS = 50
_HIT, _MISS, _BURN = 0.01, 0.05, 0.01  # seconds


class Arrival(NamedTuple):
    at: float
    key: str
    hit: bool


class _Worker(grpc.GenericRpcHandler):
    def __init__(self) -> None:
        self.arrivals: dict[str, list[Arrival]] = defaultdict(list)
        self.guard = ServerGuard()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._caches: dict[str, OrderedDict[str, bool]] = defaultdict(OrderedDict)
        self._handlers: dict[str, Any] = {}

    async def start(self, shared: int) -> int:
        self.server = grpc.aio.server(None, [self], [self.guard.aio_interceptor()])
        self.server.add_insecure_port(address(shared))
        port = self.server.add_insecure_port(address(0))
        await self.server.start()
        return port

    def service(self, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if method not in self._handlers:
            self._handlers[method] = grpc.unary_unary_rpc_method_handler(partial(self._work, method))
        return self._handlers[method]

    async def _work(self, method: str, request: bytes, context: Any) -> bytes:
        key, cache = dict(context.invocation_metadata()).get(KEY, ""), self._caches[method]
        hit, cache[key] = cache.pop(key, False), True
        if len(cache) > CACHED_KEYS:
            cache.popitem(last=False)
        self.arrivals[method].append(Arrival(time.monotonic(), key, hit))
        if request == QUEUES:
            await (turn := self._turns[method]).acquire()
            took = random.uniform(0.5, 1.5) / CAPACITY
            asyncio.get_running_loop().call_later(took, turn.release)  # even if its caller leaves meanwhile
            await asyncio.sleep(took)
        elif request == CACHES:
            await asyncio.sleep(_HIT if hit else _MISS)
        elif request == BURNS:
            until = time.thread_time() + _BURN
            while time.thread_time() < until:
                sum(range(1000))
        return b"%d" % os.getpid()


_running: list[_Worker] = []
_accepted: dict[int, list[float]] = {}
_relays: list[asyncio.Server] = []


def start(shared: int) -> int:
    """Returns its own port."""
    gc.collect()
    gc.freeze()
    _running.append(_Worker())
    return on_loop(_running[-1].start(shared))


def stop(notice: float = 0) -> dict[str, list[Arrival]]:
    """With a `notice`, it drains."""
    worker = _running.pop()
    on_loop(worker.guard.aio_drain(worker.server, notice) if notice else worker.server.stop(0))
    return dict(worker.arrivals)


def relay(to: int) -> int:
    """Starts a TCP relay to a port, which notes when each connection is `accepted`. Returns its own port."""
    times: list[float] = []

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        times.append(time.monotonic())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", to)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    _relays.append(on_loop(asyncio.start_server(join, "127.0.0.1", 0)))
    port: int = _relays[-1].sockets[0].getsockname()[1]
    _accepted[port] = times
    return port


def accepted(port: int) -> list[float]:
    return _accepted[port]
