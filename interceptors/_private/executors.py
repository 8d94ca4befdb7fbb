"""What the standard library does not tell of its executors, its event loop and its exit."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from concurrent.futures import thread as pools
from typing import Any

from . import lost


def size(pool: Executor) -> int | None:
    """None for an executor that does not tell. It keeps its own limit, so calls then wait inside it."""
    workers = getattr(pool, "_max_workers", None)
    if workers is None and type(pool) is ThreadPoolExecutor:
        lost("ThreadPoolExecutor._max_workers", "calls under Shed wait in the executor's queue, in its order")
    return workers if isinstance(workers, int) and workers > 0 else None


def initializer(pool: Any) -> Callable[[], object] | None:
    """What each of the pool's threads begins with."""
    if (context := getattr(pool, "_create_worker_context", None)) is not None:  # from Python 3.14
        return lambda: context().initialize()
    if type(pool) is ThreadPoolExecutor and not hasattr(pool, "_initializer"):
        lost("ThreadPoolExecutor._initializer", "a Bulkhead's threads do not run the pool's initializer")
    function, arguments = getattr(pool, "_initializer", None), getattr(pool, "_initargs", ())
    return function and (lambda: function(*arguments))


def refused_job(error: Exception) -> Callable[[], object] | None:
    """The job that ThreadPoolExecutor's `submit` raised this for, with whatever a subclass put round it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(pools) and {"fn", "args", "kwargs"} <= set(given := frame.f_locals):
            return functools.partial(given["fn"], *given["args"], **given["kwargs"])
    return None


def has_stock_threads(pool: Executor) -> bool:
    """Whether the pool starts its threads as ThreadPoolExecutor does, so that the exit waits for them."""
    stock = getattr(ThreadPoolExecutor, "_adjust_thread_count", None)
    return hasattr(pool, "_work_queue") and getattr(type(pool), "_adjust_thread_count", None) is stock


def exit_waits_for_this_thread() -> bool:
    thread = threading.current_thread()
    return not thread.daemon or thread in getattr(pools, "_threads_queues", ())


def default_executor(loop: asyncio.AbstractEventLoop) -> Executor | None:
    """None until the loop has made one, and on uvloop."""
    return getattr(loop, "_default_executor", None)


def before_atexit(function: Callable[[], object]) -> None:
    """Has it called when the main thread ends, which is when a ThreadPoolExecutor waits for its jobs."""
    if not hasattr(threading, "_register_atexit"):
        lost("threading._register_atexit", "an atexit function may run beside a store's last writes")
        return
    with contextlib.suppress(RuntimeError):  # the main thread has ended already
        threading._register_atexit(function)


def unblock(future: asyncio.Future[Any]) -> None:
    """As a task does with what its coroutine yields, so that the future can be awaited again."""
    future._asyncio_future_blocking = False  # `asyncio.isfuture` has just found it
