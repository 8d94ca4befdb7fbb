"""Stands before a program's handler of a signal, whenever that is set, without the program seeing it.

`signal.signal` looks up `_signal.signal` at each call. So replacing that also reaches code that has its own
copy of the public function, as uvloop and gevent do.

A handler in Python waits for native code to return, and misses a signal that comes during a fork. So where
the program has none, the system's default stays in force until ours is wanted. Only the main thread may set
Python's handler, so that is set early, and the system's is switched beneath it, which any thread may do.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def start_thread(job: Callable[[], object]) -> None:
    """Unlike `Thread.start` it waits for nothing, so a signal handler may call it, under gevent too."""
    _thread.start_new_thread(job, ())


def _native() -> tuple[Callable[[int], int], Callable[[int, int], object]] | None:
    """The C API's functions that get and set the system's handler."""
    try:
        from ctypes import PYFUNCTYPE, c_int, c_size_t, pythonapi

        get = PYFUNCTYPE(c_size_t, c_int)(("PyOS_getsig", pythonapi))
        return get, PYFUNCTYPE(c_size_t, c_int, c_size_t)(("PyOS_setsig", pythonapi))
    except (ImportError, AttributeError):  # ours is then always in force
        return None


class HeldSignal:
    def __init__(self, number: int, first: Callable[[FrameType | None], None]) -> None:
        self._number = number
        self._first = lambda _, frame: first(frame)
        self._set, self._get = _signal.signal, _signal.getsignal
        self._own: Any = self._get(number)
        self._native = _native()
        self._pythons: int | None = None  # the address of the C function behind all of Python's handlers
        self._wanted = False
        self._forking = threading.local()
        _signal.signal, _signal.getsignal = self._signal, self._getsignal
        self._stand_first()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._block, after_in_parent=self._unblock, after_in_child=self._forked
            )

    def hold(self) -> bool:
        """False if it cannot: only the main thread may begin to, and a handler in C cannot be called."""
        self._wanted = True
        self._stand_first()
        self._switch()
        return self._get(self._number) in (self._first, _signal.SIG_IGN) and not self._handled_in_c()

    def release(self) -> None:
        self._wanted = False
        self._switch()

    def _stand_first(self) -> None:
        if self._own is not None and self._get(self._number) is not self._first and not self._handled_in_c():
            with contextlib.suppress(ValueError):
                self._signal(self._number, self._own)

    def _handled_in_c(self) -> bool:
        """As by gevent or faulthandler, while Python believes that the default is in force."""
        if self._native is None or self._own != _signal.SIG_DFL:
            return False
        return self._native[0](self._number) not in (self._pythons, _signal.SIG_DFL)

    def _switch(self) -> None:
        if self._native and self._pythons and self._own == _signal.SIG_DFL and not self._handled_in_c():
            self._native[1](self._number, self._pythons if self._wanted else _signal.SIG_DFL)

    def _block(self) -> None:
        """Until the child has its default back."""
        if self._wanted and self._own == _signal.SIG_DFL:
            self._forking.blocked = self._number not in signal.pthread_sigmask(
                signal.SIG_BLOCK, [self._number]
            )

    def _unblock(self) -> None:
        if vars(self._forking).pop("blocked", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [self._number])

    def _forked(self) -> None:
        self.release()
        self._unblock()

    def _signal(self, number: int, handler: Any, /) -> Any:
        if number != self._number:
            return self._set(number, handler)
        # An ignored signal stays ignored, which child processes inherit.
        held = callable(handler) or handler == _signal.SIG_DFL
        self._set(number, self._first if held else handler)
        before, self._own = self._own, handler
        if held and self._native:
            self._pythons = self._native[0](number)
            self._switch()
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
