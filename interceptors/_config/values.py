"""Turns one field of a file or dict into the value that Python would have been given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from .. import _checks as checks
from . import durations, spelling
from .schema import Field, fields_of
from .spelling import Place

_PROBABLY_MILLISECONDS = 100
_PROBABLY_NOT_MINUTES = re.compile(r"\s*([1-9][0-9]{2,})\s*[mM]\s*")  # in grpc-timeout, m is milliseconds
_QUOTED_NUMBER = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?)\s*(%?)")
_SHARES = ("failure_rate", "max_share", "max_extra", "max_cpu", "max_memory")  # often written as percent
_OTHER_NAMES = {
    "deadline": "timeout",
    "retries": "retry",
    "circuit_breaker": "breaker",
    "attempts": "max_attempts",
    "multiplier": "backoff_multiplier",
    "rate": "per_second",
    "rps": "per_second",
    "qps": "per_second",
    "first_token_timeout": "first_message_timeout",
    "sticky": "affinity",
    "hash_key": "affinity",
}


class Mistake(Exception):
    def __init__(self, place: Place, problem: str, fix: str | None = None) -> None:
        self.place = place
        self.text = problem if fix is None else f"{problem}. {fix}"


def must_be(place: Place, allowed: str, value: object, fix: str | None = None) -> Mistake:
    return Mistake(place, f"must be {allowed}, not {spelling.shown(value)}", fix)


def _meant(field: Field, value: object) -> str | None:
    """The fix for a switch or a number that is in quotes."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("false", "off", "no", "none") and (field.is_flag or field.can_be_off):
        return "Write false, without quotes"
    if text in ("true", "on", "yes") and (field.is_flag or field.table):
        return "Write true, without quotes"
    if (found := _QUOTED_NUMBER.fullmatch(text)) and field.is_number:
        return f"Write {float(found[1]) / 100:g}" if found[2] else f"Write {found[1]}, without quotes"
    return None


def unknown_field(place: Place, kind: type) -> Mistake:
    name, fields = place[-1], fields_of(kind)
    owners = [owner for owner, field in fields.items() if field.table and name in fields_of(field.table)]
    other = _OTHER_NAMES.get(name) if isinstance(name, str) else None
    if owners:
        fix = f"It belongs inside {' or '.join(f'{owner} = {{ ... }}' for owner in owners)}"
    elif close := other if other in fields else checks.nearest(name, fields):
        fix = f"Did you mean {close}?"
    else:
        fix = f"The fields are {', '.join(fields)}"
    return Mistake(place, "unknown field", fix)


def duration(place: Place, value: object, field: Field | None = None) -> float:
    seconds = durations.parse(value) if isinstance(value, str) else value
    if isinstance(seconds, timedelta):
        return seconds.total_seconds()
    if isinstance(seconds, int | float) and not isinstance(seconds, bool):
        return seconds
    fix = _meant(field, value) if field else None
    if isinstance(value, str) and durations.parse(f"{value}s") is not None and value[-1].isdigit():
        fix = f'Give the unit: "{value}s" or "{value}ms"'
    allowed = (
        f'seconds or a duration such as "500ms" or "2s"{", or false" if field and field.can_be_off else ""}'
    )
    raise must_be(place, allowed, value, fix)


def convert(place: Place, field: Field, value: object, notes: list[tuple[Place, str]]) -> object:
    if field.is_flag or value is None:
        return value
    if value is False and field.can_be_off:
        return None
    if field.is_duration:
        seconds = duration(place, value, field)
        if isinstance(value, int) and _PROBABLY_MILLISECONDS <= value <= checks.LONGEST:
            notes.append((place, f'{value} means seconds. Write "{value}ms", or "{value}s" to confirm'))
        elif isinstance(value, str) and (slip := _PROBABLY_NOT_MINUTES.fullmatch(value)):
            text = f'"{slip[1]}m" means minutes. Write "{slip[1]}ms", or "{slip[1]}min" to confirm'
            notes.append((place, text))
        return seconds
    if field.table is None or isinstance(value, field.table):
        return value
    functions = value.values() if isinstance(value, Mapping) else ()
    if "function" in fields_of(field.table) and not any(map(callable, functions)):
        policy = f"ClientPolicy({place[-1]}={field.table.__name__}(...))"
        fix = _meant(field._replace(table=None), value) or f"Make {policy} in code, and pass it in base="
        raise Mistake(place, "needs a Python function, so a file can only set it to false", fix)
    if value is not True and not isinstance(value, Mapping) and set(fields_of(field.table)) != {"function"}:
        example = f"{{ {next(iter(fields_of(field.table)))} = ... }}"
        raise must_be(place, f"a table such as {example}, or false", value, _meant(field, value))
    return _table(place, field.table, value if isinstance(value, Mapping) else {}, notes)


def _table(place: Place, kind: type, written: Mapping[Any, Any], notes: list[tuple[Place, str]]) -> object:
    fields = fields_of(kind)
    for name in written:
        if name not in fields:
            raise unknown_field((*place, name), kind)
    for name, field in fields.items():
        if field.required and name not in written:
            raise Mistake(place, f"{name} is missing", f"Write {place[-1]} = {{ {name} = ... }}")
    settings = {name: convert((*place, name), fields[name], each, notes) for name, each in written.items()}
    return make(place, kind, settings, written)


def make(place: Place, kind: type, settings: dict[str, Any], written: Mapping[Any, Any]) -> Any:
    """Makes a settings object. If its own checks fail, their error is given its place and a fix."""
    try:
        return kind(**settings)
    except checks.PolicyError as error:
        if error._parts is None:
            raise Mistake(place, str(error)) from None
        setting, value, allowed = error._parts
    name = setting.rpartition(".")[2]
    field = fields_of(kind).get(name)
    if field is None or field.table is not None:
        raise Mistake((*place, name), f"must be {allowed}")
    fix = _meant(field, value)
    if field.can_be_off and value == 0 and not field.is_flag:
        fix = "Write false to switch it off"
    elif name in _SHARES and isinstance(value, int | float) and 1 < value <= 100:
        fix = f"For {value:g}%, write {value / 100:g}"
    elif name == "codes" and (code := checks.nearest(value, checks.ERROR_CODES)):
        fix = f'Write ["{code}"]' if value == settings[name] else f'Did you mean "{code}"?'
    raise must_be((*place, name), allowed, written.get(name, value) if field.is_duration else value, fix)
