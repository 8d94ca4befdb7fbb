"""Sends calls on a schedule, whether or not earlier ones were answered, as independent users do."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import grpc

import interceptors

from .generated import shop_pb2 as shop
from .generated import shop_pb2_grpc as rpc
from .plan import DEADLINE, Hop
from .telemetry import TRACER
from .wiring import aio_channel, stub

TENANT_KEY = "x-tenant"


@dataclass(frozen=True)
class Traffic:
    """Evenly spaced calls of one kind. Times are seconds from the start of the run."""

    start: float
    end: float
    rate: float
    method: Literal["Browse", "Pay", "Describe", "Ask"] = "Browse"
    label: str = ""
    deadline: float | None = DEADLINE
    priority: Literal["critical", "low"] | None = None
    tenant: str | None = None
    items: int | None = None  # ask for this many items in turn, not for a new one each time
    delay_at_b: float = 0.0
    delay_at_c: float = 0.0
    failure_rate: float = 0.0

    def times(self) -> list[float]:
        return [self.start + (n + 0.5) / self.rate for n in range(round((self.end - self.start) * self.rate))]

    def request(self, number: int) -> shop.Item | shop.Payment | shop.Question:
        if self.method == "Ask":
            return shop.Question(id=number)
        trouble = shop.Trouble(
            delay_at_b_ms=round(self.delay_at_b * 1000),
            delay_at_c_ms=round(self.delay_at_c * 1000),
            failure_rate=self.failure_rate,
        )
        if self.method == "Pay":
            return shop.Payment(id=number, cents=2500, trouble=trouble)
        return shop.Item(id=number % self.items if self.items else number, trouble=trouble)


class Call(NamedTuple):
    """What the client saw. Times are seconds from the start of the run."""

    id: int
    traffic: Traffic
    due: float
    sent: float
    ended: float
    status: str
    degraded: bool = False
    trace_id: int = 0  # 0 if not sampled
    tokens: tuple[tuple[int, float], ...] = ()  # of a stream: each one's index, and when it came

    @property
    def answered(self) -> bool:
        return self.status == "OK"


class Client:
    def __init__(self, gateway: Any, catalog: Any) -> None:
        self._methods = {
            "Browse": gateway.Browse,
            "Pay": gateway.Pay,
            "Ask": gateway.Ask,
            "Describe": catalog.Describe,
        }

    @classmethod
    async def connect(cls, stack: AsyncExitStack, hop: Hop, addresses: dict[str, str]) -> Self:
        gateway = stub(rpc.GatewayStub, await aio_channel(stack, hop, addresses["A"], "A"))
        return cls(gateway, stub(rpc.CatalogStub, await aio_channel(stack, hop, addresses["C"], "C")))

    async def send(self, traffic: Iterable[Traffic], began: float) -> list[Call]:
        """`began` is the Unix time of the run's start."""
        origin = time.monotonic() - (time.time() - began)
        schedule = sorted(((due, kind) for kind in traffic for due in kind.times()), key=lambda pair: pair[0])
        async with asyncio.TaskGroup() as group:
            tasks = []
            for number, (due, kind) in enumerate(schedule, 1):
                await asyncio.sleep(origin + due - time.monotonic())
                tasks.append(group.create_task(self._call(number, kind, due, origin)))
        return [task.result() for task in tasks]

    async def _call(self, number: int, traffic: Traffic, due: float, origin: float) -> Call:
        request, sent, degraded = traffic.request(number), time.monotonic() - origin, False
        tokens: tuple[tuple[int, float], ...] = ()
        with (
            TRACER.start_as_current_span("request") as span,
            interceptors.priority(traffic.priority) if traffic.priority else nullcontext(),
        ):
            metadata = ((TENANT_KEY, traffic.tenant),) if traffic.tenant else None
            call = self._methods[traffic.method](request, timeout=traffic.deadline, metadata=metadata)
            try:
                if traffic.method == "Ask":
                    async for token in call:
                        tokens += ((token.index, time.monotonic() - origin),)
                else:
                    await call
                status, degraded = "OK", "x-degraded" in await call.trailing_metadata()
            except grpc.aio.AioRpcError as error:
                status = error.code().name
            trace_id = span.get_span_context().trace_id if span.is_recording() else 0
        ended = time.monotonic() - origin
        if status == "OK" and traffic.deadline is not None and ended - sent > traffic.deadline:
            status = "DEADLINE_EXCEEDED"
        return Call(request.id, traffic, due, sent, ended, status, degraded, trace_id, tokens)
