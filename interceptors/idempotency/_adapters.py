"""Drives a keyed call, on a thread or on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from ._call import KeyedCall
from ._format import Outcome
from ._leases import STORE_THREADS
from ._run import AsyncContext, PlainContext, Run


def _set_trailers(context: Any, answer: Outcome) -> None:
    if answer.trailers:
        outer = context.trailing_metadata() if hasattr(context, "trailing_metadata") else None
        replayed = dict(answer.trailers)
        kept = [pair for pair in outer or () if pair[0] not in replayed]
        context.set_trailing_metadata((*kept, *answer.trailers))


def on_thread(call: KeyedCall) -> Callable[[Any, Any], Any]:
    """For a sync server, and for a plain `def` handler of an aio server."""

    def deduplicated(request: Any, context: Any) -> Any:
        answer: Outcome | float | None
        answer = call.check_key() or call.identify(call.settings.scope(context), request, context)
        if answer is None:
            while isinstance(answer := call.ask(), float):
                time.sleep(answer)
        if isinstance(answer, Outcome):
            _set_trailers(context, answer)
            ok = answer.code is grpc.StatusCode.OK
            return answer.message() if ok else context.abort(answer.code, answer.details)
        run = Run(call.claim.key)
        with call.renewing(), run.watching():
            run.response = call.behavior(request, PlainContext(context, run))
        call.write(call.to_keep(run))
        if run.aborted:
            return context.abort(run.code, run.details)
        if run.error is not None:
            raise run.error
        return run.response

    return deduplicated


def on_loop(call: KeyedCall, turns: asyncio.Semaphore) -> Callable[[Any, Any], Any]:
    """For a coroutine handler. `turns` bounds the claims that wait for a thread while the store hangs."""

    async def deduplicated(request: Any, context: Any) -> Any:
        answer: Outcome | float | None = call.check_key()
        if answer is None:
            identity = call.settings.scope(context)
            answer = call.identify(
                await identity if inspect.isawaitable(identity) else identity, request, context
            )
        if answer is None:
            while isinstance(answer := await _ask(call, turns), float):
                await asyncio.sleep(answer)
        if isinstance(answer, Outcome):
            _set_trailers(context, answer)
            ok = answer.code is grpc.StatusCode.OK
            return answer.message() if ok else await context.abort(answer.code, answer.details)
        run = Run(call.claim.key)
        await _see_through(asyncio.create_task(_run(call, run, request, context)))
        if run.aborted:
            await context.abort(run.code, run.details)
        if run.error is not None:
            raise run.error
        return run.response

    return deduplicated


def _in_background(function: Callable[[], Any]) -> Future[Any]:
    """`function` must not raise. It runs even if its waiter is cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    variables = contextvars.copy_context()
    STORE_THREADS.run(lambda: future.set_result(variables.run(function)))
    return future


async def _ask(call: KeyedCall, turns: asyncio.Semaphore) -> Any:
    if not call.settings.store._blocks:
        return call.ask()
    await turns.acquire()
    asked = _in_background(call.ask)
    answered = asyncio.wrap_future(asked)
    answered.add_done_callback(lambda _: turns.release())

    def give_back(_: object) -> None:
        if asked.result() is None:
            _in_background(lambda: call.write(None))

    try:
        return await asyncio.shield(answered)
    except asyncio.CancelledError:
        asked.add_done_callback(give_back)
        raise


async def _run(call: KeyedCall, run: Run, request: Any, context: Any) -> None:
    with call.renewing(), run.watching():
        run.response = await call.behavior(request, AsyncContext(context, run))
    outcome = call.to_keep(run)
    if call.settings.store._blocks:
        await asyncio.wrap_future(_in_background(lambda: call.write(outcome)))
    else:
        call.write(outcome)


async def _see_through(task: asyncio.Task[None]) -> None:
    """Puts off a cancellation until `task` has ended, so that a guard's slot is held for as long."""
    try:
        await asyncio.shield(task)
    finally:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
