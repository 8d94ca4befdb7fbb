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
- A request that cannot be serialized fails with a fixed text (`is_serialization_failure`). If the text
  changes, such failures count toward the breaker like any other INTERNAL.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any


def direct(wrapper: Any, behavior: object, pool: ThreadPoolExecutor | None) -> None:
    """Has grpcio run `wrapper` as it would run `behavior`, but on `pool` if one is given."""
    wrapper.experimental_thread_pool = pool or getattr(behavior, "experimental_thread_pool", None)
    wrapper.experimental_non_blocking = getattr(behavior, "experimental_non_blocking", False)


def is_serialization_failure(error: Any) -> bool:
    return hasattr(error, "details") and bool(error.details() == "Exception serializing request!")
