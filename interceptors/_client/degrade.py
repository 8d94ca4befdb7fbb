"""One call's use of its Fallback. A fault in the user's functions leaves the call as it would have been."""

from __future__ import annotations

import inspect
from typing import Any

from .._log import harmless
from .._policies.fallback import Fallback, Key, LastGood
from .._refusals import Failure
from .._wire import Pairs


class Degrader:
    def __init__(self, policy: Fallback, last_good: LastGood | None, request: Any, metadata: Pairs) -> None:
        self._policy = policy
        self._request = request
        self._cache = last_good
        self._key = self._find_key(metadata)
        self.source = "function"

    @harmless
    def _find_key(self, metadata: Pairs) -> Key | None:
        return None if self._cache is None else self._cache.key(self._request, tuple(metadata))

    @harmless
    def remember(self, response: Any) -> None:
        if self._cache is not None and self._key is not None:
            self._cache.put(self._key, response)

    def applies(self, failure: Failure | None) -> bool:
        """Whether the call met an outage. Any other answer, such as NOT_FOUND, voids the last good one."""
        if failure is None or failure.code == "CANCELLED":
            return False
        if not failure.outage and self._cache is not None and self._key is not None:
            self._cache.forget(self._key)
        return failure.outage

    @harmless
    def answer(self, error: BaseException, *, can_await: bool = False) -> Any:
        """The response to give in place of `error`, or None."""
        if (
            self._cache is not None
            and self._key is not None
            and (kept := self._cache.get(self._key)) is not None
        ):
            self.source = "last_good"
            return kept
        response = None if self._policy.function is None else self._policy.function(self._request, error)
        if inspect.iscoroutine(response) and not can_await:
            response.close()
            raise TypeError("Fallback.function must be a plain function on a sync channel, not an async one")
        return response
