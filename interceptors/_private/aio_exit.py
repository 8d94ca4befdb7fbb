"""Keeps a grpcio before 1.75.1 from shutting aio down while the interpreter finalizes, as later ones do.

Freeing the last aio object waits for grpcio's poller thread, which by then may have been killed, so the
process spins for ever. Any interceptor leaves a call to the last collection, so adding a guard would bring
that on. If the thread's name changes, nothing is done.
"""

from __future__ import annotations

import contextlib
import re
import threading

import grpc
from grpc import aio

_MENDED_IN = [1, 75, 1]


def keep_aio_running() -> None:
    """For `atexit`. It takes a reference to the poller, if there is one, and never returns it."""
    if [int(part) for part in re.findall(r"\d+", grpc.__version__)] >= _MENDED_IN:
        return
    if any(thread.name.endswith("(_poll_wrapper)") for thread in threading.enumerate()):
        with contextlib.suppress(Exception):  # it counts the reference, and then looks for an event loop
            aio.init_grpc_aio()
