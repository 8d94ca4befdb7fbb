"""Runs a handler that is a coroutine function or an async generator."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from time import monotonic, thread_time
from typing import Any

from .. import _shared_limit, _threads
from ..deadline import Exceeded
from .contexts import AsyncContext, WritingContext
from .server_call import AioCall, breathe
from .waiting import Signal

_REDIS = _threads.Workers("guard-redis", most=16, daemon=True)
_END = object()
_CLOSING: set[asyncio.Future[None]] = set()  # a loop holds its tasks weakly


class AsyncCall(AioCall):
    """Each call has a task of its own, so the context variables set here need no undoing."""

    _responses: AsyncGenerator[Any, None] | None = None  # whoever takes it from here closes it
    _held_loop = True

    async def unary(self, request: Any, native: Any, kind: type[AsyncContext] = AsyncContext) -> Any:
        context = kind(native, self)
        scope = self.read_deadline(native.time_remaining())
        try:
            if self.plan.limited:
                await self._admit(native)
            if self.start() is not None:
                await self._refuse(context)
            self.enter_scope(scope)
            try:
                if self.source == "server_policy":
                    response = await self._within_cap(self.behavior(request, context))
                else:
                    response = await self.behavior(request, context)
            except Exception as error:
                if status := self.raised(context, error):
                    await context.abort(*status)
                raise
            self.returned(context)
            return response
        finally:
            if not self.finished or self.ticket is not None:
                self._leave()

    async def writer(self, request: Any, native: Any) -> Any:
        return await self.unary(request, native, WritingContext)

    async def generator(self, request: Any, native: Any) -> AsyncIterator[Any]:
        context = AsyncContext(native, self)
        scope = self.read_deadline(native.time_remaining())
        if (task := asyncio.current_task()) is not None:
            task.add_done_callback(self._task_done)
        if self.plan.limited:
            await self._admit(native)
        if self.start() is not None:
            await self._refuse(context)
        self.enter_scope(scope)
        try:
            self._responses = responses = self.behavior(request, context)
            try:
                async for response in self._each_within_cap(responses) if self.capped else responses:
                    if not self.has_answered:
                        self.answered()
                    yield response
            finally:
                if self._responses is not None:
                    self._responses = None
                    await responses.aclose()
        except Exception as error:
            if status := self.raised(context, error):
                await context.abort(*status)
            raise
        self.returned(context)

    def _task_done(self, _: object) -> None:
        """Cancelled at a yield, a generator is left open. Its slot is held until it has cleaned up."""
        responses, self._responses = self._responses, None
        if responses is None:
            self._leave()
            return
        self.left = True
        _CLOSING.add(closing := asyncio.ensure_future(responses.aclose()))
        closing.add_done_callback(_CLOSING.discard)
        closing.add_done_callback(self._leave)

    async def _admit(self, native: Any) -> None:
        self.check_rate(native)
        if self.needs_shared_rate():
            await self._ask_redis()
        await self.wait_for_slot(self.at)
        if self.plan.sheds:
            self.burn_from = thread_time()
            asyncio.get_running_loop().call_soon(self._loop_turned)

    def _loop_turned(self) -> None:
        self._held_loop = False

    async def _ask_redis(self) -> None:
        patience = 2 * _shared_limit.TIMEOUT
        signal, verdicts, until = Signal(), [], monotonic() + patience

        def ask() -> None:
            if monotonic() < until:
                verdicts.append(self.shared_rate())
                signal.set()

        _REDIS.run(ask)
        await signal.wait(patience)
        if verdicts:
            self.refused = verdicts[0]
        elif self.plan.shared is not None:
            self.plan.shared.failed(TimeoutError(f"no answer in {patience} s"))

    async def _within_cap(self, step: Awaitable[Any]) -> Any:
        limit = asyncio.timeout(self.at - monotonic() if self.capped and self.at is not None else None)
        try:
            async with limit:
                return await step
        except TimeoutError:
            if limit.expired():
                raise Exceeded from None
            raise

    async def _each_within_cap(self, responses: AsyncIterator[Any]) -> AsyncIterator[Any]:
        while (response := await self._within_cap(anext(responses, _END))) is not _END:
            self.check_cap()
            yield response

    def _leave(self, _: object = None) -> None:
        if not self.finished:
            self.left = True
            if self.started is None:
                self.dropped()
            self.finish("CANCELLED")
        if self.burn_from is not None and self.started is not None:
            took = monotonic() - self.started
            # The CPU time is of all tasks, so it tells whether the loop ever rested.
            burnt = took if self._held_loop else thread_time() - self.burn_from
            if burnt > 0.7 * took and (breather := self.breather(burnt)) is not None:
                breathe(breather)
        self.release()
