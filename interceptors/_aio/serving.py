"""The steps that calls on an aio server share, whatever the kind of their handler."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import Any

from .._server import answers
from .._server.call import ServerCall
from .._server.pause import Pause
from .contexts import AsyncContext, PlainContext
from .waiting import Signal

_TURNS = 8  # more than a call takes from gRPC to the interceptors


async def wait(call: ServerCall) -> None:
    """For a call whose `advance` has told it to wait. Returns when it has passed its stages or is refused."""
    while True:
        signal = Signal()
        call.on_wake = signal.set
        if (seconds := call.advance()) is None:
            return
        await signal.wait(seconds)


async def refuse(call: ServerCall, context: AsyncContext) -> None:
    assert call.refused is not None
    code = call.refusal_code
    call.finish(code.name)
    call.release()
    await context.abort(code, call.refused.details(call.method))


def returned(call: ServerCall, context: AsyncContext | PlainContext) -> None:
    status = context.status or "OK"
    good, has_news = status == "OK", call.server_time is not None or call.intake.draining
    if (context.trailers or has_news or not good) and not context.aborted:
        context.seal(failed=not good)
    if good and not call.has_answered:
        call.answered()
    call.finish(status)


def raised(
    call: ServerCall, context: AsyncContext | PlainContext, error: Exception
) -> tuple[Any, str] | None:
    """Returns the status to abort with, if the error is not left to gRPC."""
    unset = context.status is None or context.status == "OK"
    status = answers.status_for(call, error) if unset and not context.aborted else None
    if status is None and not context.aborted:
        context.seal(failed=True)
    call.finish(status[0].name if status else "UNKNOWN" if unset else str(context.status))
    return status


def sit_out(call: ServerCall) -> None:
    """Sees the pause that a call's release has begun to its end, on the running loop.

    It counts turns of the loop. A timer is no shorter than a millisecond on an idle loop, and on a busy one
    is due before a call has had the turns that it needs to come in.
    """
    pause, call.pause = call.pause, None
    if pause is not None:
        _turn(pause, _TURNS, monotonic() + Pause.TICK)


def _turn(pause: Pause, turns: int, until: float) -> None:
    if turns > 0 or monotonic() < until:
        asyncio.get_running_loop().call_soon(_turn, pause, turns - 1, until)
    elif not pause.caught_up():
        _turn(pause, _TURNS, monotonic() + Pause.TICK)
