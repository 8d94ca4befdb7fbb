"""One replica, in a `Host`. Each contender calls a method of its own, and has its own count and workers."""

from __future__ import annotations

import asyncio
import gc
import math
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from interceptors import Bulkhead, ServerGuard, ServerPolicy

from ..clients import address
from ..host import on_loop

SERVICE = "bench.Fleet"
MEDIAN, SIGMA = 0.02, 0.25
WELL, FAILS, KILLED, REFUSES, HANGS = "is well", "fails", "is killed", "refuses", "hangs"
SLOW, FLAKY, TAIL, NARROW = "is 10x slower", "fails 30%", "has a tail", "has one worker"

_HOLD = b"hold"


class _Replica(grpc.GenericRpcHandler):
    def __init__(self, seed: str) -> None:
        self.fault = WELL
        self.arrivals: dict[str, list[float]] = defaultdict(list)
        self._draws: dict[str, random.Random] = defaultdict(lambda: random.Random(seed))  # alike for all
        self._free_at: dict[str, float] = defaultdict(float)
        self._handlers: dict[str, Any] = {}
        self._guard = ServerGuard()
        self._holder: grpc.aio.Channel | None = None

    async def start(self, guarded: bool) -> int:
        self._server = grpc.aio.server(None, [self], [self._guard.aio_interceptor()] if guarded else [])
        self._port = self._server.add_insecure_port(address(0))
        await self._server.start()
        return self._port

    def service(self, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        self.arrivals[method].append(time.monotonic())
        if method not in self._handlers:
            self._handlers[method] = grpc.unary_unary_rpc_method_handler(partial(self._work, method))
        return self._handlers[method]

    async def _work(self, method: str, request: bytes, context: Any) -> bytes:
        fault, draw = self.fault, self._draws[method]
        if fault == FAILS or (fault == FLAKY and draw.random() < 0.3):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "failing")
        if fault == HANGS or request == _HOLD:
            await asyncio.Event().wait()
        took = draw.lognormvariate(math.log(MEDIAN), SIGMA) * (10 if fault == SLOW else 1)
        if fault == TAIL and draw.random() < 0.025:
            took = 0.4
        elif fault == NARROW:  # as with a sync handler, the work is done even if its caller has left
            now = time.monotonic()
            self._free_at[method] = max(now, self._free_at[method]) + took
            took = self._free_at[method] - now
        await asyncio.sleep(took)
        return b""

    async def turn(self, fault: str) -> None:
        self.fault = fault
        if fault == REFUSES:  # a real bulkhead, whose one slot a call holds for good
            self._guard.update({"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=0))})
            self._holder = grpc.aio.insecure_channel(address(self._port))
            self._holding = asyncio.create_task(self._hold(self._holder.unary_unary(f"/{SERVICE}/Hold")))

    async def _hold(self, stub: Any) -> None:
        while await (call := stub(_HOLD)).code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
            call.cancel()

    async def stop(self) -> None:
        if self._holder is not None:
            self._holding.cancel()
            await self._holder.close(None)
        await self._server.stop(0)


_running: list[_Replica] = []
_echoes: list[grpc.Server] = []


def start(seed: str, guarded: bool) -> int:
    gc.collect()
    gc.freeze()  # or a full collection would stall every call for a tenth of a second
    _running.append(_Replica(seed))
    return on_loop(_running[-1].start(guarded))


def turn(fault: str) -> None:
    on_loop(_running[-1].turn(fault))


def arrivals() -> dict[str, list[float]]:
    return dict(_running[-1].arrivals)


def stop() -> None:
    on_loop(_running.pop().stop())


def echo(count: int) -> list[int]:
    """Starts a plain sync server that answers at once, on this many ports."""
    methods: dict[str, Any] = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(SERVICE, methods)])
    ports = [server.add_insecure_port(address(0)) for _ in range(count)]
    server.start()
    _echoes.append(server)
    return ports
