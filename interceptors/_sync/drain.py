"""Drains a sync server on the caller's thread, which may be in a signal handler."""

from __future__ import annotations

import inspect
import threading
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
    if not stopped.is_set():
        _cancel_the_rest(server)
    return cut


def _cancel_the_rest(server: grpc.Server) -> None:
    """Uses another thread, since `stop` may wait for a lock that the interrupted code holds.

    A signal can find `wait_for_termination` holding the lock of its event. The server then cannot finish
    stopping until the signal's handler returns.
    """
    stopping = threading.Thread(target=lambda: server.stop(0).wait(), name="guard-drain", daemon=True)
    stopping.start()
    stopping.join(STOP_PATIENCE)
