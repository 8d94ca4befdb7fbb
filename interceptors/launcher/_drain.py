"""Drains a process's servers on SIGTERM, and only then lets the program learn of the signal.

Until then the program sees nothing: its handler waits, whether `signal` or an event loop has it, and
`wait_for_termination` returns only once the program itself has stopped the server, as it would with no drain.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import inspect
import math
import os
import signal
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

from .. import _threads
from .._aio import drain as aio_drain
from .._config.table import HEALTH_CHECK
from .._log import harmless
from .._private import classes, signals
from .._server.drain import TICK
from .._sync import drain as sync_drain
from . import _notices
from ._wrapping import replace

_OVERRUN = 3.0  # seconds past its grace, after which a drain is given up on, as when its loop is blocked


@dataclass
class _Running:
    plans: object  # of its guard
    loop: asyncio.AbstractEventLoop | None


class Drainer:
    def __init__(self, notice: float, grace: float, on_drained: Callable[[], None]) -> None:
        self._notice, self._grace, self._on_drained = notice, grace, on_drained
        self._health: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self.after_fork()
        self._signal = signals.HeldSignal(signal.SIGTERM, self._on_signal)
        for kind, waits in zip(classes.servers(), (self._wait, self._aio_wait), strict=True):
            if kind is not None:
                replace(kind, "add_generic_rpc_handlers", self._add_handlers)
                replace(kind, "stop", self._stop)
                replace(kind, "wait_for_termination", waits)
        replace(asyncio.SelectorEventLoop, "add_signal_handler", self._add_signal_handler)
        with contextlib.suppress(ImportError):
            replace(importlib.import_module("uvloop").Loop, "add_signal_handler", self._add_signal_handler)

    def after_fork(self) -> None:
        self._running: weakref.WeakKeyDictionary[Any, _Running] = weakref.WeakKeyDictionary()
        self._draining = self._drained = False

    def started(self, server: object, plans: object, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._drained:  # the program outlived its signal, and serves again
            self._running.clear()
            self._drained = False
        self._running[server] = _Running(plans, loop)
        if not self._signal.hold():
            _notices.once(
                "servers will NOT drain: import grpc on the main thread, and handle SIGTERM in Python"
            )

    # The signal

    def _on_signal(self, frame: FrameType | None) -> None:
        if self._draining:
            return  # a supervisor and a parent process often send one each
        if self._running and not self._drained:
            self._draining = True
            signals.start_thread(self._drain_all)
        elif not self._signal.pass_on(frame):
            self._running.clear()

    def _drain_all(self) -> None:
        try:
            servers = filter(None, (ref() for ref in self._running.keyrefs()))
            drains = list(filter(None, map(self._begin, servers)))
            wait(drains, self._notice + self._grace + _OVERRUN)
            self._on_drained()
        finally:
            self._drained, self._draining = True, False
            os.kill(os.getpid(), signal.SIGTERM)

    @harmless
    def _begin(self, server: Any) -> Future[Any] | None:
        running = self._running[server]
        settings = running.plans, server, self._notice, self._grace, self._health.get(server)
        if running.loop is None:
            done: Future[Any] = Future()
            _threads.start("guard-drain", lambda: done.set_result(harmless(sync_drain.drain)(*settings)))
            return done
        if running.loop.is_running():
            return asyncio.run_coroutine_threadsafe(aio_drain.drain(*settings), running.loop)
        return None

    # What the program calls

    def _add_signal_handler(
        self, original: Any, /, loop: Any, sig: int, callback: Any, *arguments: Any
    ) -> Any:
        """A loop learns of a signal from a file descriptor, whatever Python's handler does."""
        if sig == signal.SIGTERM and not inspect.iscoroutinefunction(callback):  # the loop refuses those
            callback = partial(self._unless_draining, callback)
        return original(loop, sig, callback, *arguments)

    def _unless_draining(self, callback: Callable[..., object], *arguments: Any) -> None:
        if not self._draining:
            callback(*arguments)

    def _add_handlers(self, original: Any, /, server: Any, generic_rpc_handlers: Iterable[Any]) -> Any:
        handlers = tuple(generic_rpc_handlers)
        for servicer in filter(None, map(_health_servicer, handlers)):
            self._health[server] = servicer
        return original(server, handlers)

    def _stop(self, original: Any, /, server: Any, *arguments: Any, **named: Any) -> Any:
        if not self._draining:
            self._running.pop(server, None)
            if not self._running:
                self._signal.release()
                if self._running:  # another thread has just started one
                    self._signal.hold()
        return original(server, *arguments, **named)

    def _seems_to_run(self, server: Any, until: float) -> bool:
        return (self._draining or self._drained) and server in self._running and time.monotonic() < until

    def _wait(self, original: Any, /, server: Any, timeout: float | None = None) -> bool:
        until = _after(timeout)
        timed_out = original(server, timeout)
        while self._seems_to_run(server, until):
            time.sleep(TICK)
        return bool(timed_out or time.monotonic() >= until)

    async def _aio_wait(self, original: Any, /, server: Any, timeout: float | None = None) -> bool:
        until = _after(timeout)
        timed_out = await original(server, timeout)
        while self._seems_to_run(server, until):
            await asyncio.sleep(TICK)
        return bool(timed_out or time.monotonic() >= until)


def _after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


@harmless
def _health_servicer(handler: Any) -> object:
    if hasattr(handler, "service_name") and handler.service_name() == HEALTH_CHECK.split("/")[1]:
        check = handler.service(SimpleNamespace(method=HEALTH_CHECK, invocation_metadata=()))
        servicer = getattr(getattr(check, "unary_unary", None), "__self__", None)
        return servicer if hasattr(servicer, "enter_graceful_shutdown") else None
    return None
