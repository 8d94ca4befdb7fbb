"""The metadata keys that guards exchange, and their parsers. No parser raises on a peer's text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeAlias

Pairs: TypeAlias = Iterable[tuple[str, str | bytes]]

DEADLINE = "x-request-deadline"
ATTEMPT = "x-request-attempt"
TAG = "x-request-tag"
PRIORITY = "x-request-priority"
RANK = "x-request-rank"
TENANT = "x-request-tenant"
IDEMPOTENCY_KEY = "idempotency-key"
REFUSED = "x-refused"
REFUSED_FOR = "x-refused-for"
REFUSED_RETRY = "x-refused-retry"
REFUSED_DOWNSTREAM = "x-refused-downstream"
SERVER_TIME = "x-server-time"
SERVER_ID = "x-server-id"
HELLO = SERVER_ID, "?"  # in a health check, it asks for that trailer
PUSHBACK = "grpc-retry-pushback-ms"
DEGRADED = "x-degraded"
DRAINING = "x-draining"
IDLE = "x-idle"
# The trailers that describe one attempt, or the state of a server at the time, and so are never passed on.
OF_ONE_ATTEMPT = (
    REFUSED, REFUSED_FOR, REFUSED_RETRY, REFUSED_DOWNSTREAM, SERVER_TIME, SERVER_ID, DRAINING, IDLE,
)  # fmt: skip

# In the order they are served. A priority is its index here.
PRIORITIES = ("critical", "high", "normal", "low")
NORMAL = PRIORITIES.index("normal")
_RANKS: dict[object, int] = {name: rank for rank, name in enumerate(PRIORITIES)}


class _Ignored(int): ...


UNTRUSTED = _Ignored(NORMAL)
"""The priority of work whose claim was ignored. It is normal, and takes the claim out of copied metadata."""

# Why a server refuses, and then why only a client does.
EXPIRED = "expired"
CANNOT_FINISH = "cannot_finish"
BULKHEAD_FULL = "bulkhead_full"
RATE_LIMITED = "rate_limited"
SHED = "shed"
CANCELLED = "cancelled"
BREAKER_OPEN = "breaker_open"
THROTTLED = "throttled"
NO_REPLICA = "no_replica"
OVERLOADS = (BULKHEAD_FULL, SHED, CANNOT_FINISH)  # those that say that the server is full

STATUS_OF = {
    EXPIRED: "DEADLINE_EXCEEDED",
    CANNOT_FINISH: "DEADLINE_EXCEEDED",
    BULKHEAD_FULL: "RESOURCE_EXHAUSTED",
    RATE_LIMITED: "RESOURCE_EXHAUSTED",
    SHED: "RESOURCE_EXHAUSTED",
    CANCELLED: "CANCELLED",
    BREAKER_OPEN: "UNAVAILABLE",
    THROTTLED: "RESOURCE_EXHAUSTED",
    NO_REPLICA: "UNAVAILABLE",
}

NEVER = -1.0
"""The pushback that says not to retry."""

_FIRST_ATTEMPT = {"grpc-previous-rpc-attempts": "0", "x-envoy-attempt-count": "1"}
_REASON = re.compile(r"[a-z][a-z0-9_]{0,39}")
_TAG_ID = re.compile(r"[0-9a-z]{1,32}")


def _digits(value: object, most: int) -> int | None:
    if isinstance(value, str) and len(value) <= most and value.isascii() and value.isdigit():
        return int(value)
    return None


def value_of(metadata: Pairs, key: str) -> str | bytes | None:
    for found, value in metadata:
        if found == key:
            return value
    return None


def first_values(metadata: Pairs) -> dict[str, str | bytes]:
    """Of a repeated key the first value counts, where `dict` would keep the last."""
    return dict(reversed(list(metadata)))


def parse_time(value: object) -> float | None:
    """Seconds since the epoch from decimal microseconds; None if malformed or in another unit.

    Every time from 2001 to 2286 has 16 digits in microseconds, and none has in another unit.
    """
    if type(value) is str and len(value) == 16 and value.isascii() and value.isdigit() and value[0] != "0":
        return int(value) / 1e6
    return None


def format_time(epoch_seconds: float) -> str:
    return str(int(epoch_seconds * 1e6))


def parse_attempt(value: object) -> int:
    return _digits(value, 4) or 0


def parse_timeout(tag: object) -> float | None:
    """The seconds in an `x-request-tag`. A caller that sends them asks for the server's time."""
    microseconds = _digits(tag.partition(" ")[2], 15) if type(tag) is str else None
    return None if microseconds is None else microseconds / 1e6


def attempt_name(metadata: Pairs) -> str:
    """What `x-refused-for` says of an attempt that has this metadata: its tag's id and its deadline."""
    tag, deadline = value_of(metadata, TAG), value_of(metadata, DEADLINE)
    tagged = _TAG_ID.match(tag) if type(tag) is str else None
    return f"{tagged[0] if tagged else ''}/{deadline if parse_time(deadline) else ''!s}"


def answers(trailers: dict[str, str | bytes], metadata: Pairs) -> bool:
    """Whether a refusal is of the attempt that has this metadata. One that does not say is believed."""
    return REFUSED_FOR not in trailers or trailers[REFUSED_FOR] == attempt_name(metadata)


def follows_an_attempt(metadata: Pairs) -> bool:
    """Whether gRPC itself or a proxy has sent this call before. A count that does not parse means yes."""
    return any(value != _FIRST_ATTEMPT[key] for key, value in metadata if key in _FIRST_ATTEMPT)


def parse_priority(value: object) -> int | None:
    return _RANKS.get(value)


def parse_pushback(value: object) -> float:
    """Seconds to wait, or NEVER: as in gRPC, a negative or malformed value stops retries."""
    milliseconds = _digits(value, 18)
    return NEVER if milliseconds is None else milliseconds / 1000


def parse_id(value: object) -> str | None:
    return value if type(value) is str and len(value) <= 32 and value.isascii() and value.isalnum() else None


def parse_reason(value: object) -> str | None:
    return value if isinstance(value, str) and _REASON.fullmatch(value) else None


def parse_refused(value: object, method: str | None) -> str | None:
    """The reason in an `x-refused` trailer, if it speaks of `method` (or, given None, of any)."""
    if not isinstance(value, str):
        return None
    reason, _, refused = value.partition(" ")
    return parse_reason(reason) if refused == method or (method is None and refused[:1] == "/") else None
