"""Starts and stops worker processes, and has contenders call them."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from ..lab import Lab, Record
from . import senders, worker
from .senders import Sender
from .worker import Arrival

CALLERS = 100  # the number of the first caller's host; those below are workers


class Crew:
    def __init__(self, lab: Lab, shared: int) -> None:
        self._lab = lab
        self.shared = shared  # the port that they all listen on
        self.ports: dict[int, int] = {}  # each one's own, by the number of its host
        self._arrivals: list[dict[str, list[Arrival]]] = []  # of those that have stopped

    async def start(self, *hosts: int) -> None:
        ports = await asyncio.gather(*(self._lab.hosts[n](worker.start, self.shared) for n in hosts))
        self.ports.update(zip(hosts, ports, strict=True))

    async def stop(self, host: int, notice: float = 0) -> None:
        del self.ports[host]
        self._arrivals.append(await self._lab.hosts[host](worker.stop, notice))

    async def prepare(self, callers: int) -> float:
        """Returns a time at which they can begin."""
        await asyncio.gather(*(self._lab.hosts[CALLERS + n](senders.prepare) for n in range(callers)))
        return time.monotonic() + 0.1

    async def send(
        self,
        targets: Mapping[Sender, Sequence[int]],
        request: bytes,
        began: float,
        planned: Sequence[float],
        keys: Sequence[str] = (),
    ) -> dict[Sender, Record]:
        """All at once. Then the workers stop. A record has each one's arrivals, in the order of stopping."""
        sent = await asyncio.gather(
            *(
                self._lab.hosts[CALLERS + n](senders.run, sender, ports, request, began, planned, keys)
                for n, (sender, ports) in enumerate(targets.items())
            )
        )
        for host in list(self.ports):
            await self.stop(host)
        return {
            sender: {
                "calls": {"work": calls},
                "arrivals": [
                    [(round(at - began, 4), key, hit) for at, key, hit in each.get(sender.method, ())]
                    for each in self._arrivals
                ],
            }
            for sender, calls in zip(targets, sent, strict=True)
        }


@asynccontextmanager
async def working(lab: Lab, size: int, first: int = 0) -> AsyncIterator[Crew]:
    with socket.socket() as reserved:  # it does not listen, so it gets no connection
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        crew = Crew(lab, reserved.getsockname()[1])
        await crew.start(*range(first, first + size))
        yield crew
        for host in list(crew.ports):
            await crew.stop(host)
