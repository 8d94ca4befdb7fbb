"""Checks on settings. Every error names the setting, the value and what is allowed."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from enum import Enum
from typing import TypeAlias, TypeVar

Duration: TypeAlias = float | timedelta
Codes: TypeAlias = Iterable[str | Enum]
T = TypeVar("T")

ERROR_CODES = (
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)

# gRPC shortens timeouts above about three years, and fails far longer ones at once.
LONGEST = 365 * 86400.0

_METADATA_KEY = re.compile(r"[0-9a-z_.-]+")
_PASSWORD = re.compile(  # in a URL, it may have spaces
    r"(?<=://)(?:[^\s/@:]{0,100}:[^\"'\n]{0,500} )?\S{0,500}(?=@)|(?<=password=)[^&\s\"']+"
)
_LONGEST_SHOWN = 200


class PolicyError(ValueError):
    """A setting is wrong. The message names the setting, the value and what is allowed."""

    _parts: tuple[str, object, str] | None = None  # lets a file's error be worded in the file's terms


def wrong(setting: str, value: object, allowed: str, in_a_file: str | None = None) -> PolicyError:
    """`in_a_file` says what is allowed, where a policy file spells that otherwise than Python."""
    error = PolicyError(f"{setting} must be {allowed}, not {shown(value)}")
    error._parts = setting, value, in_a_file or allowed
    return error


def shown(value: object, spell: Callable[[object], str] = repr) -> str:
    """A value as it may stand in a message: short, and with no password."""
    try:
        text = without_passwords(spell(value))
    except (ValueError, RecursionError):  # too many digits, or too deep
        return f"a very large {type(value).__name__}"
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def without_passwords(text: str) -> str:
    return _PASSWORD.sub("***", text)


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a slip for."""
    folded = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:300].lower(), folded, 1, 0.7) if isinstance(word, str) else []
    return folded[close[0]] if close else None


def seconds(setting: str, value: object, *, zero: bool = False) -> float:
    """A duration as seconds: above 0, or from 0 with `zero`."""
    span = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(span, int | float) and not isinstance(span, bool):  # noqa: SIM102
        if 0 < span <= LONGEST or (zero and span == 0):
            return float(span)
    bounds = "from 0 up to a year" if zero else "above 0 and up to a year"
    raise wrong(setting, value, f"seconds or a timedelta, {bounds}", f"a duration {bounds}")


def optional_seconds(setting: str, value: object, *, zero: bool = False) -> float | None:
    return None if value is None else seconds(setting, value, zero=zero)


def whole(setting: str, value: object, least: int, most: int = 1_000_000_000) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and least <= value <= most:
        return value
    raise wrong(setting, value, f"a whole number from {least} to {most:,}")


def number(setting: str, value: object, least: float, most: float = 1e9, *, above: bool = False) -> float:
    """A number from `least` (or, with `above`, over it) to `most`."""
    if isinstance(value, int | float) and not isinstance(value, bool):  # noqa: SIM102
        if (math.nextafter(least, math.inf) if above else least) <= value <= most:
            return float(value)
    span = f"above {least:g} and up to {most:,.0f}" if above else f"from {least:g} to {most:,.0f}"
    raise wrong(setting, value, f"a number {span}")


def flag(setting: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise wrong(setting, value, "True or False", "true or false")


def optional(setting: str, value: object, kind: type[T]) -> T | None:
    if value is None or isinstance(value, kind):
        return value
    raise wrong(setting, value, f"{kind.__name__}(...) or None")


def code(setting: str, value: object) -> str:
    name = value.name if isinstance(value, Enum) else value
    if isinstance(name, str) and name.upper() in ERROR_CODES:
        return name.upper()
    raise wrong(setting, value, f"one of {', '.join(ERROR_CODES)}")


def codes(setting: str, value: object) -> frozenset[str]:
    """Names of status codes, from names in any letter case or from `grpc.StatusCode` members."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise wrong(setting, value, 'a list of status codes, such as ["UNAVAILABLE"]')
    return frozenset(code(f"each of {setting}", each) for each in value)


def metadata_key(setting: str, value: object, allowed: str) -> str:
    if isinstance(value, str) and _METADATA_KEY.fullmatch(value.lower()):
        return value.lower()
    raise wrong(setting, value, allowed)


def freeze(policy: object, **fields: object) -> None:
    """Fills in a frozen dataclass from its own `__init__`."""
    vars(policy).update(fields)
