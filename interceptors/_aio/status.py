"""Reads the status of an aio call that is done, and recovers the server's when grpcio replaces it.

If a server ends a call while an aio client is writing, as every refusal of a request stream does, the failed
write can set the status to INTERNAL, before or after the real one arrives. A done callback catches a real
status that comes first. Nothing need announce one that comes second, so the call is asked again.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc
from grpc import aio

from .._private import executors, grpcio

_PAUSES = tuple(0.001 * 2**step for step in range(10))  # a second in all: the status is already on its way


async def error_of(rpc: Any, *, writes: bool) -> aio.AioRpcError | None:
    """None if it succeeded. This suspends only after a failed write, or for a call that is not grpcio's.

    A call with no `writes` has that status only from a server that passes on a downstream error.
    """
    error = await _error_now(rpc)
    for pause in _PAUSES if writes else ():
        if error is None or not grpcio.is_failed_write(error):
            break
        await asyncio.sleep(pause)
        error = await _error_now(rpc)
    return error


async def _error_now(rpc: Any) -> aio.AioRpcError | None:
    if (code := await rpc.code()) is grpc.StatusCode.OK:
        return None
    headers, trailers = await rpc.initial_metadata(), await rpc.trailing_metadata()
    return aio.AioRpcError(code, headers, trailers, await rpc.details(), await rpc.debug_error_string())


def ran_at_once(coroutine: Coroutine[Any, Any, None]) -> bool:
    """Runs it without a task. If it suspends, it is given up, so it must be safe to begin again."""
    try:
        awaited = coroutine.send(None)
    except StopIteration:
        return True
    if asyncio.isfuture(awaited):
        executors.unblock(awaited)
    coroutine.close()
    return False
