"""Recovers the server's status when grpcio replaces it.

If a server ends a call while an aio client is writing, as every refusal of a request stream does, the failed
write can set the status to INTERNAL, before or after the real one arrives. A done callback catches a real
status that comes first. Nothing need announce one that comes second, so the call is asked again.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

import grpc
from grpc import aio

from .. import _grpcio

_PAUSES = tuple(0.001 * 2**step for step in range(10))  # a second in all: the status is already on its way


def _now(question: Coroutine[Any, Any, Any]) -> Any:
    """A call that is done answers without suspending. None if this one does not."""
    try:
        question.send(None)
    except StopIteration as answered:
        return answered.value
    question.close()
    return None


class ServerStatus:
    def __init__(self, attempt: Any) -> None:
        self._error: aio.AioRpcError | None = None
        self._arrived = False
        with contextlib.suppress(NotImplementedError):  # what an inner interceptor returned
            attempt.add_done_callback(self._note)

    def _note(self, call: Any) -> None:
        with contextlib.suppress(Exception):  # raised from here, it would keep other callbacks from running
            code, trailers, details = _now(call.code()), _now(call.trailing_metadata()), _now(call.details())
            error = aio.AioRpcError(code, _now(call.initial_metadata()), trailers, details, details)
            if not _grpcio.is_failed_write(error):
                self._error = None if code in (None, grpc.StatusCode.OK) else error
                self._arrived = True

    async def behind(self, error: aio.AioRpcError, attempt: Any) -> aio.AioRpcError:
        if not _grpcio.is_failed_write(error):
            return error
        for pause in _PAUSES:
            if self._arrived:
                break
            await asyncio.sleep(pause)
            self._note(attempt)
        return self._error or error
