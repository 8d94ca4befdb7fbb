"""What a real broker gets: tombstones and timestamps, no topic by accident, and all of it after a fork."""

import contextvars
import functools
import subprocess
import sys
import threading
import time

import pytest
import sqlalchemy as sa

from interceptors import deadline
from interceptors.outbox import Inbox, Outbox, Relay
from tests.outbox.test_outbox_schema import stored_v1  # noqa: F401
from tests.outbox.tools import add, drained, id_of, on_postgres, on_sqlite, sql, status_when
from tests.support.components import ROOT, eventually

pytestmark = pytest.mark.timeout(300)

DAY = 86_400_000_000
FORKING = """
import os, sys, time
import sqlalchemy as sa
from interceptors.outbox import Outbox, Relay

engine, outbox = sa.create_engine(sys.argv[1]), Outbox()
backend = sa.text("SELECT pg_backend_pid()")
with engine.connect() as connection:
    parents = connection.scalar(backend)
relay = Relay(engine, sys.argv[2], timeout=600)
if not os.fork():
    with relay:
        while outbox.status(engine).backlog:
            time.sleep(0.02)
    with engine.connect() as first, engine.connect() as second:
        assert parents not in (first.scalar(backend), second.scalar(backend))
    sys.exit()
assert os.wait()[1] == 0
with engine.connect() as connection:
    assert connection.scalar(backend) == parents
"""


@pytest.mark.usefixtures("stored_v1")
def test_a_tombstone_goes_through_the_first_releases_table(engine, kafka):
    topic, outbox, inbox = kafka.new_topic(1, cleanup_policy="compact"), Outbox(), Inbox("billing")
    sql(engine, "DELETE FROM guard_outbox")
    with engine.begin() as connection:
        ids = [outbox.add(connection, topic, value, "k", {"why": "gone"}) for value in (b"1", None, b"")]
    with Relay(engine, kafka.address):
        drained(outbox, engine)
    records = kafka.read(topic)
    assert [(id_of(r), r.value()) for r in records] == list(zip(ids, [b"1", None, b""], strict=True))
    assert records[1].headers()[1:] == [("why", b"gone")]
    with engine.begin() as connection, inbox.receive(connection, records[1].headers()) as new:
        assert new


def test_a_record_has_the_time_at_which_it_was_added(outbox, engine, kafka):
    topic = kafka.new_topic(1)
    add(outbox, engine, topic, "k", 0)
    [(added,)] = sql(
        engine, "UPDATE guard_outbox SET created_at = created_at - :day RETURNING created_at", day=DAY
    )
    with Relay(engine, kafka.address):
        drained(outbox, engine)
    assert kafka.read(topic)[0].timestamp()[1] == added // 1000


def test_a_requeued_record_has_the_time_of_requeueing(outbox, engine, kafka):
    topic, began = kafka.new_topic(1), time.time()
    add(outbox, engine, topic, "k", 0)
    sql(engine, "UPDATE guard_outbox SET created_at = 1000000, dead_at = 2000000")
    assert outbox.requeue(engine) == 1
    with Relay(engine, kafka.address):
        drained(outbox, engine)
    assert kafka.read(topic)[0].timestamp()[1] > (began - 1) * 1000


@on_sqlite
def test_a_relay_that_a_request_started_does_not_keep_its_deadline(outbox, engine, kafka, monkeypatch):
    start = threading.Thread.start

    def inheriting(thread):  # as in a free-threaded Python
        thread.run = functools.partial(contextvars.copy_context().run, thread.run)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", inheriting)
    left = []
    with deadline.after(100), Relay(engine, kafka.address):
        sa.event.listen(engine, "begin", lambda _: left.append(deadline.remaining()))
        eventually(lambda: left)
    assert set(left) == {None}


@on_sqlite
def test_a_topic_that_refuses_old_timestamps_still_gets_its_events(outbox, engine, kafka):
    topic, began = kafka.new_topic(1, message_timestamp_before_max_ms=3_600_000), time.time()
    ids = add(outbox, engine, topic, "k", 0, 1, 2)
    sql(engine, "UPDATE guard_outbox SET created_at = created_at - :day", day=DAY)
    with Relay(engine, kafka.address):
        assert drained(outbox, engine).dead_letters == 0
    records = kafka.read(topic)
    assert list(map(id_of, records)) == ids
    assert all(record.timestamp()[1] > (began - 1) * 1000 for record in records)


@on_sqlite
def test_a_broker_that_would_make_a_missing_topic_is_not_asked_to(outbox, engine, kafka):
    add(outbox, engine, "misspelt", "k", 0)
    with Relay(engine, kafka.address):
        status = status_when(outbox, engine, lambda status: status.oldest_retrying or not status.backlog)
    assert "UNKNOWN_TOPIC" in status.oldest_retrying[0].reason
    assert "misspelt" not in kafka.admin.list_topics(timeout=60).topics
    with Relay(engine, {"bootstrap.servers": kafka.address, "allow.auto.create.topics": True}):
        drained(outbox, engine)


@on_sqlite
def test_the_partitioner_that_the_docs_name_puts_keys_where_java_clients_do(outbox, engine, kafka):
    hashes = {"21": -973932308, "foobar": -790332482, "abc": 479470107}  # Utils.murmur2 of Kafka's client
    topic = kafka.new_topic(7)
    for key in hashes:
        add(outbox, engine, topic, key, 0)
    with Relay(engine, {"bootstrap.servers": kafka.address, "partitioner": "murmur2_random"}):
        drained(outbox, engine)
    partitions = {record.key().decode(): record.partition() for record in kafka.read(topic)}
    assert partitions == {key: (hashed & 0x7FFFFFFF) % 7 for key, hashed in hashes.items()}
    docs = (ROOT / "docs/outbox.md").read_text()
    assert "`murmur2_random`" in docs and "`min.insync.replicas`" in docs


@pytest.mark.slow
@on_postgres
def test_a_relay_that_was_made_before_a_fork_runs_in_the_child(outbox, engine, url, kafka):
    topic = kafka.new_topic()
    ids = add(outbox, engine, topic, "k", 0, 1)
    command = [sys.executable, "-c", FORKING, url, kafka.address]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stderr
    assert list(map(id_of, kafka.read(topic))) == ids
