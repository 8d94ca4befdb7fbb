"""Every reliance on grpcio's experimental or private behaviour, and what happens if it changes.

tests/integration/test_grpcio_facts.py pins each of them.

- A handler function's `experimental_thread_pool` chooses its pool (`direct`). If it is ignored, calls reach
  the server's own pool, where the cap still holds and a warning names `guard.executor`.
- A handler function's `experimental_non_blocking` gives it a third argument (`direct`). If it is ignored, the
  handler is called with two, as it would be with no guard.
- Generated stubs pass `_registered_method` to a channel. Guarded channels pass on whatever they are given.
- An intercepted aio call reads `_done_writing_flag` from the call that an interceptor returns. Ours pass
  every attribute that they lack on to grpcio's own call.
- A sync server runs each call in a new `contextvars.Context`. If it stopped, a guarded call would still
  replace the deadline that the last one left on its thread.
- A request that cannot be serialized, a request iterator that raises and invalid metadata each fail with a
  fixed text (`is_callers_fault`). If one changes, such failures count toward the breaker like a server's.
- A write that fails on an aio call sets a status with a fixed text (`is_failed_write`), and done callbacks
  run again for the server's own. If either changes, the caller sees that INTERNAL, as with no guard.
- A sync server uses only `submit` of a pool, and calls it on the thread that has just run the interceptors.
  If the thread changed, `guard.executor` would run every call on its own threads, and the cap still hold.
- A sync context's experimental `code` and `trailing_metadata` give what the handler set, and its
  `time_remaining` is over 1e9 with no deadline.
- A method handler is any object with the eight documented fields.
- A sync server lets go of a handler that it never calls. If it did not, such a call would go unreported.
- An aio server runs the interceptors and the handler in one task, which ends with the call. It then frees
  the call, so `peer` is asked only on the loop and before that.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

_CALLERS_FAULTS = ("Exception serializing request!", "Exception iterating requests!", "Invalid metadata")
_FAILED_WRITE = "Internal error from Core"


def direct(wrapper: Any, behavior: object, pool: ThreadPoolExecutor | None) -> None:
    """Has grpcio run `wrapper` as it would run `behavior`, but on `pool` if one is given."""
    wrapper.experimental_thread_pool = pool or getattr(behavior, "experimental_thread_pool", None)
    wrapper.experimental_non_blocking = getattr(behavior, "experimental_non_blocking", False)


def is_callers_fault(error: Any) -> bool:
    return hasattr(error, "details") and error.details() in (*_CALLERS_FAULTS, _FAILED_WRITE)


def is_failed_write(error: Any) -> bool:
    return bool(error.details() == _FAILED_WRITE)
