"""Policies from a TOML file or a dict. Every mistake is found in one pass, each with its place and fix."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .. import _checks as checks
from . import limits, source, spelling, values
from .policy import Policy, given
from .schema import SIDES, fields_of
from .source import Source
from .spelling import Place
from .table import Table, checked_key
from .values import Mistake

_MOST_MISTAKES = 20
_MOST_NAME_PARTS = 12


class Difference(str):
    """A note on how the guards differ from grpcio. The file is not at fault, so it passes `--strict`."""


class Document:
    """`tables` has an entry for each side that the source names. `notes` are warnings, not errors."""

    def __init__(self, origin: Source) -> None:
        self.source = origin
        self.tables: dict[str, Table] = {}
        self.notes: list[tuple[Place, str]] = []

    def table(self, side: str) -> Table:
        return self.tables.get(side) or Table(SIDES[side], None)


def from_toml(path: source.Path) -> Document:
    text = source.read(path)
    origin = Source(os.fspath(path), text)
    loaded = _Reader(origin).read(origin.parse())
    if not loaded.tables:
        loaded.notes.append(((), "the file has no policies"))
    return loaded


def from_dict(data: Mapping[str, Any], side: str) -> Document:
    """Takes a whole document, or just the keys of `side`."""
    if not isinstance(data, Mapping):
        raise checks.wrong("policies", data, f'a mapping such as {{"{side}": {{"*": {{"timeout": "2s"}}}}}}')
    limits.check_data("policies", data)
    whole = not data or any(name in SIDES or _is_misspelt_side(name, data[name]) for name in data)
    return _Reader(Source()).read(data if whole else {side: data})


def _is_misspelt_side(name: object, content: object) -> bool:
    holds_keys = isinstance(content, Mapping) and not any(map(_is_field, content))
    return holds_keys and checks.nearest(name, SIDES) is not None and "." not in str(name)


def _is_field(name: object) -> bool:
    return any(name in fields_of(kind) for kind in SIDES.values())


def _is_capitalised(name: object) -> bool:
    return isinstance(name, str) and name[:1].isupper() and not _is_field(name.lower())


def _unquoted(name: object, content: object) -> list[str] | None:
    """TOML reads an unquoted [server.shop.Orders] as nested tables. Returns the rest of such a name."""
    parts = [name]
    while isinstance(content, Mapping) and len(parts) < _MOST_NAME_PARTS:
        ends_here = _is_capitalised(name) and not any(map(_is_capitalised, content))  # like a service
        if not content or any(map(_is_field, content)) or ends_here:
            return [spelling.key(part).strip('"') for part in parts]
        name, content = next(iter(content.items()))
        parts.append(name)
    return None


class _Reader:
    def __init__(self, origin: Source) -> None:
        self._document = Document(origin)
        self._mistakes: list[str] = []

    def read(self, data: Mapping[Any, Any]) -> Document:
        for side, section in data.items():
            with self._going_on():
                self._section(side, section)
        if self._mistakes:
            raise checks.PolicyError("\n".join(self._mistakes))
        return self._document

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self._mistakes.append(self._document.source.message(mistake.place, mistake.text))
            if len(self._mistakes) >= _MOST_MISTAKES:
                raise checks.PolicyError("\n".join([*self._mistakes, "There may be more."])) from None

    def _section(self, side: Any, section: object) -> None:
        if side not in SIDES:
            key = "*" if _is_field(side) else side if "." in spelling.key(side) else "pkg.Service"
            fix = "Policies go under " + " or ".join(f"[{spelling.place((each, key))}]" for each in SIDES)
            first, _, rest = str(side).partition(".")
            if first in SIDES and rest:
                fix = f"Put the quotes around the key alone: [{spelling.place((first, rest))}]"
            close = None if first in SIDES else checks.nearest(side, SIDES)
            raise Mistake((side,), "unknown section", f"Did you mean {close}?" if close else fix)
        if not isinstance(section, Mapping):
            raise values.must_be((side,), f'a table such as [{side}."*"]', section)
        policies: dict[str, Policy] = {}
        for written, content in section.items():
            with self._going_on():
                key = self._key(side, written, content)
                if key in policies:
                    raise Mistake((side, written), "is given twice, with and without a leading slash")
                policy = self._policy(side, written, content)
                try:
                    policies |= Table(SIDES[side], {key: policy}).policies
                except checks.PolicyError as error:
                    raise Mistake((side, written), str(error)) from None
        self._document.tables[side] = Table(SIDES[side], policies)

    def _key(self, side: str, written: object, content: object) -> str:
        place = (side, written)
        holds_fields = isinstance(content, Mapping) and any(map(_is_field, content))
        if _is_field(written) and not holds_fields and _unquoted(written, content) in (None, [written]):
            raise Mistake(place, "a field needs a key", f'Put it under [{side}."*"] to cover every method')
        try:
            return checked_key(written)
        except checks.PolicyError:
            fix = None
            if isinstance(written, str) and written != written.strip():
                fix = "Remove the spaces around it"
            elif isinstance(written, str) and written.endswith(("/*", "/")):
                fix = f"For a whole service, write {spelling.shown(written.rpartition('/')[0])}"
            raise Mistake(place, 'a key must be "*", "pkg.Service" or "pkg.Service/Method"', fix) from None

    def _policy(self, side: str, key: Any, content: object) -> Policy:
        kind, place = SIDES[side], (side, key)
        if isinstance(content, kind):
            return content
        if not isinstance(content, Mapping):
            fix = "Write the header with single brackets" if isinstance(content, list) else None
            raise values.must_be(place, "a table of fields", content, fix)
        fields = fields_of(kind)
        settings: dict[str, Any] = {}
        for name, value in content.items():
            with self._going_on():
                if name not in fields:
                    raise self._unknown(side, key, name, value)
                converted = values.convert((*place, name), fields[name], value, self._document.notes)
                settings |= given(values.make(place, kind, {name: converted}, content))
        return kind(**settings)

    def _unknown(self, side: str, key: str, name: object, value: object) -> Mistake:
        place = (side, key, name)
        if _is_field(name):
            other = next(each for each in SIDES if each != side)
            return Mistake(
                place, f"is a field of {other}s", f"Move it under [{spelling.place((other, key))}]"
            )
        slip = _is_field(str(name).lower()) or (value == {} and checks.nearest(name, fields_of(SIDES[side])))
        if not slip and key != "*" and (rest := _unquoted(name, value)):
            header = spelling.place((side, ".".join([key, *rest])))
            return Mistake(place, "a name with dots needs quotes", f"Write [{header}]")
        return values.unknown_field(place, SIDES[side])
