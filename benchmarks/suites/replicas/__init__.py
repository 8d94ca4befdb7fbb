"""Clients that spread calls over replicas in separate processes."""

from __future__ import annotations

import asyncio

from ...lab import Key, Lab, Record, Rounds
from ...tables import Table
from . import cost, faults, keys, workers


async def measure(lab: Lab) -> list[Record]:
    records = await faults.measure(lab)
    lab.close()
    dialling = asyncio.create_task(workers.dialling(lab))  # minutes of next to no load
    records += await workers.measure(lab) + await keys.measure(lab) + await dialling
    lab.close()
    records += await workers.burning(lab)
    lab.close()
    return records + await cost.measure(lab)


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    return [table for part in (faults, workers, keys, cost) for table in part.tables(cells) if table.rows]
