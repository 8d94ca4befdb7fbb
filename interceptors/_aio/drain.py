"""Drains an aio server, in a task of its own, which goes on if whoever awaits it is cancelled."""

from __future__ import annotations

import asyncio
import inspect
from typing import Any

import grpc

from .. import _checks as checks
from .. import _log as log
from .._server.drain import STOP_PATIENCE, TICK, Drain


async def drain(
    owner: object, server: grpc.aio.Server, notice: checks.Duration, grace: checks.Duration, health: Any
) -> int:
    if isinstance(server, grpc.Server) or not hasattr(server, "stop"):
        raise checks.wrong("aio_drain: server", server, "a grpc.aio.server (a grpc.server takes drain)")
    drain = Drain.begin(owner, server, notice, grace, health)
    if drain.task is None:
        drain.task = asyncio.create_task(_run(drain, server, health))
    cut: int = await asyncio.shield(drain.task)
    return cut


async def _run(drain: Drain, server: grpc.aio.Server, health: Any) -> int:
    if health is not None:
        await _report_not_serving(health)
    while drain.in_notice():
        await asyncio.sleep(TICK)
    stopping = asyncio.create_task(server.stop(drain.native_grace()))
    await asyncio.sleep(0)
    while drain.in_grace(server, stopped=stopping.done()):
        await asyncio.sleep(TICK)
    cut = drain.count(stopped=stopping.done())
    await asyncio.wait([stopping, asyncio.create_task(server.stop(None))], timeout=STOP_PATIENCE)
    return cut


async def _report_not_serving(health: Any) -> None:
    try:
        if inspect.isawaitable(reporting := health.enter_graceful_shutdown()):
            await reporting
    except Exception:
        log.fault("Reporting NOT_SERVING")
    await asyncio.sleep(TICK)  # for the watches to send it, even with no notice
