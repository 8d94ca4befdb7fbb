"""Where the policies in force came from, and whether a later edit was rejected."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .._checks import PolicyError
from . import spelling
from .policy import given
from .schema import fields_of
from .table import Table


class Origin:
    """Guards that follow the same files may share one. Times are seconds since the epoch."""

    def __init__(self, files: Sequence[str] = ()) -> None:
        self.files = list(files)  # none for policies from code or a dict
        self.loaded_at = time.time()
        self.error: str | None = None
        self.error_at: float | None = None
        self._spelled: tuple[Table, dict[str, dict[str, str]]] | None = None

    def loaded(self, files: Sequence[str], *, changed: bool = True) -> None:
        """A program may reload every few seconds, so a load that changes nothing keeps the time."""
        if changed or list(files) != self.files:
            self.files, self.loaded_at = list(files), time.time()
        self.error = self.error_at = None

    def rejected(self, error: PolicyError) -> None:
        if str(error) != self.error:
            self.error, self.error_at = str(error), time.time()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Records the block's PolicyError, and lets it through."""
        try:
            yield
        except PolicyError as error:
            self.rejected(error)
            raise

    def snapshot(self, table: Table) -> dict[str, Any]:
        """`in_force` has each key's fields as a file would spell them, with no passwords."""
        if (spelled := self._spelled) is None or spelled[0] is not table:  # every gauge takes a snapshot
            spelled = self._spelled = table, in_force(table)
        return {
            "files": list(self.files),
            "in_force": {key: dict(fields) for key, fields in spelled[1].items()},
            "loaded_at": self.loaded_at,
            "error": self.error,
            "error_at": self.error_at,
        }


def in_force(table: Table) -> dict[str, dict[str, str]]:
    fields = fields_of(table.kind)
    return {
        key: {name: spelling.brief(fields[name], value) for name, value in given(policy).items()}
        for key, policy in table.policies.items()
    }
