"""The deadline in the headers of other transports: HTTP, Kafka, AMQP. No parser raises on a peer's text."""

from __future__ import annotations

import logging
import math
import re
import socket
import time
import zlib
from collections.abc import Iterable, MutableSequence
from typing import Any, Protocol, TypeAlias

from . import _checks as checks
from . import _wire
from ._log import sparingly
from ._request import Request
from ._scope import Scope, current

TIMEOUT = "grpc-timeout"
SERVER_DEADLINE = "x-server-deadline"
SERVER_CLOCK = "x-server-clock"
READ = (TIMEOUT, _wire.DEADLINE, SERVER_DEADLINE, _wire.PRIORITY, _wire.RANK)

_UNITS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "S": 1.0, "M": 60.0, "H": 3600.0}
_TIMEOUT = re.compile(r"([0-9]{1,8})([numSMH])")
_CLOCK = re.compile(r" ([0-9a-f]{8})=([1-9][0-9]{15})\b")
_HOST = socket.gethostname()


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


def clock_name() -> str:
    """The same for a host's processes, and new once its clock has been set by 10 ms or more."""
    return f"{zlib.crc32(f'{_HOST} {time.time() - time.monotonic():.2f}'.encode()):08x}"


def parse_clocks(value: str) -> tuple[str, dict[str, float]]:
    """`DEADLINE CLOCK=TIME ...`: the `x-request-deadline` that is meant, and a time on each named clock."""
    return value.partition(" ")[0], {name: int(moment) / 1e6 for name, moment in _CLOCK.findall(value)}


class Reader:
    """Of a header that came several times, the value that gives its sender the least counts."""

    def __init__(self, name: str, *, trust_priority: bool, max_clock_skew: float = math.inf) -> None:
        self._name, self._trust_priority, self._max_clock_skew = name, trust_priority, max_clock_skew
        self._warned = False

    def read(self, headers: Any, request: Request | None = None) -> tuple[Scope, str | None]:
        """The present scope as `headers` change it, and the `x-server-clock` that they ask for, if any."""
        if isinstance(headers, str | bytes):
            raise TypeError(f"headers must be a mapping, pairs or None, not {type(headers).__name__}")
        values: dict[str, list[str]] = {name: [] for name in READ}
        for key, value in headers.items() if hasattr(headers, "items") else headers or ():
            if (name := _text(key).lower()) in values:
                values[name] += map(str.strip, _text(value).split(","))  # HTTP may join repeated headers
        if request is not None and self._trust_priority and values[_wire.RANK]:
            request.inherit(values[_wire.RANK][0])
        scope = self._prioritized(current(), values[_wire.PRIORITY])
        timeouts = filter(None, map(_TIMEOUT.fullmatch, values[TIMEOUT]))
        relative = min((int(each[1]) * _UNITS[each[2]] for each in timeouts), default=math.inf)
        absolute, stamp = self._absolute(relative, values)
        left, source = min((relative, "relative"), (absolute, "absolute"))
        if left < math.inf:
            scope = scope.until(time.monotonic() + min(left, checks.LONGEST), source)
        return scope, stamp

    def _absolute(self, relative: float, values: dict[str, list[str]]) -> tuple[float, str | None]:
        now, stamp = time.time(), None
        stated = {text: moment for text in values[_wire.DEADLINE] if (moment := _wire.parse_time(text))}
        if relative == math.inf:  # written by hand, and all that there is
            return min(stated.values(), default=math.inf) - now, None
        earliest = now + relative - self._max_clock_skew
        translated: dict[str, float] = {}
        for text, times in map(parse_clocks, values[SERVER_DEADLINE]):
            if text in stated:  # or else it was copied from another request
                clock = clock_name()
                translated[text] = min(translated.get(text, math.inf), times.get(clock, math.inf))
                stamp = f"{text} {clock}={_wire.format_time(now)}"
        binding = {text: moment for text, moment in stated.items() if moment >= earliest} | translated
        return min(binding.values(), default=math.inf) - now, stamp

    def _prioritized(self, scope: Scope, claims: list[str]) -> Scope:
        ranks = [rank for rank in map(_wire.parse_priority, claims) if rank is not None]
        if not ranks:
            return scope
        own = _wire.NORMAL if scope.priority is None else scope.priority
        if self._trust_priority or max(ranks) > own:
            return scope.with_priority(max(ranks))
        if max(ranks) < own and not self._warned:
            self._warned = True
            message = "A raised priority was ignored. If you trust every sender, give %s trust_priority=True"
            sparingly(object(), logging.WARNING, message, self._name)
        return scope.with_priority(_wire.UNTRUSTED) if scope.priority is None else scope
