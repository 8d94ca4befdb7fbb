"""The default client policies beside plain grpcio, on failures that they must not make worse."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Iterator
from functools import partial

from .. import stats
from ..clients import GUARDS
from ..lab import Cell, Key, Lab, Record, Rounds
from ..scripted import backend, callers, scripts
from ..scripted.callers import REFUSED, Part
from ..scripted.scripts import BARE, RETRYING, THROTTLED, Script
from ..servers import KINDS
from ..stats import Call
from ..tables import LATENESS, PLAIN, Column, Table, percent
from . import retries

_SEED = 0
_HEAD_START = 2.0  # for the processes to take their scripts and connect
_OURS = (BARE, RETRYING, THROTTLED)
_CHAIN = "C down, breakers off"

THEIRS, OURS = Column("answered, plain", "{:.0f}"), Column("guarded", "{:.0f}")
KEPT = percent("share of plain")
REFUSALS = Column("refused by the guard", "{:.0f}")
RECOVERY = Column("last refusal, after the backend could answer", "{:.2f} s")
BACKOFF = Column("grpcio's reconnect backoff", "{:.2f} s")
OPENS = Column("opens, after the first failure", "{:.2f} s")
DEADLINES = Column("opens, in deadlines from the start", "{:.2f}")
REACHING = percent("calls that reach it then", -1)
REFUSAL_TIME = Column("a refusal takes, median", "{:.2f} ms", scale=1000)
CHAIN = Column("calls at C for each request", "{:.2f}")


async def measure(lab: Lab) -> list[Record]:
    """The loads are light, so the cells of each wave run at once."""
    waves = (
        scripts.failure_shares(_SEED),
        scripts.few_answers(_SEED),
        scripts.events(_SEED),
        scripts.outages(_SEED),
        scripts.lasting_outages(_SEED),
    )
    records = [record for wave in waves for record in await _play(lab, wave)]
    chains: dict[Key, Cell] = {
        (f"{kind}, {_CHAIN}", RETRYING): partial(retries.chain, lab, kind, GUARDS, retries.DOWN)
        for kind in KINDS
    }
    return records + await lab.interleave(chains, rounds=1)


async def _play(lab: Lab, wave: dict[str, Script]) -> list[Record]:
    cells = {
        (f"{kind}, {name}", contender): (kind, script)
        for name, script in wave.items()
        for kind in KINDS
        if lab.wants((f"{kind}, {name}", script.guard))
        for contender in (script.guard, PLAIN)
    }
    if not cells:
        return []
    server, hosts = lab.hosts[0], {kind: lab.hosts[number] for number, kind in enumerate(KINDS, 1)}
    await asyncio.gather(*(host(callers.play, kind, [], 0) for kind, host in hosts.items()))  # starts them
    port = await server(backend.start)
    began = time.monotonic() + _HEAD_START
    parts: dict[str, dict[Key, Part]] = {kind: {} for kind in KINDS}
    for key, (kind, script) in cells.items():
        cell, target = " ".join(key), port
        if script.cuts:
            target = await server(backend.proxy, cell, port, *(began + at for at in script.trouble))
        parts[kind][key] = Part(cell, script, key[1] != PLAIN, target)
    played = await asyncio.gather(*(hosts[k](callers.play, k, [*parts[k].values()], began) for k in KINDS))
    calls = dict(zip(itertools.chain(*parts.values()), itertools.chain(*played), strict=True))
    return [
        {"key": key, "calls": {"work": calls[key]}, **await server(backend.seen, " ".join(key), began)}
        for key in cells
    ]


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    answers = [THEIRS, OURS, KEPT, REFUSALS]
    shares = Table("Random failures", [*answers, LATENESS])
    events = Table("Events", [*answers, LATENESS])
    outages = Table("Outages", [*answers, RECOVERY, BACKOFF, LATENESS])
    lasting = Table("Lasting outages", [OPENS, DEADLINES, REACHING, REFUSAL_TIME, CHAIN, LATENESS])
    for table, wave in (
        (shares, scripts.failure_shares),
        (shares, scripts.few_answers),
        (events, scripts.events),
        (outages, scripts.outages),
    ):
        for setup, script in _measured(cells, wave(_SEED)):
            ours = cells[setup, script.guard]
            table.put(setup, script.guard, _answers(script, ours, cells[setup, PLAIN]))
            if table is outages:
                table.put(setup, script.guard, _recovery(script, ours))
    for setup, script in _measured(cells, scripts.lasting_outages(_SEED)):
        lasting.put(setup, BARE, _cut_off(script, cells[setup, BARE]))
    for (setup, contender), rounds in cells.items():
        if setup.endswith(_CHAIN):
            reached = sum(rounds.each("reached")) / len(rounds.calls())
            lasting.put(setup, contender, {CHAIN: reached, LATENESS: rounds.lateness()})

    shares.require("Client: answers with up to 96% failing, against plain", _OURS, [KEPT], "at least", 0.95)
    events.require("Client: calls refused after one event or tenant", _OURS, [REFUSALS], "at most", 0)
    outages.require("Client: calls flow again after an outage", _OURS, [RECOVERY], "at most", 1)
    outages.require("Breaker: slow calls flow again after an outage", _OURS, [RECOVERY], "at most", 1, "take")
    lasting.require("Breaker: opens on a dead backend", _OURS, [OPENS], "at most", 1, "dead")
    lasting.require("Breaker: opens on a hung backend, in deadlines", _OURS, [DEADLINES], "at most", 2.25)
    lasting.require("Breaker: calls that reach the backend once open", _OURS, [REACHING], "under", 0.1)
    lasting.require("Breaker: the time that a refusal takes", _OURS, [REFUSAL_TIME], "under", 0.001)
    lasting.require("Budget: calls at C for each request, C down", _OURS, [CHAIN], "at most", 1.15)
    return [table for table in (shares, events, outages, lasting) if table.rows]


def _measured(cells: dict[Key, Rounds], wave: dict[str, Script]) -> Iterator[tuple[str, Script]]:
    setups = ((f"{kind}, {name}", script) for name, script in wave.items() for kind in KINDS)
    return ((setup, script) for setup, script in setups if (setup, PLAIN) in cells)


def _with(code: str, rounds: Rounds) -> list[Call]:
    return [call for call in rounds.calls() if call.code == code]


def _answers(script: Script, ours: Rounds, plain: Rounds) -> dict[Column, float]:
    since = -math.inf
    if script.from_first_answer:
        since = min((call.planned + call.late + call.took for call in _with("OK", ours)), default=math.inf)
    answered, theirs, refused = (
        sum(call.planned >= since for call in calls)
        for calls in (_with("OK", ours), _with("OK", plain), _with(REFUSED, ours))
    )
    return {
        THEIRS: theirs,
        OURS: answered,
        KEPT: answered / theirs if theirs else math.nan,
        REFUSALS: refused,
        LATENESS: ours.lateness(),
    }


def _recovery(script: Script, ours: Rounds) -> dict[Column, float]:
    back, figures = script.trouble[1], {}
    if script.cuts:
        connected = min((at for at in ours.records[0]["connections"] if at >= back), default=math.inf)
        figures[BACKOFF], back = connected - back, connected
    last = max((call.planned for call in _with(REFUSED, ours)), default=0)
    flowed = any(call.planned > last for call in _with("OK", ours))
    return {**figures, RECOVERY: max(0, last - back) if flowed else math.inf}


def _cut_off(script: Script, ours: Rounds) -> dict[Column, float]:
    refused, (start, end) = _with(REFUSED, ours), script.trouble
    failed = [call for call in ours.calls() if call.code not in ("OK", REFUSED)]
    opened = min((call.planned + call.late for call in refused), default=math.inf)
    offered = sum(call.planned + call.late >= opened for call in ours.calls())
    arrived = sum(at >= opened for at in ours.records[0]["arrivals"])
    figures = {
        OPENS: opened - min((call.planned + call.late + call.took for call in failed), default=end),
        REACHING: arrived / offered if offered else 1.0,
        REFUSAL_TIME: stats.quantile((call.took for call in refused), 0.5),
        LATENESS: ours.lateness(),
    }
    if script.steps[-1].takes > script.deadline:
        figures[DEADLINES] = (opened - start) / script.deadline
    return figures
