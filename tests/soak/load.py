"""The callers at the head of the chain: random arrivals, half of them sync and half aio."""

import asyncio
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc

from interceptors import ClientGuard, priority, refusal

from . import policies
from .calls import METHODS, Call, connect
from .chain import PATIENCE

CALM, OVERLOAD = 60, 400  # calls a second
_ROUTES = ("abc", "abc", "ac", "bc", "a", "b")
_MOST_IN_FLIGHT = 200
_THREADS = 32
_LATE = 10  # seconds past its deadline, by when a call counts as hung


class Load:
    def __init__(self, seed, ports, vitals):
        self._rng = rng = random.Random(f"{seed} load")
        self._guards = {name: vitals.guard(ClientGuard, policies.client(rng), name) for name in "ab"}
        self._channels = {name: connect(guard, name, ports) for name, guard in self._guards.items()}
        self._pool = ThreadPoolExecutor(_THREADS)
        self._in_flight = set()
        self.rate, self.outcomes, self.hung = CALM, Counter(), []

    def update(self, rng):
        for guard in self._guards.values():
            guard.update(policies.client(rng))

    async def offer(self):
        rng, due = self._rng, time.monotonic()
        while True:
            due = max(due + rng.expovariate(self.rate), time.monotonic() - 0.2)
            await asyncio.sleep(due - time.monotonic())
            call = Call(rng.getrandbits(32), rng.choice(_ROUTES))
            make = rng.choice([self._sync, self._aio])
            level = rng.choice(["critical", "high", "normal", "normal", "low"])
            if len(self._in_flight) < _MOST_IN_FLIGHT:
                task = asyncio.create_task(self._count(make(call, level)), name=str(vars(call)))
                self._in_flight.add(task)
                task.add_done_callback(self._in_flight.discard)

    async def _sync(self, call, level):
        def make():
            began = time.monotonic()
            try:
                with priority(level):
                    return call.sync(self._channels[call.node][0])
            finally:
                self._check_time(call, began)

        return await asyncio.get_running_loop().run_in_executor(self._pool, make)

    async def _aio(self, call, level):
        began = time.monotonic()
        try:
            with priority(level):
                return await call.aio(self._channels[call.node][1])
        finally:
            self._check_time(call, began)

    def _check_time(self, call, began):
        if call.timeout is not None and time.monotonic() - began > call.timeout + _LATE:
            self.hung.append(str(vars(call)))

    async def _count(self, making):
        try:
            responses = await making
            outcome = "left" if responses is None else "degraded" if policies.DEGRADED in responses else "OK"
        except grpc.RpcError as error:
            outcome = "refused" if refusal(error) else error.code().name
        except (Exception, asyncio.CancelledError) as error:
            outcome = f"unexpected {error!r}"
        self.outcomes[outcome] += 1

    async def drain(self):
        if self._in_flight:
            _, pending = await asyncio.wait(self._in_flight, timeout=PATIENCE)
            self.hung += [task.get_name() for task in pending]

    async def unrecovered(self):
        """The methods of the first hop that cannot get an answer from the end of the chain."""
        methods, until = set(METHODS["a"]), time.monotonic() + PATIENCE
        while methods and time.monotonic() < until:
            for method in sorted(methods):
                call = Call(self._rng.getrandbits(32), "abc", calm=True, method=method)
                try:
                    if (await self._aio(call, "normal"))[-1] == b"end":
                        methods.remove(method)
                except grpc.RpcError:
                    await asyncio.sleep(0.05)
        return sorted(methods)

    async def close(self):
        for sync, aio in self._channels.values():
            sync[0].close()
            sync[2].close()
            for channel in aio:
                await channel.close()
        self._pool.shutdown(wait=False)
