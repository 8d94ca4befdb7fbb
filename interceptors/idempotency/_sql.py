"""Records in a table of PostgreSQL or SQLite. This module loads without SQLAlchemy; `_table` needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._store import Claim, Record, Store

if TYPE_CHECKING:
    from sqlalchemy import Engine, MetaData, Table


class SqlStore(Store):
    """`database` is a URL, or a sync engine. An aio server calls it on threads.

    Make the table with `create_tables()`, or pass your `metadata` and let your migrations make it.
    """

    def __init__(
        self, database: str | Engine, *, table: str = "guard_idempotency", metadata: MetaData | None = None
    ) -> None:
        try:
            from ._table import Rows
        except ImportError as error:
            raise ImportError("SqlStore needs the sql extra: pip install sqlalchemy") from error
        self._rows = Rows(database, table, metadata)

    @property
    def table(self) -> Table:
        return self._rows.table

    def create_tables(self) -> None:
        """Makes the table if it is missing. Several processes may do so at once."""
        self._rows.create()

    def _claim(self, claim: Claim) -> Record | None:
        return self._rows.claim(claim)

    def _owner(self, key: str) -> str | None:
        return self._rows.owner(key)

    def _renew(self, claim: Claim) -> bool:
        return self._rows.renew(claim)

    def _save(self, claim: Claim, outcome: bytes) -> bool:
        return self._rows.save(claim, outcome)

    def _release(self, claim: Claim) -> None:
        self._rows.release(claim)
