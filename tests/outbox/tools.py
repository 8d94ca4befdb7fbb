import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest
import sqlalchemy as sa

from tests.support.components import ROOT, eventually

on_postgres = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def add(outbox, engine, topic, key, *values, **options):
    """Commits one event for each value, and returns their ids."""
    with engine.begin() as connection:
        return [outbox.add(connection, topic, str(value).encode(), key, **options) for value in values]


def sql(engine, statement, **values):
    with engine.begin() as connection:
        result = connection.execute(sa.text(statement), values)
        return result.all() if result.returns_rows else None


def lapse(engine):
    """Ends every hold and backoff, as time would."""
    sql(engine, "UPDATE guard_outbox SET held_until = 1 WHERE held_until IS NOT NULL")


def status_when(outbox, engine, condition, timeout=60):
    def look():
        time.sleep(0.02)
        return condition(status := outbox.status(engine)) and status

    return eventually(look, timeout)


def drained(outbox, engine, timeout=60):
    return status_when(outbox, engine, lambda status: not status.backlog, timeout)


def id_of(record):
    return dict(record.headers())["x-event-id"].decode()


def first_seen(records):
    """Each key's values, as numbers, without the repeats of an event."""
    keys = {}
    for record in {id_of(record): record for record in records}.values():
        keys.setdefault(record.key().decode(), []).append(int(record.value()))
    return keys


@contextlib.contextmanager
def nobody():
    """A loopback address that is ours and refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


class Commands:
    """Starts `python -m interceptors.outbox`, and kills what is left at the end."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, *arguments, **environment):
        log = self.folder / f"command{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "interceptors.outbox", *map(str, arguments)],
                env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
                stdout=output,
                stderr=output,
            )
        process.output = log.read_text
        self.started.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.started:
            process.kill()
            process.wait()
