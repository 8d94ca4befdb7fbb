"""What SQLAlchemy has no public way to do. Its modules are looked up, since it is an extra."""

from __future__ import annotations

import sys
from typing import Any

from . import lost


def pool_queue(pool: object) -> tuple[Any, type[Exception]] | None:
    """Where a QueuePool waits for a connection, and what its `get` raises when the time is up."""
    queue = getattr(pool, "_pool", None)
    empty = getattr(sys.modules.get("sqlalchemy.util.queue"), "Empty", None)
    if empty is None or not hasattr(queue, "get"):
        lost("sqlalchemy.QueuePool._pool", "the wait for a database connection does not end at the deadline")
        return None
    return queue, empty


def greenlet_spawn() -> Any:
    """The coroutine function that runs sync code of an async engine, or None."""
    spawn = getattr(sys.modules.get("sqlalchemy.util"), "greenlet_spawn", None)
    if spawn is None:
        lost("sqlalchemy.util.greenlet_spawn", "an async batch or script is not cancelled as a whole")
    return spawn
