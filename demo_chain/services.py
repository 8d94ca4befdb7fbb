"""The handlers of A, B and C. None passes a timeout on or retries: that is left to the interceptors."""

from __future__ import annotations

import math
import random
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from interceptors import deadline

from .generated import shop_pb2 as shop
from .generated import shop_pb2_grpc as rpc
from .plan import TOKEN_TIME, TOKENS, WORK, WORKERS, Entry

_OWN_WORK = 0.01  # seconds, in every handler but Inventory's
_GIVING_UP = 0.08  # seconds that Inventory spends on a database that is down
_LONGEST_DELAY_MS = 5000


class World:
    """A process's surroundings in one run, and a record of what it did."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder  # for files that end with the process
        self.outage = (math.inf, math.inf)  # Unix times between which Inventory and the receiver fail
        self.on_sigterm: Callable[[], Awaitable[object]] | None = None  # stops the process's server
        self.entries: deque[Entry] = deque(maxlen=100_000)

    @property
    def down(self) -> bool:
        return self.outage[0] <= time.time() < self.outage[1]

    def note(self, kind: str, request_id: int, seconds: float = 0.0) -> None:
        self.entries.append(Entry(kind, request_id, time.time(), seconds))


def _delay(ms: int) -> float:
    return min(ms, _LONGEST_DELAY_MS) / 1000


def _time_left(hop: str) -> list[shop.TimeLeft]:
    left = deadline.remaining()
    return [] if left is None else [shop.TimeLeft(hop=hop, ms=min(round(left * 1000), 2**32 - 1))]


class Gateway(rpc.GatewayServicer):
    def __init__(self, orders: Any) -> None:
        self._orders = orders

    async def Browse(self, request: shop.Item, context: object) -> shop.Stock:
        left = _time_left("A")
        stock = await self._orders.Quote(request)
        return shop.Stock(count=stock.count, time_left=[*left, *stock.time_left])

    async def Pay(self, request: shop.Payment, context: object) -> Any:
        return await self._orders.Pay(request)

    async def Ask(self, request: shop.Question, context: object) -> AsyncIterator[shop.Token]:
        async for token in self._orders.Ask(request):
            yield token


class Orders(rpc.OrdersServicer):
    def __init__(self, inventory: Any, payments: Any, assistant: Any, *, checks: int) -> None:
        self._inventory = inventory
        self._payments = payments
        self._assistant = assistant
        self._checks = checks

    def Quote(self, request: shop.Item, context: object) -> shop.Stock:
        left = _time_left("B")
        time.sleep(_OWN_WORK + _delay(request.trouble.delay_at_b_ms))
        for _ in range(self._checks):
            stock = self._inventory.Check(request)
        return shop.Stock(count=stock.count, time_left=[*left, *stock.time_left])

    def Pay(self, request: shop.Payment, context: object) -> Any:
        time.sleep(_OWN_WORK + _delay(request.trouble.delay_at_b_ms))
        return self._payments.Charge(request)

    def Ask(self, request: shop.Question, context: object) -> Iterator[shop.Token]:
        yield from self._assistant.Generate(request)


class Inventory(rpc.InventoryServicer):
    def __init__(self, world: World) -> None:
        self._world = world
        self._connections = threading.Semaphore(WORKERS)
        self._attempts: Counter[int] = Counter()

    def _unlucky(self, request: shop.Item) -> bool:
        """The same attempts of the same requests fail in every run, so that two runs compare."""
        key = request.id % 4096
        self._attempts[key] += 1
        return random.Random(f"{key}/{self._attempts[key]}").random() < request.trouble.failure_rate

    def Check(self, request: shop.Item, context: grpc.ServicerContext) -> shop.Stock:
        left = _time_left("C")
        if down := self._world.down:
            with self._connections:
                time.sleep(_GIVING_UP)
        if down or self._unlucky(request):
            context.abort(grpc.StatusCode.UNAVAILABLE, "the database is not reachable")
        seconds = WORK + _delay(request.trouble.delay_at_c_ms)
        with self._connections:
            self._world.note("work", request.id, seconds)
            time.sleep(seconds)
        return shop.Stock(count=1 + request.id % 40, time_left=left)


class Catalog(rpc.CatalogServicer):
    def Describe(self, request: shop.Item, context: object) -> shop.Description:
        return shop.Description(text=f"item {request.id}")


class Assistant(rpc.AssistantServicer):
    def __init__(self, world: World) -> None:
        self._world = world

    def Generate(self, request: shop.Question, context: object) -> Iterator[shop.Token]:
        self._world.note("resumed" if request.offset else "asked", request.id)
        for index in range(request.offset, TOKENS):
            time.sleep(TOKEN_TIME)
            yield shop.Token(index=index, text=f"word{index} ")


class Payments(rpc.PaymentsServicer):
    def __init__(self, world: World, record: Callable[[shop.Receipt], None] | None = None) -> None:
        self._world = world
        self._record = record
        self._stalled: deque[int] = deque(maxlen=1000)

    def Charge(self, request: shop.Payment, context: object) -> shop.Receipt:
        time.sleep(_OWN_WORK)
        receipt = shop.Receipt(payment_id=request.id, cents=request.cents)
        self._world.note("charge", request.id)
        if self._record is not None:
            self._record(receipt)
        # Only a payment's first answer is slow, as after a pause for garbage collection.
        if request.trouble.delay_at_c_ms and request.id not in self._stalled:
            self._stalled.append(request.id)
            time.sleep(_delay(request.trouble.delay_at_c_ms))
        return receipt
