"""Holds up the interpreter's exit while jobs run. Their threads are daemons, so idle ones never do."""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable

from ._private import executors

_POLL = 0.01


class _Exit:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._running: set[object] = set()
        self._closed = False

    def run(self, job: Callable[[], object]) -> None:
        running, token = self._running, object()
        running.add(token)  # before `_closed` is read, so that `close` cannot miss a job that starts
        try:
            if not self._closed:
                job()
        finally:
            running.discard(token)

    def wait(self) -> None:
        """Only for the jobs that are running now, or steady traffic would keep the process alive."""
        tokens = self._running.copy()
        try:
            while tokens & self._running:
                time.sleep(_POLL)
        except BaseException:  # after Ctrl-C, nothing is waited for a second time
            self._closed = True
            self._running.clear()
            raise

    def close(self) -> None:
        """From here on no job starts, since it would be killed halfway."""
        self._closed = True
        self.wait()


EXIT = _Exit()
executors.before_atexit(EXIT.wait)  # the program's `atexit` functions may close what the jobs use
atexit.register(EXIT.close)  # an aio server on a daemon thread starts jobs until then
