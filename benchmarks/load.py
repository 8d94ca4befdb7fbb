"""The load generator. It is open-loop: a call goes at its planned time, whatever became of the others."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import grpc

from interceptors import refusal

from . import clients, servers
from .stats import DEADLINE, Call
from .tables import PLAIN


@dataclass(frozen=True)
class Flow:
    """Calls of one kind, on a channel of their own."""

    port: int
    planned: Sequence[float]
    client: str = PLAIN
    method: str = servers.WORK
    metadata: tuple[tuple[str, str], ...] = ()
    deadline: float | None = DEADLINE
    breakers: bool = True


async def send(
    flows: dict[str, Flow], end: float | None, during: Callable[[], Awaitable[None]] | None = None
) -> dict[str, Any]:
    """Runs the flows until `end`, or with None until every call has ended. `during` starts with them."""
    async with AsyncExitStack() as stack:
        stubs: dict[str, Any] = {}
        for name, flow in flows.items():
            channel = clients.aio_channel(flow.client, flow.port, breakers=flow.breakers)
            stack.push_async_callback(channel.close, None)
            await asyncio.wait_for(channel.channel_ready(), 30)
            stubs[name] = channel.unary_unary(flow.method)
        plan = sorted((at, name) for name, flow in flows.items() for at in flow.planned)
        calls: dict[str, list[Call]] = {name: [] for name in flows}
        gc.collect()
        gc.freeze()
        gc.disable()  # a collection would make the generator late
        stack.callback(gc.enable)
        began = time.monotonic()
        tasks: list[asyncio.Future[None]] = [asyncio.ensure_future(during())] if during else []
        for at, name in plan:
            await asyncio.sleep(began + at - time.monotonic())
            tasks.append(asyncio.create_task(_call(stubs[name], flows[name], began, at, calls[name])))
        if end is not None:
            await asyncio.sleep(began + end - time.monotonic())
            for task in tasks:
                task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
    return {"began": began, "calls": calls}


async def _call(stub: Any, flow: Flow, began: float, planned: float, calls: list[Call]) -> None:
    late, code = time.monotonic() - began - planned, "OPEN"
    try:
        await stub(b"", timeout=flow.deadline and flow.deadline - late, metadata=flow.metadata)
        code = "OK"
    except grpc.aio.AioRpcError as error:
        code = error.code().name
        if code == "DEADLINE_EXCEEDED" and refusal(error):
            code = "REFUSED"
    finally:
        took = time.monotonic() - began - planned
        if code == "OK" and flow.deadline is not None and took > flow.deadline:
            code = "LATE"
        calls.append(Call(round(planned, 5), round(late, 5), round(took, 5), code))


async def capacity(port: int, count: int) -> float:
    """Calls a second that a server answers when it always has work and no call has a deadline."""
    callers = 2 * servers.WORKERS
    ends: list[float] = []
    async with clients.aio_channel(PLAIN, port) as channel:
        stub: Any = channel.unary_unary(servers.WORK)

        async def caller() -> None:
            while len(ends) <= callers + count:
                await stub(b"", wait_for_ready=True)
                ends.append(time.monotonic())

        await asyncio.gather(*(caller() for _ in range(callers)))
    return count / (ends[callers + count] - ends[callers])
