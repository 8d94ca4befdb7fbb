"""The deadline in the headers of other transports: HTTP, Kafka, AMQP. No parser raises on a peer's text."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, MutableSequence
from typing import Any, Protocol, TypeAlias

from . import _checks as checks
from . import _wire
from ._scope import Scope, current

TIMEOUT = "grpc-timeout"

_UNITS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "S": 1.0, "M": 60.0, "H": 3600.0}
_TIMEOUT = re.compile(r"([0-9]{1,8})([numSMH])")


class _HasItems(Protocol):
    """Not every class of HTTP headers is a Mapping."""

    def items(self) -> Iterable[Any]: ...


Readable: TypeAlias = _HasItems | Iterable[Any]
Writable: TypeAlias = _HasItems | MutableSequence[Any]


def format_timeout(seconds: float) -> str:
    """As gRPC writes it: at most eight digits and a unit."""
    milliseconds = max(0, math.ceil(seconds * 1000))
    return f"{milliseconds}m" if milliseconds < 10**8 else f"{math.ceil(seconds)}S"


def _text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes | bytearray) else str(value)).strip()


def write(headers: Any, values: dict[str, str | None]) -> None:
    """None removes an entry. New ones take the types of those present; an empty list is Kafka's."""
    is_list = isinstance(headers, MutableSequence) and not isinstance(headers, bytearray)
    if not is_list and not (hasattr(headers, "items") and hasattr(headers, "__setitem__")):
        raise TypeError(f"headers must be a mutable mapping or a list of pairs, not {type(headers).__name__}")
    pairs = list(headers if is_list else headers.items())
    raw_keys = any(isinstance(key, bytes) for key, _ in pairs)
    raw_values = raw_keys or (is_list and not any(isinstance(value, str) for _, value in pairs))
    new = [(k.encode() if raw_keys else k, v.encode() if raw_values else v) for k, v in values.items() if v]
    if is_list:
        headers[:] = [pair for pair in pairs if _text(pair[0]).lower() not in values] + new
        return
    for key, _ in pairs:
        if _text(key).lower() in values and key in headers:
            del headers[key]
    for key, value in new:
        headers[key] = value


def inherit(headers: Any, *, max_clock_skew: float = math.inf, trust_priority: bool = True) -> Scope:
    """The present scope, shortened by the earliest deadline in `headers`."""
    if isinstance(headers, str | bytes):
        raise TypeError(f"headers must be a mapping, pairs or None, not {type(headers).__name__}")
    relative = absolute = math.inf
    priority = None
    for key, value in headers.items() if hasattr(headers, "items") else headers or ():
        name = _text(key).lower()
        if name not in (TIMEOUT, _wire.DEADLINE, _wire.PRIORITY):
            continue
        for part in map(str.strip, _text(value).split(",")):  # HTTP may join repeated headers
            if name == TIMEOUT and (match := _TIMEOUT.fullmatch(part)):
                relative = min(relative, int(match[1]) * _UNITS[match[2]])
            elif name == _wire.DEADLINE and (moment := _wire.parse_time(part)) is not None:
                absolute = min(absolute, moment - time.time())
            elif name == _wire.PRIORITY and trust_priority and part in _wire.PRIORITIES:
                priority = _wire.parse_priority(part)
    if absolute < (0.0 if relative == math.inf else relative) - max_clock_skew:
        absolute = math.inf
    left, source = min((relative, "relative"), (absolute, "absolute"))
    scope = current() if priority is None else current().with_priority(priority)
    return scope if left == math.inf else scope.until(time.monotonic() + min(left, checks.LONGEST), source)
