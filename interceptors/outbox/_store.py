"""How relays share the table.

A relay always sends a stream (a topic and key) from its oldest waiting event on. That alone makes events
first appear in order, whatever other relays do. Holds only save duplicates: a relay puts one on the first
event of each stream it takes, and others leave that stream alone until it lapses.

There is no cursor, so an event that commits late is simply found later. Every statement commits by
itself, so a relay that stalls holds no lock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from ._record import Event
from ._schema import Schema, waiting
from ._sql import MICROS, Now

_BATCH_BYTES = 16_000_000
_FIRST_RETRY = 0.25
_LAST_RETRY = 16.0


@dataclass
class Batch:
    """Events that one relay holds, and what became of them. The dictionaries are by position."""

    events: list[Event] = field(default_factory=list)
    heads: list[int] = field(default_factory=list)
    held_until: int = 0
    delivered: set[int] = field(default_factory=set)
    dead: dict[int, str] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)


class Store:
    def __init__(self, engine: sa.Engine, schema: Schema) -> None:
        self._engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        self._schema = schema
        self._table = table = schema.table
        c, other = table.c, table.alias("other").c

        # One array is far cheaper to bind than a thousand values, but SQLite has no arrays.
        chosen = (
            c.position.in_(sa.bindparam("positions", expanding=True))
            if engine.dialect.name == "sqlite"
            else c.position == sa.any_(sa.bindparam("positions", type_=sa.ARRAY(sa.BigInteger)))
        )
        # A scalar subquery stays one index probe for each row. NOT EXISTS becomes a join, whose plan
        # hangs on statistics that a queue outruns. And PostgreSQL expects `!=` to pass most rows, but
        # `IS NULL` so few that it would spend 300 ms compiling each claim.
        hold = sa.select(sa.literal_column("1", sa.Integer)).where(
            other.stream == c.stream,
            other.held_until.is_not(None),
            sa.or_(other.held_until > Now(), other.failures > sa.bindparam("most_failures")),
        )
        self._oldest = (
            sa.select(c.position, c.stream, c.size)
            .where(waiting(table), sa.func.coalesce(hold.limit(1).scalar_subquery(), 0) != 1)
            .order_by(c.position)
            .limit(sa.bindparam("most", type_=sa.Integer))
        )
        free = sa.select(c.position).where(chosen, waiting(table), sa.func.coalesce(c.held_until, 0) <= Now())
        later = Now() + sa.bindparam("micros", type_=sa.BigInteger)
        self._hold = (
            table.update()
            .where(self._among(free))
            .values(held_until=later)
            .returning(c.position, c.stream, c.held_until)
        )
        self._read = (
            sa.select(*(c[name] for name in Event._fields), c.expires_at <= Now())
            .where(chosen, waiting(table))
            .order_by(c.position)
        )
        token = sa.bindparam("token", type_=sa.BigInteger)
        ours = table.update().where(chosen, waiting(table), sa.func.coalesce(c.held_until, token) == token)
        why = sa.bindparam("why", type_=sa.Text)
        self._postpone = ours.values(held_until=later, failures=c.failures + 1, reason=why)
        self._bury = ours.values(held_until=None, dead_at=Now(), reason=why)
        self._release = ours.values(held_until=None)
        self._mark = (
            table.update()
            .where(chosen)
            .values(held_until=None, delivered_at=Now(), dead_at=None, reason=None)
        )
        old = sa.select(c.position).where(
            c.delivered_at <= Now() - sa.bindparam("micros", type_=sa.BigInteger)
        )
        self._clean = table.delete().where(
            self._among(old.order_by(c.delivered_at).limit(sa.bindparam("most", type_=sa.Integer)))
        )

    def _among(self, positions: sa.Select[Any]) -> sa.ColumnElement[bool]:
        """Matches those rows of a query that no other statement is changing."""
        query = positions.with_for_update(skip_locked=True).correlate(None).scalar_subquery()
        if self._engine.dialect.name == "sqlite":
            return self._table.c.position.in_(query)
        return self._table.c.position == sa.any_(sa.func.array(query))  # again, no join

    def check(self) -> None:
        with self._engine.begin() as connection:
            self._schema.check(connection)

    def claim(self, most: int, hold: float, *, retries: bool = True) -> Batch:
        """Holds the oldest streams that are free. Without `retries`, only those that have not failed."""
        batch = Batch()
        with self._engine.begin() as connection:
            limits = {"most": most, "most_failures": 2**31 - 1 if retries else 0}
            streams: dict[int, list[int]] = {}
            room = _BATCH_BYTES
            for position, stream, size in connection.execute(self._oldest, limits).all():
                streams.setdefault(stream, []).append(position)
                if (room := room - size) <= 0:
                    break
            if not streams:
                return batch
            wanted = {"positions": [each[0] for each in streams.values()], "micros": round(hold * MICROS)}
            won = connection.execute(self._hold, wanted).all()
            if not won:
                return batch
            batch.heads, batch.held_until = [row.position for row in won], won[0].held_until
            positions = [position for row in won for position in streams[row.stream]]
            for *columns, expired in connection.execute(self._read, {"positions": positions}).all():
                event = Event._make(columns)
                if expired:
                    batch.dead[event.position] = "expired before it was sent"
                else:
                    batch.events.append(event)
        return batch

    def settle(self, batch: Batch) -> None:
        """Records what became of a batch and ends its holds. Safe to repeat."""
        retries: dict[tuple[str, float], list[int]] = defaultdict(list)
        for event in batch.events if batch.failed else ():
            if reason := batch.failed.get(event.position):
                wait = min(_FIRST_RETRY * 2 ** min(event.failures, 20), _LAST_RETRY)
                retries[reason, wait].append(event.position)
        dead = defaultdict(list)
        for position, reason in batch.dead.items():
            dead[reason].append(position)

        with self._engine.begin() as connection:

            def change(statement: sa.Update, positions: Collection[int], **values: object) -> None:
                if positions:
                    connection.execute(statement, {"positions": sorted(positions), **values})

            token = batch.held_until  # a relay that took over has written a later one
            for (reason, wait), positions in retries.items():
                change(self._postpone, positions, token=token, why=reason, micros=round(wait * MICROS))
            change(self._mark, batch.delivered)
            for reason, positions in dead.items():
                change(self._bury, positions, token=token, why=reason)
            untouched = set(batch.heads).difference(batch.delivered, batch.dead, batch.failed)
            change(self._release, untouched, token=token)

    def clean(self, keep: float, most: int) -> int:
        """Deletes up to `most` rows that were delivered over `keep` seconds ago."""
        with self._engine.begin() as connection:
            return connection.execute(self._clean, {"micros": round(keep * MICROS), "most": most}).rowcount
