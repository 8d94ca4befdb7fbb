"""A sync channel's response stream under `Resume`."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Iterator
from typing import Any

from .. import _threads
from .._client.attempt import REQUEST_STREAM
from .._client.call import ClientCall
from .._client.requests import Requests
from .._client.resuming import Resumer
from .._refusals import forget_frames
from .driver import Driver, Send
from .handle import Handle
from .idle import unwatched, watching

_END = object()


def start(call: ClientCall, send: Send, request: Any) -> Handle:
    assert call.plan.resume is not None
    requests = _Requests(request) if call.shape == REQUEST_STREAM else None
    variables = contextvars.copy_context()

    def soon(job: _threads.Job) -> None:
        _threads.BACKGROUND.run(lambda: variables.copy().run(job))

    call.resumer = resumer = Resumer(call.plan, call.plan.resume, requests or request, soon)
    watched = watching(call, send, responds_once=False)
    driver = Driver(call, lambda own, attempt: watched(resumer.next_request(own, attempt), attempt), request)
    resumer.send_trial = driver.send_trial
    resumer.on_release = driver.changed.notify_all
    if requests is not None:
        driver.add_callback(requests.close)
    driver.advance(request, first=True)
    return _Resuming(driver, resumer)


class _Resuming(Handle):
    def __init__(self, driver: Driver, resumer: Resumer) -> None:
        super().__init__(driver)
        self._resumer = resumer
        self._first: Any = None  # the rpc that gave the first message

    def __next__(self) -> Any:
        while True:
            if self._stream is None:
                self._attempt, self._stream, message = self._driver.first_message()
                self._first = self._stream if self._first is None else self._first
                if self._attempt is not None:
                    self._stream = unwatched(self._stream)
            else:
                try:
                    message = next(self._stream)
                except Exception as error:
                    if self._attempt is None or not self._stream.done():
                        raise
                    forget_frames(error)
                    self._driver.settle(self._attempt)
                    self._stream = None  # `first_message` raises the final status, if this is it
                    continue
            while (taken := self._resumer.take(self._attempt, message)) is None:
                with self._driver.changed:
                    self._driver.changed.wait_for(lambda: not self._resumer.held)
            if taken:
                return message

    next = __next__

    def _outcome(self, timeout: float | None = None) -> Any:
        """A caller that has read its last message may wait for the status, which the rest must bring."""
        driver, resumer = self._driver, self._resumer
        with driver.changed:
            resumer.waiters += 1
            try:
                if resumer.due:
                    driver.call.wake()
                return super()._outcome(timeout)
            finally:
                resumer.waiters -= 1

    def initial_metadata(self) -> Any:
        return super().initial_metadata() if self._first is None else self._first.initial_metadata()


class _Requests(Requests):
    """An ended attempt's thread may still wait in the caller's iterator. It hands on what comes."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._changed = threading.Condition()
        self._waiting: list[Any] = []  # the next request, or _END
        self._error: Exception | None = None  # of the caller's iterator
        self._is_read = False  # a thread waits in that iterator

    def feed(self, first: Any) -> Iterator[Any]:
        return self._feed(self.close(), first)

    def close(self) -> int:
        """Ends the iterator that is in use, and returns the next one's turn."""
        with self._changed:
            self._turn, self._on_hold = self._turn + 1, False
            self._changed.notify_all()
            return self._turn

    def hold(self) -> bool:
        with self._changed:
            return super().hold()

    def _feed(self, turn: int, first: Any) -> Iterator[Any]:
        if first is not None:
            yield first
        while (request := self._next(turn)) is not _END:
            yield request

    def _next(self, turn: int) -> Any:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: turn != self._turn or not (self._on_hold or self._is_read))
                if turn != self._turn or (self._waiting and self._waiting[0] is _END):
                    return _END
                if self._error is not None:
                    raise self._error
                if self._waiting:
                    self._count(self._waiting[0])
                    return self._waiting.pop()
                self._is_read = True
            try:
                self._waiting.append(next(self._source, _END))
            except Exception as error:
                self._error = error
            with self._changed:
                self._is_read = False
                self._changed.notify_all()
