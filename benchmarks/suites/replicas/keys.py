"""Affinity beside grpcio's ring hash: cache hits, a hot key, a fifth replica, and whether callers agree."""

from __future__ import annotations

import asyncio
import operator
import random
import statistics

from ...fleet import senders, worker
from ...fleet.callers import AIO, SYNC
from ...fleet.crew import CALLERS, working
from ...fleet.senders import RING_HASH, Sender
from ...lab import NORMAL, Key, Lab, Record, Rounds, steady
from ...tables import LATENESS, Column, Table, percent
from .faults import P99, SUCCESS, outcomes
from .workers import keyed, wanted

CACHED, HOT = "160 keys, 4 caches of 50", "half the calls have one key"
LISTED, ONE_PORT = "1,000 keys, 4 addresses", "1,000 keys, 4 workers on one port"
_SIZE, _KEYS, _SECONDS = 4, 160, 10
_OURS = [Sender(client, affinity=True) for client in (SYNC, AIO)]
_CONNECTED = [each._replace(connections=_SIZE) for each in _OURS]
_RING = Sender(RING_HASH)

HITS, BEHIND = percent("hits"), Column("below ring hash", "{:.1f} points", scale=100)
BUSIEST, TO_RING = Column("busiest, to the mean", "{:.2f}x", -1, 0.1), Column("p99 to ring hash", "{:.2f}x")
MOVED, AGREED = percent("moved by a fifth", -1), percent("two processes agree", 1, 0)


async def measure(lab: Lab) -> list[Record]:
    records = []
    for seed in range(lab.rounds(3)):  # new ports, and so a new place for each key
        for setup in (CACHED, HOT):
            if contenders := wanted(lab, setup, [*_OURS, Sender(AIO), _RING]):
                records += keyed(setup, await _load(lab, setup, contenders, seed))
    for setup, contenders in ((LISTED, [*_OURS, _RING]), (ONE_PORT, _CONNECTED)):
        for sender in wanted(lab, setup, contenders):
            records.append({"key": (setup, sender.name), **await _place(lab, sender)})
    return records


async def _load(lab: Lab, setup: str, contenders: list[Sender], seed: int) -> dict[Sender, Record]:
    hot, draw = setup == HOT, random.Random(seed)
    planned = steady(NORMAL * _SIZE * worker.CAPACITY if hot else 120, _SECONDS, seed)
    keys = ["hot" if hot and draw.random() < 0.5 else f"user-{draw.randrange(_KEYS)}" for _ in planned]
    async with working(lab, _SIZE) as crew:
        targets = {each: [*crew.ports.values()] for each in contenders}
        began = await crew.prepare(len(targets))
        return await crew.send(targets, worker.QUEUES if hot else worker.CACHES, began, planned, keys)


async def _place(lab: Lab, sender: Sender) -> Record:
    """The second process has a hash seed of its own, and lists the addresses backward."""
    keys, shares = [f"user-{n}" for n in range(1000)], sender.connections > 1
    async with working(lab, _SIZE) as crew:

        async def homes(host: int, order: int, sender: Sender = sender) -> list[int]:
            ports = [crew.shared] if shares else [*crew.ports.values()][::order]
            return await lab.hosts[CALLERS + host](senders.homes, sender, ports, keys, 2 * shares)

        one, other = await asyncio.gather(homes(0, 1), homes(1, -1))
        await crew.start(_SIZE)
        later = await homes(0, 1, sender._replace(connections=sender.connections + shares))
    return {"agreed": _same(one, other), "moved": 1 - _same(one, later)}


def _same(one: list[int], other: list[int]) -> float:
    return statistics.fmean(map(operator.eq, one, other))


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    ours = [each.name for each in (*_OURS, *_CONNECTED)]
    hits = Table("Affinity", [HITS, BEHIND], ours, [RING_HASH])
    hot = Table("A hot key", [SUCCESS, BUSIEST, P99, TO_RING, LATENESS], ours, [RING_HASH])
    places = Table("Placing keys", [MOVED, AGREED], ours, [RING_HASH])
    for (setup, contender, *_), rounds in cells.items():
        if setup == CACHED:
            hits.put(setup, contender, {HITS: _hits(rounds)})
        elif setup == HOT:
            busiest = max(
                max(map(len, run)) * len(run) / sum(map(len, run)) for run in rounds.each("arrivals")
            )
            hot.put(setup, contender, outcomes(rounds.calls(), rounds) | {BUSIEST: busiest})
        elif setup in (LISTED, ONE_PORT):
            places.put(
                setup, contender, {MOVED: max(rounds.each("moved")), AGREED: min(rounds.each("agreed"))}
            )
    if ring := hits.rows.get((CACHED, RING_HASH)):
        for row in hits.rows.values():
            row[BEHIND] = ring[HITS] - row[HITS]
    if ring := hot.rows.get((HOT, RING_HASH)):
        for row in hot.rows.values():
            row[TO_RING] = row[P99] / ring[P99]
    hits.require("Affinity hits caches as a ring hash does", ours, [BEHIND], "at most", 0.03)
    hot.require("A hot key overloads no replica", ours, [BUSIEST], "at most", 1.5)
    hot.require("A hot key's p99 beats a ring hash's", ours, [TO_RING], "under", 1)
    places.require("A fifth replica moves few keys", ours, [MOVED], "under", 0.25)
    places.require("Two processes agree on every key", ours, [AGREED], "at least", 1)
    return [hits, hot, places]


def _hits(rounds: Rounds) -> float:
    """A key's first call cannot hit, and is left out."""
    runs = [[arrival for each in run for arrival in each] for run in rounds.each("arrivals")]
    repeats = sum(len(run) - len({key for _, key, _ in run}) for run in runs)
    return float(sum(hit for run in runs for *_, hit in run) / repeats)
