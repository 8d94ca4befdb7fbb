"""Hands a sync server's admitted calls to threads: the program's executor's, or a bulkhead's own.

An executor that is shut down, as all are when the interpreter exits, still runs the jobs that it has queued.
With no guard those would include the calls that we hold back. So its remaining threads take them over.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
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

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unclaimed: set[Job] = set()  # neither begun nor abandoned
        self._left_over: deque[tuple[Job, Callable[[], object]]] = deque()  # that the executor would not take
        self._inside = 0  # jobs that it has taken, and not finished
        self._cancelled = False
        self._witness: Future[None] | None = None
        self._bulkheads: WeakKeyDictionary[Compartment, Feeder] = WeakKeyDictionary()

    def for_bulkhead(self, compartment: Compartment, name: str) -> Feeder:
        found = self._bulkheads.get(compartment)
        return found or self._bulkheads.setdefault(compartment, _BulkheadFeeder(compartment, name))

    def feed(self, pool: Any, job: Job) -> None:
        with self._lock:
            self._unclaimed.add(job)
            self._inside += 1
        try:
            future = pool.submit(partial(self._work, job), *job.arguments)
        except Exception as error:
            self._not_taken(job, executors.refused_job(error))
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

    def claim(self, job: Job) -> bool:
        """True once for each job, though `submit` may both queue it and fail to start a thread."""
        with self._lock:
            if unclaimed := job in self._unclaimed:
                self._unclaimed.remove(job)
            return unclaimed

    def _work(self, job: Job, *arguments: Any) -> None:
        if self.claim(job):
            job.run()

    def _ended(self, job: Job, future: Future[None]) -> None:
        """On the job's thread, outside whatever a subclass has put round the job, such as a transaction."""
        while True:
            if self.claim(job):  # it was cancelled, or the pool's initializer failed
                self._cancelled = True
                job.abandon()
            with self._lock:
                if not self._left_over:
                    self._inside -= 1
                    self.closed &= self._inside > 0
                    return
                job, run = self._left_over.popleft()
            if not self._cancelled:
                with contextlib.suppress(BaseException):  # such as a handler's SystemExit
                    run()

    def _not_taken(self, job: Job, run: Callable[[], object] | None) -> None:
        with self._lock:
            self._inside -= 1
            self.closed = self._inside > 0
            if self.closed and run is not None:
                return self._left_over.append((job, run))
            dropped = [job] if self.closed else [job, *(each for each, _ in self._left_over)]
            if not self.closed:
                self._left_over.clear()
        for each in filter(self.claim, dropped):
            each.abandon()


class _DaemonExecutor(Executor):
    def __init__(self, workers: _threads.Workers) -> None:
        self._workers = workers

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._workers.run(partial(fn, *args, **kwargs))
        return Future()  # it never drops or refuses a job, so it has nothing to tell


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
