"""One service of the chain. It obeys a line at a time on stdin, and drains when that closes."""

import asyncio
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import redis

from interceptors import ClientGuard, ServerGuard
from interceptors.idempotency import Deduplicator, RedisStore

from . import policies
from .calls import REPLICAS, connect, nap
from .handlers import Handlers
from .vitals import Vitals


class Node:
    def __init__(self, name, ports, redis_url, seed):
        self._redis = None, redis_url, redis.Redis.from_url(redis_url)
        self._rng = rng = random.Random(seed)
        self._vitals = vitals = Vitals()
        self._clients = {
            other: vitals.guard(ClientGuard, policies.client(rng), other)
            for other in REPLICAS
            if other > name
        }
        self.handlers = Handlers(
            {other: connect(guard, other, ports) for other, guard in self._clients.items()}
        )
        self._cap = self.handlers.cap = 4
        self.guard = vitals.guard(ServerGuard, policies.server(rng, self._cap, self._redis), name)
        methods = [f"{policies.SERVICE}/{method}" for method in policies.UNARY]
        self.keys = Deduplicator(methods, RedisStore(redis_url), scope=lambda context: "all", ttl=60)

    def update(self):
        self._cap = self._rng.randint(2, 8)
        self.handlers.cap = max(self.handlers.cap, self._cap)
        self.guard.update(policies.server(self._rng, self._cap, self._redis))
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
        names = "inside", "most_inside", "served", "over_cap", "keyed", "ran_twice"
        counts = {name: getattr(self.handlers, name) for name in names}
        return {**self._vitals.held(), **counts, "wall": time.time()}

    def size(self):
        return self._vitals.size()


async def main(name, ports, redis_url, seed):
    time.sleep = nap
    node = Node(name, ports, redis_url, seed)
    pool, services = ThreadPoolExecutor(10), [node.handlers.service(name)]
    if name == "b":
        server = grpc.server(pool, services, [node.guard.interceptor(), node.keys.interceptor()])
    else:
        server = grpc.aio.server(pool, services, [node.guard.aio_interceptor(), node.keys.aio_interceptor()])
    server.add_insecure_port(f"127.0.0.1:{ports[name]}")
    server.start() if name == "b" else await server.start()
    tightening = asyncio.create_task(node.tighten())
    while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
        print(json.dumps(getattr(node, command)()), flush=True)
    tightening.cancel()
    if name == "b":
        await asyncio.to_thread(node.guard.drain, server, notice=0.3, grace=2)
    else:
        await node.guard.aio_drain(server, notice=0.3, grace=2)


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))
