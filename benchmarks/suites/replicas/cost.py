"""The CPU that choosing a replica costs a client, as a ratio to a plain channel to one address."""

from __future__ import annotations

import statistics
from functools import partial

from ... import stats
from ...fleet import replica, senders
from ...fleet.callers import AIO, ROUND_ROBIN, SYNC
from ...fleet.crew import CALLERS
from ...fleet.senders import RING_HASH, Sender
from ...lab import Cell, Key, Lab, Record, Rounds
from ...tables import PLAIN, Column, Table

_COST = "cost"
_KEYED = ", calls have keys"

RATIO = {size: Column(f"{size} replicas", "{:.2f}x", -1, 0.04) for size in (3, 100)}
GROWTH = Column("100 to 3", "{:.2f}x")
CPU = Column("CPU for a call, at 3", "{:.0f} µs", scale=1e6)


async def measure(lab: Lab) -> list[Record]:
    if not lab.wants((_COST,)):
        return []
    ports = tuple(await lab.hosts[0](replica.echo, max(RATIO)))

    async def turn(kind: str, sender: Sender, size: int, keyed: bool, seed: int, calls: int = 40) -> Record:
        return {"cpu": await lab.hosts[CALLERS](senders.cpu, kind, sender, ports[:size], keyed, calls)}

    cells: dict[Key, Cell] = {}
    for kind, ours in (("sync", SYNC), ("aio", AIO)):
        for keyed in (False, True):
            spread = Sender(ours, affinity=keyed), Sender(RING_HASH if keyed else ROUND_ROBIN)
            for sender, size in ((Sender(PLAIN), 1), *((each, size) for each in spread for size in RATIO)):
                await turn(kind, sender, size, keyed, 0, 1000 + 10 * size)  # every replica and key has a call
                key = f"{_COST}/{kind} client{_KEYED * keyed}", sender.name, str(size)
                cells[key] = partial(turn, kind, sender, size, keyed)
    return await lab.interleave(cells, 40, select=False)


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    unkeyed, keyed = (SYNC, AIO), [Sender(each, affinity=True).name for each in (SYNC, AIO)]
    table = Table(
        "Cost of replicas", [*RATIO.values(), GROWTH, CPU], [*unkeyed, *keyed], [ROUND_ROBIN, RING_HASH]
    )
    for (name, contender, *size), rounds in cells.items():
        if name.startswith(_COST) and contender != PLAIN:
            costs, column = rounds.each("cpu"), RATIO[int(size[0])]
            figures = {column: stats.ratio(costs, cells[name, PLAIN, "1"].each("cpu"))[0]}
            if column is RATIO[3]:
                figures[CPU] = statistics.median(costs)
            else:
                figures[GROWTH] = stats.ratio(costs, cells[name, contender, "3"].each("cpu"))[0]
            table.put(name.partition("/")[2], contender, figures)
    table.require("Cost of choosing a replica", unkeyed, [*RATIO.values()], "at most", 1.2)
    table.require("Cost of choosing by a key", keyed, [*RATIO.values()], "at most", 1.2)
    table.require("That cost is flat", table.ours, [GROWTH], "at most", 1.1)
    return [table]
