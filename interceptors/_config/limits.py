"""Limits on the size and nesting of a policy file. They are checked first, since parsing is what costs.

tomllib needs time and memory in proportion to the square of a dotted key's length.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from .._checks import PolicyError

MAX_BYTES = 1_000_000
MAX_KEY_PARTS = 16
MAX_DEPTH = 32
MAX_VALUES = 500_000  # as many as a file of MAX_BYTES can hold

# TOML's strings and comments; JSON's strings are among them. One that is not closed matches too, so no
# text is scanned twice.
_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_KEY_PARTS}}}")
_TOO_DEEP = f"too deeply nested: the limit is {MAX_DEPTH} levels"


def outline(text: str) -> str:
    """The text's structure, line for line: each string becomes one letter, and comments are left out."""
    return _TEXT.sub(lambda found: "" if found[0][0] == "#" else "s" + "\n" * found[0].count("\n"), text)


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise PolicyError(f"{name}: the file is over 1 MB, the most that a policy file may be")


def check_text(name: str, text: str) -> None:
    """For TOML or JSON that is about to be parsed."""
    structure = outline(text)

    def refusal(found: re.Match[str], problem: str) -> PolicyError:
        line = structure.count("\n", 0, found.start()) + 1
        return PolicyError(f"{name}:{line}: {problem}")

    if key := _LONG_KEY.search(structure):
        raise refusal(key, f"a key is too deeply nested: the limit is {MAX_KEY_PARTS} dotted parts")
    depth = 0
    for bracket in re.finditer(r"[][{}]", structure):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_DEPTH:
            raise refusal(bracket, f"a value is {_TOO_DEEP}")


def check_data(name: str, data: object) -> None:
    """For what another parser has read. With YAML's aliases, a few lines can be huge or hold themselves."""
    level, count = [data], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, Mapping | list | tuple):
                if (count := count + len(item)) > MAX_VALUES:
                    raise PolicyError(f"{name}: too many values: the limit is {MAX_VALUES:,}")
                below += item.values() if isinstance(item, Mapping) else item
        if not below:
            return
        level = below
    raise PolicyError(f"{name}: a value is {_TOO_DEEP}")
