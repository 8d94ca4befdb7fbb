"""A rate limit that holds across processes, in Redis. While Redis is slow or down, it lets calls through."""

from __future__ import annotations

import hashlib
import logging
import math
import threading
from concurrent.futures import Future

from . import _log as log
from . import _redis, _threads
from ._checks import PolicyError
from ._policies import Clock
from ._policies.rate_limit import RateLimit

TIMEOUT = 0.1
_PAUSE = 1.0
_MOST_STUCK = 64  # threads that wait on a client with no timeouts of its own
_THREADS = _threads.Workers("guard-rate-limit", daemon=True)

# A moving window: a list of the times of the latest calls, by Redis's clock. Returns the milliseconds to
# wait, or 0.
_TAKE = """
local calls, seconds = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local oldest = tonumber(redis.call('LINDEX', KEYS[1], calls - 1))
if oldest and oldest + seconds > now then
  return math.ceil(math.min(oldest + seconds - now, seconds) * 1000)
end
redis.call('LPUSH', KEYS[1], string.format('%.6f', now))
redis.call('LTRIM', KEYS[1], 0, calls - 1)
redis.call('EXPIRE', KEYS[1], seconds)
return 0
"""


def window(policy: RateLimit) -> tuple[int, int]:
    """(calls, seconds): the shortest whole-second window that holds the burst and gives the rate to 1%."""
    seconds = math.ceil(policy.burst / policy.per_second - 1e-9)
    while int(policy.per_second * seconds + 1e-9) < 0.99 * policy.per_second * seconds:
        seconds += 1
    return int(policy.per_second * seconds + 1e-9), seconds


class SharedLimit:
    def __init__(self, policy: RateLimit, name: str, clock: Clock) -> None:
        client = policy.redis
        # Options in a URL, such as ?socket_timeout=5, override the timeouts that are given here.
        self._has_our_timeouts = isinstance(client, str) and "?" not in client
        try:
            client = _redis.connect(client, timeout=TIMEOUT, retries=0) if isinstance(client, str) else client
        except ImportError as error:
            raise PolicyError(f"RateLimit.redis {_redis.NEEDS_EXTRA}") from error
        except ValueError as error:
            raise PolicyError(f"RateLimit.redis must be a valid Redis URL: {error}") from None
        self._script = _redis.Script(client, _TAKE)
        self._window = window(policy)
        self._running: set[Future[int]] = set()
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
            if self._clock() < self._retry_at or len(self._running) >= _MOST_STUCK:
                return False
            self._retry_at = self._clock() + _PAUSE
            return True

    def take(self, key: object) -> float | None:
        """Blocks for up to about TIMEOUT. Returns None to admit the call, or else the seconds to wait."""
        calls, seconds = self._window
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        name = f"LIMITS:grpc-guards/{self._name}/{digest}/{calls}/{seconds}/second"
        try:
            # No socket timeout covers the DNS look-up of a new connection, which follows every failure.
            inline = self._has_our_timeouts and self._retry_at is None
            milliseconds: int = self._script(name, self._window) if inline else self._on_a_thread(name)
        except Exception as error:
            self.failed(error)
            return None
        with self._lock:
            recovered, self._retry_at = self._retry_at is not None, None
        if recovered:
            message = "Redis answers again: the rate limit of %s holds across processes"
            log.sparingly((self._log_owner, "up"), logging.INFO, message, self._name)
        return milliseconds / 1000 or None

    def _on_a_thread(self, name: str) -> int:
        """Waits for TIMEOUT at most, whatever the client's own timeouts and retries."""
        answer: Future[int] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._script(name, self._window))
            except Exception as error:
                answer.set_exception(error)
            finally:
                self._running.discard(answer)

        self._running.add(answer)
        _THREADS.run(ask)
        try:
            return answer.result(TIMEOUT)
        except TimeoutError:
            raise TimeoutError(f"no answer in {TIMEOUT} s") from None

    def failed(self, error: Exception) -> None:
        with self._lock:
            first, self._retry_at = self._retry_at is None, self._clock() + _PAUSE
        if first:
            message = "Redis failed (%r): the rate limit of %s is local until it answers"
            log.sparingly((self._log_owner, "down"), logging.WARNING, message, error, self._name)
