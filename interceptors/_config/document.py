"""Policies from TOML files or a dict. A file's mistakes are found in one pass, each with its place and fix.

A later file is laid over the earlier ones key by key, down to the single settings of a nested table. Only
then does a method find its keys, so an earlier file's narrow key still beats a later file's wide one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .. import _checks as checks
from . import limits, source, spelling, values
from .layers import Layers, merged
from .policy import Policy, given
from .schema import SIDES, fields_of
from .source import Source
from .spelling import Place
from .table import Table, checked_table_key
from .values import Mistake

_MOST_MISTAKES = 20
_MOST_NAME_PARTS = 12


class Difference(str):
    """A note on how the guards differ from grpcio. The file is not at fault, so it passes `--strict`."""


class Document:
    """`tables` has an entry for each side that a source names. `notes` are warnings, not errors."""

    def __init__(self, origin: Source, files: Sequence[str] = ()) -> None:
        self.source = origin
        self.files = list(files)
        self.tables: dict[str, Table] = {}
        self.notes: list[tuple[Place, str]] = []
        self.data: dict[str, dict[str, Any]] = {}
        """What was written, with all the files merged. `from_dict` reads the same policies from it."""
        self.sections: dict[str, dict[str, int]] = {}  # for each file, the number of keys of each side

    def table(self, side: str) -> Table:
        return self.tables.get(side) or Table(SIDES[side], None)

    def check_replaces(self, before: Document, side: str) -> None:
        """A file that is being written is empty for a moment, which must not lift its limits."""
        for file, sections in self.sections.items():
            if side not in sections and before.sections.get(file, {}).get(side):
                raise checks.PolicyError(f"{file}: {no_section(side)}")


def no_section(side: str) -> str:
    return f"there is no {side} section. To remove every policy, give an empty one: [{side}]"


def from_toml(paths: source.Paths) -> Document:
    """Reads one file, or a list of them in which later ones win. It stops at the first with mistakes."""
    files = source.listed(paths)
    loaded = Document(layers := Layers(), files)
    notes = []
    for position, file in enumerate(files):
        origin = Source(file, source.read(file))
        data = origin.parse()
        layer = _Reader(origin, loaded.data).read(data)
        layers.add(origin, data)
        notes += [(position, note) for note in layer.notes]
        loaded.sections[file] = {side: len(table.policies) for side, table in layer.tables.items()}
        for side, table in layer.tables.items():
            loaded.tables[side] = table.over(loaded.table(side))
            loaded.data[side] = merged(loaded.data.get(side), layer.data[side])
    loaded.notes = [note for position, note in notes if layers.position(note[0]) == position]
    if not loaded.tables:
        loaded.notes.append(
            ((), "the file has no policies" if len(files) == 1 else "the files have no policies")
        )
    return loaded


def from_dict(data: Mapping[str, Any], side: str) -> Document:
    """Takes a whole document, or just the keys of `side`."""
    if not isinstance(data, Mapping):
        raise checks.wrong("policies", data, f'a mapping such as {{"{side}": {{"*": {{"timeout": "2s"}}}}}}')
    limits.check_data("policies", data)
    whole = not data or any(name in SIDES or _is_misspelt_side(name, data[name]) for name in data)
    return _Reader(Source(), {}).read(data if whole else {side: data})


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
    def __init__(self, origin: Source, beneath: Mapping[str, Mapping[str, Any]]) -> None:
        """`beneath` is the data of earlier files, from which a nested table takes what it leaves out."""
        self._document = Document(origin)
        self._beneath = beneath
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
        data = self._document.data[side] = {}
        for written, content in section.items():
            with self._going_on():
                key = self._key(side, written, content)
                if key in policies:
                    raise Mistake((side, written), "is given twice, in two spellings")
                policy = self._policy(side, written, content, self._beneath.get(side, {}).get(key, {}))
                data[key] = content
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
            return checked_table_key(SIDES[side], written)
        except checks.PolicyError as error:
            fix = None
            if isinstance(written, str) and "@" in written:
                raise Mistake(place, str(error)) from None
            if isinstance(written, str) and written != written.strip():
                fix = "Remove the spaces around it"
            elif isinstance(written, str) and written.endswith(("/*", "/")):
                fix = f"For a whole service, write {spelling.shown(written.rpartition('/')[0])}"
            raise Mistake(place, 'a key must be "*", "pkg.Service" or "pkg.Service/Method"', fix) from None

    def _policy(self, side: str, key: Any, content: object, beneath: Mapping[str, Any]) -> Policy:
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
                whole = merged(beneath.get(name), value)
                converted = values.convert((*place, name), fields[name], whole, self._document.notes)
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
        if not slip and key != "*" and "@" not in key and (rest := _unquoted(name, value)):
            header = spelling.place((side, ".".join([key, *rest])))
            return Mistake(place, "a name with dots needs quotes", f"Write [{header}]")
        return values.unknown_field(place, SIDES[side])
