"""Reads a policy file, and says where in it something is wrong."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

from .. import _checks as checks
from .._checks import PolicyError
from . import limits, spelling
from .spelling import Place

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Sequence[Path]

# Slips that our own format invites in a line that TOML rejects, each with its fix.
_HINTS = (
    (r"^\s*\[\s*(server|client)\.([^\"'\]]*[/*@][^\"'\]]*)\]", r'Put the key in quotes: [\1."\2"]'),
    (r"=\s*([0-9.]+ ?[a-zA-Z]+)\s*([,}#]|$)", r'Put the duration in quotes: "\1"'),
    (r"=\s*(?i:none|null|off)\b", "Write false to switch it off"),
)
_HINTED = 300  # characters of a line in which to look, so that a long one costs no more


def _is_path(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and "\n" not in str(path) and "\0" not in str(path)


def listed(paths: Paths) -> list[str]:
    """Order decides which file wins, so a set or a glob's iterator will not do."""
    each: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    if not each or not all(map(_is_path, each)):
        raise checks.wrong("path", paths, "the path of a file, or a list of one or more such paths")
    return [os.fspath(path) for path in each]


def read(path: Path) -> str:
    if not _is_path(path):
        raise checks.wrong("path", path, "the path of a file")
    try:
        with open(path, "rb") as file:
            data = file.read(limits.MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"{os.fspath(path)}: cannot be read: {error.strerror}") from error
    limits.check_size(os.fspath(path), len(data))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"the file is not UTF-8 (byte {error.object[error.start]:#04x}). Save it as UTF-8"
        raise PolicyError(f"{os.fspath(path)}:{line}: {cause}") from None


class Source:
    """Where policies came from. With no `text`, places have no line."""

    def __init__(self, name: str | None = None, text: str = "") -> None:
        self.name = name
        self._text = text

    def where(self, place: Place) -> str | None:
        """The file and line of a place."""
        lines = (self._lines.get(place[:end]) for end in range(len(place), 0, -1))
        line = next(filter(None, lines), None)
        return self.name if line is None else f"{self.name}:{line}"

    def position(self, place: Place) -> int:
        """Which of several files a place belongs to, from 0."""
        return 0

    def message(self, place: Place, text: str) -> str:
        return ": ".join(filter(None, (self.where(place), spelling.place(place), text)))

    def parse(self) -> dict[str, Any]:
        limits.check_text(str(self.name), self._text)
        try:
            return tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            raise PolicyError(self._syntax(str(error))) from None
        except ValueError:
            raise PolicyError(f"{self.name}: a number is too long") from None

    def _syntax(self, error: str) -> str:
        """Before Python 3.14 only the message has the line, and not if the error is at the file's end."""
        found = re.search(r"\(at line (\d+), column \d+\)$", error)
        number = int(found[1]) if found else self._text.rstrip().count("\n") + 1
        line = checks.without_passwords(self._text.split("\n")[number - 1].strip(" \t\r"))[:_HINTED]
        hints = (f". {slip.expand(fix)}" for pattern, fix in _HINTS if (slip := re.search(pattern, line)))
        # Escapes show up what looks right and is not, such as a curly quote or a no-break space.
        quoted = checks.shown(line, str if line.isascii() and line.isprintable() else ascii)
        return (
            f"{self.name}:{number}: not valid TOML: {checks.shown(error, str)}{next(hints, '')}\n    {quoted}"
        )

    @cached_property
    def _lines(self) -> dict[Place, int]:
        """The first line that names each place. tomllib keeps no positions, so it parses each line's key."""
        lines: dict[Place, int] = {}
        header: Place = ()
        outlines = limits.outline(self._text).split("\n")
        for number, (line, outline) in enumerate(zip(self._text.split("\n"), outlines, strict=True), 1):
            if outline.lstrip().startswith("["):
                header = place = _key_of(line.strip()) or header
            elif "=" in outline:
                place = header + _key_of(f"{line.partition('=')[0]}= 0")
            else:
                continue
            for end in range(1, len(place) + 1):
                lines.setdefault(place[:end], number)
        return lines


def _key_of(statement: str) -> Place:
    try:
        node: object = tomllib.loads(statement[:1000])
    except (ValueError, RecursionError):
        return ()
    parts = []
    while isinstance(node, dict) and node:
        [(name, node)] = node.items()
        parts.append(name)
    return tuple(parts)
