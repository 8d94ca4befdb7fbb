"""One server lives through 5x from a cold start, normal load, 2x, and then the loss of half its capacity."""

from __future__ import annotations

import asyncio
from functools import partial

from .. import load, servers, stats
from ..lab import NORMAL, Cell, Key, Lab, Record, Rounds
from ..load import Flow
from ..servers import CONSTANT, CPU, KINDS, SHED, Server
from ..tables import LATENESS, LIMIT, Column, Table, millis, percent

HALVES, END = 8.3, 12.5
PHASES = ((3.0, 5), (2.8, NORMAL), (END - 5.8, 2))  # seconds, and load as a multiple of capacity
_AT_5X, _AT_NORMAL, _AT_2X = (1.0, 3.0), (3.3, 5.7), (6.3, HALVES)

REFUSED = percent("refused at 0.7x", -1, 0.01)
SUCCESS = percent("success at 0.7x", margin=0.01)
GOODPUT = {percent("goodput at 2x"): _AT_2X, percent("goodput at 5x"): _AT_5X}
MEDIAN = millis("median at 2x")
BACK = Column("back at 85% after capacity halves", "{:.1f} s", -1, 0.5)


async def measure(lab: Lab) -> list[Record]:
    specs = [Server(kind, work, name) for kind in KINDS for work in (CONSTANT, CPU) for name in (SHED, LIMIT)]
    cells: dict[Key, Cell] = {(spec.setup, spec.guard): partial(_live, lab, spec) for spec in specs}
    del cells[f"aio, {CONSTANT}", LIMIT]  # to save time; the overload suite has it
    return await lab.interleave(cells, rounds=2)


async def _live(lab: Lab, spec: Server, seed: int) -> Record:
    async def halve() -> None:
        await asyncio.sleep(HALVES)
        await lab.hosts[0](servers.halve)

    capacity, halved = await lab.capacity(spec), await lab.capacity(spec, halved=True)
    planned = [*stats.arrivals([(seconds, factor * capacity) for seconds, factor in PHASES], str(seed))]
    async with lab.serve(spec, seed) as port:
        run = await load.send({"work": Flow(port, planned)}, END, halve)
    return {"capacity": capacity, "halved": halved, **run}


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Shedding", [REFUSED, SUCCESS, *GOODPUT, MEDIAN, BACK, LATENESS], [SHED], [LIMIT])
    for (setup, name), rounds in cells.items():
        figures = {
            REFUSED: stats.share(rounds.calls(), _AT_NORMAL, ["RESOURCE_EXHAUSTED", "REFUSED"]),
            SUCCESS: stats.share(rounds.calls(), _AT_NORMAL),
            **{column: rounds.goodput(span) for column, span in GOODPUT.items()},
            MEDIAN: stats.latency(rounds.calls(), _AT_2X, 0.5),
            BACK: stats.recovery(partial(rounds.goodput, capacity="halved"), 0.85, (HALVES, END)),
            LATENESS: rounds.lateness(),
        }
        table.put(setup, name, figures)
    table.require("Shed: goodput at 2x and 5x", [SHED], [*GOODPUT], "at least", 0.85)
    table.require("Shed: refused at 0.7x", [SHED], [REFUSED], "under", 0.01)
    table.require("Shed: back at 85% after capacity halves", [SHED], [BACK], "at most", 3)
    return [table]
