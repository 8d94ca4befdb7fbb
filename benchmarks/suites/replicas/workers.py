"""Several worker processes behind one address: reaching them all, restarting them, and the dials it takes."""

from __future__ import annotations

import asyncio
import itertools
import math
import statistics
import time
from contextlib import AsyncExitStack
from functools import partial

from ... import stats
from ...fleet import callers, haproxy, senders, worker
from ...fleet.callers import AIO, HAPROXY, SYNC
from ...fleet.crew import CALLERS, working
from ...fleet.senders import MANY, Sender
from ...lab import NORMAL, Cell, Key, Lab, Record, Rounds, steady
from ...tables import LATENESS, PLAIN, Column, Table
from .faults import P99, SUCCESS, UNEVEN, outcomes

ONE_PORT, PROXIED = "4 workers on one port", "4 workers behind HAProxy in TCP mode"
RESTARTED, BURNING, ALONE = "4 workers restart in turn", "2 workers burn CPU", "1 worker"
_SIZE, _SECONDS = 4, 12
_NOTICE, _PAUSE = 2.0, 1.5  # seconds of each drain, and between one worker's start and the next drain
_RESTART_SECONDS = 24
_DIAL_SECONDS = 150
_DIAL_HOSTS = 200  # the first of them, apart from those of the parts that run meanwhile


def _ours(connections: int) -> list[Sender]:
    return [Sender(SYNC, connections), Sender(AIO, connections)]


_BY_HAND = {sender: Sender(sender.client) for sender in _ours(2)}

REACHED = Column("all reached after", "{:.1f} s", -1, 0.5)
FAILED, NEW = Column("calls failed", "{:.0f}", -1), Column("new workers reached", "{:.0f}", 1)
TIMED_OUT = Column("of them, too slow", "{:.0f}")
RATE, TO_BY_HAND = Column("calls a second", "{:.0f}"), Column("to addresses by hand", "{:.1%}")
DIALS, LAST_DIALS = Column("dials in all", "{:.0f}"), Column("a minute, at the end", "{:.2f}")


def wanted(lab: Lab, setup: str, contenders: list[Sender]) -> list[Sender]:
    return [each for each in contenders if callers.installed(each.client) and lab.wants((setup, each.name))]


def keyed(setup: str, records: dict[Sender, Record]) -> list[Record]:
    return [{"key": (setup, sender.name), **record} for sender, record in records.items()]


async def measure(lab: Lab) -> list[Record]:
    records = []
    spreading = [*_ours(_SIZE), Sender(MANY), Sender(HAPROXY)]
    # A plain channel runs alone, as the worker that it overloads would be slow for the others too.
    for seed, group in ((0, [Sender(PLAIN)]), *((seed, spreading) for seed in range(lab.rounds(2)))):
        for setup in (ONE_PORT, PROXIED) if haproxy.PROGRAM else (ONE_PORT,):
            if contenders := wanted(lab, setup, group):
                records += keyed(setup, await _reach(lab, setup, contenders, seed))
    if contenders := wanted(lab, RESTARTED, [*_ours(_SIZE), Sender(PLAIN), Sender(MANY)]):
        records += keyed(RESTARTED, await _restart(lab, contenders))
    return records


async def _reach(lab: Lab, setup: str, contenders: list[Sender], seed: int) -> dict[Sender, Record]:
    async with working(lab, _SIZE) as crew, AsyncExitStack() as stack:
        ports, port = [*crew.ports.values()], crew.shared
        if setup == PROXIED:
            port = await stack.enter_async_context(haproxy.running(ports, each_call=False))
        targets = {each: [port] for each in contenders}
        if Sender(HAPROXY) in targets:
            targets[Sender(HAPROXY)] = [await stack.enter_async_context(haproxy.running(ports))]
        planned = steady(NORMAL * _SIZE * worker.CAPACITY, _SECONDS, seed)
        return await crew.send(targets, worker.QUEUES, await crew.prepare(len(targets)), planned)


async def _restart(lab: Lab, contenders: list[Sender]) -> dict[Sender, Record]:
    """The work does not queue, so a call fails by a restart, or is too slow because the machine is busy."""
    async with working(lab, _SIZE) as crew:
        await asyncio.gather(*(lab.hosts[_SIZE + n](senders.prepare) for n in range(_SIZE)))
        began = await crew.prepare(len(contenders))
        targets = {each: [crew.shared] for each in contenders}
        sent = asyncio.create_task(crew.send(targets, worker.CACHES, began, steady(70, _RESTART_SECONDS, 0)))
        for old in range(_SIZE):
            await asyncio.sleep(_PAUSE)
            await crew.stop(old, _NOTICE)
            await crew.start(_SIZE + old)
        if sent.done():
            raise RuntimeError("The calls ended before the restarts did. Is the machine busy?")
        return await sent


async def dialling(lab: Lab) -> list[Record]:
    if not (contenders := wanted(lab, ALONE, _ours(8))):
        return []
    host = lab.hosts[_DIAL_HOSTS]

    async def count(number: int, sender: Sender, port: int) -> Record:
        relay, caller = await host(worker.relay, port), lab.hosts[_DIAL_HOSTS + 1 + number]
        await caller(senders.prepare)
        began = time.monotonic()
        await caller(senders.run, sender, [relay], worker.NOTHING, began, range(_DIAL_SECONDS + 1))
        return {
            "key": (ALONE, sender.name),
            "dials": [at - began for at in await host(worker.accepted, relay)],
        }

    async with working(lab, 1, _DIAL_HOSTS) as crew:
        return await asyncio.gather(*(count(n, each, crew.shared) for n, each in enumerate(contenders)))


async def burning(lab: Lab) -> list[Record]:
    if not lab.wants((BURNING,)):
        return []

    async def turn(sender: Sender, ports: list[int], seed: int) -> Record:
        return {"rate": await lab.hosts[CALLERS](senders.throughput, sender, ports, 8, 1, 2)}

    async with working(lab, 2) as crew:
        targets = {each: [crew.shared] for each in (*_BY_HAND, Sender(PLAIN))}
        targets |= {each: [*crew.ports.values()] for each in _BY_HAND.values()}
        cells: dict[Key, Cell] = {
            (BURNING, each.name): partial(turn, each, ports) for each, ports in targets.items()
        }
        return await lab.interleave(cells, 3, select=False)


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    ours, others = [each.name for each in _ours(_SIZE)], (PLAIN, MANY, HAPROXY)
    reach = Table("Workers behind one address", [SUCCESS, P99, UNEVEN, REACHED, LATENESS], ours, others)
    restart = Table("Restarting workers", [FAILED, TIMED_OUT, NEW, LATENESS], ours, others)
    burn, dials = Table("Workers that burn CPU", [RATE, TO_BY_HAND]), Table("Dialling", [DIALS, LAST_DIALS])
    for (setup, contender, *_), rounds in sorted(cells.items(), key=lambda cell: cell[0][1] == PLAIN):
        if setup in (ONE_PORT, PROXIED):
            reach.put(setup, contender, outcomes(rounds.calls(), rounds) | _spread(rounds))
        elif setup == RESTARTED:
            new = min(sum(map(bool, run[_SIZE:])) for run in rounds.each("arrivals"))
            codes = [call.code for call in rounds.calls() if call.code != "OK"]
            slow = sum(code in ("DEADLINE_EXCEEDED", "LATE") for code in codes)
            restart.put(
                setup, contender, {FAILED: len(codes), TIMED_OUT: slow, NEW: new, LATENESS: rounds.lateness()}
            )
        elif setup == BURNING:
            burn.put(setup, *_burnt(contender, cells))
        elif setup == ALONE:
            (times,) = rounds.each("dials")
            dials.put(setup, contender, {DIALS: len(times), LAST_DIALS: last_rate(times)})
    reach.require("Every worker is reached", ours, [REACHED], "at most", 2)
    reach.require("Workers get even shares", ours, [UNEVEN], "at most", 0.2)
    reach.require("Workers at 70% load answer", ours, [SUCCESS], "at least", 0.99)
    restart.require("Restarting workers fails no call", ours, [FAILED], "at most", 0)
    burn.require("Workers' cores are used", [each.name for each in _BY_HAND], [TO_BY_HAND], "at least", 0.9)
    dials.require(
        "Dials a minute, with one process", [each.name for each in _ours(8)], [LAST_DIALS], "under", 1
    )
    return [reach, restart, burn, dials]


def _spread(rounds: Rounds) -> dict[Column, float]:
    """Of the worst round."""
    runs = rounds.each("arrivals")
    return {
        UNEVEN: max(abs(len(each) * len(run) / sum(map(len, run)) - 1) for run in runs for each in run),
        REACHED: max(each[0][0] if each else math.inf for run in runs for each in run),
    }


def _burnt(contender: str, cells: dict[Key, Rounds]) -> tuple[str, dict[Column, float]]:
    rates = cells[BURNING, contender].each("rate")
    figures = {RATE: statistics.median(rates)}
    for ours, by_hand in _BY_HAND.items():
        if contender == by_hand.name:
            return f"{contender}, addresses by hand", figures
        if contender == ours.name:
            figures[TO_BY_HAND] = stats.ratio(rates, cells[BURNING, by_hand.name].each("rate"))[0]
    return contender, figures


def last_rate(times: list[float]) -> float:
    """Dials a minute: the last burst of them, over the pause before it. NaN if there was no pause."""
    for count, (later, earlier) in enumerate(itertools.pairwise(reversed(times)), 1):
        if later - earlier > 1:
            return 60 * count / (later - earlier)
    return math.nan
