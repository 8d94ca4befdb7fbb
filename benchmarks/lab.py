"""What the suites share in a run: processes, measured capacities, tuned limits and the order of cells."""

from __future__ import annotations

import random
import re
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from . import load, servers, stats
from .host import Host
from .load import Flow
from .servers import CPU, LOG_NORMAL, Server
from .stats import Call, Span
from .tables import HAND, LIMIT, PLAIN

Key = tuple[str, ...]  # a cell's setup and contender, and sometimes its load
Record = dict[str, Any]  # one round of one cell, as plain data
Cell = Callable[[int], Awaitable[Record]]  # takes the round's seed

NORMAL = 0.7  # of capacity
WINDOW = (0.8, 2.2)  # of a steady load: what comes before it is warm-up


class Lab:
    def __init__(self, only: str = "", rounds: int | None = None) -> None:
        self.hosts: dict[int, Host] = defaultdict(Host)
        self.sweeps: dict[str, dict[int, list[float]]] = {}
        self._only = re.compile(only, re.IGNORECASE)
        self._rounds = rounds
        self._capacities: dict[tuple[str, bool], float] = {}

    def close(self) -> None:
        """Ends the processes. The next to ask for one gets a new one."""
        while self.hosts:
            self.hosts.popitem()[1].close()

    def rounds(self, usual: int) -> int:
        return self._rounds or usual

    def wants(self, key: Key) -> bool:
        return bool(self._only.search(" ".join(key).replace("`", "")))

    async def interleave(self, cells: dict[Key, Cell], rounds: int, *, select: bool = True) -> list[Record]:
        """Runs each cell once a round. Cells of one setup stay together, in a new order each time."""
        keys, records = [key for key in cells if not select or self.wants(key)], []
        setups, rounds = [key[0] for key in keys], self.rounds(rounds)
        for seed in range(rounds):
            order = random.Random(seed).sample(keys, len(keys))
            for key in sorted(order, key=lambda key: setups.index(key[0])):
                if sys.stderr.isatty():
                    print(f"\033[Kround {seed + 1} of {rounds}: {'; '.join(key)}", end="\r", file=sys.stderr)
                records.append({"key": key, **await cells[key](seed)})
        return sorted(records, key=lambda record: keys.index(record["key"]))

    @asynccontextmanager
    async def serve(self, spec: Server, seed: int, host: int = 0) -> AsyncIterator[int]:
        """A new server, so that no cell inherits another's state. Gives its port."""
        if spec.guard in (LIMIT, HAND) and spec.limit is None:
            spec = replace(spec, limit=await self._best_limit(spec))
        port = await self.hosts[host](servers.start, spec, seed)
        yield port
        await self.hosts[host](servers.stop)

    @asynccontextmanager
    async def relays(self, spec: Server, client: str, port: int) -> AsyncIterator[int]:
        """A and B in front of the server at `port`. Gives A's port."""
        async with (
            self.serve(replace(spec, relay=(client, port)), 0, host=1) as b,
            self.serve(replace(spec, relay=(client, b)), 0, host=2) as a,
        ):
            yield a

    async def capacity(self, spec: Server, *, halved: bool = False) -> float:
        """Of plain grpcio with this handler."""
        if (key := (spec.setup, halved)) not in self._capacities:
            count = {LOG_NORMAL: 200, CPU: 48}.get(spec.handler, 96) // (2 if halved else 1)
            async with self.serve(Server(spec.kind, spec.handler, PLAIN), 0) as port:
                if halved:
                    await self.hosts[0](servers.halve)
                self._capacities[key] = await load.capacity(port, count)
        return self._capacities[key]

    async def _best_limit(self, spec: Server) -> int:
        """The limit whose worse figure is best: success at normal load, or goodput at 2x."""
        spec = Server(spec.kind, CPU if spec.handler == CPU else LOG_NORMAL, LIMIT)
        if spec.setup not in self.sweeps:
            limits = (4, 8, 12) if spec.handler == CPU else (8, 12, 16, 24)
            self.sweeps[spec.setup] = {limit: await self._try(replace(spec, limit=limit)) for limit in limits}
        return best_limit(self.sweeps[spec.setup])

    async def _try(self, spec: Server) -> list[float]:
        capacity, rounds = await self.capacity(spec), []
        for factor in (NORMAL, 2):
            async with self.serve(spec, 0) as port:
                flow = Flow(port, steady(factor * capacity, WINDOW[1], "sweep"))
                rounds.append(Rounds([{"capacity": capacity, **await load.send({"work": flow}, WINDOW[1])}]))
        return [stats.share(rounds[0].calls(), stats.settled((0, WINDOW[1]))), rounds[1].goodput(WINDOW)]


def best_limit(sweep: dict[int, list[float]]) -> int:
    """Of limits within two points of the best, the smallest, since it has the shortest queue."""
    best = max(min(figures) for figures in sweep.values())
    return min((limit for limit, figures in sweep.items() if min(figures) >= best - 0.02), key=int)


def steady(rate: float, seconds: float, seed: object) -> list[float]:
    return [*stats.arrivals([(seconds, rate)], str(seed))]


@dataclass
class Rounds:
    """All rounds of one cell."""

    records: list[Record]

    def __post_init__(self) -> None:
        self._calls: dict[str, list[Call]] = defaultdict(list)
        for record in self.records:
            for flow, calls in record.get("calls", {}).items():
                self._calls[flow] += map(Call._make, calls)

    def calls(self, flow: str = "work") -> list[Call]:
        return self._calls[flow]

    def each(self, name: str) -> list[Any]:
        return [record[name] for record in self.records]

    def goodput(self, span: Span, capacity: str = "capacity", flows: Sequence[str] = ("work",)) -> float:
        """Answers in time, as a share of capacity."""
        answered = sum(len(stats.answers(self.calls(flow), span)) for flow in flows)
        return float(answered / (span[1] - span[0]) / sum(self.each(capacity)))

    def lateness(self) -> float:
        return stats.quantile((call.late for calls in self._calls.values() for call in calls), 0.99)


def by_cell(records: Sequence[Record]) -> dict[Key, Rounds]:
    cells = defaultdict(list)
    for record in records:
        cells[tuple(record["key"])].append(record)
    return {key: Rounds(rounds) for key, rounds in cells.items()}
