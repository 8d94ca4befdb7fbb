"""How much of a 5x load each client sends to a server with a bulkhead, which must refuse the excess."""

from __future__ import annotations

from functools import partial

from .. import load, servers, stats
from ..clients import GUARDS, THROTTLE
from ..lab import Cell, Key, Lab, Record, Rounds, steady
from ..load import Flow
from ..servers import BULKHEAD, CONSTANT, Server
from ..tables import HAND, LATENESS, NATIVE, PLAIN, Column, Table, millis, percent

_WINDOW = (1.0, 2.5)
_OTHERS = (PLAIN, NATIVE, HAND)

SENT = Column("calls at the server, times capacity", "{:.1f}x", -1, 0.2)
GOODPUT = percent("goodput")
MEDIAN = millis("median")


async def measure(lab: Lab) -> list[Record]:
    spec = Server("sync", CONSTANT, BULKHEAD)
    cells: dict[Key, Cell] = {
        (spec.setup, client): partial(_flood, lab, spec, client) for client in (THROTTLE, GUARDS, *_OTHERS)
    }
    return await lab.interleave(cells, rounds=2)


async def _flood(lab: Lab, spec: Server, client: str, seed: int) -> Record:
    capacity, (start, end) = await lab.capacity(spec), _WINDOW
    async with lab.serve(spec, seed) as port:
        run = await load.send({"work": Flow(port, steady(5 * capacity, end, seed), client)}, end)
        arrivals = await lab.hosts[0](servers.arrivals)
    rate = sum(start <= at - run["began"] < end for at in arrivals) / (end - start)
    return {"capacity": capacity, "rate": rate, **run}


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Throttle", [SENT, GOODPUT, MEDIAN, LATENESS], [THROTTLE], _OTHERS)
    for (setup, name), rounds in cells.items():
        figures = {
            SENT: sum(rounds.each("rate")) / sum(rounds.each("capacity")),
            GOODPUT: rounds.goodput(_WINDOW),
            MEDIAN: stats.latency(rounds.calls(), _WINDOW, 0.5),
            LATENESS: rounds.lateness(),
        }
        table.put(setup, name, figures)
    return [table]
