"""One service of the chain. It obeys a line at a time on stdin, and ends when that closes."""

import asyncio
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from interceptors import ClientGuard, ServerGuard

from . import policies
from .calls import connect, nap
from .handlers import Handlers
from .vitals import Vitals


class Node:
    def __init__(self, name, ports, seed):
        self._rng = rng = random.Random(seed)
        self._vitals = vitals = Vitals()
        self._clients = {
            other: vitals.guard(ClientGuard, policies.client(rng), other) for other in ports if other > name
        }
        self.handlers = Handlers(
            {other: connect(guard, ports[other]) for other, guard in self._clients.items()}
        )
        self._cap = self.handlers.cap = 4
        self.guard = vitals.guard(ServerGuard, policies.server(rng, self._cap), name)

    def update(self):
        self._cap = self._rng.randint(2, 8)
        self.handlers.cap = max(self.handlers.cap, self._cap)
        self.guard.update(policies.server(self._rng, self._cap))
        for guard in self._clients.values():
            guard.update(policies.client(self._rng))
        return {}

    async def tighten(self):
        """Calls admitted under a higher cap may finish. From then on the lower one must hold."""
        while True:
            await asyncio.sleep(0.02)
            if self.handlers.cap > self._cap:
                compartments = self.guard.snapshot()["compartments"].values()
                if sum(slots["in_use"] for slots in compartments) <= self._cap:
                    self.handlers.cap = self._cap

    def held(self):
        counts = {
            name: getattr(self.handlers, name) for name in ("inside", "most_inside", "served", "over_cap")
        }
        return {**self._vitals.held(), **counts, "wall": time.time()}

    def size(self):
        return self._vitals.size()


async def main(name, ports, seed):
    time.sleep = nap
    node = Node(name, ports, seed)
    pool, services = ThreadPoolExecutor(10), [node.handlers.service(name)]
    if name == "b":
        server = grpc.server(pool, services, [node.guard.interceptor()])
    else:
        server = grpc.aio.server(pool, services, [node.guard.aio_interceptor()])
    server.add_insecure_port(f"127.0.0.1:{ports[name]}")
    server.start() if name == "b" else await server.start()
    tightening = asyncio.create_task(node.tighten())
    while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
        print(json.dumps(getattr(node, command)()), flush=True)
    tightening.cancel()
    server.stop(5).wait() if name == "b" else await server.stop(5)


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))
