"""Client, A, B and C, with three attempts allowed at each hop, while C is down or flaky."""

from __future__ import annotations

import itertools
import math
from functools import partial

from .. import load, servers, stats
from ..clients import GUARDS, available
from ..lab import Cell, Key, Lab, Record, Rounds
from ..load import Flow
from ..servers import BARE, INSTANT, Server
from ..tables import HAND, KIT, LATENESS, NAIVE, NATIVE, PLAIN, Column, Table, percent

DOWN, BREAKERS, FLAKY = "down", "down, breakers on", "flaky"
# The share of C's calls that fail, the client's calls, their rate, and whether breakers are on.
_CASES = {DOWN: (1.0, 300, 60, False), BREAKERS: (1.0, 300, 150, True), FLAKY: (0.05, 600, 200, True)}
_OTHERS = (NATIVE, HAND, KIT, NAIVE)
_DEADLINE = 10.0  # long enough for every attempt

REACHED = {
    DOWN: Column("calls at C for each call, C down", "{:.2f}", -1, 0.03),
    BREAKERS: Column("the same with breakers on", "{:.2f}", -1, 0.03),
    FLAKY: Column("calls at C for each call, C flaky", "{:.2f}"),
}
SUCCESS = percent("success, C flaky", margin=0.003)


async def measure(lab: Lab) -> list[Record]:
    chains = [("sync", GUARDS), *(("aio", client) for client in available(GUARDS, *_OTHERS))]
    cells: dict[Key, Cell] = {
        (f"{kind} chain", client, case): partial(chain, lab, kind, client, case)
        for kind, client in chains
        for case in _CASES
        if case != BREAKERS or client not in (NATIVE, NAIVE)
    }
    return await lab.interleave(cells, rounds=1)


async def chain(lab: Lab, kind: str, client: str, case: str, seed: int) -> Record:
    failing, count, rate, breakers = _CASES[case]
    if case == DOWN and client in (HAND, KIT, NAIVE):
        count, rate = 40, 15  # with no budget the rate changes nothing, and 27 times more fills the cores
    guard = BARE if client == GUARDS else PLAIN
    planned = [*itertools.islice(stats.arrivals([(math.inf, rate)], str(seed)), count)]
    async with (
        lab.serve(Server(kind, INSTANT, guard, failing=failing), seed) as c,
        lab.relays(Server(kind, INSTANT, guard, breakers=breakers), client, c) as a,
    ):
        run = await load.send({"work": Flow(a, planned, client, deadline=_DEADLINE, breakers=breakers)}, None)
        return {"reached": len(await lab.hosts[0](servers.arrivals)), **run}


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Retries", [*REACHED.values(), SUCCESS, LATENESS], [GUARDS], _OTHERS)
    for (setup, name, case), rounds in cells.items():
        figures = {
            REACHED[case]: sum(rounds.each("reached")) / len(rounds.calls()),
            LATENESS: max(rounds.lateness(), table.rows.get((setup, name), {}).get(LATENESS, 0)),
        }
        if case == FLAKY:
            figures[SUCCESS] = stats.share(rounds.calls(), (0, math.inf))
        table.put(setup, name, figures)
    table.require("Retries: calls at C for each call, C down", [GUARDS], [REACHED[DOWN]], "at most", 1.2)
    table.require("Retries: success with 5% of C's calls failing", [GUARDS], [SUCCESS], "at least", 0.995)
    return [table]
