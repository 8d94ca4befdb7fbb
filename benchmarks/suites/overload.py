"""A steady load of up to five times capacity on one service, beside a second service that has room."""

from __future__ import annotations

import math
from contextlib import AsyncExitStack
from functools import partial

from .. import load, stats
from ..clients import GUARDS
from ..lab import NORMAL, WINDOW, Cell, Key, Lab, Record, Rounds, steady
from ..load import Flow
from ..servers import BARE, BULKHEAD, CONSTANT, INSTANT, KINDS, LOG_NORMAL, OTHER, WAIT, Server
from ..tables import HAND, LATENESS, LIMIT, PLAIN, Table, millis, percent

GUARDED, CHAIN = f"{BULKHEAD}, guarded clients", f"{BULKHEAD}, whole chain"
BULKHEADS = (BULKHEAD, GUARDED, CHAIN)
BURST = "burst"
_BURST_CALLS, _OTHER_RATE = 100, 40

SUCCESS = percent("success at 0.7x", margin=0.01)
GOODPUT = {load: percent(f"goodput at {load}") for load in ("2x", "5x")}
MEDIAN = {load: millis(f"median at {load}") for load in GOODPUT}
TAIL = millis("p99 at 5x")
SECOND = {load: percent(f"second service at {load}", margin=0.01) for load in GOODPUT}
SERVED = percent("burst served", 0)


async def measure(lab: Lab) -> list[Record]:
    cells: dict[Key, Cell] = {}
    for kind in KINDS:
        for handler in (CONSTANT, LOG_NORMAL):
            others = (LIMIT, HAND, PLAIN) if handler == LOG_NORMAL else (LIMIT,)
            for name in (*BULKHEADS, *((BARE,) if kind == "sync" else ()), *others):
                spec = Server(kind, handler, BULKHEAD if name in BULKHEADS else name)
                for factor in _loads(handler, name):
                    cells[spec.setup, name, f"{factor}x"] = partial(_steady, lab, spec, name, factor)
    bare = Server("sync", CONSTANT, BARE)
    cells[bare.setup, BARE, BURST] = partial(_burst, lab, bare)
    return await lab.interleave(cells, rounds=2)


def _loads(handler: str, name: str) -> tuple[float, ...]:
    """Every overload for the guards. To save time, normal load mostly on log-normal, the harder case."""
    if name == PLAIN:
        return NORMAL, 5
    return (NORMAL, 2, 5) if name == BULKHEAD or (handler == LOG_NORMAL and name != GUARDED) else (2, 5)


async def _steady(lab: Lab, spec: Server, name: str, factor: float, seed: int) -> Record:
    capacity, end = await lab.capacity(spec), WINDOW[1]
    client = GUARDS if name in (GUARDED, CHAIN) else PLAIN
    async with AsyncExitStack() as stack:
        front = port = await stack.enter_async_context(lab.serve(spec, seed))
        if name == CHAIN:
            front = await stack.enter_async_context(
                lab.relays(Server(spec.kind, INSTANT, BARE), client, port)
            )
        flows = {
            "work": Flow(front, steady(factor * capacity, end, seed), client),
            "other": Flow(port, steady(_OTHER_RATE, end, f"other {seed}"), client, OTHER),
        }
        return {"capacity": capacity, **await load.send(flows, end)}


async def _burst(lab: Lab, spec: Server, seed: int) -> Record:
    async with lab.serve(spec, seed) as port:
        return await load.send({"work": Flow(port, [0.0] * _BURST_CALLS, deadline=None)}, None)


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    columns = [SUCCESS, *GOODPUT.values(), *MEDIAN.values(), TAIL, *SECOND.values(), SERVED, LATENESS]
    table = Table("Overload", columns, [BULKHEAD], [LIMIT, HAND, PLAIN])
    for (setup, name, factor), rounds in cells.items():
        calls = rounds.calls()
        if factor == BURST:
            table.put(setup, name, {SERVED: stats.share(calls, (0, math.inf))})
            continue
        if factor in GOODPUT:
            figures = {
                GOODPUT[factor]: rounds.goodput(WINDOW),
                MEDIAN[factor]: stats.latency(calls, WINDOW, 0.5),
                SECOND[factor]: stats.share(rounds.calls("other"), stats.settled(WINDOW)),
            }
        else:
            figures = {SUCCESS: stats.share(calls, stats.settled((0, WINDOW[1])))}
        if factor == "5x":
            figures[TAIL] = stats.latency(calls, WINDOW, 0.99)
        figures[LATENESS] = max(rounds.lateness(), table.rows.get((setup, name), {}).get(LATENESS, 0))
        table.put(setup, name, figures)
    goodput = [*GOODPUT.values()]
    table.require("Bulkhead: goodput at 2x and 5x", [BULKHEAD], goodput, "at least", 0.9)
    table.require("Bulkhead: goodput with guarded clients", [GUARDED], goodput, "at least", 0.9)
    table.require("Bulkhead: goodput through the whole chain", [CHAIN], goodput, "at least", 0.9)
    table.require("Bulkhead: median latency of answers", BULKHEADS, [*MEDIAN.values()], "at most", 2 * WAIT)
    table.require("Bulkhead: a second service answers", BULKHEADS, [*SECOND.values()], "at least", 0.99)
    table.require("Bulkhead: success at 0.7x", BULKHEADS, [SUCCESS], "at least", 0.99)
    table.require("Bare sync guard: goodput at 2x and 5x", [BARE], goodput, "at least", 0.85)
    table.require("Bare sync guard: a burst with no deadline is served", [BARE], [SERVED], "at least", 1)
    return [table]
