"""Writes values, and paths to them (a `Place`), as they would stand in a policy file."""

from __future__ import annotations

import contextlib
import inspect
import json
import re
from collections.abc import Mapping
from typing import TypeAlias

from .. import _checks as checks
from . import durations
from .schema import Field, fields_of

Place: TypeAlias = tuple[object, ...]


def value(item: object) -> str:
    if isinstance(item, bool):
        return "true" if item else "false"
    if isinstance(item, str):
        return json.dumps(item, ensure_ascii=not item.isprintable())
    if isinstance(item, list):
        return f"[{', '.join(map(value, item))}]"
    if callable(item):
        return f"<{getattr(item, '__qualname__', type(item).__name__)}>"
    if isinstance(item, Mapping):
        return f"{{ {', '.join(f'{key(name)} = {value(each)}' for name, each in item.items())} }}"
    # A Redis client's own text may hold a secret.
    return f"<{type(item).__name__}>" if hasattr(item, "register_script") else str(item)


def shown(item: object) -> str:
    return checks.shown(item, value)


def key(name: object) -> str:
    return name if isinstance(name, str) and re.fullmatch(r"[\w-]{1,200}", name, re.ASCII) else shown(name)


def place(parts: Place) -> str:
    return "".join(f"[{shown(part)}]" if type(part) is int else f".{key(part)}" for part in parts).lstrip(".")


def brief(field: Field, item: object) -> str:
    """Like `setting`, but a policy with its defaults is `true`."""
    with contextlib.suppress(TypeError, checks.PolicyError):  # it needs arguments
        if field.table is not None and item == field.table():
            return "true"
    return setting(field, item)


def setting(field: Field, item: object) -> str:
    """A checked value, in a form that loads again."""
    if item is None:
        return "false"
    if field.table is not None:
        parameters = inspect.signature(field.table).parameters
        pairs = [(name, each, getattr(item, name)) for name, each in fields_of(field.table).items()]
        given = [
            f"{name} = {setting(each, inner)}"
            for name, each, inner in pairs
            if inner is not None or parameters[name].default is not None
        ]
        return f"{{ {', '.join(given)} }}" if given else "true"
    if field.is_duration and isinstance(item, float):
        return value(durations.spell(item))
    return checks.without_passwords(value(sorted(item) if isinstance(item, frozenset) else item))
