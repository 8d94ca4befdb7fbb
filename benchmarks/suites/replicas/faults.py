"""Replicas of which one or all are sick.

The contenders of a setup run three to six at a time against the same replicas, each in a process of its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from ... import stats
from ...fleet import callers, haproxy, replica
from ...fleet.callers import AIO, AIO_HEDGED, HAPROXY, HEDGE_PYTHON, OUTLIERS, ROUND_ROBIN, SYNC, SYNC_HEDGED
from ...fleet.crew import CALLERS
from ...fleet.replica import FAILS, FLAKY, HANGS, KILLED, NARROW, REFUSES, SLOW, TAIL, WELL
from ...lab import Key, Lab, Record, Rounds, steady
from ...tables import KIT, LATENESS, Column, Table, millis, percent

_OURS, _HEDGED = (SYNC, AIO), (SYNC_HEDGED, AIO_HEDGED)
_OTHERS = (ROUND_ROBIN, OUTLIERS, HAPROXY, KIT)
_HEDGERS = (*_HEDGED, AIO, ROUND_ROBIN, HEDGE_PYTHON)
_PAIRED = (SYNC, SYNC_HEDGED, ROUND_ROBIN, AIO, AIO_HEDGED, HEDGE_PYTHON)
_ONSET = 1.0  # seconds of health before a fault
_CAPACITY = 1 / replica.MEDIAN / math.exp(replica.SIGMA**2 / 2)  # of one worker
_HERD = "8 processes, 10 healthy"


class Setup(NamedTuple):
    size: int
    fault: str
    sick: int  # how many of them
    seconds: float  # from the onset
    contenders: tuple[str, ...] = (*_OURS, *_OTHERS)
    rate: float = 120
    heals: float | None = None  # seconds after the onset
    at_once: int = 6  # contenders; fewer where a busy CPU would show in the figure


HEALTHY, HUNG, SLOWER, HEALING = "3 healthy", "1 of 3 hangs", "1 of 3 is 10x slower", "1 of 3 fails for 9 s"
ALL_FLAKY, TAILED = "all 3 fail 30%", "2.5% take 400 ms"
ALL_SLOW, OVERLOADED = "all 3 turn 10x slower", "all 3 at 1.3x capacity"
_BROKEN = {
    f"1 of {n} {fault}": Setup(n, fault, 1, 3) for fault in (FAILS, KILLED, REFUSES) for n in (2, 3, 10)
}
SETUPS = {
    HEALTHY: Setup(3, WELL, 0, 6, at_once=3),
    **_BROKEN,
    HUNG: Setup(3, HANGS, 1, 7),
    SLOWER: Setup(3, SLOW, 1, 10, at_once=3),
    ALL_FLAKY: Setup(3, FLAKY, 3, 6),
    HEALING: Setup(3, FAILS, 1, 22, (*_OURS, OUTLIERS, KIT), heals=9),
    TAILED: Setup(3, TAIL, 3, 15, _HEDGERS),
    ALL_SLOW: Setup(3, SLOW, 3, 5, _HEDGERS),
    OVERLOADED: Setup(3, NARROW, 3, 8, _PAIRED, rate=1.3 * 3 * _CAPACITY, at_once=3),
}

SUCCESS = Column("answered", "{:.2%}", 1, 0.002)
EXTRA = percent("more attempts", -1, 0.01)
P99 = millis("p99")
SICK = percent("to the sick one", 0)
SHUNNED = Column("shunned after", "{:.1f} s", -1, 0.5)
BACK = Column("share back after", "{:.1f} s", -1, 1)
TO_HEALTHY, CUT = Column("p99 to healthy", "{:.2f}x"), Column("p99 cut", "{:.1f}x")
TO_ROUND_ROBIN, TO_UNHEDGED = percent("answered, to round robin", 0), percent("answered, to no hedging", 0)
UNEVEN = percent("farthest from an even share", -1)


async def measure(lab: Lab) -> list[Record]:
    records: list[Record] = []
    for seed in range(lab.rounds(1)):
        for name, setup in SETUPS.items():
            wanted = [
                each for each in setup.contenders if callers.installed(each) and lab.wants((name, each))
            ]
            for first in range(0, len(wanted), setup.at_once):
                chosen = wanted[first : first + setup.at_once]
                runs = await _run(lab, setup, chosen, seed)
                records += [{"key": (name, each), **run} for each, run in zip(chosen, runs, strict=True)]
        for each in (*_OURS, ROUND_ROBIN):
            if lab.wants((_HERD, each)):  # the replicas count by contender, so each record has all arrivals
                one, *_ = await _run(lab, Setup(10, WELL, 0, 3), [each] * 8, seed, alike=False)
                records.append({"key": (_HERD, each), "arrivals": one["arrivals"]})
    return records


async def _run(lab: Lab, setup: Setup, names: list[str], seed: int, *, alike: bool = True) -> list[Record]:
    """Contenders that are `alike` get the same arrivals."""
    replicas = [lab.hosts[n] for n in range(setup.size)]
    clients = [lab.hosts[CALLERS + n] for n in range(len(names))]
    ports = await asyncio.gather(
        *(host(replica.start, f"{seed} {n}", setup.fault == REFUSES) for n, host in enumerate(replicas))
    )
    async with contextlib.AsyncExitStack() as stack:
        targets = dict.fromkeys(names, ports)
        if HAPROXY in names:
            targets[HAPROXY] = [await stack.enter_async_context(haproxy.running(ports))]
        pairs = list(zip(clients, names, strict=True))
        await asyncio.gather(*(host(callers.connect, name, targets[name]) for host, name in pairs))
        began = time.monotonic() + 0.1
        plans = [
            steady(setup.rate, _ONSET + setup.seconds, seed if alike else (seed, n))
            for n in range(len(names))
        ]
        sent = asyncio.gather(
            *(host(callers.run, began, plan) for host, plan in zip(clients, plans, strict=True))
        )
        arrivals = await _make_sick(lab, setup, began)
        calls = await sent
    for host in replicas[len(arrivals) :]:
        arrivals.append(await host(replica.arrivals))
        await host(replica.stop)
    return [
        {
            "calls": {"work": own},
            "arrivals": [
                [round(at - began, 4) for at in each.get(callers.method_of(name), ())] for each in arrivals
            ],
        }
        for name, own in zip(names, calls, strict=True)
    ]


async def _make_sick(lab: Lab, setup: Setup, began: float) -> list[dict[str, list[float]]]:
    """Returns the arrivals of a replica that it has killed."""
    await asyncio.sleep(began + _ONSET - time.monotonic())
    if setup.fault == KILLED:
        host = lab.hosts.pop(0)
        arrivals = await host(replica.arrivals)
        with contextlib.suppress(BrokenProcessPool):
            await host(os._exit, 1)
        return [arrivals]
    await asyncio.gather(*(lab.hosts[n](replica.turn, setup.fault) for n in range(setup.sick)))
    if setup.heals is not None:
        await asyncio.sleep(began + _ONSET + setup.heals - time.monotonic())
        await lab.hosts[0](replica.turn, WELL)
    return []


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    faults = Table("Replicas", [SUCCESS, EXTRA, P99, SICK, LATENESS], _OURS, _OTHERS)
    hedging = Table("Hedging", [SUCCESS, EXTRA, P99, LATENESS], _HEDGED, (ROUND_ROBIN, HEDGE_PYTHON))
    timing = Table("Shunning and recovery", [SHUNNED, BACK], _OURS, _OTHERS)
    for (name, contender, *_), rounds in cells.items():
        if (setup := SETUPS.get(name)) is not None:
            (hedging if HEDGE_PYTHON in setup.contenders else faults).put(
                name, contender, _figures(setup, rounds)
            )
            if name in (HUNG, HEALING):
                timing.put(name, contender, _timing(setup, rounds))

    _compare(faults, TO_HEALTHY, P99, SLOWER, lambda contender: (HEALTHY, contender))
    _compare(faults, TO_ROUND_ROBIN, SUCCESS, ALL_FLAKY, lambda _: (ALL_FLAKY, ROUND_ROBIN))
    _compare(hedging, CUT, P99, TAILED, lambda _: (TAILED, ROUND_ROBIN))
    _compare(
        hedging, TO_UNHEDGED, SUCCESS, OVERLOADED, lambda each: (OVERLOADED, SYNC if SYNC in each else AIO)
    )
    for fault in (FAILS, KILLED, REFUSES):
        broken = Table("", [], rows={key: row for key, row in faults.rows.items() if key[0] in _BROKEN})
        broken.require(f"One replica {fault}: calls answered", _OURS, [SUCCESS], "at least", 0.999, fault)
        broken.require(f"One replica {fault}: more attempts", _OURS, [EXTRA], "at most", 0.05, fault)
        faults.targets += broken.targets
    faults.require("One slow replica does not set the p99", _OURS, [TO_HEALTHY], "at most", 1.5)
    faults.require("A healthy fleet loses nothing", _OURS, [SUCCESS], "at least", 1, HEALTHY)
    faults.require("All replicas fail some calls", _OURS, [TO_ROUND_ROBIN], "at least", 0.95)
    timing.require("A replica that hangs is shunned", _OURS, [SHUNNED], "at most", 2, HUNG)
    timing.require("A replica that recovers has its share back", _OURS, [BACK], "at most", 30)
    hedging.require("Hedging cuts the tail", _HEDGED, [CUT], "at least", 4)
    hedging.require("Hedges stay within their budget", _HEDGED, [EXTRA], "at most", 0.07)
    hedging.require("Hedging loses nothing when all slow down", _HEDGED, [SUCCESS], "at least", 1, ALL_SLOW)
    hedging.require("Hedging keeps goodput under overload", _HEDGED, [TO_UNHEDGED], "at least", 0.95)
    return [faults, timing, _herd(cells), hedging]


def outcomes(calls: list[stats.Call], rounds: Rounds) -> dict[Column, float]:
    """A call that failed counts in the p99 with its whole deadline."""
    return {
        SUCCESS: stats.share(calls, (0, math.inf)),
        P99: stats.quantile((call.took if call.code == "OK" else callers.DEADLINE for call in calls), 0.99),
        LATENESS: rounds.lateness(),
    }


def _figures(setup: Setup, rounds: Rounds) -> dict[Column, float]:
    """Of the calls from the onset."""
    calls = [call for call in rounds.calls() if call.planned >= _ONSET]
    runs, figures = rounds.each("arrivals"), outcomes(calls, rounds)
    figures[EXTRA] = sum(len(each) for run in runs for each in run) / len(rounds.calls()) - 1
    if setup.sick == 1 and setup.heals is None:
        figures[SICK] = sum(at >= _ONSET for run in runs for at in run[0]) / len(calls)
    return figures


def _timing(setup: Setup, rounds: Rounds) -> dict[Column, float]:
    runs, end = rounds.each("arrivals"), _ONSET + setup.seconds

    def share(span: stats.Span) -> float:
        """The sick replica's, as a multiple of an even one."""
        counts = [sum(span[0] <= at < span[1] for run in runs for at in run[n]) for n in range(setup.size)]
        return setup.size * counts[0] / max(1, sum(counts))

    if setup.heals is None:
        return {SHUNNED: stats.recovery(lambda span: -share(span), -0.1, (_ONSET, end))}
    return {BACK: stats.recovery(share, 0.6, (_ONSET + setup.heals, end))}


def _compare(table: Table, ratio: Column, figure: Column, name: str, base: Callable[[str], Key]) -> None:
    """Adds to a setup's rows how one of their figures compares with that of another row."""
    table.columns = [*table.columns[:-1], ratio, table.columns[-1]]
    rows = {tuple(key): row for key, row in table.rows.items()}
    for (setup, contender), row in table.rows.items():
        if setup == name and (other := rows.get(base(contender))) is not None:
            row[ratio] = other[figure] / row[figure] if ratio is CUT else row[figure] / other[figure]


def _herd(cells: dict[Key, Rounds]) -> Table:
    table = Table("Herding", [UNEVEN], _OURS, [ROUND_ROBIN])
    for (name, contender, *_), rounds in cells.items():
        if name == _HERD:
            counts = [sum(map(len, each)) for each in zip(*rounds.each("arrivals"), strict=True)]
            table.put(name, contender, {UNEVEN: max(abs(n / statistics.fmean(counts) - 1) for n in counts)})
    table.require("Clients do not herd", _OURS, [UNEVEN], "at most", 0.2)
    return table
