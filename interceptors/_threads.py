"""The library's own threads. All are daemons, start on demand, end when idle and survive a fork.

ThreadPoolExecutor does none of the last three, and its `submit` can raise on gRPC's serving thread.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias

Job: TypeAlias = Callable[[], object]

_IDLE_LIFE = 60.0
_STUCK = 0.1  # seconds in which no waiting job got a thread
_RELIEF = 32  # threads added at a time
_ALL_WORKERS: weakref.WeakSet[Workers] = weakref.WeakSet()


def _run(job: Job) -> None:
    try:
        job()
    except BaseException:  # a handler's SystemExit must not take a pooled thread's bookkeeping with it
        logging.getLogger("interceptors").exception("A background job failed")


class Workers:
    """Runs jobs on up to `most` threads; further jobs wait their turn.

    While those threads are all stuck, it adds more, up to `if_stuck` in all. A mere burst adds none.
    """

    def __init__(self, name: str, most: int = 1_000_000, *, if_stuck: int = 0) -> None:
        self._name = name
        self._most = most
        self._if_stuck = if_stuck
        self.reset()
        _ALL_WORKERS.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Job]] = []
        self._backlog: deque[Job] = deque()
        self._threads = 0
        self._watching = False

    def run(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)  # the latest to rest, so that spare threads get to expire
                return
            if self._threads >= self._most:
                self._backlog.append(job)
                if not self._watching:
                    self._watch()
                return
            self._threads += 1
        self._start(job)

    def _watch(self) -> None:
        self._watching = bool(self._if_stuck and self._backlog)
        if self._watching:
            later(_STUCK, partial(self._relieve, self._backlog[0]))

    def _relieve(self, first: Job) -> None:
        with self._lock:
            stuck = self._backlog and self._backlog[0] is first
            more = min(_RELIEF, len(self._backlog), self._if_stuck - self._threads) if stuck else 0
            jobs = [self._backlog.popleft() for _ in range(more)]
            self._threads += len(jobs)
            self._watch()
        for job in jobs:
            self._start(job)

    def _start(self, job: Job) -> None:
        inbox: SimpleQueue[Job] = SimpleQueue()
        inbox.put(job)
        try:
            threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True).start()
        except RuntimeError:  # out of threads: the job waits for one of those we have
            with self._lock:
                self._threads -= 1
                self._backlog.append(job)

    def _work(self, inbox: SimpleQueue[Job]) -> None:
        while True:
            try:
                _run(inbox.get(timeout=_IDLE_LIFE))
            except Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        self._threads -= 1
                        return
                continue
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)


class Timer:
    __slots__ = ("job",)

    def __init__(self, job: Job) -> None:
        self.job: Job | None = job

    def cancel(self) -> None:
        self.job = None


class _Timers:
    """One thread for all timers. Setting one takes no lock, so a finalizer may do it."""

    def __init__(self) -> None:
        self._order = itertools.count()
        self.reset()

    def reset(self) -> None:
        self._inbox: SimpleQueue[tuple[float, int, Timer]] = SimpleQueue()
        self._running = threading.Lock()

    def later(self, delay: float, job: Job) -> Timer:
        """Runs `job`, which must not block, after `delay` seconds."""
        timer = Timer(job)
        self._inbox.put((time.monotonic() + delay, next(self._order), timer))
        # While the interpreter finalizes, Python 3.11 waits for ever for a new thread to start.
        if not sys.is_finalizing() and self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name="guard-timers", daemon=True).start()
            except RuntimeError:  # out of threads, or the interpreter is ending: the next timer tries again
                self._running.release()
        return timer

    def _work(self) -> None:
        heap: list[tuple[float, int, Timer]] = []
        sweep_at = 1024
        while True:
            while heap and (heap[0][0] <= time.monotonic() or heap[0][2].job is None):
                self._fire(heapq.heappop(heap)[2])
            try:
                wait = min(max(0.0, heap[0][0] - time.monotonic()), _IDLE_LIFE) if heap else _IDLE_LIFE
                heapq.heappush(heap, self._inbox.get(timeout=wait))
            except Empty:
                if not heap:
                    self._running.release()
                    if self._inbox.empty() or not self._running.acquire(blocking=False):
                        return
            if len(heap) > sweep_at:  # cancelled timers with distant times must not pile up
                heap = sorted(entry for entry in heap if entry[2].job is not None)
                sweep_at = max(1024, 2 * len(heap))

    @staticmethod
    def _fire(timer: Timer) -> None:
        job, timer.job = timer.job, None
        if job is not None:
            _run(job)


_TIMERS = _Timers()
later = _TIMERS.later
BACKGROUND = Workers("guard-background", most=1000)


def _after_fork() -> None:
    _TIMERS.reset()
    for workers in _ALL_WORKERS:
        workers.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
