"""Token buckets, one for each key, in bounded memory."""

from __future__ import annotations

import inspect
import math
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

from .. import _checks as checks
from . import Clock

MAX_KEYS = 60_000  # in each of the two tables of `Buckets`
_ROUNDING = 1e-9
_SCHEMES = ("redis://", "rediss://", "unix://")


class RedisClient(Protocol):
    """A sync redis-py client. The core does not import redis-py."""

    def register_script(self, script: Any) -> Any: ...


def _check_redis(redis: object) -> None:
    if hasattr(redis, "register_script"):
        if inspect.iscoroutinefunction(getattr(redis, "execute_command", None)):
            raise checks.PolicyError("RateLimit.redis must be a URL or a sync client, on an aio server too")
    elif not isinstance(redis, str) and hasattr(redis, "master_for"):
        raise checks.PolicyError("RateLimit.redis must be a client: pass sentinel.master_for(name)")
    elif not _is_redis_url(str(redis)):
        allowed = "a redis://, rediss:// or unix:// URL, or a redis-py client"
        if str(redis).startswith(_SCHEMES):
            allowed = "a URL whose port is a number, and whose password is percent-encoded"
        is_data = isinstance(redis, str | int | float)  # another object's text may hold a password
        shown = str(redis).rpartition("@")[2] if is_data else type(redis).__name__
        raise checks.wrong("RateLimit.redis", shown, allowed)


def _is_redis_url(text: str) -> bool:
    try:
        return text.startswith(_SCHEMES) and urlsplit(text).port != 0
    except ValueError:  # its message may quote a piece of the password
        return False


@dataclass(frozen=True, init=False)
class RateLimit:
    """`per_second` calls a second, of which `burst` (default: one second's worth) may come at once.

    On a server, `per` gives each `"peer"` address or each value of a metadata key a limit of its own, and
    `redis`, a URL or a sync redis-py client, makes the limit hold across processes.
    """

    per_second: float
    burst: int
    per: str | None
    redis: str | RedisClient | None = field(repr=False)  # a URL may hold a password

    def __init__(
        self,
        per_second: float,
        burst: int | None = None,
        per: str | None = None,
        redis: str | RedisClient | None = None,
    ) -> None:
        rate = checks.number("RateLimit.per_second", per_second, 1e-6)
        if per is not None:
            per = checks.metadata_key("RateLimit.per", per, '"peer" or a metadata key such as "x-client-id"')
        if redis is not None:
            _check_redis(redis)
        if redis is not None and not hasattr(redis, "register_script"):
            redis = str(redis)  # such as pydantic's RedisDsn
        checks.freeze(
            self,
            per_second=rate,
            burst=checks.whole("RateLimit.burst", math.ceil(rate) if burst is None else burst, 1),
            per=per,
            redis=redis,
        )


class Buckets:
    """Each bucket is stored as one number: the time at which it will be full again.

    Keys that have used over half their burst or been refused have a table of their own, so a flood of new
    keys cannot evict them. Keys are held as hashes, so their length costs nothing.
    """

    def __init__(self, policy: RateLimit, clock: Clock) -> None:
        self.policy = policy
        self._clock = clock
        self._origin = clock()  # small times keep the sums exact enough
        self._lock = threading.Lock()
        self._interval = 1 / policy.per_second
        self._depth = policy.burst * self._interval
        self._busy: OrderedDict[int, float] = OrderedDict()
        self._others: OrderedDict[int, float] = OrderedDict()

    def take(self, key: object = None, patience: float = 0.0) -> tuple[bool, float]:
        """Takes a token if one comes within `patience`. Returns whether it did, and the wait for it."""
        hashed = hash(key)
        with self._lock:
            now = self._clock() - self._origin
            full_at = max(now, self._busy.pop(hashed, 0.0) or self._others.pop(hashed, now))
            wait = full_at + self._interval - self._depth - now
            taken = wait <= patience + _ROUNDING
            if taken:
                full_at += self._interval
            busy = not taken or full_at - now > max(self._depth / 2, 1.5 * self._interval)
            tier = self._busy if busy else self._others
            tier[hashed] = full_at
            if len(tier) > MAX_KEYS:
                tier.popitem(last=False)
        return taken, wait if wait > _ROUNDING else 0.0

    def wait(self, key: object = None) -> float:
        """The wait for a token, if the key is known to have none. Takes none, and no lock."""
        full_at = self._busy.get(hash(key), -math.inf)
        wait = full_at + self._interval - self._depth - (self._clock() - self._origin)
        return wait if wait > _ROUNDING else 0.0
