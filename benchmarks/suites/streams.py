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
_SPAN = 3 * kinds.ENDS_WITHIN, 6 * kinds.ENDS_WITHIN  # short, so that a slow recovery cannot hide
_BY_HAND = "the best bulkhead"
_BULKHEADS = {
    f"`Bulkhead({slots}, max_queue={places})`": Bulkhead(slots, max_queue=places)
    for slots, places in ((10, 5), (12, 2), (15, 0))
}
_CONTENDERS: dict[str, Shed | Bulkhead | None] = {PLAIN: None, SHED: Shed(), **_BULKHEADS}

GOOD = percent("good streams, of capacity", margin=0.05)
KEPT = percent(f"of {_BY_HAND}'s", 0)
CUT_OFF = percent("cut off, of those that start", -1)
CUT_AT_FIRST = percent(f"the same, in the first {_SPAN[0]:.0f} s", -1)


async def measure(lab: Lab) -> list[Record]:
    """The handlers only sleep, so ten cells run side by side. With twenty, the generator falls behind."""
    records: list[Record] = []
    batches = itertools.product(range(lab.rounds(1)), KINDS, kinds.ENGINES, kinds.BOUNDS)
    for seed, kind, engine, bound in batches:
        cells = [
            _cell(lab, key, kind, seed, engine, bound, factor)
            for factor, name in itertools.product(_FACTORS, _CONTENDERS)
            if lab.wants(key := (f"{kind}, {engine}, {bound}, {factor}x", name))
        ]
        records += await asyncio.gather(*cells)
    return records


async def _cell(lab: Lab, key: Key, kind: str, seed: int, engine: str, bound: str, factor: float) -> Record:
    host, workload = lab.hosts[_FACTORS.index(factor)], kinds.overload(seed, engine, bound, factor, _SPAN[1])
    port = await host(replay.start, workload, kind, _CONTENDERS[key[1]])
    calls = await replay.play(port, workload.jobs, _SPAN[1], kinds.FIRST_WITHIN)
    await host(replay.stop, port)
    return {"key": key, "calls": {"work": calls}}


def _ended(rounds: Rounds, span: stats.Span) -> list[stats.Call]:
    calls = (call for call in rounds.calls() if call.code != "OPEN")
    return [call for call in calls if span[0] <= call.planned + call.took < span[1]]


def _good(rounds: Rounds) -> float:
    good = sum(call.code == "OK" and call.took <= kinds.ENDS_WITHIN for call in _ended(rounds, _SPAN))
    return good / len(rounds.records) / (_SPAN[1] - _SPAN[0]) / kinds.CAPACITY


def _cut_off(rounds: Rounds, span: stats.Span = _SPAN) -> float:
    started = [call.code for call in _ended(rounds, span) if call.code != "REFUSED"]
    return sum(code not in ("OK", "LATE") for code in started) / len(started) if started else math.nan


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    table = Table(
        "Streams that do work",
        [GOOD, KEPT, CUT_OFF, CUT_AT_FIRST, LATENESS],
        [SHED],
        [PLAIN, _BY_HAND],
    )
    for setup in dict.fromkeys(setup for setup, _ in cells):
        shown = {name: cells[setup, name] for name in (PLAIN, SHED) if (setup, name) in cells}
        if bulkheads := [cells[setup, name] for name in _BULKHEADS if (setup, name) in cells]:
            shown[_BY_HAND] = max(bulkheads, key=_good)
        for name, rounds in shown.items():
            table.put(setup, name, {GOOD: _good(rounds), LATENESS: rounds.lateness()})
            table.put(setup, name, {CUT_OFF: _cut_off(rounds), CUT_AT_FIRST: _cut_off(rounds, (0, _SPAN[0]))})
        if SHED in shown and bulkheads:
            table.put(setup, SHED, {KEPT: _good(shown[SHED]) / (_good(shown[_BY_HAND]) or math.nan)})
    table.require(f"Shed: good streams, beside {_BY_HAND}", [SHED], [KEPT], "at least", 0.85)
    table.require("Shed: streams that are cut off", [SHED], [CUT_OFF], "under", 0.05)
    return [table]
