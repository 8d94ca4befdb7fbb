"""The loop that moves events from the table to Kafka: claim, publish, settle.

It polls, since NOTIFY would make the writers' commits queue for one lock.
"""

from __future__ import annotations

import logging
import os
import random
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

import sqlalchemy as sa
from opentelemetry import metrics

from .. import _checks as checks
from .. import _threads
from .._log import LOGGER, sparingly
from . import _sql
from ._database import open_engine
from ._metrics import RelayMetrics
from ._outbox import Outbox
from ._producer import Producers
from ._publisher import Publisher
from ._schema import SchemaError
from ._secrets import Secrets
from ._status import OutboxStatus
from ._store import Batch, Store

_HOLD = 1.5  # a hold lasts this many timeouts; the extra is for reading and marking the batch
_STOP_GRACE = 2.0
_FIRST_BACKOFF = 0.1
_LAST_BACKOFF = 5.0
_TIDY_EVERY = 5.0


class Relay:
    """Publishes an outbox to Kafka: `run()` on this thread, or `start()` or `with` on one of its own.

    `database` is a sync engine or a URL. `kafka` is "HOST:PORT" or confluent-kafka settings. Times are
    seconds: `poll` between looks at an empty outbox, `timeout` for Kafka to acknowledge a batch, and
    `keep` before a delivered row is deleted.
    """

    def __init__(
        self,
        database: sa.Engine | sa.URL | str,
        kafka: str | Mapping[str, Any],
        *,
        outbox: Outbox | None = None,
        batch_size: int = 1000,
        poll: checks.Duration = 0.025,
        timeout: checks.Duration = 10.0,
        keep: checks.Duration = 3600.0,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._outbox = checks.optional("Relay: outbox", outbox, Outbox) or Outbox()
        self._batch_size = checks.whole("Relay: batch_size", batch_size, 1, 10_000)
        self._poll = checks.seconds("Relay: poll", poll)
        self._timeout = checks.number("Relay: timeout", checks.seconds("Relay: timeout", timeout), 1, 3600)
        self._keep = checks.seconds("Relay: keep", keep, zero=True)
        if not isinstance(database, sa.Engine | sa.URL | str) or (
            isinstance(database, sa.Engine) and database.dialect.is_async
        ):
            raise _sql.not_a("Relay: database", database, "a URL or an engine with a sync driver")
        self._engine = database if isinstance(database, sa.Engine) else open_engine(database)
        self._log_owner = object()
        self._owns_engine = self._engine is not database
        _sql.supported(self._engine.dialect.name)
        self._secrets = Secrets()
        self._secrets.learn_url(self._engine.url)
        self._store = Store(self._engine, self._outbox._schema)
        self._publisher = Publisher(Producers(kafka, self._secrets))
        self._publisher.check_settings()
        self._pid = os.getpid()
        self._metrics = RelayMetrics(meter_provider, self._outbox._table.fullname, self._status)
        self._used = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._crash: BaseException | None = None
        self._unsettled: Batch | None = None
        self._tidy_at = self._retry_at = 0.0
        self._outage: str | None = None
        self._backoff = _FIRST_BACKOFF

    def run(self) -> None:
        """Relays until `stop()`. Outages are waited out; missing or newer tables raise `SchemaError`."""
        self._use()
        self._run()

    def start(self) -> None:
        """Relays on a daemon thread. If the database is up, wrong tables raise `SchemaError` here."""
        self._use()
        try:
            self._store.check()
        except sa.exc.SQLAlchemyError as error:
            self._report("the database", self._secrets.describe(error))
        except SchemaError:
            self._close()
            raise
        self._thread = _threads.start("outbox-relay", self._run_in_thread)

    def stop(self) -> None:
        """Gives the current batch two seconds. After `start()`, waits for the thread and raises its error."""
        self._publisher.hurry(time.monotonic() + _STOP_GRACE)
        self._store.watchdog.hurried = True
        self._stopping.set()
        if self._thread:
            self._thread.join()
        crash, self._crash = self._crash, None
        if crash:
            raise crash

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _use(self) -> None:
        if not self._used.acquire(blocking=False):
            raise RuntimeError("a Relay runs once: make a new one")
        if self._pid != os.getpid():  # after a fork, the pool's connections are the parent's
            self._engine.dispose(close=False)

    def _run_in_thread(self) -> None:
        try:
            self._run()
        except Exception as error:
            LOGGER.error("The outbox relay has stopped: %s", self._secrets.describe(error))
            self._crash = error

    def _run(self) -> None:
        try:
            with self._metrics:
                pause = 0.0
                while not self._stopping.wait(pause):
                    try:
                        pause = self._step()
                    except sa.exc.SQLAlchemyError as error:
                        pause = self._back_off("the database", self._secrets.describe(error))
                    except checks.PolicyError as error:
                        # A producer could not be made, perhaps because its certificate is being replaced.
                        pause = self._back_off("Kafka", str(error))
        finally:
            self._close()

    def _step(self) -> float:
        """Relays one batch, and returns the seconds to pause for."""
        self._settle()  # the last batch, if the database was down when it ended
        self._publisher.connect()
        self._publisher.idle()
        self._tidy()
        began = time.monotonic()
        batch = self._store.claim(self._batch_size, _HOLD * self._timeout, retries=began >= self._retry_at)
        if not batch.heads:
            self._recovered("the database")
            # The query is slow only when other relays hold a long backlog, so leave the database to them.
            return max(self._poll, min(4 * (time.monotonic() - began), _LAST_BACKOFF))
        self._unsettled = batch
        sending = time.monotonic()
        self._publisher.publish(batch, sending + self._timeout)
        self._metrics.count(batch)
        for reason in set(batch.dead.values()):
            sparingly(("dead", reason), logging.ERROR, "Outbox events became dead letters: %s", reason)
        self._settle()
        self._recovered("the database")
        if batch.failed:
            # Retries get at most half of the time, or a heap of them would starve the events behind.
            self._retry_at = time.monotonic() + (time.monotonic() - began)
            event = next(event for event in batch.events if event.position in batch.failed)
            self._report("Kafka", f"topic {event.topic}: {batch.failed[event.position]}")
        elif batch.delivered:
            self._recovered("Kafka")
        return 0.0

    def _settle(self) -> None:
        if self._unsettled:
            self._store.settle(self._unsettled)
            self._unsettled = None

    def _tidy(self) -> None:
        if time.monotonic() >= self._tidy_at:
            self._store.check()
            most = 2 * self._batch_size  # more than a step delivers, so that it catches up
            if self._store.clean(self._keep, most) < most:
                self._tidy_at = time.monotonic() + _TIDY_EVERY

    def _status(self) -> OutboxStatus | None:
        try:
            with self._store.connect() as connection:
                return self._outbox.status(connection, limit=0)
        except (sa.exc.SQLAlchemyError, SchemaError):  # the loop reports it
            return None

    def _report(self, what: str, problem: str) -> None:
        self._outage = what
        sparingly((self._log_owner, what), logging.WARNING, "Outbox events wait for %s: %s", what, problem)

    def _back_off(self, what: str, problem: str) -> float:
        self._report(what, problem)
        self._tidy_at = 0.0  # the cause may be a migration
        pause, self._backoff = self._backoff, min(2 * self._backoff, _LAST_BACKOFF)
        return random.uniform(pause / 2, pause)

    def _recovered(self, what: str) -> None:
        if self._outage == what:
            self._outage, self._backoff = None, _FIRST_BACKOFF
            sparingly(
                (self._log_owner, what, "back"), logging.INFO, "The outbox relay reaches %s again", what
            )

    def _close(self) -> None:
        self._publisher.close()
        try:
            self._settle()
        except sa.exc.SQLAlchemyError as error:
            LOGGER.warning("The last outbox batch will be sent again: %s", self._secrets.describe(error))
        if self._owns_engine:
            self._engine.dispose()
