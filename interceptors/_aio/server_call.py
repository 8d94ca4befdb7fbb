"""What calls on an aio server share, whatever the kind of their handler."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import Any

from opentelemetry import context as otel

from .._scope import CURRENT, Scope
from .._server.call import ServerCall
from .._server.intake import Breather
from .contexts import AsyncContext, PlainContext
from .waiting import Signal

_TURNS = 8  # more than a call takes from gRPC to the interceptors


class AioCall(ServerCall):
    burn_from: float | None = None

    async def wait_for_slot(self, at: float | None) -> None:
        if self.plan.gate is not None:
            signal = Signal()
            if (patience := self.enter(at, signal.set)) is not None:
                await signal.wait(patience)
                self.stop_waiting()
                self.after_waiting()

    async def refuser(self, request: Any, native: Any) -> None:
        self.read_deadline(native.time_remaining())
        self.start()
        await self._refuse(AsyncContext(native, self))

    async def _refuse(self, context: AsyncContext) -> None:
        assert self.refused is not None
        self.finish(self.refused.code.name)
        self.release()
        await context.abort(self.refused.code, self.refused.details(self.method))

    def enter_scope(self, scope: Scope) -> None:
        CURRENT.set(scope)
        if (self.traced or self.report is not None) and (trace := self.trace_context()) is not None:
            otel.attach(trace)

    def returned(self, context: AsyncContext | PlainContext) -> None:
        good = context.status is None or context.status == "OK"
        if not context.aborted and (context.trailers or self.server_time is not None or not good):
            context.seal(failed=not good)
        if good and not self.has_answered:
            self.answered()
        self.finish(context.status or "OK")

    def raised(self, context: AsyncContext | PlainContext, error: Exception) -> tuple[Any, str] | None:
        """Returns the status to abort with, if the error is not left to gRPC."""
        unset = context.status is None or context.status == "OK"
        status = self.translate(error) if unset and not context.aborted else None
        if status is None and not context.aborted:
            context.seal(failed=True)
        self.finish(status[0].name if status else "UNKNOWN" if unset else str(context.status))
        return status


def breathe(breather: Breather) -> None:
    """Sees a breather to its end, on the running loop.

    It counts turns of the loop. A timer is no shorter than a millisecond on an idle loop, and on a busy one
    is due before a call has had the turns that it needs to come in.
    """
    _turn(breather, _TURNS, monotonic() + Breather.TICK)


def _turn(breather: Breather, turns: int, until: float) -> None:
    if turns > 0 or monotonic() < until:
        asyncio.get_running_loop().call_soon(_turn, breather, turns - 1, until)
    elif not breather.caught_up():
        breathe(breather)
