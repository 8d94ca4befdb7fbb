"""The outbox relay against a real broker and a real PostgreSQL. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import psutil
import sqlalchemy as sa
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from interceptors.outbox import Outbox, Relay
from tests.support.components import Postgres
from tests.support.kafka import Kafka

KEYS, PARTITIONS, VALUE = 100, 4, bytes(range(200))
SMALL, LARGE = 20_000, 200_000
FLAT = 1.25  # the large backlog's figure over the small one's
WAITING = "FROM guard_outbox WHERE delivered_at IS NULL AND dead_at IS NULL ORDER BY position LIMIT 1"


class Drain(NamedTuple):
    per_second: float
    peak_mb: float


def backlog(postgres: Postgres, kafka: Kafka, events: int, keys: int = KEYS) -> tuple[str, str]:
    """A new database and topic. The first thousand events come from `add`; the rest are copies of them."""
    url, topic, outbox = postgres.new_database(), kafka.new_topic(PARTITIONS), Outbox()
    engine = sa.create_engine(url)
    outbox.create_tables(engine)
    with engine.begin() as connection:
        for number in range(min(events, 1000)):
            outbox.add(connection, topic, VALUE, str(number % keys))
        same = "stream, topic, key, value, headers, size, created_at, failures"
        connection.exec_driver_sql(
            f"INSERT INTO guard_outbox (id, {same}) SELECT gen_random_uuid(), {same} "
            f"FROM guard_outbox, generate_series(2, {events // 1000}) turn ORDER BY turn, position"
        )
    with engine.begin() as connection:
        connection.exec_driver_sql("ANALYZE")  # as autovacuum does while a backlog builds
        connection.exec_driver_sql("CHECKPOINT")
    engine.dispose()
    return url, topic


def drain(url: str, address: str) -> Drain:
    """From the relay's creation, connections included, until no event waits."""
    process, peak = psutil.Process(), 0
    with sa.create_engine(url, isolation_level="AUTOCOMMIT").connect() as watcher:
        events = watcher.exec_driver_sql("SELECT count(*) FROM guard_outbox").scalar_one()
        last = "SELECT max(delivered_at) FROM guard_outbox"
        began = time.time()
        with Relay(url, address):
            while watcher.exec_driver_sql(f"SELECT 1 {WAITING}").first():
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.1)
        ended = watcher.exec_driver_sql(last).scalar_one() / 1e6
    return Drain(events / (ended - began), peak / 1e6)


def measure_drain(postgres: Postgres, kafka: Kafka, events: int, keys: int = KEYS) -> Drain:
    url, topic = backlog(postgres, kafka, events, keys)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        result = fresh.submit(drain, url, kafka.address).result()
    consumer = Consumer({"bootstrap.servers": kafka.address, "group.id": "counter"})
    stored = sum(consumer.get_watermark_offsets(TopicPartition(topic, n), 30)[1] for n in range(PARTITIONS))
    consumer.close()
    if stored != events:
        raise RuntimeError(f"the broker holds {stored} records of {events} events")
    return result


def one_at_a_time(postgres: Postgres, kafka: Kafka, events: int = 3000) -> tuple[float, float]:
    """Events a second for a loop that reads, sends, awaits and marks one; and for one with no database."""
    url, topic = backlog(postgres, kafka, events)
    producer = Producer({"bootstrap.servers": kafka.address, "enable.idempotence": True, "linger.ms": 0})

    def check(error: KafkaError | None, _: object) -> None:
        if error:
            raise RuntimeError(error)

    def send(event_id: str = "0" * 36, key: bytes = b"0", value: bytes = VALUE) -> None:
        producer.produce(topic, value, key, headers=[("x-event-id", event_id)], on_delivery=check)
        producer.flush()

    def rate(step: Callable[[], None]) -> float:
        began = time.perf_counter()
        for _ in range(events):
            step()
        return events / (time.perf_counter() - began)

    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        execute = connection.exec_driver_sql

        def relay_one() -> None:
            position, *event = execute(f"SELECT position, id, key, value {WAITING}").one()
            send(*event)
            execute("UPDATE guard_outbox SET delivered_at = 1 WHERE position = %s", (position,))

        rate(send)  # connects, and warms the broker
        rates = rate(relay_one), rate(send)
    engine.dispose()
    return rates


def idle(postgres: Postgres, kafka: Kafka, samples: int = 150) -> tuple[list[float], float]:
    """Milliseconds from just before each commit until a consumer has the record; and an idle relay's CPU."""
    url, topic = backlog(postgres, kafka, 0)
    engine, outbox, chance, times = sa.create_engine(url), Outbox(), random.Random(1), []
    consumer = Consumer({"bootstrap.servers": kafka.address, "group.id": "timer"})
    consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
    with Relay(url, kafka.address), engine.connect() as connection:
        for number in range(samples + 5):
            time.sleep(chance.uniform(0.03, 0.08))
            outbox.add(connection, topic, VALUE, str(number))
            began = time.perf_counter()
            connection.commit()
            record = consumer.poll(30)
            times.append((time.perf_counter() - began) * 1000)
            if record is None or record.key() != str(number).encode():
                raise RuntimeError(f"event {number} did not arrive")
        consumer.close()
        used = time.process_time()
        time.sleep(2)
        cpu = (time.process_time() - used) / 2
    engine.dispose()
    return times[5:], cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians of these (default: 3)")
    rounds = range(max(parser.parse_args().rounds, 1))

    def medians(measure: Callable[..., tuple[float, ...]], *arguments: Any) -> list[float]:
        results = [measure(postgres, kafka, *arguments) for _ in rounds]
        return [statistics.median(column) for column in zip(*results, strict=True)]

    with Postgres() as postgres, Kafka() as kafka:
        measure_drain(postgres, kafka, SMALL)  # warms the broker
        single, bare = medians(one_at_a_time)
        small = Drain(*medians(measure_drain, SMALL))
        large = Drain(*medians(measure_drain, LARGE))
        hot = Drain(*medians(measure_drain, SMALL, 1))
        times, cpu = idle(postgres, kafka)

    print(f"{'':38}{'events/s':>10}{'us/event':>10}{'peak MB':>10}")
    print(f"{'one at a time: read, send, await, mark':38}{single:10,.0f}{1e6 / single:10.0f}")
    print(f"{'one at a time: send and await only':38}{bare:10,.0f}{1e6 / bare:10.0f}")
    for name, run in (f"{SMALL:,}", small), (f"{LARGE:,}", large), (f"{SMALL:,}, one key", hot):
        rate = run.per_second
        print(f"{'relay, backlog ' + name:38}{rate:10,.0f}{1e6 / rate:10.0f}{run.peak_mb:10.0f}")
    median, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(f"\nidle: commit to consumer {median:.0f} ms (median), {p95:.0f} ms (p95); {cpu:.1%} of a core")
    print(f"the large backlog goes at {large.per_second / bare:.1f}x the rate of send and await only\n")

    speedup = min(small.per_second, large.per_second) / single
    slowdown, growth = small.per_second / large.per_second, large.peak_mb / small.peak_mb
    targets = [
        (speedup >= 10, f"at least 10x one at a time: {speedup:.1f}x"),
        (slowdown <= FLAT, f"time for each event flat (up to {FLAT}x): {slowdown:.2f}x"),
        (growth <= FLAT, f"memory flat (up to {FLAT}x): {growth:.2f}x"),
        (median < 50, f"idle median under 50 ms: {median:.0f} ms"),
    ]
    for met, text in targets:
        print(f"{'met   ' if met else 'MISSED'}  {text}")
    return 0 if all(met for met, _ in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
