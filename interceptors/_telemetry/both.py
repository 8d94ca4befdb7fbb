"""Records in two providers at once: that of the launcher's `--metrics`, and the program's own."""

from __future__ import annotations

from typing import Any


class Both:
    """Stands for two sets of instruments, or two instruments. A fault in the second leaves the first."""

    def __init__(self, first: Any, second: Any) -> None:
        self._first, self._second = first, second

    def __getattr__(self, name: str) -> Both:
        member = vars(self)[name] = Both(getattr(self._first, name), getattr(self._second, name))
        return member

    def __call__(self, *arguments: Any) -> None:
        self._first(*arguments)
        self._second(*arguments)
