"""What waits in an outbox, and what has failed."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from ._schema import waiting
from ._sql import MICROS, Now


@dataclass(frozen=True, kw_only=True)
class FailedEvent:
    """An event that could not be sent. `age` is seconds since it was added."""

    id: str
    topic: str
    key: bytes | None
    age: float
    reason: str


@dataclass(frozen=True, kw_only=True)
class OutboxStatus:
    """`backlog` events wait, the first for `age` seconds. The two tuples list some of the failures."""

    backlog: int
    age: float
    dead_letters: int
    oldest_retrying: tuple[FailedEvent, ...]
    oldest_dead: tuple[FailedEvent, ...]


def read(connection: sa.Connection, table: sa.Table, limit: int) -> OutboxStatus:
    c = table.c
    dead = c.dead_at.is_not(None)

    def count(condition: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
        return sa.select(sa.func.count()).select_from(table).where(condition).scalar_subquery()

    def failures(*conditions: sa.ColumnElement[bool]) -> tuple[FailedEvent, ...]:
        query = sa.select(c.id, c.topic, c.key, Now() - c.created_at, c.reason).where(*conditions)
        rows = connection.execute(query.order_by(c.created_at, c.position).limit(limit)) if limit else ()
        return tuple(
            FailedEvent(id=event_id, topic=topic, key=key, age=age / MICROS, reason=reason)
            for event_id, topic, key, age, reason in rows
        )

    first = sa.select(c.created_at).where(waiting(table)).order_by(c.position).limit(1).scalar_subquery()
    backlog, age, dead_letters = connection.execute(
        sa.select(count(waiting(table)), Now() - first, count(dead))
    ).one()
    return OutboxStatus(
        backlog=backlog,
        age=max(age or 0, 0) / MICROS,
        dead_letters=dead_letters,
        oldest_retrying=failures(c.held_until.is_not(None), c.failures > 0),
        oldest_dead=failures(dead),
    )
