"""What the caller holds of an aio call. Each operation goes to grpcio's own call for the current attempt."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from functools import partial
from operator import methodcaller
from typing import Any

from grpc import aio

from .._client.attempt import REQUEST_STREAM, Attempt
from .._private import grpcio
from .._refusals import forget_frames
from .driver import Driver
from .outcomes import noted
from .status import error_of, ran_at_once

_MISUSE = (aio.UsageError, asyncio.InvalidStateError)  # these say nothing of the attempt
_READ = methodcaller("read")


class _Handle:
    """The driver refers to it only through done callbacks, so `__del__` runs when the caller drops it."""

    _channel = None  # an older grpcio's `close` looks for it on any call that a task is running

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver.rpc, name) if name != "_driver" else object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return "<guarded RPC between attempts>" if self._driver.rpc is None else repr(self._driver.rpc)

    def done(self) -> bool:
        return self._driver.over and bool(self._driver.rpc.done())

    def cancelled(self) -> bool:
        return self._driver.over and bool(self._driver.rpc.cancelled())

    def cancel(self) -> bool:
        return self._driver.cancel()

    def time_remaining(self) -> float | None:
        return self._driver.call.time_remaining()

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if self._driver.over and self.done():
            callback(self)
        else:
            self._driver.add_callback(partial(contextvars.copy_context().run, callback, self))

    async def code(self) -> Any:
        return await (await self._driver.final()).code()

    async def details(self) -> Any:
        final = await self._driver.final()
        return self._driver.details or await final.details()

    async def debug_error_string(self) -> Any:
        return await (await self._driver.final()).debug_error_string()

    async def trailing_metadata(self) -> Any:
        return await (await self._driver.final()).trailing_metadata()

    async def initial_metadata(self) -> Any:
        """The caller sees one attempt only, so the one whose headers it gets is the last."""
        driver = self._driver
        if driver.first_to_answer is not None:
            return await driver.first_to_answer.initial_metadata()
        while True:
            while driver.rpc is None:
                await driver.changed()
            attempt, rpc = driver.attempt, driver.rpc
            headers = await rpc.initial_metadata()
            if attempt is not None and not driver.call.shape:  # they came with the status
                while attempt is driver.attempt:
                    await driver.changed()
            elif attempt is not None and driver.call.replaceable and not headers:
                await driver.await_status(attempt)
            if rpc is driver.rpc:
                driver.commit()
                return headers

    async def wait_for_connection(self) -> None:
        await self._do(methodcaller("wait_for_connection"))

    async def _do(self, operation: Callable[[Any], Awaitable[Any]], *, reads: bool = False) -> Any:
        """Does it on each attempt in turn, until it works or there is no other."""
        driver = self._driver
        call = driver.call
        while True:
            attempt, rpc = driver.attempt, driver.rpc
            if rpc is None:
                driver.want_the_rest(reads=True)
                await self._change()
                continue
            first = reads and attempt is not None and attempt.latency is None
            if first:
                asked_at = call.clock() if call.shape else None
                if call.shape != REQUEST_STREAM or call.resumer is not None:
                    driver.reading = attempt
            try:
                result = await operation(rpc)
            except BaseException as error:
                if first:
                    driver.reading = None
                await self._recover(attempt, rpc, error, reads=reads)
                continue
            if first and attempt is not None:
                driver.reading = None
                if call.shape and result is not aio.EOF and not driver.over:
                    call.answered(attempt, asked_at)
                    driver.commit()
                    driver.notify()
                    if call.resumer is not None and driver.first_to_answer is None:
                        driver.first_to_answer = rpc
                if rpc.done():
                    driver.ended(attempt)
            if (resumer := call.resumer) is None or not reads:
                return result
            if result is aio.EOF:
                if rpc is driver.rpc or attempt is None or not attempt.moved:
                    return result
                continue
            if resumer.take(attempt, result) or await self._takes(attempt, result):
                return result

    async def _takes(self, attempt: Attempt | None, message: Any) -> bool:
        """Whether the caller gets a message of a stream under `Resume`, once it is no longer held."""
        resumer: Any = self._driver.call.resumer
        while (taken := resumer.take(attempt, message)) is None and not self._driver.over:
            await self._change()
        return bool(taken)

    async def _change(self) -> None:
        """As with grpcio's own calls, cancelling a task that reads, writes or awaits cancels the call."""
        try:
            await self._driver.changed()
        except asyncio.CancelledError:
            self._driver.cancel()
            raise

    async def _recover(self, attempt: Attempt | None, rpc: Any, error: BaseException, *, reads: bool) -> None:
        """Returns if the operation should be done on another rpc, and else raises the caller's error."""
        driver = self._driver
        if isinstance(error, GeneratorExit):
            if attempt is not None and rpc.done():
                driver.ended_unread(attempt)
            raise error
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            lost = rpc is not driver.rpc and (driver.over or (attempt is not None and attempt.moved))
            if lost and task is not None and not task.cancelling():
                return  # it lost to another attempt
            # grpcio cancels the call in these cases too, but leaves it hanging if it has yet to begin.
            if (reads or driver.call.shape != REQUEST_STREAM or rpc.done()) and not driver.over:
                driver.cancel()
        if attempt is not None and not attempt.settled and rpc.done():
            driver.ended(attempt)
        if not isinstance(error, Exception) or (isinstance(error, _MISUSE) and rpc is driver.rpc):
            raise error
        writes = driver.call.shape == REQUEST_STREAM
        if writes and isinstance(error, aio.AioRpcError) and grpcio.is_failed_write(error):
            while rpc is driver.rpc and not driver.over:
                await driver.changed()
            error = (driver.status and driver.status.error) or error
        elif attempt is not None:
            driver.failed(attempt, error)
        if rpc is driver.rpc:
            if driver.details and isinstance(error, aio.AioRpcError):
                grpcio.set_details(error, driver.details)
            raise noted(error, driver.refusal)
        forget_frames(error)


class _UnaryResponse(_Handle):
    def __await__(self) -> Generator[Any, None, Any]:
        driver = self._driver
        attempt, rpc = driver.attempt, driver.rpc
        if attempt is not None and not driver.call.shape:  # as `_do`, but cheaper for the common call
            driver.reading = attempt
            try:
                response, trailers = (yield from rpc.__await__()), None
                if attempt.wants_trailers:
                    trailers = yield from rpc.trailing_metadata().__await__()
            except BaseException as error:
                driver.reading = None
                yield from self._recover(attempt, rpc, error, reads=True).__await__()
            else:
                driver.succeeded(attempt, response, trailers)
                return response
        return (yield from self._do(_itself, reads=True).__await__())


def _itself(rpc: Any) -> Any:
    return rpc


class _Reader(_Handle):
    """Iterates over a response stream. Dropping it ends nothing."""

    async def _read_all(self) -> AsyncGenerator[Any, None]:
        source: Any = None
        messages: Any = None

        def read(rpc: Any) -> Any:
            nonlocal source, messages
            if rpc is not source:
                source, messages = rpc, aiter(rpc)
            return anext(messages, aio.EOF)

        driver = self._driver
        resumer = driver.call.resumer
        while (message := await self._do(read, reads=True)) is not aio.EOF:
            yield message
            # As `_do`, but cheaper for the later messages of an attempt.
            while (attempt := driver.attempt) is not None and driver.rpc is source:
                try:
                    message = await messages.__anext__()
                except StopAsyncIteration:
                    break
                except BaseException as fault:
                    await self._recover(attempt, source, fault, reads=True)
                    break
                if resumer is None or resumer.take(attempt, message) or await self._takes(attempt, message):
                    yield message
        # An iterator raises only once, and its error may since have become the call's: no other attempt went.
        if driver.over and driver.call.status != "OK" and not driver.rpc.cancelled():
            await self._raise_final_error()

    async def _raise_final_error(self) -> None:
        """Of a stream that is over. It returns if there is none."""
        if (error := await error_of(await self._driver.final(), writes=False)) is not None:
            grpcio.set_details(error, await self.details())
            raise noted(error, self._driver.refusal)


class _StreamResponse(_Reader):
    _messages: AsyncGenerator[Any, None] | None = None

    def __del__(self) -> None:
        must_end = self._must_end()
        if self._driver.call.committed and (grpcio.DROPPING_CANCELS or must_end):
            self._end_dropped()
        if must_end and self._messages is not None and not self._messages.ag_running:  # type: ignore[attr-defined]
            ran_at_once(self._messages.aclose())  # or the loop is given a task for it, and may have stopped

    def _end_dropped(self) -> None:
        """An older grpcio cancels a dropped stream, but not while it reads a request iterator."""
        driver = self._driver
        if (upload := getattr(driver.rpc, grpcio.UPLOAD_TASK, None)) is None or upload.done():
            driver.cancel()
        else:
            upload.add_done_callback(lambda _: driver.cancel())

    def _must_end(self) -> bool:
        """A newer grpcio leaves a half-read stream open for ever. It must not keep a slot, or a `Resume`.

        A two-way stream is left open, since the server may have yet to read what its caller sent.
        """
        call = self._driver.call
        holds = call.resumer is not None or (call.plan.compartment is not None and call.plan.enforce)
        return holds and call.shape != REQUEST_STREAM

    async def read(self) -> Any:
        return await self._do(_READ, reads=True)

    def __aiter__(self) -> AsyncIterator[Any]:
        if self._driver.rpc is not None:
            aiter(self._driver.rpc)  # raises if the caller has used `read`
        must_end = self._must_end()
        if self._messages is None:
            # A generator of our own would refer back to us, and leave a dropped stream to the collector.
            self._messages = (_Reader(self._driver) if must_end else self)._read_all()
        return _Messages(self, self._messages) if must_end else self._messages


class _Messages(AsyncGenerator[Any, None]):
    """Keeps a stream from being dropped while its caller has only its iterator, or awaits a message."""

    def __init__(self, stream: _StreamResponse, messages: AsyncGenerator[Any, None]) -> None:
        self._stream = stream
        self._messages = messages

    async def __anext__(self) -> Any:
        return await self._messages.__anext__()

    async def asend(self, value: None) -> Any:
        return await self._messages.asend(value)

    async def athrow(self, *error: Any) -> Any:
        return await self._messages.athrow(*error)

    async def aclose(self) -> None:
        await self._messages.aclose()


class _StreamRequest(_Handle, grpcio.WritesLikeGrpcio):
    async def write(self, request: Any) -> None:
        await self._do(methodcaller("write", request))

    async def done_writing(self) -> None:
        await self._do(methodcaller("done_writing"))


class UnaryUnaryCall(_UnaryResponse, aio.UnaryUnaryCall): ...  # type: ignore[type-arg]


class UnaryStreamCall(_StreamResponse, aio.UnaryStreamCall): ...  # type: ignore[type-arg]


class StreamUnaryCall(_StreamRequest, _UnaryResponse, aio.StreamUnaryCall): ...  # type: ignore[type-arg]


@grpcio.passes_for_a_bidi_call
class StreamStreamCall(_StreamRequest, _StreamResponse, aio.StreamStreamCall): ...  # type: ignore[type-arg]
