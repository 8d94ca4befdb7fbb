"""The same arrivals at real servers with `Shed()` and with no guard: healthy traffic, and then overload."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from interceptors import Shed

from .. import kinds, replay, stats, stream_kinds
from ..lab import Key, Lab, Record, Rounds
from ..servers import KINDS, SHED
from ..tables import LATENESS, PLAIN, Column, Table, percent
from ..workloads import Workload

_HEALTHY, _OVERLOAD, _SHARED, _PATIENT = "healthy", "overload", "shared", "no deadline"
_FACTORS = (2, 5, 10)
_CALLS_AT_ONCE = 700  # a second, over the cells that run side by side
_MESSAGES_A_CALL = 3  # cost about as much

SENT = Column("calls", "{:.0f}")
ANSWERED = {name: Column(f"answered, {name}", "{:.0f}") for name in (PLAIN, SHED)}
KEPT = percent("share of plain's", 0)
THREADS = Column("most handlers at once on sync, guarded", "{:.0f}")
GOODPUT = {factor: percent(f"goodput at {factor}x") for factor in _FACTORS}
CHEAP, DEAR = percent("cheap calls succeed"), percent("dear goodput, of what is left for it")
FIRST_REFUSAL = {factor: Column(f"first refusal at {factor}x", "{:.1f} s") for factor in (2, 5)}


class _Cell(NamedTuple):
    key: Key  # its group, kind of server, name and contender
    workload: Workload
    end: float
    span: stats.Span = (0, math.inf)


def _cells(seed: int) -> list[_Cell]:
    cells = []
    healthy = kinds.healthy(seed) | stream_kinds.healthy(seed)
    for (name, workload), kind, guard in itertools.product(healthy.items(), KINDS, ANSWERED):
        cells.append(_Cell((_HEALTHY, kind, name, guard), workload, 14))
    for timeout, kind, calm, factor in itertools.product(kinds.HANDLER_TIME, KINDS, (False, True), _FACTORS):
        workload, span = kinds.overload(seed, factor, timeout, calm=calm)
        name = f"{timeout} s deadline, from {'calm' if calm else 'a cold start'}"
        cells.append(_Cell((_OVERLOAD, kind, name, f"{factor}x"), workload, span[1], span))
    for kind, guard in itertools.product(KINDS, ANSWERED):
        workload, span = kinds.cheap_beside_dear(seed)
        cells.append(_Cell((_SHARED, kind, "", guard), workload, span[1] + 2, span))
    for kind, factor in itertools.product(KINDS, FIRST_REFUSAL):
        cells.append(_Cell((_PATIENT, kind, "", f"{factor}x"), kinds.without_deadlines(seed, factor), 15))
    return cells


def _batches(cells: Sequence[_Cell]) -> list[list[_Cell]]:
    """Most of these loads are light and long, so as many as the machine has room for run side by side."""
    batches: list[list[_Cell]] = []
    rate = math.inf
    for cell in sorted(cells, key=lambda cell: (cell.key[0] != _HEALTHY, -cell.end)):
        jobs = cell.workload.jobs
        own = len(jobs) / max(1, jobs[-1].at - jobs[len(jobs) // 2].at) / 2
        own = min(own + sum(len(job.gaps) for job in jobs) / cell.end / _MESSAGES_A_CALL, _CALLS_AT_ONCE / 2)
        own = _CALLS_AT_ONCE if cell.span[0] and cell.end < 5 else own  # short deadlines need a quiet machine
        if (rate := rate + own) > _CALLS_AT_ONCE:
            batches.append([])
            rate = own
        batches[-1].append(cell)
    return batches


async def measure(lab: Lab) -> list[Record]:
    records: list[Record] = []
    for seed in range(lab.rounds(1)):
        cells = [cell for cell in _cells(seed) if lab.wants(cell.key)]
        for batch in _batches(cells):
            hosts = [lab.hosts[2 * (cell.key[1] == "aio") + (cell.key[3] == PLAIN)] for cell in batch]
            ports = [
                await host(replay.start, cell.workload, cell.key[1], None if cell.key[3] == PLAIN else Shed())
                for host, cell in zip(hosts, batch, strict=True)
            ]
            plays = (
                replay.play(port, cell.workload.jobs, cell.end)
                for port, cell in zip(ports, batch, strict=True)
            )
            for host, port, cell, calls in zip(
                hosts, ports, batch, await asyncio.gather(*plays), strict=True
            ):
                flows: dict[str, list[stats.Call]] = {}
                for job, call in zip(cell.workload.jobs, calls, strict=True):
                    flows.setdefault(job.method, []).append(call)
                seconds = {job.method: job.seconds for job in cell.workload.jobs}
                facts = {"span": cell.span, "seconds": seconds, "threads": await host(replay.stop, port)}
                records.append({"key": cell.key, "calls": flows, **facts})
        order = [cell.key for cell in cells]
        records.sort(key=lambda record: order.index(record["key"]))
    return records


def _busy(rounds: Rounds, method: str) -> float:
    """The share of the pool's time that went to this method's answers in time."""
    span, seconds = rounds.each("span")[0], rounds.each("seconds")[0][method]
    answers = len(stats.answers(rounds.calls(method), span)) / len(rounds.records)
    return float(answers * seconds / (span[1] - span[0]) / kinds.SIZE)


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    healthy = Table("Healthy traffic", [SENT, *ANSWERED.values(), KEPT, THREADS, LATENESS])
    overload = Table("Lasting overload", [*GOODPUT.values()])
    shared, patient = Table("A shared pool", [CHEAP, DEAR]), Table("No deadline", [*FIRST_REFUSAL.values()])
    for (group, kind, name, contender), rounds in cells.items():
        calls = [call for method in rounds.each("seconds")[0] for call in rounds.calls(method)]
        if group == _HEALTHY:
            answered = sum(call.code == "OK" for call in calls)
            healthy.put(kind, name, {SENT: len(calls), ANSWERED[contender]: answered})
            if contender == SHED and (plain := healthy.rows[kind, name].get(ANSWERED[PLAIN])):
                healthy.put(kind, name, {KEPT: answered / plain, LATENESS: rounds.lateness()})
                healthy.put(kind, name, {THREADS: max(rounds.each("threads")) or math.nan})
        elif group == _OVERLOAD:
            overload.put(kind, name, {GOODPUT[int(contender[:-1])]: _busy(rounds, "Work")})
        elif group == _SHARED:
            cheap = stats.share(rounds.calls("Cheap"), rounds.each("span")[0])
            shared.put(
                kind, contender, {CHEAP: cheap, DEAR: _busy(rounds, "Dear") / (1 - _busy(rounds, "Cheap"))}
            )
        else:
            first = min(
                (call.planned + call.took for call in calls if call.code == "REFUSED"), default=math.inf
            )
            patient.put(kind, SHED, {FIRST_REFUSAL[int(contender[:-1])]: first})
    names = [name for _, name in (*healthy.rows, *overload.rows)]
    healthy.require(
        "Shed: answers beside plain grpcio's, on healthy traffic", names, [KEPT], "at least", 0.99
    )
    overload.require(
        "Shed: goodput after five deadlines of overload", names, overload.columns, "at least", 0.9
    )
    shared.require("Shed: a cheap method beside an overloaded dear one", [SHED], [CHEAP], "at least", 0.95)
    shared.require("Shed: the dear method's goodput", [SHED], [DEAR], "at least", 0.8)
    patient.require("Shed: overload with no deadline is shed", [SHED], patient.columns, "at most", 10)
    return [table for table in (healthy, overload, shared, patient) if table.rows]
