"""A poorer answer in place of an outage: from a function, or the last good one."""

from __future__ import annotations

import hashlib
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from google.protobuf.message import Message

from .. import _checks as checks
from .._wire import first_values
from . import Clock

Key: TypeAlias = tuple[Hashable, Hashable, bytes]


@dataclass(frozen=True, init=False)
class Fallback:
    """Answers a unary call that met an outage, a timeout or a refusal.

    With `last_good`, the answer is the last response to the same request in the same `scope(metadata)`.
    Failing that, it is `function(request, error)`. Attempts end `reserve` seconds before the deadline.
    """

    function: Callable[[Any, Any], Any] | None
    last_good: bool
    scope: Callable[[Mapping[str, str | bytes]], Hashable] | None
    max_age: float
    max_entries: int
    max_bytes: int
    reserve: float

    def __init__(
        self,
        function: Callable[[Any, Any], Any] | None = None,
        *,
        last_good: bool = False,
        scope: Callable[[Mapping[str, str | bytes]], Hashable] | None = None,
        max_age: checks.Duration = 60.0,
        max_entries: int = 1000,
        max_bytes: int = 16_000_000,
        reserve: checks.Duration = 0.02,
    ) -> None:
        checks.flag("Fallback.last_good", last_good)
        if not callable(function) and (function is not None or not last_good):
            allowed = "a function of the request and the error, unless last_good=True"
            raise checks.wrong("Fallback.function", function, allowed)
        if last_good and (not callable(scope) or inspect.iscoroutinefunction(scope)):
            allowed = "a plain function from the call's metadata to whom the answer is for"
            raise checks.wrong("Fallback.scope", scope, allowed)
        if scope is not None and not last_good:
            raise checks.wrong("Fallback.scope", scope, "left out unless last_good=True")
        checks.freeze(
            self,
            function=function,
            last_good=last_good,
            scope=scope,
            max_age=checks.seconds("Fallback.max_age", max_age),
            max_entries=checks.whole("Fallback.max_entries", max_entries, 1),
            max_bytes=checks.whole("Fallback.max_bytes", max_bytes, 1, 1 << 40),
            reserve=checks.seconds("Fallback.reserve", reserve, zero=True),
        )


def _serialized(message: Message | bytes) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString(deterministic=True)


class LastGood:
    """Responses are kept serialized: their size is then known, and no caller can change another's copy."""

    def __init__(self, policy: Fallback, clock: Clock) -> None:
        self._policy = policy
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: OrderedDict[Key, tuple[float, type[Any], bytes]] = OrderedDict()
        self._bytes = 0

    def key(self, request: Message | bytes, metadata: Sequence[tuple[str, str | bytes]]) -> Key | None:
        """None for a caller that `scope` does not know, since all of those would share their answers.

        Of a repeated key, some backends read the first value and some the last, so both must match.
        """
        assert self._policy.scope is not None
        first, last = first_values(metadata), dict(metadata)
        scope = self._policy.scope(first)
        by_last = scope if first == last else self._policy.scope(last)
        if scope is None or by_last is None:
            return None
        hash((scope, by_last))
        return scope, by_last, hashlib.sha256(_serialized(request)).digest()

    def put(self, key: Key, response: Message | bytes) -> None:
        data = _serialized(response)
        with self._lock:
            self._drop(key)
            if len(data) <= self._policy.max_bytes:
                self._entries[key] = self._clock(), type(response), data
                self._bytes += len(data)
            while len(self._entries) > self._policy.max_entries or self._bytes > self._policy.max_bytes:
                self._drop(next(iter(self._entries)))

    def get(self, key: Key) -> Any:
        with self._lock:
            entry = self._entries.get(key)
        if entry is None or self._clock() - entry[0] > self._policy.max_age:
            return None
        _, kind, data = entry
        return data if kind is bytes else kind.FromString(data)

    def forget(self, key: Key) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: Key) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._bytes -= len(entry[2])
