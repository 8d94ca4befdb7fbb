"""Lets an event loop wait for another thread, which grants a bulkhead slot or fires a timer."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable

from .. import _threads


class Signal:
    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """To be made on the loop's thread."""
        self._loop, self._thread = loop or asyncio.get_running_loop(), threading.get_ident()
        self._future: asyncio.Future[None] = self._loop.create_future()

    def set(self) -> None:
        # Waking a loop costs two system calls.
        if threading.get_ident() == self._thread and self._loop.is_running():
            self._resolve()
            return
        with contextlib.suppress(RuntimeError):  # the loop has closed, and taken the waiter with it
            self._loop.call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, seconds: float) -> None:
        """Returns once set, or after `seconds`."""
        timer = None if seconds == math.inf else self._loop.call_later(seconds, self._resolve)
        try:
            await self._future
        finally:
            if timer is not None:
                timer.cancel()


def later_on(loop: asyncio.AbstractEventLoop, delay: float, job: Callable[[], None]) -> _threads.Timer:
    """Like `loop.call_later`, whose timers make each turn of the loop slower while they are set."""

    def hand_over() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(job)

    return _threads.later(delay, hand_over)
