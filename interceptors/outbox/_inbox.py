"""The consumer's side: an event's id commits with its effect, so a second copy has none."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, TypeAlias, cast, overload

import sqlalchemy as sa
from opentelemetry import context, propagate, trace
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session

from .. import _checks as checks
from .._telemetry.metrics import SCOPE
from . import _schema, _sql
from ._record import EXPIRES_HEADER, ID_HEADER

Headers: TypeAlias = Mapping[str, str | bytes | None] | Iterable[tuple[str, str | bytes | None]] | None


def _without_json(text: str) -> str:
    """Kafka Connect's JsonConverter puts a header's value in quotes, or in an object beside its schema."""
    with contextlib.suppress(ValueError, KeyError, RecursionError):
        if text.startswith(('"', "{")):
            value = json.loads(text)
            value = value["payload"] if isinstance(value, dict) else value
            return "" if value is None else str(value)
    return text


class Inbox:
    """The ids of the events that `consumer` has applied. Consumers with different names share the table.

    `id_header` names the header with the id of an event that has no `x-event-id`: "id" for Debezium.
    """

    def __init__(
        self,
        consumer: str,
        *,
        metadata: sa.MetaData | None = None,
        table: str = "guard_inbox",
        tracer_provider: trace.TracerProvider | None = None,
        id_header: str = ID_HEADER,
    ) -> None:
        if not isinstance(id_header, str) or not id_header:
            raise checks.wrong("Inbox: id_header", id_header, 'the name of a Kafka header, such as "id"')
        self._id_header = id_header
        if not isinstance(consumer, str) or not 0 < len(consumer) <= 255 or not consumer.isprintable():
            raise checks.wrong("Inbox: consumer", consumer, "a name of 1 to 255 printable characters")
        self._consumer = consumer
        self.metadata = checks.optional("Inbox: metadata", metadata, sa.MetaData) or sa.MetaData()
        self._schema = _schema.define(self.metadata, "Inbox: table", table, _schema.inbox_table)
        self._table = self._schema.table
        self._tracer = trace.get_tracer(SCOPE, tracer_provider=tracer_provider)

    @overload
    def create_tables(self, database: _sql.Database) -> None: ...
    @overload
    def create_tables(self, database: AsyncEngine | AsyncConnection) -> Coroutine[Any, Any, None]: ...
    def create_tables(self, database: _sql.Database | AsyncEngine | AsyncConnection) -> object:
        """Creates the tables unless they exist. Await it if `database` is async."""
        return self._schema.create(database)

    @overload
    def receive(self, connection: _sql.Sync, headers: Headers) -> AbstractContextManager[bool]: ...
    @overload
    def receive(self, connection: _sql.Async, headers: Headers) -> AbstractAsyncContextManager[bool]: ...
    def receive(self, connection: _sql.Sync | _sql.Async, headers: Headers) -> object:
        """A block in the event's trace. It yields True if the event is new and has not expired.

        Apply the effect only then, and in the same transaction. `headers` are the Kafka record's.
        Raises ValueError for a record with no valid event id.
        """
        fields = {
            name: value.decode("latin-1") if isinstance(value, bytes) else value
            for name, value in dict(headers or ()).items()
            if value is not None
        }
        event_id = self._event_id(fields)
        if not re.fullmatch(r"[0-9]{1,18}", expires := fields.get(EXPIRES_HEADER, "0")):
            raise ValueError(f"{EXPIRES_HEADER} must be microseconds since 1970, not {expires[:40]!r}")

        def admit(sync: sa.Connection) -> bool:
            self._schema.check_once(sync)
            row = {"consumer": self._consumer, "id": event_id, "received_at": _sql.Now()}
            if EXPIRES_HEADER in fields and sync.scalar(sa.select(_sql.Now() >= int(expires))):
                outcome = "expired"  # and not recorded, so that it counts if it is requeued
            else:
                outcome = "new" if _sql.insert_once(sync, self._table, **row) else "duplicate"
            trace.get_current_span().set_attribute("guard.inbox.outcome", outcome)
            return outcome == "new"

        def record() -> object:
            return _sql.in_transaction("receive: connection", connection, self._table, admit)

        @contextmanager
        def block() -> Iterator[bool]:
            with self._span(event_id, fields):
                yield cast(bool, record())

        @asynccontextmanager
        async def async_block() -> AsyncIterator[bool]:
            with self._span(event_id, fields):
                yield await cast(Awaitable[bool], record())

        is_async = isinstance(connection, AsyncConnection | AsyncSession | async_scoped_session)
        return async_block() if is_async else block()

    def _event_id(self, fields: dict[str, str]) -> str:
        header = ID_HEADER if ID_HEADER in fields else self._id_header
        event_id = fields.get(header, "") if header == ID_HEADER else _without_json(fields.get(header, ""))
        if not re.fullmatch(r"[!-~]{1,128}", event_id):
            problem = f"must be 1 to 128 visible ASCII characters, not {fields.get(header, '')[:140]!r}"
            if header not in fields:
                hint = '. For Debezium\'s records, give the Inbox id_header="id"' if "id" in fields else ""
                problem = f"is missing{hint}"
            raise ValueError(f"the record needs the header {header} with its event's id, which {problem}")
        return event_id

    def forget(self, database: _sql.Database, older_than: checks.Duration) -> int:
        """Deletes this consumer's ids received over `older_than` seconds ago. Returns how many."""
        age = round(checks.seconds("forget: older_than", older_than, zero=True) * _sql.MICROS)
        c = self._table.c
        old = self._table.delete().where(c.consumer == self._consumer, c.received_at <= _sql.Now() - age)
        with _sql.connected(database) as connection:
            self._schema.check(connection)
            return connection.execute(old).rowcount

    @contextmanager
    def _span(self, event_id: str, fields: dict[str, str]) -> Iterator[None]:
        attributes = {
            "messaging.system": "kafka",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.message.id": event_id,
            "guard.inbox.consumer": self._consumer,
        }
        token = context.attach(propagate.extract(fields, context.get_current()))
        try:
            with self._tracer.start_as_current_span(
                f"process {self._consumer}", kind=trace.SpanKind.CONSUMER, attributes=attributes
            ):
                yield
        finally:
            context.detach(token)
