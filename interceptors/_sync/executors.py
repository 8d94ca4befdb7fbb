"""Hands a sync server's admitted calls to threads: the program's executor's, or a bulkhead's own.

An executor that is shut down, as all are when the interpreter exits, still runs the jobs that it has queued.
With no guard those would include the calls that we hold back. So its remaining threads take them over.

That cannot be done for an executor with a `submit` of its own, which may put a transaction round each job.
So calls are not held back for its threads, and those that wait for `Shed`'s limit at shutdown are refused.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

from .. import _threads
from .._policies.compartment.slots import Compartment
from .._policies.compartment.threads import Threads
from .._private import executors

_PROBE_PATIENCE = 0.1  # seconds for which a bulkhead's first calls wait to learn what the pool's threads are


class Job(Protocol):
    arguments: tuple[Any, ...]  # grpcio's, which an executor's subclass may look at

    def run(self) -> None: ...

    def abandon(self) -> None:
        """It will not be run."""


class Feeder:
    """Feeds the program's executor. It does not keep that alive, so each method is given it."""

    closed = False  # new calls must be refused, or steady traffic would keep a process from exiting

    def __init__(self, *, is_stock: bool = True) -> None:
        self.is_stock = is_stock  # the executor has ThreadPoolExecutor's own `submit`
        self._lock = threading.Lock()
        self._queued: set[Job] = set()  # in the executor
        self._left_over: deque[Job] = deque()  # that it would not take
        self._running = 0
        self._cancelled = False
        self._witness: Future[None] | None = None
        self._bulkheads: WeakKeyDictionary[Compartment, Feeder] = WeakKeyDictionary()

    def for_bulkhead(self, compartment: Compartment, name: str) -> Feeder:
        found = self._bulkheads.get(compartment)
        return found or self._bulkheads.setdefault(compartment, _BulkheadFeeder(compartment, name))

    def feed(self, pool: Any, job: Job) -> None:
        self._queued.add(job)
        try:
            future = pool.submit(partial(self._work, job), *job.arguments)
        except Exception:
            self._not_taken(job)
        else:
            future.add_done_callback(partial(self._ended, job))

    def watch(self, pool: Any, threads: Threads | None, *, anew: bool = False) -> None:
        """While calls wait for a thread, an empty job stands for them, to learn of `cancel_futures`."""
        if threads is None or threads.short_since is None:
            return
        if anew or self._witness is None or self._witness.done():
            with contextlib.suppress(Exception):  # it is shut down already, or is no ThreadPoolExecutor
                self._witness = ThreadPoolExecutor.submit(pool, lambda: None)
                self._witness.add_done_callback(self._note_cancellation)

    def _note_cancellation(self, future: Future[None]) -> None:
        self._cancelled |= future.cancelled()

    def _work(self, first: Job, *arguments: Any) -> None:
        with self._lock:
            if first not in self._queued:  # `submit` queued it, and then failed to start a thread
                return
            self._queued.remove(first)
            self._running += 1
        job: Job | None = first
        while job is not None:
            with contextlib.suppress(BaseException):  # such as a handler's SystemExit, which no one would see
                job.run()
            with self._lock:
                job = self._left_over.popleft() if self._left_over else None
                self._running -= job is None
                self.closed &= bool(self._running or self._queued)

    def _ended(self, job: Job, future: Future[None]) -> None:
        if job in self._queued:  # it was cancelled, or the pool's initializer failed
            self._cancelled = True
            self._not_taken(job)

    def _not_taken(self, job: Job) -> None:
        with self._lock:
            if job not in self._queued:
                return
            self._queued.remove(job)
            self._left_over.append(job)
            self.closed = bool(self._running or self._queued)
            if self.closed and self.is_stock and not self._cancelled:
                return
            dropped, self._left_over = self._left_over, deque()
        for each in dropped:
            each.abandon()


class _DaemonExecutor(Executor):
    def __init__(self, workers: _threads.Workers) -> None:
        self._workers = workers

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._workers.run(partial(fn, *args, **kwargs))
        return Future()  # it never drops a job, so it has nothing to tell


class _BulkheadFeeder(Feeder):
    """Feeds a bulkhead's own threads. They begin like the pool's, and hold up the exit only if those do."""

    def __init__(self, compartment: Compartment, name: str) -> None:
        super().__init__()
        self._compartment = ref(compartment)
        self._name = f"guard-{name}"
        self._holds_exit: bool | None = None
        self._own: tuple[int, Executor] | None = None

    def feed(self, pool: Any, job: Job) -> None:
        if self._holds_exit is None and not executors.has_stock_threads(pool):
            return _threads.BACKGROUND.run(partial(self._probe, pool, job))
        compartment, own = self._compartment(), self._own
        size = 1 if compartment is None else compartment.limiter.most
        if own is None or own[0] != size:
            self._own = own = size, self._new_executor(pool, size)
        super().feed(own[1], job)

    def _probe(self, pool: Any, job: Job) -> None:
        """Only one of its threads can tell what another kind of executor does. In doubt, the exit waits."""
        try:
            self._holds_exit = pool.submit(executors.exit_waits_for_this_thread).result(_PROBE_PATIENCE)
        except Exception:
            self._holds_exit = True
        self.feed(pool, job)

    def _new_executor(self, pool: Executor, size: int) -> Executor:
        set_up = executors.initializer(pool)
        if self._holds_exit is False:
            return _DaemonExecutor(_threads.Workers(self._name, size, daemon=True, set_up=set_up))
        return ThreadPoolExecutor(size, self._name, set_up)


class _ProbeFeeder(Feeder):
    """Runs the stock health check and live status, which touch nothing of the program's."""

    _WORKERS = _threads.Workers("guard-health", most=2, if_stuck=1000, daemon=True)

    def feed(self, pool: Any, job: Job) -> None:
        self._WORKERS.run(job.run)


PROBES = _ProbeFeeder()
