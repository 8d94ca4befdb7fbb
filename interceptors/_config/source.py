"""Reads a policy file, and says where in it something is wrong."""

from __future__ import annotations

import os
import re
import tomllib
import unicodedata
from functools import cached_property
from typing import Any, TypeAlias

from .. import _checks as checks
from .._checks import PolicyError
from . import limits, spelling
from .spelling import Place

Path: TypeAlias = str | os.PathLike[str]

# Patterns for a line that TOML rejects, each with its fix. The first match wins.
_SLIPS = (
    (r"[\u2018\u2019\u201c\u201d]", 'Use straight quotes (")'),
    (r"^\s*\[\s*(server|client)\.([^\"'\]]*[/*][^\"'\]]*)\]", r'Put the key in quotes: [\1."\2"]'),
    (r"^\s*```", "Remove the Markdown fence"),
    (r"^\s*(;|//)", "Start a comment with #"),
    (r"^\s*[\w\"-]+\s*:", "Write name = value: this file is TOML"),
    (r"^\s*\{", "This file is TOML, not JSON"),
    (r"=\s*(?i:true|yes|on)\b(?<!true)", "Write true, in lower case"),
    (r"=\s*(?i:none|null|nil)\b", "Write false to switch it off"),
    (r"=\s*(?i:false|no|off)\b(?<!false)", "Write false, in lower case"),
    (r"=\s*([0-9.]+ ?[a-zA-Z]+)\s*([,}#]|$)", r'Put the duration in quotes: "\1"'),
    (r"=\s*[0-9]+,[0-9]", "Write a number with a decimal point and no commas, such as 0.5 or 1000"),
    (r"=\s*\.([0-9]+)", r"Write 0.\1"),
    (r"=\s*[0-9.]+ ?%", "Write a share as a number, such as 0.5 for 50%"),
    (r"=\s*\[?\s*(?!true|false)([A-Za-z][\w-]*)\s*([],}#]|$)", r'Put text in quotes: "\1"'),
    (r"\{[^}]*$", "Keep a { ... } table on one line"),
    (r",\s*\}", "Remove the comma before }"),
    (r"\{[^}]*\w\"?\s*:\s", "Write name = value inside { ... }"),
)


def read(path: Path) -> str:
    if not isinstance(path, str | os.PathLike) or "\n" in str(path) or "\0" in str(path):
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

    def message(self, place: Place, text: str) -> str:
        lines = (self._lines.get(place[:end]) for end in range(len(place), 0, -1))
        line = next(filter(None, lines), None)
        file = self.name if line is None else f"{self.name}:{line}"
        return ": ".join(filter(None, (file, spelling.place(place), text)))

    def parse(self) -> dict[str, Any]:
        limits.check_text(str(self.name), self._text)
        try:
            return tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            raise PolicyError(self._syntax(str(error))) from None
        except ValueError:
            raise PolicyError(f"{self.name}: a number is too long") from None

    def _syntax(self, error: str) -> str:
        found = re.search(r" \(at line (\d+), column (\d+)\)$", error)
        lines = self._text.replace("\r\n", "\n").split("\n")
        number = int(found[1]) if found else self._text.rstrip().count("\n") + 1
        line = lines[number - 1]
        at_fault = line[int(found[2]) - 1 :][:1] if found else ""
        fix = _fix(error, checks.without_passwords(line[:300]), at_fault)
        cause = checks.shown(error[: found.start()] if found else error, str)
        quoted = checks.shown(line.strip(), str if line.strip().isprintable() else repr)
        return f"{self.name}:{number}: not valid TOML: {cause}{f'. {fix}' if fix else ''}\n    {quoted}"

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


def _fix(error: str, line: str, at_fault: str) -> str | None:
    if "\0" in line:
        return "The file holds zero bytes, as UTF-16 does. Save it as UTF-8"
    if at_fault == "\r" or "\r" in line:
        return "A line ends in a carriage return alone. Save the file with LF or CRLF line ends"
    if at_fault and at_fault != "\t" and not at_fault.isprintable():
        return (
            f"Remove the invisible character U+{ord(at_fault):04X} {unicodedata.name(at_fault, '')}".strip()
        )
    if re.search("twice|overwrite|Duplicate|immutable", error):
        return "This is set earlier in the file too: keep one of the two"
    for pattern, fix in _SLIPS:
        if found := re.search(pattern, line):
            return found.expand(fix)
    return None
