"""How full a server is: the fullest of its slots, its threads, its event loop and the interpreter.

One thread samples them at random times, so calls pay nothing. It runs only while a server has both metrics
and calls. Each level is a mean over the last few seconds.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import math
import os
import random
import sys
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from types import BuiltinFunctionType
from typing import Any

from .. import _threads
from .._log import harmless
from .._private import executors, grpcio

if sys.platform == "linux":
    import resource

_MEMORY = 5.0  # seconds, the time constant of each mean
_EVERY = (0.025, 0.075)  # seconds between samples; a fixed time could keep step with the calls
_IDLE_AFTER = 30.0  # seconds with no call, by when every mean is about 0


class _Server:
    """What one server's calls run on."""

    threads: int | None = None
    loop: weakref.ref[asyncio.AbstractEventLoop] | None = None
    loop_seconds: float | None = None  # the CPU time of the loop's thread, as it last told
    counted: float | None = None
    asked = False

    def tell(self) -> None:
        self.loop_seconds, self.asked = time.thread_time(), False

    def loop_levels(self, elapsed: float) -> Iterator[tuple[str, float]]:
        """CPU time misses a task that blocks, and a sample of tasks misses the loop's own work."""
        if self.loop is None or (loop := self.loop()) is None or not loop.is_running():
            return
        yield "tasks", asyncio.current_task(loop) is not None
        before, self.counted = self.counted, self.loop_seconds
        if before is not None and self.counted is not None:
            yield "loop", max(0.0, self.counted - before) / elapsed
        if not self.asked:
            self.asked = True
            with contextlib.suppress(RuntimeError):  # it has just closed
                loop.call_soon_threadsafe(self.tell)


class Utilization:
    def __init__(self) -> None:
        self._servers: weakref.WeakKeyDictionary[Any, _Server] = weakref.WeakKeyDictionary()  # by intake
        self._levels: dict[Hashable, float] = {}
        self._busy_at = -math.inf

    def value(self) -> float:
        return min(1.0, max(self._levels.copy().values(), default=0.0))

    @harmless
    def notice(self, call: Any) -> None:
        """Learns what a call runs on. It is given one a second, in the server's interceptor."""
        server = self._servers.setdefault(call.intake, _Server())
        pool = None
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task, pool = None, grpcio.servers_pool()
        if task is not None:
            server.loop = weakref.ref(task.get_loop())
            if not (inspect.iscoroutinefunction(call.behavior) or inspect.isasyncgenfunction(call.behavior)):
                found = grpcio.aio_call(task)
                pool = (found and found[1]) or executors.default_executor(task.get_loop())
        if pool is not None:
            server.threads = executors.size(pool)
        self._busy_at = time.monotonic()
        _SAMPLER.watch(self)

    @harmless
    def sample(self, now: float, elapsed: float, interpreter: float) -> bool:
        """False once there is nothing more to watch."""
        seen: dict[Hashable, float] = {"interpreter": interpreter}
        for intake in filter(None, (ref() for ref in self._servers.keyrefs())):
            server, calls = self._servers[intake], intake.calls.copy()
            if calls:
                self._busy_at = now
            if server.threads:
                running = sum(1 for call in calls if _has_a_pools_thread(call))
                seen[server, "threads"] = min(1.0, running / server.threads)
            seen.update(((server, name), level) for name, level in server.loop_levels(elapsed))
            for name, slots in intake.owner.states.each("compartment").items():
                if slots.waiting.size:
                    seen["slots", name] = 1
                elif slots.running:  # there may be thousands, nearly all idle
                    seen["slots", name] = min(1, slots.running / slots.limiter.most)
        watched = now - self._busy_at < _IDLE_AFTER
        kept, old = math.exp(-elapsed / _MEMORY), self._levels
        levels = {key: kept * old.get(key, 0) + (1 - kept) * seen.get(key, 0) for key in seen | old}
        self._levels = {key: level for key, level in levels.items() if watched and level > 1e-6}
        return watched


def _has_a_pools_thread(call: Any) -> bool:
    on_pool = getattr(call, "pooled", None) or getattr(call, "threads", None)  # a pushed stream has neither
    return bool(on_pool) and call.started is not None and not call.finished


def _waits() -> int:
    """How often this thread has waited, or 0 where that is not known. Under gevent it is not our thread."""
    if sys.platform == "linux" and isinstance(time.sleep, BuiltinFunctionType):
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


class _Sampler:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._watched: weakref.WeakKeyDictionary[Utilization, None] = weakref.WeakKeyDictionary()
        self._running = threading.Lock()  # never waited for

    def watch(self, utilization: Utilization) -> None:
        """One that comes just as the thread ends is watched again a second later."""
        self._watched[utilization] = None
        if self._running.acquire(blocking=False):
            try:
                _threads.start("guard-utilization", self._work)
            except RuntimeError:  # out of threads
                self._running.release()

    def _work(self) -> None:
        watched, running, draws = self._watched, self._running, random.Random()
        last, last_cpu = time.monotonic(), time.process_time()
        while watched and watched is self._watched:  # under gevent, it lives on in a forked child
            pause, before = draws.uniform(*_EVERY), _waits()
            time.sleep(pause)
            waits, now, cpu = _waits() - before, time.monotonic(), time.process_time()
            # The sleep is one wait, and a second was for the GIL. CPU time would count native code too.
            interpreter = waits > 1 if waits else min(1.0, (cpu - last_cpu) / (now - last))
            self._sample(now, now - last, interpreter)
            last, last_cpu = now, cpu
        running.release()

    def _sample(self, now: float, elapsed: float, interpreter: float) -> None:
        for each in filter(None, (ref() for ref in self._watched.keyrefs())):
            if not each.sample(now, elapsed, interpreter):
                self._watched.pop(each, None)


_SAMPLER = _Sampler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SAMPLER.reset)
