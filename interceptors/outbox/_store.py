"""The relay's queries on the outbox table, and how several relays share it.

A relay always sends a stream (a topic and key) from its oldest waiting event on. That alone makes events
first appear in order, whatever other relays do. A hold is a lease that only avoids duplicates: a relay puts
one on the first event of each stream it takes, and others leave that stream alone until it expires.

There is no cursor, so an event that commits late is simply found later. Every statement commits by
itself, so a relay that stalls holds no lock.

A position (the row's serial number) does not identify an event: after a failover or a restore, new events
reuse the positions of those that were lost. So a statement that uses a position read earlier also checks the
event's id. It does so even on the same connection, which a pooler can move to another server.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from .._log import sparingly
from .._watchdog import Watchdog
from ._record import Event
from ._schema import Schema, waiting
from ._sql import MICROS, Now

_BATCH_BYTES = 16_000_000
_FIRST_RETRY = 0.25
_LAST_RETRY = 16.0
_GONE = (
    "%d outbox events reached Kafka but are no longer in %s: a failover or a restore undid their "
    "transactions, or another relay has delivered and deleted them"
)


@dataclass
class Batch:
    """Events that one relay holds, and what became of them. The dictionaries are by position."""

    events: list[Event] = field(default_factory=list)
    ids: dict[int, str] = field(default_factory=dict)
    heads: list[int] = field(default_factory=list)
    held_until: int = 0
    delivered: set[int] = field(default_factory=set)
    dead: dict[int, str] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)


class Store:
    def __init__(self, engine: sa.Engine, schema: Schema) -> None:
        self.watchdog = Watchdog(engine.execution_options(isolation_level="AUTOCOMMIT"))
        self._schema = schema
        self._table = table = schema.table
        c, other = table.c, table.alias("other").c

        self._sqlite = engine.dialect.name == "sqlite"
        at_positions: sa.ColumnElement[bool]
        same_event: sa.ColumnElement[bool]
        if self._sqlite:
            at_positions = c.position.in_(sa.bindparam("positions", expanding=True))
            same_event = c.id.in_(sa.bindparam("ids", expanding=True))
        else:
            # One array is far cheaper to bind than a thousand values. The ids are a JSON object by
            # position, because a prepared statement would search an array of them from end to end.
            at_positions = c.position == sa.any_(sa.bindparam("positions", type_=sa.ARRAY(sa.BigInteger)))
            same_event = c.id == sa.bindparam("ids", type_=JSONB).op("->>")(sa.cast(c.position, sa.Text))
        chosen = sa.and_(at_positions, same_event)
        # A scalar subquery stays one index probe for each row. NOT EXISTS becomes a join, whose plan
        # needs fresh statistics, which a queue lacks. And PostgreSQL expects `!=` to pass most rows, but
        # `IS NULL` so few that it would spend 300 ms compiling each claim.
        hold = sa.select(sa.literal_column("1", sa.Integer)).where(
            other.stream == c.stream,
            other.held_until.is_not(None),
            sa.or_(other.held_until > Now(), other.failures > sa.bindparam("most_failures")),
        )
        self._oldest = (
            sa.select(c.position, c.id, c.stream, c.size)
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
            .where(at_positions, waiting(table))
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
        if self._sqlite:
            return self._table.c.position.in_(query)
        return self._table.c.position == sa.any_(sa.func.array(query))  # again, no join

    def _choose(self, batch: Batch, positions: Collection[int]) -> dict[str, object]:
        """The parameters that confine a write to these events of a batch."""
        ids = {str(position): batch.ids[position] for position in positions}
        return {"positions": sorted(positions), "ids": list(ids.values()) if self._sqlite else ids}

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        with self.watchdog.connect() as connection:
            try:
                yield connection
            except sa.exc.DBAPIError:
                if not self._sqlite:  # it may lead to a standby, and the pool would keep it for good
                    connection.invalidate()
                raise

    def check(self) -> None:
        with self.connect() as connection:
            self._schema.check(connection)

    def claim(self, most: int, hold: float, *, retries: bool = True) -> Batch:
        """Holds the oldest streams that are free. Without `retries`, only those that have not failed."""
        batch = Batch()
        with self.connect() as connection:
            limits = {"most": most, "most_failures": 2**31 - 1 if retries else 0}
            streams: dict[int, list[int]] = {}
            room = _BATCH_BYTES
            for position, event_id, stream, size in connection.execute(self._oldest, limits).all():
                batch.ids[position] = event_id
                streams.setdefault(stream, []).append(position)
                if (room := room - size) <= 0:
                    break
            if not streams:
                return batch
            heads = self._choose(batch, [each[0] for each in streams.values()])
            won = connection.execute(self._hold, {**heads, "micros": round(hold * MICROS)}).all()
            if not won:
                return batch
            batch.heads, batch.held_until = [row.position for row in won], won[0].held_until
            positions = [position for row in won for position in streams[row.stream]]
            for *columns, expired in connection.execute(self._read, {"positions": positions}).all():
                event = Event._make(columns)
                if event.id != batch.ids[event.position]:
                    continue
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

        with self.connect() as connection:

            def change(statement: sa.Update, positions: Collection[int], **values: object) -> int:
                if not positions:
                    return 0
                return connection.execute(statement, self._choose(batch, positions) | values).rowcount

            token = batch.held_until  # a relay that took over has written a later one
            for (reason, wait), positions in retries.items():
                change(self._postpone, positions, token=token, why=reason, micros=round(wait * MICROS))
            if gone := len(batch.delivered) - change(self._mark, batch.delivered):
                sparingly(("gone", self._table.fullname), logging.WARNING, _GONE, gone, self._table.fullname)
            for reason, positions in dead.items():
                change(self._bury, positions, token=token, why=reason)
            untouched = set(batch.heads).difference(batch.delivered, batch.dead, batch.failed)
            change(self._release, untouched, token=token)

    def clean(self, keep: float, most: int) -> int:
        """Deletes up to `most` rows that were delivered over `keep` seconds ago."""
        with self.connect() as connection:
            return connection.execute(self._clean, {"micros": round(keep * MICROS), "most": most}).rowcount
