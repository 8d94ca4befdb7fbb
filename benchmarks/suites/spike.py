"""Normal load, a second of ten times as much, and normal load again, from clients that retry."""

from __future__ import annotations

from functools import partial

from .. import load, stats
from ..clients import GUARDS, available
from ..lab import NORMAL, Cell, Key, Lab, Record, Rounds
from ..load import Flow
from ..servers import BULKHEAD, CONSTANT, KINDS, SHED, Server
from ..tables import HAND, KIT, LATENESS, LIMIT, NAIVE, NATIVE, PLAIN, Column, Table, percent

SPIKE, END = (0.4, 1.4), 3.7
_OURS = {
    f"{guard} with {client}": (guard, client)
    for guard, client in ((BULKHEAD, GUARDS), (SHED, GUARDS), (SHED, NAIVE))
}
_OTHERS = {
    f"{PLAIN} with {NAIVE}": (PLAIN, NAIVE),
    f"{LIMIT} with {NATIVE}": (LIMIT, NATIVE),
    f"{LIMIT} with {KIT}": (LIMIT, KIT),
    HAND: (HAND, HAND),
}

GOODPUT = percent("goodput in the spike", margin=0.05)
AFTER = percent("success after it", margin=0.01)
BACK = Column("back at 99% after", "{:.1f} s", -1, 0.25)


async def measure(lab: Lab) -> list[Record]:
    cells: dict[Key, Cell] = {}
    for kind in KINDS:
        for name, (guard, client) in (_OURS | _OTHERS if kind == "sync" else _OURS).items():
            if available(client):
                spec = Server(kind, CONSTANT, guard)
                cells[spec.setup, name] = partial(_spike, lab, spec, client)
    return await lab.interleave(cells, rounds=2)


async def _spike(lab: Lab, spec: Server, client: str, seed: int) -> Record:
    capacity = await lab.capacity(spec)
    normal = NORMAL * capacity
    phases = [(SPIKE[0], normal), (SPIKE[1] - SPIKE[0], 10 * normal), (END - SPIKE[1], normal)]
    breakers = client != KIT  # its breaker counts refusals, and would stay open long after the spike
    async with lab.serve(spec, seed) as port:
        flow = Flow(port, [*stats.arrivals(phases, str(seed))], client, breakers=breakers)
        return {"capacity": capacity, **await load.send({"work": flow}, END)}


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Spike", [GOODPUT, AFTER, BACK, LATENESS], _OURS, _OTHERS)
    after = (SPIKE[1], END - stats.DEADLINE)
    for (setup, name), rounds in cells.items():
        success = partial(stats.share, rounds.calls())
        figures = {
            GOODPUT: rounds.goodput(SPIKE),
            AFTER: success(after),
            BACK: stats.recovery(success, 0.99, after),
            LATENESS: rounds.lateness(),
        }
        table.put(setup, name, figures)
    table.require("Spike: success is back at 99%", _OURS, [BACK], "at most", 1)
    return [table]
