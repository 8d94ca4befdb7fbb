"""CPU time of an empty call or a streamed message, as a ratio to plain grpcio in the same round."""

from __future__ import annotations

import statistics
import time

from .. import echo, stats
from ..clients import available
from ..echo import (
    AS_AIO_INTERCEPTORS,
    AS_INTERCEPTOR,
    DEFAULTS,
    DOWN,
    EMPTY,
    FLOOR,
    OFFICIAL,
    SDK,
    TIMED,
    TRACING,
    UNARY,
    UP,
    WATCHED,
)
from ..lab import Cell, Key, Lab, Record, Rounds
from ..tables import HAND, KIT, NATIVE, PLAIN, Column, Table, percent

CALLS = 40  # of a turn
SIDES = {
    "sync client": (FLOOR, DEFAULTS, AS_INTERCEPTOR, SDK, TRACING, OFFICIAL, EMPTY, NATIVE, HAND),
    "aio client": (FLOOR, DEFAULTS, AS_AIO_INTERCEPTORS, SDK, TRACING, OFFICIAL, EMPTY, NATIVE, HAND, KIT),
    "sync server": (DEFAULTS, SDK, TRACING, OFFICIAL, HAND),
    "aio server": (DEFAULTS, SDK, TRACING, OFFICIAL, HAND),
}
_ON_STREAMS = (PLAIN, DEFAULTS, AS_INTERCEPTOR, AS_AIO_INTERCEPTORS, SDK)
_ROUNDS = {UNARY: 50, TIMED: 50, DOWN: 160, UP: 160}
_MEASURED, _PEER = 0, 1  # hosts

RATIO = {mode: Column(mode, "{:.2f}x", -1, 0.04) for mode in (UNARY, TIMED, DOWN, UP)}
CALL = Column("CPU for a call", "{:.0f} µs", scale=1e6)
MESSAGE = Column("for a response message", "{:.0f} µs", scale=1e6)
NOISE = percent("largest standard error", 0)


async def measure(lab: Lab) -> list[Record]:
    records = []
    for side, contenders in SIDES.items():
        for mode, rounds in _ROUNDS.items():
            names = [name for name in available(*contenders) if mode in (UNARY, TIMED) or name in _ON_STREAMS]
            names += [WATCHED] if mode in (DOWN, UP) else []
            if names := [name for name in names if lab.wants((side, name, mode))]:
                cells: dict[Key, Cell] = {
                    (f"{side}/{mode}", name): await contender(lab, side, name, mode)
                    for name in (PLAIN, *names)
                }
                records += await lab.interleave(cells, rounds, select=False)
        lab.close()
    return records


async def contender(lab: Lab, side: str, name: str, mode: str, methods: int = 1) -> Cell:
    """Opens and warms up one contender. Its peer, in another process, is plain grpcio of the sync kind."""
    kind, role = side.split()
    measured, peer = lab.hosts[_MEASURED], lab.hosts[_PEER]
    if role == "client":
        port = await peer(echo.serve, "sync", PLAIN, methods)
    else:
        port = await measured(echo.serve, kind, name, methods)

    async def turn(count: int) -> float:
        if role == "client":
            return await measured(echo.turn, kind, name, port, methods, mode, count)
        began = await measured(time.process_time)
        await peer(echo.turn, "sync", PLAIN, port, methods, mode, count, name)
        return await measured(time.process_time) - began

    async def cell(seed: int) -> Record:
        return {"cpu": await turn(CALLS) / (CALLS if mode in (UNARY, TIMED) else echo.MESSAGES)}

    await turn(max(CALLS, methods))
    return cell


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Cost", [*RATIO.values(), CALL, MESSAGE, NOISE], [DEFAULTS], [NATIVE, HAND, KIT])
    for (setup, name), rounds in cells.items():
        (side, mode), costs = setup.split("/"), rounds.each("cpu")
        ratio, error = stats.ratio(costs, cells[setup, PLAIN].each("cpu"))
        figures = {RATIO[mode]: ratio, NOISE: max(error, table.rows.get((side, name), {}).get(NOISE, 0))}
        if mode in (UNARY, DOWN):
            figures[CALL if mode == UNARY else MESSAGE] = statistics.median(costs)
        table.put(side, name, figures)
    for side in SIDES:
        most = 1.12 if side == "aio client" else 1.15
        table.require(f"Cost on the {side}", [DEFAULTS], [RATIO[UNARY], RATIO[TIMED]], "at most", most, side)
    return [table, *_over_floor(table), *_tracing(cells), *_idle_timeout(cells)]


def _over_floor(cost: Table) -> list[Table]:
    """A plain server is sent the same metadata as a guarded one, so it is its own floor."""
    over = {mode: Column(f"{mode}, over the floor", "{:.1f} points", scale=100) for mode in (UNARY, TIMED)}
    table = Table("Cost over the floor", [*over.values()])
    for side in SIDES:
        ours = cost.rows.get((side, DEFAULTS), {})
        floor = cost.rows.get((side, FLOOR if "client" in side else PLAIN), {})
        for mode, column in over.items():
            if RATIO[mode] in ours and RATIO[mode] in floor:
                table.put(side, DEFAULTS, {column: ours[RATIO[mode]] - floor[RATIO[mode]]})
    table.require("Cost over the floor", [DEFAULTS], [*over.values()], "at most", 0.05)
    return [table] if table.rows else []


def _tracing(cells: dict[Key, Rounds]) -> list[Table]:
    """The same turns again, as a ratio to the official instrumentation and not to plain grpcio."""
    over = {mode: Column(f"{mode}, to the {OFFICIAL}", "{:.2f}x") for mode in (UNARY, TIMED)}
    table = Table("Cost of tracing", [*over.values(), NOISE])
    for (setup, name), rounds in cells.items():
        if name == TRACING and (setup, OFFICIAL) in cells:
            side, mode = setup.split("/")
            ratio, error = stats.ratio(rounds.each("cpu"), cells[setup, OFFICIAL].each("cpu"))
            noise = max(error, table.rows.get((side, name), {}).get(NOISE, 0))
            table.put(side, name, {over[mode]: ratio, NOISE: noise})
    table.require("Cost of tracing", [TRACING], [*over.values()], "at most", 1.05)
    return [table] if table.rows else []


def _idle_timeout(cells: dict[Key, Rounds]) -> list[Table]:
    """A message's cost as a ratio to that under the same guard without the setting."""
    over = {mode: Column(f"{mode}, to {DEFAULTS}", "{:.2f}x") for mode in (DOWN, UP)}
    table = Table("Cost of an idle timeout", [*over.values(), NOISE])
    for (setup, name), rounds in cells.items():
        if name == WATCHED and (setup, DEFAULTS) in cells:
            side, mode = setup.split("/")
            ratio, error = stats.ratio(rounds.each("cpu"), cells[setup, DEFAULTS].each("cpu"))
            noise = max(error, table.rows.get((side, name), {}).get(NOISE, 0))
            table.put(side, name, {over[mode]: ratio, NOISE: noise})
    table.require("Cost of an idle timeout", [WATCHED], [*over.values()], "at most", 1.05)
    return [table] if table.rows else []
