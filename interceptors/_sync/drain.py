"""Drains a sync server on the caller's thread. It only sleeps, so that thread may be in a signal handler."""

from __future__ import annotations

import inspect
import time
from typing import Any

import grpc

from .. import _checks as checks
from .._log import harmless
from .._server.drain import STOP_PATIENCE, TICK, Drain


def drain(
    owner: object, server: grpc.Server, notice: checks.Duration, grace: checks.Duration, health: Any
) -> int:
    if isinstance(server, grpc.aio.Server) or not hasattr(server, "stop"):
        raise checks.wrong("drain: server", server, "a grpc.server (a grpc.aio.server takes aio_drain)")
    if inspect.iscoroutinefunction(getattr(health, "enter_graceful_shutdown", None)):
        raise checks.wrong("drain: health", health, "a sync HealthServicer, not one from health.aio")
    drain = Drain.begin(owner, server, notice, grace, health)
    if health is not None:
        harmless(health.enter_graceful_shutdown)()
    while drain.in_notice():
        time.sleep(TICK)
    stopped = server.stop(drain.native_grace())
    while drain.in_grace(server, stopped=stopped.is_set()):
        time.sleep(TICK)
    cut = drain.count(stopped=stopped.is_set())
    server.stop(0).wait(STOP_PATIENCE)
    return cut
