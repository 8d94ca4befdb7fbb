"""Tells a setting that the user wrote from one that was left out, even where the two are equal.

`Breaker()` and `Throttle()` adapt to the traffic, while a written number selects a fixed rule. A default is
therefore a marked number, which reads like any other. `dataclasses.replace` hands every field back to the
constructor, so the mark has to travel with the value.
"""

from __future__ import annotations

import inspect
from typing import Any

from .. import _checks as checks


class DefaultFloat(float):
    pass


class DefaultInt(int):
    pass


class DefaultCodes(frozenset[str]):
    def __repr__(self) -> str:
        return repr(tuple(sorted(self)))


class KnowsWritten:
    """Settings that compare and print by what was written."""

    _written: dict[str, Any]

    def _fill(self, given: dict[str, Any], **checked: object) -> None:
        """`given` has the constructor's arguments, and `checked` the values that they stand for."""
        fields, by_user = {}, {}
        for name, parameter in inspect.signature(type(self)).parameters.items():
            default = parameter.default
            if type(given[name]) is type(default) and given[name] == default:
                fields[name] = default
            else:
                fields[name] = by_user[name] = checked[name]
        checks.freeze(self, **fields, _written=by_user)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._written == other._written

    def __hash__(self) -> int:
        return hash(tuple(self._written.items()))

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._written.items())
        return f"{type(self).__name__}({given})"


def written(settings: KnowsWritten) -> dict[str, Any]:
    """The fields that the user gave, with their values."""
    return settings._written
