"""The relay against a real broker."""

import contextlib
import os
import re
import signal
import threading

import pytest
import sqlalchemy as sa
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from interceptors.outbox import Inbox, Relay
from interceptors.outbox._publisher import _Flight
from interceptors.outbox._store import Store
from tests.outbox.tools import (
    add,
    drained,
    first_seen,
    id_of,
    lapse,
    nobody,
    on_postgres,
    on_sqlite,
    sql,
    status_when,
)
from tests.support.components import ROOT, eventually

pytestmark = pytest.mark.timeout(300)


def relay_all(outbox, engine, kafka, **options):
    with Relay(engine, kafka.address, **options):
        return drained(outbox, engine)


def test_a_record_carries_the_event_and_its_trace_to_the_consumer(outbox, engine, kafka):
    topic, spans, tracers = kafka.new_topic(), InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    every_byte = bytes(range(256))
    with tracers.get_tracer("test").start_as_current_span("handler"), engine.begin() as connection:
        event_id = outbox.add(connection, topic, every_byte, "ключ", {"é": "ü", "raw": every_byte}, ttl=600)
    relay_all(outbox, engine, kafka)

    (record,) = kafka.read(topic)
    headers = dict(record.headers())
    assert (id_of(record), record.key().decode(), record.value()) == (event_id, "ключ", every_byte)
    assert (headers["é"].decode(), headers["raw"]) == ("ü", every_byte)
    assert [(int(headers["x-event-expires"]),)] == sql(engine, "SELECT expires_at FROM guard_outbox")

    inbox = Inbox("billing", tracer_provider=tracers)
    inbox.create_tables(engine)
    with engine.begin() as connection, inbox.receive(connection, record.headers()) as new:
        inside = trace.get_current_span().get_span_context()
    handler, process = spans.get_finished_spans()
    assert new and inside == process.context and process.attributes["guard.inbox.outcome"] == "new"
    assert process.attributes["messaging.operation.name"] == process.name.split()[0] == "process"
    assert (process.parent.span_id, inside.trace_id) == (handler.context.span_id, handler.context.trace_id)


@on_sqlite
def test_the_manuals_consumer_reads_past_an_empty_event(outbox, engine, kafka):
    """A protobuf message with only defaults is empty, and a record with an empty value is falsy."""
    topic, keys = kafka.new_topic(partitions=1), []
    for key, value in ("a", "x"), ("b", ""), ("c", "x"):
        add(outbox, engine, topic, key, value)
    with Relay(engine, kafka.address):
        drained(outbox, engine)
    sql(engine, "CREATE TABLE invoices (id TEXT)")

    class UntilTheLast(Consumer):
        def commit(self, message, asynchronous):
            keys.append(message.key())
            if len(keys) == 3:
                raise EOFError

    page = (ROOT / "docs/outbox.md").read_text()
    names = {"engine": engine, "sa": sa, "Inbox": Inbox}
    exec(re.search(r"## Consuming\s+```python\n(.*?)```", page, re.DOTALL)[1], names)
    consumer = UntilTheLast({"bootstrap.servers": kafka.address, "group.id": topic})
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    with contextlib.closing(consumer), pytest.raises(EOFError):
        names["consume"](consumer)
    assert sql(engine, "SELECT id FROM invoices") == [(b"a",), (b"b",), (b"c",)]


@on_sqlite
def test_the_largest_events_that_add_takes_fit_a_default_broker(outbox, engine, kafka):
    topic = kafka.new_topic()
    add(outbox, engine, topic, None, *["x" * 999_900] * 20, "")
    assert len(Store(engine, outbox._schema).claim(1000, 0).events) == 16  # a batch ends at 16 MB
    assert relay_all(outbox, engine, kafka).dead_letters == 0
    assert sorted({id_of(r): len(r.value()) for r in kafka.read(topic)}.values()) == [0] + [999_900] * 20


@on_postgres
@pytest.mark.parametrize("second_key", ["a", "b"])
def test_a_late_commit_is_published_and_a_gap_stalls_nothing(outbox, engine, kafka, second_key):
    topic = kafka.new_topic(1)
    with Relay(engine, kafka.address), engine.connect() as first, engine.connect() as third:
        outbox.add(first, topic, b"1", "a")
        add(outbox, engine, topic, second_key, 2)
        drained(outbox, engine)
        outbox.add(third, topic, b"3", "a")
        first.commit()
        third.rollback()
        add(outbox, engine, topic, "a", 4)
        drained(outbox, engine)
    assert [record.value() for record in kafka.read(topic)] == [b"2", b"1", b"4"]


@on_postgres
def test_a_paused_relay_holds_up_only_its_own_keys(outbox, engine, url, kafka, commands):
    topic = kafka.new_topic()
    add(outbox, engine, topic, "held", *range(10))
    with nobody() as address:  # so that it is still holding the batch when it is paused
        options = ["--batch-size", 5, "--timeout", 600]
        paused = commands.start("relay", "--database", url, "--kafka", address, *options)
        eventually(lambda: sql(engine, "SELECT 1 FROM guard_outbox WHERE held_until IS NOT NULL"), 60)
        paused.send_signal(signal.SIGSTOP)
        with Relay(engine, kafka.address, batch_size=3):
            add(outbox, engine, topic, "free", *range(10))
            status_when(outbox, engine, lambda status: status.backlog == 10)
            assert first_seen(kafka.read(topic)) == {"free": list(range(10))}
            paused.kill()
            lapse(engine)
            drained(outbox, engine)
    assert first_seen(kafka.read(topic)) == {"free": list(range(10)), "held": list(range(10))}


def test_a_stalled_relay_that_wakes_adds_only_duplicates(outbox, engine, kafka, monkeypatch):
    topic, stalled, wake = kafka.new_topic(), threading.Event(), threading.Event()
    claim = Store.claim

    def stall_once(*arguments, **named):
        batch = claim(*arguments, **named)
        if not stalled.is_set():
            stalled.set()
            wake.wait(100)
        return batch

    monkeypatch.setattr(Store, "claim", stall_once)
    add(outbox, engine, topic, "k", *range(10))
    with Relay(engine, kafka.address, batch_size=5, timeout=1):
        assert stalled.wait(60)
        relay_all(outbox, engine, kafka)  # the hold lapses by itself
        wake.set()
        eventually(lambda: len(kafka.read(topic)) >= 15, 60)
    assert first_seen(kafka.read(topic)) == {"k": list(range(10))}
    assert outbox.status(engine).backlog == 0


@pytest.mark.parametrize("refused", [0, 1, 2])
def test_a_refused_record_is_kept_and_its_neighbours_go_in_order(outbox, engine, kafka, refused):
    topic = kafka.new_topic(1, max_message_bytes=2000)
    ids = add(outbox, engine, topic, "k", *[str(n).zfill(3000 if n == refused else 1) for n in range(3)])
    status = relay_all(outbox, engine, kafka)

    (dead,) = status.oldest_dead
    assert (dead.id, dead.topic, dead.key) == (ids.pop(refused), topic, b"k")
    assert dead.reason.startswith("MSG_SIZE_TOO_LARGE")
    assert list(dict.fromkeys(map(id_of, kafka.read(topic)))) == ids
    marked = sql(engine, "SELECT id FROM guard_outbox WHERE delivered_at IS NOT NULL ORDER BY position")
    assert [row.id for row in marked] == ids


@on_postgres
def test_refusals_amid_many_kafka_batches_reorder_nothing(outbox, engine, kafka):
    topic = kafka.new_topic(2, max_message_bytes=2000)
    bad = {0, 7, 50, 51, 99}
    for key in "abc":
        add(outbox, engine, topic, key, *[str(n).zfill(3000 if n in bad else 1) for n in range(100)])
    with Relay(engine, {"bootstrap.servers": kafka.address, "batch.num.messages": 3}, batch_size=40):
        assert drained(outbox, engine, 200).dead_letters == 15
    assert first_seen(kafka.read(topic)) == {key: sorted(set(range(100)) - bad) for key in "abc"}


@on_sqlite
def test_a_record_that_the_topic_finds_invalid_is_a_dead_letter(outbox, engine, kafka):
    topic = kafka.new_topic(1, cleanup_policy="compact")
    add(outbox, engine, topic, "a", 1)
    (keyless,) = add(outbox, engine, topic, None, 2)
    add(outbox, engine, topic, "a", 3)
    (dead,) = relay_all(outbox, engine, kafka).oldest_dead
    assert dead.id == keyless and dead.reason.startswith("INVALID_RECORD")
    assert first_seen(kafka.read(topic)) == {"a": [1, 3]}


@on_postgres
def test_a_relay_killed_before_marking_resends_the_same_ids(outbox, engine, url, kafka, commands):
    topic = kafka.new_topic(1)
    ids = add(outbox, engine, topic, "k", 0, 1, 2)
    with engine.begin() as blocker:
        blocker.exec_driver_sql("SELECT 1 FROM guard_outbox WHERE position = 2 FOR UPDATE")
        relay = commands.start("relay", "--database", url, "--kafka", kafka.address, "--timeout", 600)
        marking = "FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
        eventually(lambda: sql(engine, f"SELECT 1 {marking}"), 60)
        relay.kill()
        sql(engine, f"SELECT pg_terminate_backend(pid, 30000) {marking}")
    assert outbox.status(engine).backlog == 3
    lapse(engine)
    relay_all(outbox, engine, kafka)
    assert [id_of(record) for record in kafka.read(topic)] == ids + ids


@on_postgres
def test_a_broker_that_hangs_in_the_middle_of_a_key(outbox, engine, kafka, monkeypatch):
    topic, report, hung = kafka.new_topic(), _Flight._report, threading.Event()

    def hang_after_the_first(flight, event, error, *record):
        if not error and not hung.is_set():
            kafka.process.send_signal(signal.SIGSTOP)
            os.waitpid(kafka.process.pid, os.WUNTRACED)  # its threads run on until the signal arrives
            hung.set()
        report(flight, event, error, *record)

    monkeypatch.setattr(_Flight, "_report", hang_after_the_first)
    ids = add(outbox, engine, topic, "k", *range(50))
    with Relay(engine, kafka.address, batch_size=20, timeout=1):
        try:
            status = status_when(
                outbox, engine, lambda status: status.backlog < 50 and status.oldest_retrying
            )
        finally:
            kafka.process.send_signal(signal.SIGCONT)
        assert (status.backlog, status.oldest_retrying[0].id) == (49, ids[1])
        assert status.oldest_retrying[0].reason.startswith("Kafka did not answer in time")
        assert drained(outbox, engine).dead_letters == 0
    assert first_seen(kafka.read(topic)) == {"k": list(range(50))}


@on_postgres
def test_events_for_a_missing_topic_wait_for_it_and_starve_nothing(outbox, engine, kafka, caplog):
    topic = kafka.new_topic()
    for key in range(60):
        add(outbox, engine, "made-later", str(key), 0, 1)
    add(outbox, engine, topic, "k", 0, 1)
    with Relay(engine, kafka.address, batch_size=10):
        status = status_when(outbox, engine, lambda status: status.backlog == 120)
        assert "UNKNOWN_TOPIC" in status.oldest_retrying[0].reason
        eventually(lambda: "wait for Kafka: topic made-later: " in caplog.text)
        kafka.new_topic(name="made-later")
        assert drained(outbox, engine).dead_letters == 0
    assert first_seen(kafka.read("made-later")) == {str(key): [0, 1] for key in range(60)}


def test_an_expired_event_is_a_dead_letter_until_requeued(outbox, engine, kafka):
    topic = kafka.new_topic()
    add(outbox, engine, topic, "k", 0, ttl=600)
    (expired,) = add(outbox, engine, topic, "k", 1, ttl=1e-6)
    add(outbox, engine, topic, "k", 2)
    with Relay(engine, kafka.address):
        assert [(d.id, d.reason) for d in drained(outbox, engine).oldest_dead] == [
            (expired, "expired before it was sent")
        ]
        assert outbox.requeue(engine) == 1
        assert drained(outbox, engine).dead_letters == 0
    records = kafka.read(topic)
    assert first_seen(records) == {"k": [0, 2, 1]}
    assert records[-1].headers() == [("x-event-id", expired.encode())]


@pytest.mark.slow
def test_relays_share_the_work_without_duplicates(outbox, engine, kafka):
    topic = kafka.new_topic()
    with engine.begin() as connection:
        for number in range(1500):
            outbox.add(connection, topic, b"%d" % (number // 30), str(number % 30))
    one, two, three = (Relay(engine, kafka.address, batch_size=20, timeout=100) for _ in range(3))
    with one, two, three:
        drained(outbox, engine)
    records = kafka.read(topic)
    assert len(records) == 1500
    assert first_seen(records) == {str(key): list(range(50)) for key in range(30)}


def test_only_old_delivered_rows_are_cleaned_up(outbox, engine, kafka):
    topic = kafka.new_topic()
    add(outbox, engine, topic, "k", *range(30))
    add(outbox, engine, topic, "k", 30, ttl=1e-6)
    relay_all(outbox, engine, kafka)
    sql(engine, "UPDATE guard_outbox SET delivered_at = 1, created_at = 1 WHERE position <= 29")
    sql(engine, "UPDATE guard_outbox SET dead_at = 1, created_at = 1 WHERE position = 31")
    with Relay(engine, kafka.address, batch_size=2):
        eventually(lambda: len(sql(engine, "SELECT 1 FROM guard_outbox")) <= 2)
    assert sorted(sql(engine, "SELECT position FROM guard_outbox")) == [(30,), (31,)]


@on_sqlite
def test_metrics(outbox, engine, kafka):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader])

    def read():
        data = reader.get_metrics_data()
        return {
            (metric.name, point.attributes.get("guard.outbox.outcome")): point.value
            for resource in (data.resource_metrics if data else ())
            for metric in resource.scope_metrics[0].metrics
            for point in metric.data.data_points
        }

    topic = kafka.new_topic()
    add(outbox, engine, topic, "k", 0, 1, 2)
    sql(engine, "UPDATE guard_outbox SET created_at = created_at - 1000000000")
    with nobody() as address, Relay(engine, address, meter_provider=meters):
        stuck = eventually(read)
    assert stuck["guard.outbox.backlog", None] == 3 and 1000 <= stuck["guard.outbox.age", None] < 1300

    add(outbox, engine, topic, "k", 3, ttl=1e-6)
    with Relay(engine, kafka.address, meter_provider=meters, timeout=100):
        drained(outbox, engine)
        assert read() == {
            ("guard.outbox.backlog", None): 0,
            ("guard.outbox.age", None): 0,
            ("guard.outbox.dead_letters", None): 1,
            ("guard.outbox.events", "delivered"): 3,
            ("guard.outbox.events", "dead"): 1,
        }
    assert ("guard.outbox.backlog", None) not in read()


@on_sqlite
def test_a_faulty_callback_does_not_stop_the_relay(outbox, engine, kafka):
    called = threading.Event()

    def faulty(_):
        called.set()
        raise KeyError

    with Relay(engine, {"bootstrap.servers": kafka.address, "stats_cb": faulty, "statistics.interval.ms": 1}):
        assert called.wait(60)
        add(outbox, engine, kafka.new_topic(), "k", 1)
        assert drained(outbox, engine).dead_letters == 0
