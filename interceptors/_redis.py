"""Runs Lua scripts in Redis, for the shared rate limit and for RedisStore. redis-py is imported on use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

NEEDS_EXTRA = "needs the redis extra: pip install redis"


def connect(url: str, *, timeout: float, retries: int) -> Any:
    """A client for a URL. Raises ValueError, which may quote the password, for a bad one."""
    from redis import ConnectionError, Redis, TimeoutError
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    return Redis.from_url(
        url,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), retries),
        retry_on_error=[ConnectionError, TimeoutError],  # before 6.0, redis-py retries only those named here
    )


class Script:
    """A script on one key, which follows a failover."""

    def __init__(self, client: Any, source: str) -> None:
        self._client = client
        self._script = client.register_script(source)

    def __call__(self, key: str, arguments: Sequence[object]) -> Any:
        try:
            return self._script([key], arguments)
        except Exception as error:
            if not _is_read_only(error) or not hasattr(self._client, "client"):  # a cluster redirects itself
                raise
        # The connection leads to a demoted primary, and the pool would keep it for good. Nothing was written.
        with self._client.client() as single:
            single.connection.disconnect()
            return self._script([key], arguments, client=single)


def _is_read_only(error: Exception) -> bool:
    """Before Redis 7, a script's refusal comes inside a general error."""
    from redis import ReadOnlyError, ResponseError

    return isinstance(error, ReadOnlyError) or (isinstance(error, ResponseError) and "READONLY" in str(error))
