"""Streams that do work, under overload: `Shed()` beside bulkheads that were sized by hand, and no guard."""

from __future__ import annotations

import asyncio
import itertools
import math

from interceptors import Bulkhead, Shed

from .. import replay, stats
from .. import stream_kinds as kinds
from ..lab import Key, Lab, Record, Rounds
from ..servers import KINDS, SHED
from ..tables import LATENESS, PLAIN, Table, percent

_FACTORS = (2.5, 5)
_SPAN = 3 * kinds.ENDS_WITHIN, 8 * kinds.ENDS_WITHIN
_BY_HAND = "the best bulkhead"
_BULKHEADS = {
    f"`Bulkhead({slots}, max_queue={places})`": Bulkhead(slots, max_queue=places)
    for slots, places in ((10, 5), (12, 2), (15, 0))
}
_CONTENDERS: dict[str, Shed | Bulkhead | None] = {PLAIN: None, SHED: Shed(), **_BULKHEADS}

GOOD = percent("good streams, of capacity", margin=0.05)
KEPT = percent(f"of {_BY_HAND}'s", 0)
CUT_OFF = percent("cut off, of those that start", -1)


async def measure(lab: Lab) -> list[Record]:
    """The handlers only sleep, so all the cells of one engine and bound run side by side."""
    records: list[Record] = []
    for seed, engine, bound in itertools.product(range(lab.rounds(1)), kinds.ENGINES, kinds.BOUNDS):
        cells = [
            _cell(lab, key, kind, seed, engine, bound, factor)
            for kind, factor, name in itertools.product(KINDS, _FACTORS, _CONTENDERS)
            if lab.wants(key := (f"{kind}, {engine}, {bound}, {factor}x", name))
        ]
        records += await asyncio.gather(*cells)
    return records


async def _cell(lab: Lab, key: Key, kind: str, seed: int, engine: str, bound: str, factor: float) -> Record:
    host, workload = lab.hosts[KINDS.index(kind)], kinds.overload(seed, engine, bound, factor, _SPAN[1])
    port = await host(replay.start, workload, kind, _CONTENDERS[key[1]])
    calls = await replay.play(port, workload.jobs, _SPAN[1], kinds.FIRST_WITHIN)
    await host(replay.stop, port)
    return {"key": key, "calls": {"work": calls}}


def _ended(rounds: Rounds) -> list[stats.Call]:
    return [call for call in rounds.calls() if call.code != "OPEN" and call.planned + call.took >= _SPAN[0]]


def _good(rounds: Rounds) -> float:
    good = sum(call.code == "OK" and call.took <= kinds.ENDS_WITHIN for call in _ended(rounds))
    return good / len(rounds.records) / (_SPAN[1] - _SPAN[0]) / kinds.CAPACITY


def _cut_off(rounds: Rounds) -> float:
    started = [call.code for call in _ended(rounds) if call.code != "REFUSED"]
    return started.count("DEADLINE_EXCEEDED") / len(started) if started else math.nan


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table("Streams that do work", [GOOD, KEPT, CUT_OFF, LATENESS], [SHED], [PLAIN, _BY_HAND])
    for setup in dict.fromkeys(setup for setup, _ in cells):
        shown = {name: cells[setup, name] for name in (PLAIN, SHED) if (setup, name) in cells}
        if bulkheads := [cells[setup, name] for name in _BULKHEADS if (setup, name) in cells]:
            shown[_BY_HAND] = max(bulkheads, key=_good)
        for name, rounds in shown.items():
            table.put(
                setup, name, {GOOD: _good(rounds), CUT_OFF: _cut_off(rounds), LATENESS: rounds.lateness()}
            )
        if SHED in shown and bulkheads and (best := _good(shown[_BY_HAND])):
            table.put(setup, SHED, {KEPT: _good(shown[SHED]) / best})
    table.require(f"Shed: good streams, beside {_BY_HAND}", [SHED], [KEPT], "at least", 0.85)
    table.require("Shed: streams that are cut off", [SHED], [CUT_OFF], "under", 0.05)
    return [table]
