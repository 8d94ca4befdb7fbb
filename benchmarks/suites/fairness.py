"""Under overload: how many requests of several calls finish whole, and how tenants share a backend."""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from interceptors import Bulkhead, Shed

from .. import load, stats, tiers
from ..crowds import ALONE, QUIET, REQUESTS, TENANTS, Crowd, Tenant
from ..host import on_loop
from ..lab import Key, Lab, Record, Rounds, steady
from ..load import Flow
from ..servers import BULKHEAD, CONSTANT, SHED, WAIT, WORKERS, Server
from ..tables import LATENESS, LIMIT, PLAIN, Table, millis, percent
from ..tiers import Tier

EVERYWHERE, SIZED = "`Shed()` everywhere, no trust", "a gateway sized by hand"

_TENANT = "x-tenant"
_DEADLINE = 1.5
_WINDOW = (3 * _DEADLINE, 3 * _DEADLINE + 10)
_BACKEND_LIMIT = 3 * WORKERS  # what the sweep finds for single calls
_SIZED_LATENCY = 2 / 3 * _DEADLINE  # a gateway sized by hand admits what the backends finish in this time
_CALLS_AT_ONCE = 1300  # a second, over the cells that run side by side; it takes about one core

FINISHED, MEDIAN = percent("finished, of the most possible"), millis("median", 0)
ANSWERED = percent("quiet tenant answered", margin=0.01)
UNEVEN = percent("noisy tenants, farthest from equal time", -1, 0.05)
GOODPUT = percent("goodput")
BUSY = percent("machine busy", 0)


class _Cell(NamedTuple):
    crowd: Crowd
    contender: str

    @property
    def key(self) -> Key:
        return self.crowd.name, self.contender

    @property
    def calls_a_second(self) -> float:
        """A guess: each request and its first stage, and as many later calls as the backends can serve."""
        crowd = self.crowd
        requests = sum(crowd.rate(tenant, WORKERS / WAIT) for tenant in crowd.tenants)
        later = WORKERS / WAIT * crowd.backends * crowd.replicas if len(crowd.stages) > 1 else 0
        return requests * (1 + sum(crowd.stages[:1])) + later


def _cells() -> Iterator[_Cell]:
    for crowd in (*REQUESTS, *TENANTS, *ALONE):
        contenders = [SHED, EVERYWHERE] if crowd in REQUESTS else [SHED]
        if crowd.compared:
            contenders += [BULKHEAD, PLAIN, LIMIT, *([SIZED] if crowd.stages else [])]
        yield from (_Cell(crowd, contender) for contender in contenders)


def _batches(cells: Sequence[_Cell]) -> list[list[_Cell]]:
    """The handlers sleep, so as many cells as the machine has room for run side by side."""
    batches: list[list[_Cell]] = []
    for cell in sorted(cells, key=lambda cell: -cell.calls_a_second):
        for batch in batches:
            if sum(each.calls_a_second for each in (*batch, cell)) <= _CALLS_AT_ONCE:
                batch.append(cell)
                break
        else:
            batches.append([cell])
    return batches


def _tiers(cell: _Cell, capacity: float) -> tuple[Tier, Tier]:
    """The gateway, which is not yet told its backends, and each of those."""
    crowd, contender = cell
    if contender in (PLAIN, LIMIT, SIZED):
        admitted = round(crowd.rate(Tenant("", 1), capacity) * _SIZED_LATENCY)
        return (
            Tier(crowd.kind, limit=admitted if contender == SIZED else None),
            Tier(crowd.kind, limit=_BACKEND_LIMIT if contender == LIMIT else None),
        )
    gateway: dict[str, Any] = {}
    backend: dict[str, Any] = {"bulkhead": Bulkhead(WORKERS)} if contender == BULKHEAD else {"shed": Shed()}
    if contender == EVERYWHERE:
        gateway["shed"] = Shed()
    elif crowd.stages:
        backend["trust_priority"] = True
    if crowd not in REQUESTS:
        (gateway if crowd.stages else backend)["tenant"] = _TENANT
    return Tier(crowd.kind, True, gateway), Tier(crowd.kind, True, backend)


async def measure(lab: Lab) -> list[Record]:
    cells = [cell for cell in _cells() if lab.wants(cell.key)]
    records = []
    for seed, batch in itertools.product(range(lab.rounds(1)), _batches(cells)):
        records += await _side_by_side(lab, batch, seed)
    order = [cell.key for cell in cells]
    return sorted(records, key=lambda record: order.index(record["key"]))


async def _side_by_side(lab: Lab, batch: Sequence[_Cell], seed: int) -> list[Record]:
    """Each server and each cell's generator has a process of its own. One generator would fall behind."""
    capacity = {crowd.kind: await lab.capacity(Server(crowd.kind, CONSTANT)) for crowd, _ in batch}
    stack, numbers = AsyncExitStack(), itertools.count()
    generators = [lab.hosts[next(numbers)] for _ in batch]

    async def serve(tier: Tier) -> int:
        host = lab.hosts[next(numbers)]
        port = await host(tiers.start, tier)
        stack.push_async_callback(host, tiers.stop, port)
        return port

    async def prepare(cell: _Cell) -> dict[str, Flow]:
        crowd, (gateway, backend) = cell.crowd, _tiers(cell, capacity[cell.crowd.kind])
        ports = [tuple([await serve(backend) for _ in range(crowd.replicas)]) for _ in range(crowd.backends)]
        port, flows = ports[0][0], {}
        if crowd.stages:
            port = await serve(replace(gateway, stages=crowd.stages, backends=tuple(ports)))
        for tenant in crowd.tenants:
            planned = steady(crowd.rate(tenant, capacity[crowd.kind]), _WINDOW[1], f"{tenant.name} {seed}")
            metadata = ((_TENANT, tenant.name), (tiers.SECONDS, str(tenant.seconds)))
            flows[tenant.name] = Flow(port, planned, metadata=metadata, deadline=_DEADLINE)
        return flows

    async def cpu() -> float:
        return sum(await asyncio.gather(*(host(_cpu) for host in lab.hosts.values())))

    async with stack:
        loads = zip(generators, await asyncio.gather(*map(prepare, batch)), strict=True)
        began = await cpu()
        sent = await asyncio.gather(*(host(_send, flows) for host, flows in loads))
        busy = (await cpu() - began) / _WINDOW[1] / (os.cpu_count() or 1)
    return [
        {"key": cell.key, "one replica": capacity[cell.crowd.kind], "busy": busy, **record}
        for cell, record in zip(batch, sent, strict=True)
    ]


def _cpu() -> float:
    """Calling this also makes a `Host` load this module, which `_send` must not wait for."""
    return time.process_time()


def _send(flows: dict[str, Flow]) -> Record:
    return on_loop(load.send(flows, _WINDOW[1]))


def _used(crowd: Crowd, tenant: Tenant, rounds: Rounds) -> float:
    """The share of the backends' time that went to this tenant's requests that finished in time."""
    finished = len(stats.answers(rounds.calls(tenant.name), _WINDOW)) / (_WINDOW[1] - _WINDOW[0])
    return finished / crowd.rate(tenant._replace(load=1), sum(rounds.each("one replica")))


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    ours, others = [SHED, BULKHEAD], [PLAIN, LIMIT, SIZED]
    requests = Table("Whole requests", [FINISHED, MEDIAN, LATENESS, BUSY], [*ours, EVERYWHERE], others)
    tenants = Table("Tenants", [ANSWERED, UNEVEN, GOODPUT, LATENESS, BUSY], ours, others)
    crowds = {crowd.name: crowd for crowd in (*REQUESTS, *TENANTS, *ALONE)}
    for (setup, contender), rounds in cells.items():
        crowd = crowds[setup]
        used = {tenant.name: _used(crowd, tenant, rounds) for tenant in crowd.tenants}
        figures = {LATENESS: rounds.lateness(), BUSY: max(rounds.each("busy"))}
        if crowd in REQUESTS:
            ((name, finished),) = used.items()
            figures |= {FINISHED: finished, MEDIAN: stats.latency(rounds.calls(name), _WINDOW, 0.5)}
            requests.put(setup, contender, figures)
            continue
        figures[GOODPUT] = sum(used.values())
        if used.pop(QUIET, None) is not None:
            figures[ANSWERED] = stats.share(rounds.calls(QUIET), (_WINDOW[0], _WINDOW[1] - _DEADLINE))
        if len(used) > 1:
            equal = statistics.fmean(used.values())
            figures[UNEVEN] = max(abs(share / equal - 1) for share in used.values()) if equal else math.nan
        tenants.put(setup, contender, figures)
    requests.require(
        "Whole requests: `Shed()` and trust on the backends", [SHED], [FINISHED], "at least", 0.9
    )
    requests.require(
        "Whole requests: `Shed()` everywhere, no trust", [EVERYWHERE], [FINISHED], "at least", 0.85
    )
    tenants.require("Tenants: a quiet one is answered", ours, [ANSWERED], "at least", 0.99)
    tenants.require("Tenants: the same behind a gateway", ours, [ANSWERED], "at least", 0.99, "gateway")
    tenants.require("Tenants: noisy ones get equal time", ours, [UNEVEN], "at most", 0.15)
    tenants.require("Tenants: total goodput", ours, [GOODPUT], "at least", 0.9, "noisy")
    tenants.require("Tenants: one alone gets the whole server", ours, [GOODPUT], "at least", 0.9, "alone")
    return [table for table in (requests, tenants) if table.rows]
