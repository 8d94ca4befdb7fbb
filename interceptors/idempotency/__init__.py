"""Runs a handler once for each idempotency key, so that a write is safe to send again."""

from ._deduplicator import Deduplicator
from ._memory import MemoryStore
from ._redis import RedisStore
from ._run import current_key, nothing_committed
from ._sql import SqlStore

__all__ = ["Deduplicator", "MemoryStore", "RedisStore", "SqlStore", "current_key", "nothing_committed"]
