"""Holds up the interpreter's exit while jobs run. Their threads are daemons, so idle ones never do."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from collections.abc import Callable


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
        """The main thread has ended. Threads that are no daemons may still keep a server at work."""
        self._wait()
        atexit.register(self._serve_queued)  # the last to be registered is the first to run

    def _serve_queued(self) -> None:
        """Like a server's own pool, takes no new call and serves those that it has taken.

        A handler hands its slot to a queued call before its own thread rests, so `serving` has no gaps.
        """
        try:
            self.refusing = True
            while self.serving:
                time.sleep(self._POLL)
        except KeyboardInterrupt:  # so that `close` does not wait for them again
            self._closed = True
            self._running.clear()
            raise
        self._wait()

    def _wait(self) -> None:
        """Only for the jobs that are running now, or steady traffic would keep the process alive."""
        tokens = self._running.copy()
        try:
            while tokens & self._running:
                time.sleep(self._POLL)
        finally:
            self._running -= tokens  # after Ctrl-C, they are not waited for a second time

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
