"""Child processes that hold servers and measured clients. The functions below `Host` run inside them."""

from __future__ import annotations

import asyncio
import functools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class Host:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _settle)

    async def __call__(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.wrap_future(self._pool.submit(function, *arguments))

    def close(self) -> None:
        self._pool.submit(os._exit, 0)  # whatever still serves in there ends with it
        self._pool.shutdown()


def hush() -> None:
    """Every contender logs the failures that the benchmarks cause; none should pay for a terminal."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.disable(logging.WARNING)
    logging.getLogger("grpc_client_kit").setLevel(logging.CRITICAL)


def _settle() -> None:
    hush()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def on_loop(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine on the process's one event loop, which keeps running between commands."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()
