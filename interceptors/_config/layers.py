"""Lays one policy file over another, and remembers which of them wrote each setting."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .schema import SIDES
from .source import Source
from .spelling import Place
from .table import checked_table_key


def merged(earlier: object, later: Any) -> Any:
    """Two tables are merged. Anything else, such as a list, `true` or `false`, replaces what was there."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping)):
        return later
    return {**earlier, **{name: merged(earlier.get(name), each) for name, each in later.items()}}


class Layers(Source):
    """Several files as one source. A place belongs to the last file that names it."""

    def __init__(self) -> None:
        super().__init__()
        self._files: list[Source] = []
        self._written: dict[Place, tuple[int, Place]] = {}  # the file's position, and its own spelling

    def add(self, file: Source, data: Mapping[str, Any]) -> None:
        """`data` has been checked."""
        self._files.append(file)
        self.name = ", ".join(str(each.name) for each in self._files)
        for side, section in data.items():
            for written, content in section.items():
                key = checked_table_key(SIDES[side], written)
                for inner in _places(content):
                    self._written[(side, key, *inner)] = len(self._files) - 1, (side, written, *inner)

    def _find(self, place: Place) -> tuple[int, Place] | None:
        if len(place) >= 2:
            side, written, *inner = place
            place = side, checked_table_key(SIDES[str(side)], written), *inner
        return next(filter(None, (self._written.get(place[:end]) for end in range(len(place), 0, -1))), None)

    def position(self, place: Place) -> int:
        return found[0] if (found := self._find(place)) else 0

    def where(self, place: Place) -> str | None:
        return self._files[found[0]].where(found[1]) if (found := self._find(place)) else self.name


def _places(content: object) -> Iterator[Place]:
    yield ()
    if isinstance(content, Mapping):
        for name, each in content.items():
            yield from ((name, *inner) for inner in _places(each))
