"""Runs a call that has an idempotency key, on a thread or on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from ._call import KeyedCall, views
from ._format import Outcome
from ._run import AsyncContext, PlainContext, Run, SyncContext


class _Aborted(grpc.aio.AbortError):
    """Stops a plain `def` handler where grpcio's `abort` did not raise, as in its older releases."""


def on_thread(call: KeyedCall, *, aio: bool) -> Callable[[Any, Any], Any]:
    """For a sync server, and for a plain `def` handler of an aio server."""

    def deduplicated(request: Any, context: Any) -> Any:
        call.answer.begin(context)
        answer: Outcome | float | None
        answer = call.check_key() or call.identify(
            [*map(call.settings.scope, views(context))], request, context
        )
        if answer is None:
            while isinstance(answer := _ask_on_thread(call), float):
                time.sleep(answer)
        if isinstance(answer, Outcome):
            call.answer.prepare(answer)
            ok = answer.code is grpc.StatusCode.OK
            return answer.message() if ok else context.abort(answer.code, answer.details)
        call.answer.detect_wrappers(on_loop=False)
        run = Run(call.claim.key)

        def send_abort() -> None:
            _wait_on_thread(call, call.keep(run, ended=False))
            try:
                if not call.answer.caller_left():  # once it has left, grpcio has freed the call
                    context.abort(run.code, run.details)
            finally:
                call.answer.aborted()
            raise _Aborted("Locally aborted.")

        noting = PlainContext(context, run, send_abort) if aio else SyncContext(context, run)
        with call.renewing(), run.watching():
            run.response = call.behavior(request, noting)
        _wait_on_thread(call, call.keep(run))
        call.returning(run)
        return None if isinstance(run.error, _Aborted) else run.result()

    return deduplicated


def _ask_on_thread(call: KeyedCall) -> Any:
    if not call.settings.store._blocks or (remaining := call.remaining()) is None:
        return call.ask()
    asked = call.settings.claims.submit(call.ask)
    try:
        return asked.result(remaining)
    except TimeoutError:
        return call.give_up(asked)


def _wait_on_thread(call: KeyedCall, written: Future[None]) -> None:
    with contextlib.suppress(TimeoutError):
        written.result(call.write_wait())


def on_loop(call: KeyedCall) -> Callable[[Any, Any], Any]:
    """For a coroutine handler."""

    async def deduplicated(request: Any, context: Any) -> Any:
        call.answer.begin(context)
        answer: Outcome | float | None = call.check_key()
        if answer is None:
            found = map(call.settings.scope, views(context))
            identities = [await each if inspect.isawaitable(each) else each for each in found]
            answer = call.identify(identities, request, context)
        if answer is None:
            while isinstance(answer := await _ask(call), float):
                await asyncio.sleep(answer)
        if isinstance(answer, Outcome):
            call.answer.prepare(answer)
            ok = answer.code is grpc.StatusCode.OK
            return answer.message() if ok else await context.abort(answer.code, answer.details)
        call.answer.detect_wrappers(on_loop=True)
        run = Run(call.claim.key)
        # The handler gets a task of its own, which a cancellation does not reach. This task waits for it
        # all the same, so that a guard's slot is held for as long as the handler runs.
        handling = asyncio.create_task(_run(call, run, request, context))
        try:
            await asyncio.shield(handling)
        except asyncio.CancelledError:
            call.answer.interrupted = True
            while not handling.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([handling])
            # Outer interceptors still get the handler's error, since its status is what a repeat needs.
            if run.error is None or run.code is not grpc.StatusCode.OK or not call.answer.wrapped:
                raise
        finally:
            call.returning(run)
        return run.result()

    return deduplicated


async def _ask(call: KeyedCall) -> Any:
    if not call.settings.store._blocks:
        return call.ask()
    asked = call.settings.claims.submit(call.ask)
    try:
        return await asyncio.wrap_future(asked)
    except asyncio.CancelledError:
        call.give_up(asked)
        raise


async def _run(call: KeyedCall, run: Run, request: Any, context: Any) -> None:
    async def send_abort() -> None:
        await _wait(call, call.keep(run, ended=False))
        try:
            if call.answer.caller_left():
                raise grpc.aio.AbortError("Locally aborted.")
            await context.abort(run.code, run.details)
        finally:
            call.answer.aborted()

    with call.renewing(), run.watching():
        run.response = await call.behavior(request, AsyncContext(context, run, send_abort))
    await _wait(call, call.keep(run))


async def _wait(call: KeyedCall, written: Future[None]) -> None:
    if not written.done():
        await asyncio.wait([asyncio.wrap_future(written)], timeout=call.write_wait())
