"""Takes an aio call through its attempts, and follows each to its end whether or not anyone awaits it.

The common call has no task of ours. Tasks are for waits, later attempts, fallbacks, and streams with a slot.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from grpc import aio
from opentelemetry import context as otel

from .. import _log as log
from .. import _threads
from .._client.attempt import REQUEST_STREAM, Attempt
from .._client.call import ClientCall
from .._client.idle import is_needed
from .._client.resuming import TRIAL
from .._policies.skew import Skew
from .._private import grpcio
from .._refusals import Refusal, refusal
from .idle import send_watched
from .outcomes import Ended, noted
from .status import error_of, ran_at_once
from .waiting import Signal

Send: TypeAlias = Callable[..., Any]
"""Takes a request, `timeout` and `metadata`. Returns grpcio's call, or an interceptor's coroutine."""

_NO_TASKS: frozenset[asyncio.Task[None]] = frozenset()


class Calls:
    """What a channel's calls share. To close, it needs those that wait, which grpcio does not know."""

    def __init__(self) -> None:
        self.closed = False
        self.skew = Skew(monotonic)
        self.waiting: set[Driver] = set()
        self.cancelled: set[ClientCall] = set()  # these keep their permits until the loop's next turn

    def finish_cancelled(self) -> None:
        """Before a new call. A refusal gives the loop no turn, so a kept slot could refuse all the next."""
        while self.cancelled:
            self.cancelled.pop().cancel()

    def finish(self, call: ClientCall) -> None:
        self.cancelled.discard(call)
        call.cancel()


class _DoneCallback:
    """Drops its references once called, since grpcio keeps it and the driver refers to grpcio's call."""

    __slots__ = ("_attempt", "_driver")

    def __init__(self, driver: Driver, attempt: Attempt) -> None:
        self._driver: Driver | None = driver
        self._attempt: Any = attempt

    def __call__(self, rpc: object = None) -> None:
        driver, attempt, self._driver, self._attempt = self._driver, self._attempt, None, None
        if driver is not None:
            driver.ended(attempt)


class Driver:
    """An `rpc` is grpcio's call object for one attempt."""

    # Few calls have their own values for these.
    status: Ended | None = None  # the server's, where a failed write may replace the rpc's own
    refusal: Refusal | None = None
    details: str | None = None  # the final error's, if they name a policy, as the rpc's own do not
    first_to_answer: Any = None  # the rpc that gave the first message of a stream under `Resume`
    _stopping = False
    _signal: Signal | None = None
    _tasks = _NO_TASKS

    def __init__(
        self,
        call: ClientCall,
        send: Send,
        request: Any,
        metadata: Any,
        loop: asyncio.AbstractEventLoop,
        calls: Calls,
    ) -> None:
        self.call = call
        self._send: Any = send
        self._given = metadata
        self._request = request
        self._loop = loop
        self._calls = calls
        self._rpcs: dict[Attempt, Any] = {}  # under way
        self.attempt: Attempt | None = None  # that the caller's operations go to, while one is under way
        self.rpc: Any = None  # that attempt's, and at the end the one with the final status
        self.reading: Attempt | None = None  # the caller awaits its first answer, and will report on it
        self.over = self._has_spawned = False
        self.options: dict[str, Any] | None = None  # further arguments of `send`
        self._changed: asyncio.Event | None = None
        self._callbacks: tuple[Callable[[], object], ...] = ()
        self._hedge_timer: asyncio.TimerHandle | None = None
        self._failed: Any = None  # the last rpc that failed
        self._variables = contextvars.copy_context()
        if call.attempt_context is not None:
            self._variables.run(otel.attach, call.attempt_context)

    # Sending

    def start(self) -> Attempt | None:
        """Returns the first attempt if it may go at once. The adapter then calls `send` and `follow`."""
        step = self.call.next()
        if isinstance(step, Attempt):
            self._request = self.call.keep(self._request)
            return step
        if isinstance(step, BaseException):
            self._give_up(step)
        else:
            self._request = self.call.keep(self._request)
            self._resume()
        return None

    def send(self, attempt: Attempt) -> Any:
        metadata, given, send = attempt.metadata or None, self._given, attempt.via or self._send
        if metadata and not given and grpcio.sends_directly(send):
            metadata = dict(metadata).items()  # our own keys are all different
        elif metadata:  # of the caller's kind: an older grpcio sorts only some kinds by key
            metadata = aio.Metadata(*metadata) if not given or isinstance(given, aio.Metadata) else metadata
            metadata = list(metadata) if isinstance(given, list) and given else metadata
        call, request = self.call, self._request
        if call.shape and call.plan.watches_streams:
            if call.resumer is not None:
                request, self.status = call.resumer.next_request(request, attempt), None
            if is_needed(call, attempt):
                send = partial(send_watched, call, attempt, self._loop, send)
        if self.options is None:
            return send(request, timeout=attempt.timeout, metadata=metadata)
        return send(request, timeout=attempt.timeout, metadata=metadata, **self.options)

    def follow(self, attempt: Attempt, rpc: Any) -> None:
        if attempt.settled or self.over:
            rpc.cancel()
            return
        self._rpcs[attempt] = rpc
        if self.attempt is None:
            self.attempt, self.rpc = attempt, rpc
            if self._changed is not None:
                self.notify()
        if not grpcio.add_plain_done_callback(rpc, _DoneCallback(self, attempt)):
            self._watch(attempt, rpc)
        if self.call.shape and not attempt.settled:
            if attempt.wants_headers:
                self._spawn(self._listen(attempt, rpc))
            # A loop that shuts down cancels the task, and frees the slot. Later attempts have `_send_later`.
            if self.call.plan.compartment and attempt.number == 1:
                self._spawn(self.final())
        if self.call.wants_more and not self.over:  # most calls end first, and a timer costs less than a task
            self._hedge_timer = self._loop.call_later(self.call.due_in(), self._resume)

    def _watch(self, attempt: Attempt, rpc: Any) -> None:
        """Adds the done callback to a stream, or to a call that an interceptor beneath us returned."""
        try:
            rpc.add_done_callback(_DoneCallback(self, attempt))
        except NotImplementedError:  # an interceptor beneath us has answered by itself
            self.ended(attempt)
        if (task := getattr(rpc, grpcio.INTERCEPTORS_TASK, None)) is not None:
            task.add_done_callback(partial(self._intercepted, attempt))

    def _resume(self) -> None:
        if self._signal is None:
            self._signal = Signal(self._loop)
            self._spawn(self._send_later())
        else:
            self._signal.set()

    def commit(self) -> None:
        """The caller has seen a part of the attempt, so only `Resume` can send another.

        An interceptor's `send` leads to the caller's stream, which could then never be dropped.
        """
        self.call.commit()
        if self.call.shape and self.call.resumer is None:
            self._send = None

    def want_the_rest(self, *, reads: bool) -> None:
        """The caller waits for the next attempt, which a stream under `Resume` makes only then."""
        if (resumer := self.call.resumer) is not None:
            resumer.wanted |= reads
            if resumer.due and not self.over:
                self._resume()

    async def _send_later(self) -> None:
        call = self.call
        while not (self.over or self._stopping):
            self._signal = signal = Signal(self._loop)
            call.on_wake = signal.set
            if call.resumer is not None and call.resumer.claim():
                call.resume(call.resumer.ask(call.attempts))
                continue  # the function may have cancelled the call
            step = call.next()
            if isinstance(step, BaseException):
                self._give_up(step)
            elif not isinstance(step, Attempt):
                await signal.wait(step)
            else:
                await self._send_and_follow(step)

    async def _send_and_follow(self, attempt: Attempt) -> None:
        try:
            rpc = self.send(attempt)
            rpc = await rpc if inspect.iscoroutine(rpc) else rpc
        except Exception as fault:
            rpc = Ended(fault)
        self.follow(attempt, rpc)

    def send_trial(self, old: Attempt, rest: Any) -> None:
        if not self.over and (trial := self.call.trial(old, rest)) is not None:
            self._spawn(self._try(trial))

    async def _try(self, trial: Attempt) -> None:
        await self._send_and_follow(trial)
        await asyncio.sleep(TRIAL)
        self._end_trial(trial)

    def _end_trial(self, attempt: Attempt) -> None:
        if attempt.replaces is not None and not (self.over or self._stopping):
            self.call.end_trial(attempt)
            self._turn_to_running()

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = self._loop.create_task(coroutine, context=self._variables.copy())
        task.add_done_callback(self._task_ended)
        self._tasks |= {task}
        self._has_spawned = True
        self._calls.waiting.add(self)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks -= {task}
        if task.cancelled() and not self.over:  # as when the loop shuts down
            self.cancel()

    # The end of an attempt

    def ended(self, attempt: Attempt) -> None:
        """The attempt's rpc is done. A caller that is reading it reports the outcome instead."""
        rpc = self._rpcs.get(attempt)
        if rpc is None:
            return
        if attempt is self.reading and not rpc.cancelled():
            if self.call.shape == REQUEST_STREAM:
                ran_at_once(self._keep_status(rpc))
        elif not ran_at_once(self._read_status(attempt, rpc)):
            self._spawn(self._read_status(attempt, rpc))

    async def _keep_status(self, rpc: Any) -> None:
        """A failed write may replace it before the reader reports."""
        with contextlib.suppress(Exception):  # of an interceptor beneath us, which the reader gets too
            if (error := await error_of(rpc, writes=False)) is not None and not grpcio.is_failed_write(error):
                self.status = Ended(error)

    def ended_unread(self, attempt: Attempt) -> None:
        """Its reader was closed before it could report, perhaps by the collector, as in `_cancelled`."""
        try:
            self._loop.call_soon_threadsafe(self.ended, attempt)
        except RuntimeError:  # the loop has closed
            self._cancelled(self.rpc)

    def _intercepted(self, attempt: Attempt, task: asyncio.Task[Any]) -> None:
        """An older grpcio calls no done callback when an interceptor raises an error that has no status."""
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, aio.AioRpcError):
            self.failed(attempt, error)

    async def _read_status(self, attempt: Attempt, rpc: Any) -> None:
        try:
            kept = self.status and self.status.error
            if (error := kept or await error_of(rpc, writes=self.call.shape == REQUEST_STREAM)) is None:
                response = None if self.call.degrader is None else await rpc
                trailers = await rpc.trailing_metadata() if attempt.wants_trailers else None
        except Exception as fault:  # of an interceptor beneath us
            self.failed(attempt, fault)
            return
        if error is None:
            self.succeeded(attempt, response, trailers)
        elif grpcio.is_local_cancellation(error):
            if attempt in self._rpcs:
                self._cancelled(rpc)
        else:
            if self.call.shape == REQUEST_STREAM and attempt in self._rpcs:
                self.status = Ended(error)
            self.failed(attempt, error)

    def succeeded(self, attempt: Attempt, response: Any, trailers: Any) -> None:
        if (rpc := self._rpcs.pop(attempt, None)) is not None:
            self.call.succeeded(attempt, response, trailers)
            self._end(rpc)

    def failed(self, attempt: Attempt, error: BaseException) -> None:
        if (rpc := self._rpcs.pop(attempt, None)) is None:
            return
        call = self.call
        if not (call.has_waited and grpcio.is_closed_channel(error)):
            call.failed(attempt, error, may_retry=not (self._stopping or self._calls.closed))
            if call.would_raise(error):
                self._failed = rpc
        elif self._failed is None:
            self._cancelled(Ended())
            return
        else:
            call.closed(attempt, error)
        if not call.wants_more and isinstance(step := call.next(), BaseException):
            self._give_up(step)
            return
        rpc.cancel()  # still running if it was an interceptor beneath us that raised
        self._turn_to_running()
        if call.wants_more:
            self._resume()

    # The end of the call

    def _give_up(self, error: BaseException) -> None:
        self.refusal, self._stopping = refusal(error), True
        if self.call.limit and isinstance(error, aio.AioRpcError):
            self.details = error.details()
        error = noted(error, self.refusal)
        if self.call.awaits_reader:
            self._failed = self.status = None
        failed = Ended(error) if self._failed is None else self._failed
        if self.call.finished:
            self._end(failed)
        else:
            self._turn_to(None, None)
            self._spawn(self._degrade(error, failed))

    async def _degrade(self, error: BaseException, failed: Any) -> None:
        assert self.call.degrader is not None
        response = self.call.degrader.answer(error, can_await=True)
        try:
            response = await response if inspect.isawaitable(response) else response
        except Exception:
            log.sparingly(
                "fallback", logging.ERROR, "The fallback of %r failed", self.call.plan.name, trace=True
            )
            response = None
        if not self.over:
            trailers = self.call.degraded(response)
            self.details = self.details if response is None else None
            self._end(failed if response is None else Ended(response=response, trailers=trailers))

    def cancel(self) -> bool:
        rpc = self.rpc
        if self.over:
            return bool(rpc.cancel())
        if rpc is not None and not rpc.cancel() and len(self._rpcs) == 1:
            self._stopping = True  # it has just ended by itself
            return False
        self._cancelled(Ended() if rpc is None or (rpc.done() and not rpc.cancelled()) else rpc)
        return True

    def _cancelled(self, rpc: Any) -> None:
        """The collector cancels a dropped call, and may have interrupted a policy that holds its lock."""
        if self.over:
            return
        if self.attempt is None:
            self.status = None  # of an attempt that was to be resumed
        self._calls.cancelled.add(self.call)
        finish = partial(self._calls.finish, self.call)
        try:
            self._loop.call_soon_threadsafe(finish)
        except RuntimeError:  # the loop has closed, and nobody is left to tell
            self._tasks, self._changed = _NO_TASKS, None
            _threads.later(0, finish)
        self._end(rpc)

    def _end(self, rpc: Any) -> None:
        self.over, self.attempt, self.rpc = True, None, rpc
        self._failed = self._request = None
        if self._hedge_timer is not None:
            self._hedge_timer.cancel()
        if self._changed is not None:
            self.notify()
        while self._rpcs:
            if (loser := self._rpcs.popitem()[1]) is not rpc:
                loser.cancel()
        if self._has_spawned:
            self._calls.waiting.discard(self)
            for task in self._tasks:
                task.cancel()
        if self._callbacks:
            callbacks, self._callbacks = self._callbacks, ()
            for callback in callbacks:
                try:
                    self.add_callback(callback)
                except Exception:
                    log.LOGGER.exception("A call's done callback failed")

    def add_callback(self, callback: Callable[[], object]) -> None:
        if not self.over:
            self._callbacks += (callback,)
        elif self.rpc.done():
            callback()
        else:  # an interceptor beneath us has yet to let go of it
            self.rpc.add_done_callback(lambda _: callback())

    # What the caller waits for

    def _turn_to(self, attempt: Attempt | None, rpc: Any) -> None:
        """Directs the caller's operations to this attempt. With None, they wait for the next."""
        self.attempt, self.rpc = attempt, rpc
        self.notify()

    def _turn_to_running(self) -> None:
        """Of a trial and the attempt beside it, this also cancels the one that lost."""
        for attempt in [each for each in self._rpcs if each.settled]:
            self._rpcs.pop(attempt).cancel()
        self._turn_to(*next(iter(self._rpcs.items()), (None, None)))

    def notify(self) -> None:
        changed, self._changed = self._changed, None
        if changed is not None:
            changed.set()

    async def changed(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    async def final(self) -> Any:
        """The call object that has the status."""
        while not self.over:
            await self.changed()
        return self.status or self.rpc

    async def await_status(self, attempt: Attempt) -> None:
        """After empty headers, waits for the status that may have come with them."""
        try:
            async with asyncio.timeout(grpcio.STATUS_LAG):
                while attempt in self._rpcs and attempt.latency is None:
                    await self.changed()
        except TimeoutError:
            pass

    async def _listen(self, attempt: Attempt, rpc: Any) -> None:
        try:
            headers = await rpc.initial_metadata()
        except Exception:  # of an interceptor beneath us, and the end of the attempt reports it
            return
        if not headers:
            await self.await_status(attempt)
        if headers or not rpc.done():
            self.call.heard(attempt)
            self._end_trial(attempt)
