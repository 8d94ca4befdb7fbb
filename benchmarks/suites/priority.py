"""Three times capacity, of which a fifth is critical and the rest low, while health checks come in."""

from __future__ import annotations

from functools import partial

from .. import load, stats
from ..lab import Cell, Key, Lab, Record, Rounds, steady
from ..load import Flow
from ..servers import BULKHEAD, CONSTANT, CPU, HEALTH, KINDS, SHED, Server
from ..tables import LATENESS, LIMIT, Table, percent

_WINDOW = (0.8, 2.8)
_LOADS = {"critical": 0.6, "low": 2.4}
_HEALTH_RATE = 20

CRITICAL = percent("critical succeed", margin=0.01)
LOW = percent("low succeed", 0)
CHECKS = percent("health checks answered", margin=0.01)
GOODPUT = percent("goodput")


async def measure(lab: Lab) -> list[Record]:
    contenders = ((CONSTANT, BULKHEAD), (CONSTANT, SHED), (CONSTANT, LIMIT), (CPU, SHED))
    specs = [Server(kind, handler, name) for kind in KINDS for handler, name in contenders]
    cells: dict[Key, Cell] = {(spec.setup, spec.guard): partial(_mixed, lab, spec) for spec in specs}
    del cells[f"aio, {CONSTANT}", LIMIT]  # to save time; it knows no priorities on either server
    return await lab.interleave(cells, rounds=2)


async def _mixed(lab: Lab, spec: Server, seed: int) -> Record:
    capacity, end = await lab.capacity(spec), _WINDOW[1]
    async with lab.serve(spec, seed) as port:
        flows = {"health": Flow(port, steady(_HEALTH_RATE, end, seed), method=HEALTH)}
        for level, factor in _LOADS.items():
            planned = steady(factor * capacity, end, f"{level} {seed}")
            flows[level] = Flow(port, planned, metadata=(("x-request-priority", level),))
        return {"capacity": capacity, **await load.send(flows, end)}


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    ours, span = [BULKHEAD, SHED], stats.settled(_WINDOW)
    table = Table("Priorities", [CRITICAL, LOW, CHECKS, GOODPUT, LATENESS], ours, [LIMIT])
    for (setup, name), rounds in cells.items():
        figures = {
            CRITICAL: stats.share(rounds.calls("critical"), span),
            LOW: stats.share(rounds.calls("low"), span),
            CHECKS: stats.share(rounds.calls("health"), span),
            GOODPUT: rounds.goodput(_WINDOW, flows=[*_LOADS]),
            LATENESS: rounds.lateness(),
        }
        table.put(setup, name, figures)
    table.require("Priorities: critical calls succeed at 3x", ours, [CRITICAL], "at least", 0.99)
    table.require("Priorities: health checks answer at 3x", ours, [CHECKS], "at least", 1)
    return [table]
