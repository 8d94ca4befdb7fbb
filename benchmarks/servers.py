"""The servers that load is sent to. Everything but `Server` runs in a `Host`, one server at a time."""

from __future__ import annotations

import asyncio
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc

from interceptors import Bulkhead, RateLimit, ServerGuard, ServerPolicy, Shed

from . import clients, stats
from .host import on_loop
from .tables import HAND, LIMIT, PLAIN

BARE, BULKHEAD, SHED = "`ServerGuard()`", "`Bulkhead(4)`", "`Shed()`"
CAPPED_SHED, RATE_LIMIT = "`Shed(max_limit=4)`", "`RateLimit(1)`"
HUNG = "hung"
CONSTANT, LOG_NORMAL, CPU, INSTANT = "constant", "log-normal", "CPU-bound", "instant"
WORK, OTHER, HEALTH = "/bench.Work/Do", "/bench.Other/Do", "/grpc.health.v1.Health/Check"
KINDS = ("sync", "aio")
WORKERS, WAIT, BURN = 4, 0.04, 0.02

_POLICIES = {
    BARE: {},
    BULKHEAD: {"bench.Work": ServerPolicy(bulkhead=Bulkhead(WORKERS), trust_priority=True)},
    SHED: {"*": ServerPolicy(shed=Shed(), trust_priority=True)},
    CAPPED_SHED: {"*": ServerPolicy(shed=Shed(max_limit=WORKERS))},
    RATE_LIMIT: {"*": ServerPolicy(rate_limit=RateLimit(1))},
}
_RELAY_THREADS, _SPARE_THREADS = 64, 8


@dataclass(frozen=True)
class Server:
    kind: str
    handler: str
    guard: str = PLAIN
    limit: int | None = None  # of LIMIT and HAND
    failing: float = 0.0  # the share of calls answered with UNAVAILABLE
    relay: tuple[str, int] | None = None  # passes each call on, with this client and to this port
    breakers: bool = True  # of that client

    @property
    def setup(self) -> str:
        return f"{self.kind}, {self.handler}"


class _Service(grpc.GenericRpcHandler):
    """WORK waits on a pool of four or burns CPU. OTHER and HEALTH answer at once."""

    def __init__(self, spec: Server, seed: int) -> None:
        self.spec = spec
        self.arrivals: list[float] = []
        self.burn = BURN
        self.stopping = threading.Event()
        self.random = random.Random(seed)
        waits = stats.log_normal(WAIT, seed) if spec.handler == LOG_NORMAL else itertools.repeat(WAIT)
        self.waits = itertools.cycle([*itertools.islice(waits, 2000)])  # unlike a generator, thread-safe
        self.work: Any = None
        self.other: Any = None

    def service(self, handler_call_details: Any) -> Any:
        if handler_call_details.method != WORK:
            return self.other
        self.arrivals.append(time.monotonic())
        return self.work

    def interceptors(self) -> list[Any]:
        spec, sync = self.spec, self.spec.kind == "sync"
        if spec.guard in _POLICIES:
            guard = ServerGuard(_POLICIES[spec.guard])
            return [guard.interceptor() if sync else guard.aio_interceptor()]
        if spec.guard == HAND and spec.limit:
            from . import hand

            return [hand.SyncServer(spec.limit) if sync else hand.AioServer(spec.limit)]
        return []

    def compute(self) -> None:
        end = time.thread_time() + self.burn
        while time.thread_time() < end and not self.stopping.is_set():
            for number in range(2000):
                number *= number

    def timeout(self, context: Any) -> float | None:
        """Guards pass the deadline on by themselves; the alternatives get it by hand."""
        return None if self.spec.guard in _POLICIES else context.time_remaining()


class _Sync(_Service):
    def start(self) -> int:
        spec, threads = self.spec, WORKERS
        self.pool = threading.Semaphore(WORKERS)
        self.work = grpc.unary_unary_rpc_method_handler(self._pass_on if spec.relay else self._work)
        self.other = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
        if spec.relay:
            threads = _RELAY_THREADS
            self.channel = clients.sync_channel(*spec.relay, breakers=spec.breakers)
            self.next: Any = self.channel.unary_unary(WORK)
        elif spec.guard == HAND and spec.limit:
            threads = spec.limit + _SPARE_THREADS
        self.threads = ThreadPoolExecutor(threads)
        limit = spec.limit if spec.guard == LIMIT else None
        self.server = grpc.server(self.threads, [self], self.interceptors(), maximum_concurrent_rpcs=limit)
        port = self.server.add_insecure_port(clients.address(0))
        self.server.start()
        return port

    def _work(self, request: bytes, context: Any) -> bytes:
        if self.random.random() < self.spec.failing:
            context.abort(grpc.StatusCode.UNAVAILABLE, "failing")
        if self.spec.handler == CPU:
            self.compute()
        elif self.spec.handler == HUNG:
            self.stopping.wait()
        elif self.spec.handler != INSTANT:
            with self.pool:
                time.sleep(0 if self.stopping.is_set() else next(self.waits))
        return b""

    def _pass_on(self, request: bytes, context: Any) -> Any:
        try:
            return self.next(request, timeout=self.timeout(context))
        except grpc.RpcError as error:
            context.abort(error.code(), "the next hop failed")

    def shrink_pool(self) -> None:
        for _ in range(WORKERS // 2):
            self.pool.acquire()

    def stop(self) -> None:
        self.server.stop(0).wait()
        self.threads.shutdown()
        if self.spec.relay:
            self.channel.close()


class _Aio(_Service):
    def start(self) -> int:
        return on_loop(self._start())

    async def _start(self) -> int:
        spec = self.spec
        self.pool = asyncio.Semaphore(WORKERS)
        self.work = grpc.unary_unary_rpc_method_handler(self._pass_on if spec.relay else self._work)
        self.other = grpc.unary_unary_rpc_method_handler(self._other)
        if spec.relay:
            self.channel = clients.aio_channel(*spec.relay, breakers=spec.breakers)
            self.next: Any = self.channel.unary_unary(WORK)
        limit = spec.limit if spec.guard == LIMIT else None
        self.server = grpc.aio.server(None, [self], self.interceptors(), maximum_concurrent_rpcs=limit)
        port = self.server.add_insecure_port(clients.address(0))
        await self.server.start()
        return port

    async def _work(self, request: bytes, context: Any) -> bytes:
        if self.random.random() < self.spec.failing:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "failing")
        if self.spec.handler == CPU:
            self.compute()
        elif self.spec.handler == HUNG:
            await asyncio.Event().wait()
        elif self.spec.handler != INSTANT:
            async with self.pool:
                await asyncio.sleep(next(self.waits))
        return b""

    async def _other(self, request: bytes, context: Any) -> bytes:
        return b""

    async def _pass_on(self, request: bytes, context: Any) -> Any:
        try:
            return await self.next(request, timeout=self.timeout(context))
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), "the next hop failed")

    def shrink_pool(self) -> None:
        async def shrink() -> None:
            await asyncio.gather(*(self.pool.acquire() for _ in range(WORKERS // 2)))

        on_loop(shrink())

    def stop(self) -> None:
        on_loop(self.server.stop(0))
        if self.spec.relay:
            on_loop(self.channel.close(None))


_running: list[_Sync | _Aio] = []


def start(spec: Server, seed: int) -> int:
    _running.append(_Sync(spec, seed) if spec.kind == "sync" else _Aio(spec, seed))
    return _running[-1].start()


def halve() -> None:
    """Takes half of the pool for good, or doubles the CPU time of a call."""
    service = _running[-1]
    if service.spec.handler == CPU:
        service.burn *= 2
    else:
        service.shrink_pool()


def arrivals() -> list[float]:
    """When each call to WORK reached the server, before any guard saw it."""
    return _running[-1].arrivals


def effort() -> tuple[float, int]:
    """The process's CPU time so far, and how many calls have come."""
    return time.process_time(), len(arrivals())


def stop() -> None:
    service = _running.pop()
    service.stopping.set()
    service.stop()
