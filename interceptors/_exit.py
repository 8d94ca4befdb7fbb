"""Holds up the interpreter's exit while jobs run. Their threads are daemons, so idle ones never do."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import thread as pools  # registers its exit hook first, so it runs after ours


def _outlived() -> bool:
    """Whether a thread goes on after the main one. The threads of a pool are about to be stopped."""
    managers = getattr(sys.modules.get("concurrent.futures.process"), "_threads_wakeups", ())
    # A pool holds this lock while it starts a worker, and lists the worker only afterwards.
    with getattr(pools, "_global_shutdown_lock", contextlib.nullcontext()):
        ending = {threading.main_thread(), *getattr(pools, "_threads_queues", ()), *managers}
        return any(not thread.daemon and thread not in ending for thread in threading.enumerate())


class _Exit:
    _POLL = 0.01

    def __init__(self) -> None:
        self.serving: set[object] = set()  # the threads that have a call's handler to run
        self.reset()

    def reset(self) -> None:
        self.serving.clear()
        self._running: set[object] = set()
        self.refusing = False
        self._closed = False

    def run(self, job: Callable[[], object]) -> None:
        running, token = self._running, object()
        running.add(token)  # before `_closed` is read, so that `close` cannot miss a job that starts
        try:
            if not self._closed:
                job()
        finally:
            running.discard(token)

    def begin(self) -> None:
        """The main thread has ended, and the pools of `concurrent.futures` still take jobs."""
        if _outlived():  # that thread may be keeping a server at work
            self._wait()
            atexit.register(self._serve_queued)  # the last to be registered is the first to run
        else:
            # Later, a call for the server's own pool would kill grpcio's serving thread, which queued
            # calls need. And a forked `multiprocessing` child runs no `atexit` before Python 3.13.
            self._serve_queued()

    def _serve_queued(self) -> None:
        """Like a server's own pool, takes no new call and serves those that it has taken.

        A handler hands its slot to a queued call before its own thread rests, so `serving` has no gaps.
        """
        self.refusing = True
        self._wait_while(lambda: self.serving)
        self._wait()

    def _wait(self) -> None:
        """Only for the jobs that are running now, or steady traffic would keep the process alive."""
        tokens = self._running.copy()
        self._wait_while(lambda: tokens & self._running)

    def _wait_while(self, busy: Callable[[], object]) -> None:
        try:
            while busy():
                time.sleep(self._POLL)
        except BaseException:  # after Ctrl-C, nothing is waited for a second time
            self._closed = True
            self._running.clear()
            self.serving.clear()
            raise

    def close(self) -> None:
        """From here on no job starts, since it would be killed halfway."""
        self._closed = True
        self._wait()


EXIT = _Exit()
# ThreadPoolExecutor's own hook, which comes before any of `atexit`: those close what handlers still use.
with contextlib.suppress(RuntimeError):  # imported after the main thread has ended
    threading._register_atexit(EXIT.begin)  # type: ignore[attr-defined]
# Health checks, and the jobs of an aio server on a daemon thread, go on until this one.
atexit.register(EXIT.close)
