"""A rate limit that holds across processes, in Redis. While Redis is slow or down, it lets calls through."""

from __future__ import annotations

import hashlib
import logging
import math
import threading
import time

from . import _log as log
from ._checks import PolicyError
from ._policies import Clock
from ._policies.rate_limit import RateLimit

TIMEOUT = 0.1
_PAUSE = 1.0


def window(policy: RateLimit) -> tuple[int, int]:
    """(calls, seconds): the shortest whole-second window that holds the burst and gives the rate to 1%."""
    seconds = math.ceil(policy.burst / policy.per_second - 1e-9)
    while int(policy.per_second * seconds + 1e-9) < 0.99 * policy.per_second * seconds:
        seconds += 1
    return int(policy.per_second * seconds + 1e-9), seconds


class SharedLimit:
    def __init__(self, policy: RateLimit, name: str, clock: Clock) -> None:
        try:
            import limits
            import redis.backoff
            import redis.retry
        except ImportError as error:
            raise PolicyError("RateLimit.redis needs the redis extra: install grpc-guards[redis]") from error
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        options = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT, "retry": once}
        try:
            storage = limits.storage.RedisStorage(str(policy.redis), **options)  # type: ignore[arg-type]
        except ValueError as error:
            raise PolicyError(f"RateLimit.redis must be a valid Redis URL: {error}") from None
        self._limiter = limits.strategies.MovingWindowRateLimiter(storage)
        self._item = limits.RateLimitItemPerSecond(*window(policy), namespace="grpc-guards")
        self._name = name
        self._log_owner = object()
        self._clock = clock
        self._lock = threading.Lock()
        self._retry_at: float | None = None  # set while Redis is failing

    def worth_asking(self) -> bool:
        """During an outage, true for one call a second."""
        with self._lock:
            if self._retry_at is None:
                return True
            if self._clock() < self._retry_at:
                return False
            self._retry_at = self._clock() + _PAUSE
            return True

    def take(self, key: object) -> float | None:
        """Blocks for up to about TIMEOUT. Returns None to admit the call, or else the seconds to wait."""
        names = self._name, hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        try:
            wait = None
            if not self._limiter.hit(self._item, *names):
                wait = max(0.001, self._limiter.get_window_stats(self._item, *names).reset_time - time.time())
        except Exception as error:
            self.failed(error)
            return None
        with self._lock:
            recovered, self._retry_at = self._retry_at is not None, None
        if recovered:
            message = "Redis answers again: the rate limit of %s holds across processes"
            log.sparingly((self._log_owner, "up"), logging.INFO, message, self._name)
        return wait

    def failed(self, error: Exception) -> None:
        with self._lock:
            first, self._retry_at = self._retry_at is None, self._clock() + _PAUSE
        if first:
            message = "Redis failed (%r): the rate limit of %s is local until it answers"
            log.sparingly((self._log_owner, "down"), logging.WARNING, message, error, self._name)
