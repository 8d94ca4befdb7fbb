"""What saying no costs a server, and what that leaves of its goodput at twenty times its capacity."""

from __future__ import annotations

import asyncio
import math
import statistics
from functools import partial

from .. import flood, load, servers, stats
from ..lab import Cell, Key, Lab, Record, Rounds, steady
from ..load import Flow
from ..servers import BULKHEAD, CAPPED_SHED, HUNG, KINDS, LOG_NORMAL, RATE_LIMIT, SHED, WORKERS, Server
from ..tables import LATENESS, LIMIT, Column, Table, percent

_FACTOR = 20
_WINDOW = (1.5, 3.5)  # from five deadlines on
_STEADY, _RATE = (0.7, 1.3), 1000  # when the queue has filled, and calls a second
_GUARDS = (BULKHEAD, CAPPED_SHED, RATE_LIMIT)

GOODPUT = percent(f"goodput at {_FACTOR}x")
BEHIND = Column(f"behind {LIMIT}", "{:.1f} points", scale=100)
CPU = Column("CPU for a refusal", "{:.0f} µs", scale=1e6)
RATIO = Column(f"times that of {LIMIT}", "{:.2f}x")
NOISE = percent("standard error", 0)


async def measure(lab: Lab) -> list[Record]:
    specs = [Server(kind, LOG_NORMAL, name) for kind in KINDS for name in (BULKHEAD, SHED, LIMIT)]
    floods: dict[Key, Cell] = {(spec.setup, spec.guard): partial(_flood, lab, spec) for spec in specs}
    specs = [Server(kind, HUNG, name, WORKERS) for kind in KINDS for name in (LIMIT, *_GUARDS)]
    costs: dict[Key, Cell] = {(spec.setup, spec.guard): partial(_cost, lab, spec) for spec in specs}
    return await lab.interleave(floods, rounds=2) + await lab.interleave(costs, rounds=5)


async def _flood(lab: Lab, spec: Server, seed: int) -> Record:
    capacity, end = await lab.capacity(spec), _WINDOW[1]
    async with lab.serve(spec, seed) as port:
        return {"capacity": capacity, **await flood.send(port, steady(_FACTOR * capacity, end, seed))}


async def _cost(lab: Lab, spec: Server, seed: int) -> Record:
    """Every slot is taken for good, so each call is refused: at once, or after a wait in the queue."""
    readings = []

    async def read() -> None:
        for wait in (_STEADY[0], _STEADY[1] - _STEADY[0]):
            await asyncio.sleep(wait)
            readings.append(await lab.hosts[0](servers.effort))

    async with lab.serve(spec, seed) as port:
        end = _STEADY[1] + 0.1
        await load.send({"work": Flow(port, steady(_RATE, end, seed))}, end, read)
    (cpu_before, calls_before), (cpu, calls) = readings
    return {"cpu": (cpu - cpu_before) / (calls - calls_before)}


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    goodputs = Table("Twenty times capacity", [GOODPUT, BEHIND, LATENESS], [BULKHEAD, SHED], [LIMIT])
    cost = Table("The cost of a refusal", [CPU, RATIO, NOISE])
    for (setup, name), rounds in cells.items():
        native = cells.get((setup, LIMIT))
        if "cpu" not in rounds.records[0]:
            goodput = rounds.goodput(_WINDOW)
            behind = native.goodput(_WINDOW) - goodput if native else math.nan
            goodputs.put(setup, name, {GOODPUT: goodput, BEHIND: behind, LATENESS: rounds.lateness()})
        elif native is not None:
            ratio, error = stats.ratio(rounds.each("cpu"), native.each("cpu"))
            cost.put(setup, name, {CPU: statistics.median(rounds.each("cpu")), RATIO: ratio, NOISE: error})
    goodputs.require(f"Goodput at {_FACTOR}x, beside {LIMIT}", [BULKHEAD, SHED], [BEHIND], "at most", 0.1)
    cost.require("A sync refusal's CPU", _GUARDS, [RATIO], "at most", 1.4, "sync")
    return [table for table in (goodputs, cost) if table.rows]
