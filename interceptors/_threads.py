"""The library's own threads. They start on demand, end when idle and survive a fork.

ThreadPoolExecutor does not end idle threads or survive a fork, and its `submit` can raise on gRPC's serving
thread. Like it, `Workers` lets running jobs finish before the interpreter exits.

gevent may patch the standard library after this is imported, and an unpatched wait would then freeze every
greenlet. So whatever is waited on is looked up and made by the code that waits, never at import. A lock may
be older than the patch, so nothing that can wait, such as starting a thread, is done while one is held.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import heapq
import itertools
import logging
import math
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, TypeVar

from ._exit import EXIT

Job: TypeAlias = Callable[[], object]
_T = TypeVar("_T")

_FORK_POLL, _FORK_PATIENCE = 0.001, 5.0
_HANDLER_PATIENCE = 0.5
_BLOCKING_SEND = (
    "_block"  # it holds none of our locks, and may hold grpcio's, which another thread would await
)
_IDLE_LIFE = 60.0
_STUCK = 0.1  # seconds in which no waiting job got a thread
_RELIEF = 32  # threads added at a time
_ALL_WORKERS: weakref.WeakSet[Workers] = weakref.WeakSet()


def _run(job: Callable[..., object], *args: object) -> None:
    try:
        job(*args)
    except BaseException:  # a handler's SystemExit must not take a pooled thread's bookkeeping with it
        logging.getLogger("interceptors").exception("A background job failed")


def start(name: str, job: Job, *, daemon: bool = True) -> threading.Thread:
    """Starts a thread with an empty context. From Python 3.14 it might keep its starter's for ever."""
    thread = threading.Thread(target=contextvars.Context().run, args=(job,), name=name, daemon=daemon)
    thread.start()
    return thread


class Workers:
    """Runs jobs on up to `most` threads; further jobs wait their turn.

    While those threads are all stuck, it adds more, up to `if_stuck` in all. A mere burst adds none.
    Running jobs finish before the interpreter exits, unless `daemon` is set. A new thread runs `set_up`.
    """

    def __init__(
        self,
        name: str,
        most: int = 1_000_000,
        *,
        if_stuck: int = 0,
        daemon: bool = False,
        set_up: Job | None = None,
    ) -> None:
        self._name = name
        self._run: Callable[[Job], None] = _run if daemon else functools.partial(_run, EXIT.run)
        self._set_up = set_up
        self._most = most
        self._if_stuck = if_stuck
        self.reset()
        _ALL_WORKERS.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[queue.SimpleQueue[Job]] = []
        self._backlog: deque[Job] = deque()
        self._threads = 0
        self._watching = False

    def run(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                inbox = self._idle.pop()  # the latest to rest, so that spare threads get to expire
                inbox.put(job)
                return
            if full := self._threads >= self._most:
                self._backlog.append(job)
            else:
                self._threads += 1
        if not full:
            self._start(job)
        elif self._if_stuck:
            self._watch()

    def _watch(self) -> None:
        with self._lock:
            if self._watching or not self._backlog:
                return
            self._watching, first = True, self._backlog[0]
        later(_STUCK, functools.partial(self._relieve, first))

    def _relieve(self, first: Job) -> None:
        with self._lock:
            stuck = self._backlog and self._backlog[0] is first
            more = min(_RELIEF, len(self._backlog), self._if_stuck - self._threads) if stuck else 0
            jobs = [self._backlog.popleft() for _ in range(more)]
            self._threads += len(jobs)
            self._watching = False
        self._watch()
        for job in jobs:
            self._start(job)

    def _start(self, job: Job) -> None:
        inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
        inbox.put(job)
        try:
            start(self._name, functools.partial(self._work, inbox))
        except RuntimeError:  # out of threads: the job waits for one of those we have
            with self._lock:
                self._threads -= 1
                self._backlog.append(job)

    def _work(self, inbox: queue.SimpleQueue[Job]) -> None:
        if self._set_up is not None:
            _run(self._set_up)
        while True:
            try:
                self._run(inbox.get(timeout=_IDLE_LIFE))
            except queue.Empty:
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
        self._new: deque[tuple[float, int, Timer]] = deque()
        self._wakeups: queue.SimpleQueue[None] | None = None  # made by the thread that waits on it
        self._wakes_at = math.inf
        self._running = threading.Lock()  # never waited for

    def later(self, delay: float, job: Job) -> Timer:
        """Runs `job`, which must not block, after `delay` seconds."""
        timer = Timer(job)
        due = time.monotonic() + delay
        self._new.append((due, next(self._order), timer))
        # Most timers are cancelled unused, so the thread is woken only for one that it would otherwise miss.
        if due < self._wakes_at and (wakeups := self._wakeups) is not None:
            wakeups.put(None)
        # While the interpreter finalizes, Python 3.11 waits for ever for a new thread to start.
        if not sys.is_finalizing() and self._running.acquire(blocking=False):
            try:
                start("guard-timers", self._work)
            except RuntimeError:  # out of threads, or the interpreter is ending: the next timer tries again
                self._running.release()
        return timer

    def _work(self) -> None:
        heap: list[tuple[float, int, Timer]] = []
        sweep_at = 1024
        wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            # Before `_new` is read, so that no timer goes unnoticed.
            self._wakeups, self._wakes_at = wakeups, math.inf
            while self._new:
                heapq.heappush(heap, self._new.popleft())
            while heap and (heap[0][0] <= time.monotonic() or (heap[0][2].job is None and len(heap) > 1)):
                self._fire(heapq.heappop(heap)[2])
            try:
                if heap:  # within a second, so that the new timers that did not wake it stay few
                    self._wakes_at = min(heap[0][0], time.monotonic() + 1)
                wakeups.get(timeout=max(0.0, self._wakes_at - time.monotonic()) if heap else _IDLE_LIFE)
            except queue.Empty:
                if not heap:
                    self._running.release()
                    if not self._new or not self._running.acquire(blocking=False):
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
# For chores, and for a client's callbacks, which grpcio too would run on a daemon thread.
BACKGROUND = Workers("guard-background", most=1000, daemon=True)


class _Forks:
    """Keeps our threads out of gRPC while the program forks. A child would get its state half changed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._inside: set[int] = set()
        self._forking: set[int] = set()

    def between(self, job: Callable[[], _T]) -> _T:
        """Runs a short job, which no fork interrupts."""
        inside, thread = self._inside, threading.get_ident()
        try:
            inside.add(thread)  # before `_forking` is read, so that `begin` cannot miss it
            while self._forking:
                inside.discard(thread)
                time.sleep(_FORK_POLL)
                inside.add(thread)
            return job()
        finally:
            inside.discard(thread)

    def is_forking(self) -> bool:
        """A longer job asks this often, and ends if so."""
        return bool(self._forking)

    def begin(self) -> None:
        self._forking.add(threading.get_ident())
        until = time.monotonic() + _FORK_PATIENCE
        while self._inside - self._forking and time.monotonic() < until:
            time.sleep(_FORK_POLL)

    def end(self) -> None:
        self._forking.discard(threading.get_ident())


_FORKS = _Forks()
between_forks, is_forking = _FORKS.between, _FORKS.is_forking


def _may_hold_a_lock() -> bool:
    """Whether this library's caller has itself interrupted the library, other than in a blocking send."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outer = itertools.dropwhile(_is_ours, frames)
    return (interrupted := next(filter(_is_ours, outer), None)) is not None and (
        interrupted.f_code.co_name != _BLOCKING_SEND
    )


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{__package__}.")


def safe_in_a_signal_handler(job: Job) -> None:
    """Runs a job that may wait for our locks.

    A handler runs on the main thread, in the middle of code that may hold one. The job then gets another
    thread, is waited for a short while, and finishes once the handler has returned.
    """
    if (
        threading.current_thread() is threading.main_thread()
        and not sys.is_finalizing()
        and _may_hold_a_lock()
    ):
        with contextlib.suppress(RuntimeError):  # out of threads, or the interpreter is ending
            return start("guard-closing", functools.partial(_run, job)).join(_HANDLER_PATIENCE)
    job()
    return None


@functools.cache
def _only(kind: type[threading.local]) -> threading.local:
    return kind()


def local() -> Any:
    """The library's thread-local. Once gevent has patched it is a new one, local to each greenlet."""
    return _only(threading.local)


def _after_fork() -> None:
    EXIT.reset()
    _FORKS.reset()
    _TIMERS.reset()
    for workers in _ALL_WORKERS:
        workers.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_FORKS.begin, after_in_parent=_FORKS.end, after_in_child=_after_fork)
