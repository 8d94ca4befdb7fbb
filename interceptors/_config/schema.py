"""The fields that a file may set. They are read from the policies' signatures, so the two cannot drift."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from .policy import ClientPolicy, Policy, ServerPolicy

SIDES: dict[str, type[Policy]] = {"server": ServerPolicy, "client": ClientPolicy}

# For these fields None means the default, so a file may not write `false` for them.
_NEVER_OFF = ("max_queue", "max_share", "burst", "codes")


class Field(NamedTuple):
    required: bool
    can_be_off: bool
    is_flag: bool
    is_duration: bool
    is_number: bool
    table: type[Any] | None  # the class that a table of settings makes


def _fields_of(kind: type[Any]) -> dict[str, Field]:
    hints = typing.get_type_hints(kind if issubclass(kind, Policy) else kind.__init__)
    fields = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        options = typing.get_args(hints[name]) or (hints[name],)
        tables = [each for each in options if isinstance(each, type) and dataclasses.is_dataclass(each)]
        fields[name] = Field(
            required=parameter.default is parameter.empty,
            can_be_off=type(None) in options and name not in _NEVER_OFF,
            is_flag=bool in options,
            is_duration=timedelta in options,
            is_number=(int in options or float in options) and timedelta not in options,
            table=tables[0] if tables else None,
        )
    return fields


fields_of: Callable[[type], dict[str, Field]] = functools.cache(_fields_of)
