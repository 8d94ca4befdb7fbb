"""Whether a call costs more CPU time with a hundred times as many methods, or as many calls waiting.

grpcio's own cost may grow too, so it is measured alongside, and the guards are judged by what they add.
"""

from __future__ import annotations

import asyncio
import itertools
import operator
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

import grpc

from interceptors import Bulkhead, ServerGuard, ServerPolicy

from .. import clients, stats
from ..echo import DEFAULTS, UNARY
from ..host import Host, on_loop
from ..lab import Cell, Key, Lab, Record, Rounds
from ..servers import KINDS, WORK
from ..tables import PLAIN, Column, Table, percent
from . import cost

METHODS, WAITING = "10 to 1,000 methods", "100 to 10,000 waiting calls"
_SIZES = {METHODS: (10, 1000), WAITING: (100, 10_000)}
_CASES = [*((side, METHODS) for side in cost.SIDES), *((f"{kind} server", WAITING) for kind in KINDS)]
_NO_GROWTH = 1.1  # leaves room for noise and for the processor's caches
_GUARDS = "guards"
_BATCH = 250  # gRPC drops calls if thousands arrive before the server takes them

FEW, MANY = (Column(f"CPU for a call, {size}", "{:.0f} µs", scale=1e6) for size in ("few", "many"))
GROWTH, NET = Column("growth", "{:.2f}x"), Column("growth over plain grpcio's", "{:.2f}x")
NOISE = percent("standard error", 0)


async def measure(lab: Lab) -> list[Record]:
    records = []
    for side, change in filter(lab.wants, _CASES):
        async with AsyncExitStack() as stack:
            cells: dict[Key, Cell] = {}
            for host, (name, size) in enumerate(itertools.product((PLAIN, DEFAULTS), _SIZES[change])):
                cells[f"{side}, {change}", name, str(size)] = await (
                    cost.contender(lab, side, name, UNARY, size)
                    if change == METHODS
                    else _queue(stack, lab.hosts[host], side.split()[0], name, size)
                )
            records += await lab.interleave(cells, rounds=90, select=False)
            lab.close()
    return records


async def _queue(stack: AsyncExitStack, host: Host, kind: str, name: str, size: int) -> Cell:
    """Fills a server's queue. From then on each new call lets one through, so the queue keeps its length."""
    port = await host(_serve, kind, name, size)
    channel = await stack.enter_async_context(clients.aio_channel(PLAIN, port))
    stub: Any = channel.unary_unary(WORK)
    ended: asyncio.Queue[Any] = asyncio.Queue()
    for sent in range(1, size + 2):
        stub(b"").add_done_callback(ended.put_nowait)
        while (sent % _BATCH == 0 or sent > size) and await host(_arrived) < sent:
            if not ended.empty():
                raise RuntimeError(f"A call that should be waiting has ended: {ended.get_nowait()}")
            await asyncio.sleep(0.01)

    async def cell(seed: int) -> Record:
        began = await host(time.process_time)
        for _ in range(cost.CALLS):
            stub(b"").add_done_callback(ended.put_nowait)
            await (await ended.get())
        return {"cpu": (await host(time.process_time) - began) / cost.CALLS}

    return cell


class _Turnstile(grpc.GenericRpcHandler):
    """A handler that ends only when another call arrives at a queue of `size`. It lives in a `Host`."""

    def __init__(self, kind: str, size: int) -> None:
        self.server: Any = None
        self.arrived = 0
        self._size = size
        self._passes: Any = threading.Semaphore(0) if kind == "sync" else asyncio.Semaphore(0)
        self._handler: Any = grpc.unary_unary_rpc_method_handler(
            self._wait if kind == "sync" else self._await
        )

    def service(self, handler_call_details: Any) -> Any:
        self.arrived += 1
        if self.arrived > self._size + 1:
            self._passes.release()
        return self._handler

    def _wait(self, request: bytes, context: Any) -> bytes:
        self._passes.acquire()
        return b""

    async def _await(self, request: bytes, context: Any) -> bytes:
        await self._passes.acquire()
        return b""


_turnstiles: list[_Turnstile] = []


def _serve(kind: str, name: str, size: int) -> int:
    _turnstiles.append(turnstile := _Turnstile(kind, size))
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=2 * size))})
    interceptor = guard.interceptor() if kind == "sync" else guard.aio_interceptor()
    interceptors: list[Any] = [] if name == PLAIN else [interceptor]

    async def serve_aio() -> int:
        turnstile.server = server = grpc.aio.server(None, [turnstile], interceptors)
        port = server.add_insecure_port(clients.address(0))
        await server.start()
        return port

    if kind == "aio":
        return on_loop(serve_aio())
    turnstile.server = server = grpc.server(ThreadPoolExecutor(1), [turnstile], interceptors)
    port = server.add_insecure_port(clients.address(0))
    server.start()
    return port


def _arrived() -> int:
    return _turnstiles[-1].arrived


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Scaling", [FEW, MANY, GROWTH, NET, NOISE])
    for side, change in _CASES:
        setup, growths = f"{side}, {change}", {}
        for name in (PLAIN, DEFAULTS) if any(key[0] == setup for key in cells) else ():
            few, many = (cells[setup, name, str(size)].each("cpu") for size in _SIZES[change])
            growths[name] = [*map(operator.truediv, many, few)]
            medians = {FEW: few, MANY: many, GROWTH: growths[name]}
            figures = {column: statistics.median(values) for column, values in medians.items()}
            if name != PLAIN:
                figures[NET], figures[NOISE] = stats.ratio(growths[name], growths[PLAIN])
            table.put(setup, PLAIN if name == PLAIN else _GUARDS, figures)
    for change in _SIZES:
        table.require(f"Cost does not grow from {change}", [_GUARDS], [NET], "at most", _NO_GROWTH, change)
    return [table]
