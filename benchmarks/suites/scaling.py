"""Whether a call costs more CPU time with far more methods, waiting calls or tenants, or through a gateway.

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

from .. import clients, stats, tiers
from ..echo import DEFAULTS, UNARY
from ..host import Host, on_loop
from ..lab import Cell, Key, Lab, Record, Rounds
from ..servers import KINDS, WORK
from ..tables import PLAIN, Column, Table, percent
from ..tiers import Tier
from . import cost

METHODS, WAITING = "10 to 1,000 methods", "100 to 10,000 waiting calls"
TENANTS = "10 to 10,000 tenants"
_SIZES = {METHODS: (10, 1000), WAITING: (100, 10_000), TENANTS: (10, 10_000)}
_CASES = [
    *((side, METHODS) for side in cost.SIDES),
    *((f"{kind} server", change) for change in (WAITING, TENANTS) for kind in KINDS),
]
_GATEWAYS = {f"{kind} gateway": kind for kind in KINDS}
_TENANT = "x-tenant"
_ROUNDS = 90
_NO_GROWTH = 1.1  # leaves room for noise and for the processor's caches
_GUARDS = "guards"
_BATCH = 250  # gRPC drops calls if thousands arrive before the server takes them

FEW, MANY = (Column(f"CPU for a call, {size}", "{:.0f} µs", scale=1e6) for size in ("few", "many"))
GROWTH, NET = Column("growth", "{:.2f}x"), Column("growth over plain grpcio's", "{:.2f}x")
NOISE = percent("standard error", 0)
RATIO = Column("times plain grpcio's", "{:.2f}x")


async def measure(lab: Lab) -> list[Record]:
    records = []
    for side, change in filter(lab.wants, _CASES):
        async with AsyncExitStack() as stack:
            cells: dict[Key, Cell] = {}
            for host, (name, size) in enumerate(itertools.product((PLAIN, DEFAULTS), _SIZES[change])):
                cells[f"{side}, {change}", name, str(size)] = await (
                    cost.contender(lab, side, name, UNARY, size)
                    if change == METHODS
                    else _queue(stack, lab.hosts[host], side.split()[0], name, change, size)
                )
            records += await lab.interleave(cells, _ROUNDS, select=False)
            lab.close()
    for setup, kind in _GATEWAYS.items():
        if lab.wants((setup,)):
            async with AsyncExitStack() as stack:
                cells = {(setup, name): await _gateway(stack, lab, kind, name) for name in (PLAIN, _GUARDS)}
                records += await lab.interleave(cells, _ROUNDS, select=False)
            lab.close()
    return records


async def _gateway(stack: AsyncExitStack, lab: Lab, kind: str, name: str) -> Cell:
    """A hop that passes each call on, with default guards on both of its sides or with none."""
    host, guarded = lab.hosts[0], name != PLAIN
    backend = await lab.hosts[1](tiers.start, Tier("sync", guarded))
    port = await host(tiers.start, Tier(kind, guarded, stages=(1,), backends=((backend,),)))
    channel = await stack.enter_async_context(clients.aio_channel(PLAIN, port))
    stub: Any = channel.unary_unary(WORK)

    async def cell(seed: int) -> Record:
        began = await host(time.process_time)
        for _ in range(cost.CALLS):
            await stub(b"", timeout=10, metadata=((tiers.SECONDS, "0"),))
        return {"cpu": (await host(time.process_time) - began) / cost.CALLS}

    await cell(0)
    return cell


async def _queue(stack: AsyncExitStack, host: Host, kind: str, name: str, change: str, count: int) -> Cell:
    """Fills a server's queue. From then on each new call lets one through, so the queue keeps its length."""
    size, tenants = (count, 0) if change == WAITING else (max(_SIZES[TENANTS]), count)
    port = await host(_serve, kind, name, size, _TENANT if tenants else None)
    metadata = itertools.cycle([((_TENANT, f"tenant-{number:05}"),) for number in range(tenants)] or [None])
    channel = await stack.enter_async_context(clients.aio_channel(PLAIN, port))
    stub: Any = channel.unary_unary(WORK)
    ended: asyncio.Queue[Any] = asyncio.Queue()
    for sent in range(1, size + 2):
        stub(b"", metadata=next(metadata)).add_done_callback(ended.put_nowait)
        while (sent % _BATCH == 0 or sent > size) and await host(_arrived) < sent:
            if not ended.empty():
                raise RuntimeError(f"A call that should be waiting has ended: {ended.get_nowait()}")
            await asyncio.sleep(0.01)

    async def cell(seed: int) -> Record:
        began = await host(time.process_time)
        for _ in range(cost.CALLS):
            stub(b"", metadata=next(metadata)).add_done_callback(ended.put_nowait)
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


def _serve(kind: str, name: str, size: int, tenant: str | None) -> int:
    _turnstiles.append(turnstile := _Turnstile(kind, size))
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1, max_queue=2 * size), tenant=tenant)})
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
    gateways = Table("Cost of a gateway", [cost.CALL, RATIO, NOISE])
    for setup, name in itertools.product(_GATEWAYS, (PLAIN, _GUARDS)):
        if (setup, name) in cells:
            costs = cells[setup, name].each("cpu")
            ratio, error = stats.ratio(costs, cells[setup, PLAIN].each("cpu"))
            gateways.put(setup, name, {cost.CALL: statistics.median(costs), RATIO: ratio, NOISE: error})
    return [each for each in (table, gateways) if each.rows]
