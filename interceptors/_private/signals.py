"""Stands before a program's handler of a signal, whenever that is set, without the program seeing it.

`signal.signal` looks up `_signal.signal` at each call. So replacing that also reaches code that has its own
copy of the public function, as uvloop and gevent do.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import os
from collections.abc import Callable
from types import FrameType
from typing import Any


def start_thread(job: Callable[[], object]) -> None:
    """Unlike `Thread.start` it waits for nothing, so a signal handler may call it, under gevent too."""
    _thread.start_new_thread(job, ())


class HeldSignal:
    def __init__(self, number: int, first: Callable[[FrameType | None], None]) -> None:
        self._number = number
        self._first = lambda _, frame: first(frame)
        self._set, self._get = _signal.signal, _signal.getsignal
        self._own: Any = self._get(number)
        _signal.signal, _signal.getsignal = self._signal, self._getsignal
        self.hold()

    def hold(self) -> bool:
        """False if it cannot: only the main thread may begin to, and a handler in C cannot be called."""
        if self._own is not None and self._get(self._number) is not self._first:
            with contextlib.suppress(ValueError):
                self._signal(self._number, self._own)
        return self._get(self._number) in (self._first, _signal.SIG_IGN)

    def _signal(self, number: int, handler: Any, /) -> Any:
        if number != self._number:
            return self._set(number, handler)
        # An ignored signal stays ignored, which child processes inherit.
        self._set(number, self._first if callable(handler) or handler == _signal.SIG_DFL else handler)
        before, self._own = self._own, handler
        return before

    def _getsignal(self, number: int, /) -> Any:
        return self._own if number == self._number else self._get(number)

    def pass_on(self, frame: FrameType | None) -> bool:
        """On the main thread. False if the program has no handler and yet lives, as process 1 does."""
        if callable(self._own):
            self._own(int(self._number), frame)
            return True
        if self._own == _signal.SIG_DFL:
            self._set(self._number, _signal.SIG_DFL)
            os.kill(os.getpid(), self._number)
        return False
