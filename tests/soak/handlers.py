"""A node's handlers, of every shape and kind. They count themselves, to check the cap and the keys."""

import asyncio
import contextlib
import json
import random
import threading
import time
from collections import deque

import grpc

from interceptors import deadline
from interceptors.idempotency import current_key

from .calls import METHODS, Call, nap
from .policies import SERVICE


class Crash(Exception):
    """Raised on purpose."""


class Order:
    def __init__(self, message):
        order = json.loads(message)
        rng, calm = random.Random(order["seed"]), order["calm"]
        self.work = 0 if calm else rng.choice([0, 0.002, 0.005, 0.02]) if rng.random() < 0.97 else 0.25
        self.burn = 0 if calm or rng.random() < 0.95 else 0.004
        self.fault = None if calm or rng.random() < 0.93 else rng.choice(["abort", "crash", "check"])
        self.onward = Call(rng.getrandbits(32), order["route"], calm=calm) if order["route"] else None
        self.responses = rng.randint(1, 3)

    def compute(self):
        until = time.monotonic() + self.burn
        while time.monotonic() < until:
            pass
        if self.fault == "crash":
            raise Crash
        if self.fault == "check":
            deadline.check()


class Handlers:
    def __init__(self, backends):
        self._backends = backends
        self._lock = threading.RLock()  # the collector may close a generator at any moment
        self.inside = self.most_inside = self.served = self.over_cap = self.cap = 0
        self.keyed = self.ran_twice = 0
        self._keys = deque(maxlen=200)

    @contextlib.contextmanager
    def _counted(self):
        with self._lock:
            self.inside += 1
            self.served += 1
            self.most_inside = max(self.most_inside, self.inside)
            self.over_cap += self.inside > self.cap
            if (key := current_key()) is not None:
                self.keyed += 1
                self.ran_twice += key in self._keys
                self._keys.append(key)
        try:
            yield
        finally:
            with self._lock:
                self.inside -= 1

    def generator(self, request, context):
        with self._counted():
            if (message := request if isinstance(request, bytes) else next(request, None)) is None:
                raise Crash
            order = Order(message)
            nap(order.work)
            order.compute()
            if order.fault == "abort":
                context.abort(grpc.StatusCode.UNAVAILABLE, "on purpose")
            below = order.onward and order.onward.sync(self._backends[order.onward.node][0])
            for _ in range(order.responses):
                yield below[-1] if below else b"end"
                nap(order.work / 4)

    async def async_generator(self, request, context):
        with self._counted():
            if (message := request if isinstance(request, bytes) else await anext(request, None)) is None:
                raise Crash
            order = Order(message)
            await asyncio.sleep(order.work)
            order.compute()
            if order.fault == "abort":
                await context.abort(grpc.StatusCode.UNAVAILABLE, "on purpose")
            below = order.onward and await order.onward.aio(self._backends[order.onward.node][1])
            for _ in range(order.responses):
                yield below[-1] if below else b"end"
                await asyncio.sleep(order.work / 4)

    def function(self, request, context):
        return list(self.generator(request, context))[-1]

    async def coroutine(self, request, context):
        return [response async for response in self.async_generator(request, context)][-1]

    async def writer(self, request, context):
        async with contextlib.aclosing(self.async_generator(request, context)) as responses:
            async for response in responses:
                await context.write(response)

    def service(self, node):
        def handler(method):
            if node == "b" or method.startswith("plain"):
                behavior = self.generator if method.endswith("stream") else self.function
            elif method.startswith("write"):
                behavior = self.writer
            else:
                behavior = self.async_generator if method.endswith("stream") else self.coroutine
            return getattr(grpc, "_".join([*method.split("_")[-2:], "rpc_method_handler"]))(behavior)

        return grpc.method_handlers_generic_handler(SERVICE, {name: handler(name) for name in METHODS[node]})
