"""Order under interleavings and faults that a real broker cannot be made to produce on cue."""

import math
import random

import pytest
from confluent_kafka import KafkaError, KafkaException

from interceptors.outbox._publisher import Publisher
from interceptors.outbox._store import Store
from tests.outbox.tools import add, lapse, sql


class Broker:
    """Stands in for `Producers`, with one partition. Like Kafka, it takes any first record from a producer,
    refuses what follows a gap only if the producer is gapless, and refuses a bad record's whole batch."""

    last_error = ""

    def __init__(self, chance):
        self.chance, self.log, self.faults = chance, [], 0.15

    def make(self, settings):
        return Producer(self, settings)


class Producer:
    def __init__(self, broker, settings):
        self.broker, self.queue = broker, []
        self.gapless = settings.get("enable.gapless.guarantee")
        self.most = settings.get("batch.num.messages", 3)
        self.known = self.stopped = False

    def produce(self, topic, value, key, timestamp, headers, on_delivery):
        if self.stopped:
            raise KafkaException(KafkaError(KafkaError._FATAL))
        if self.broker.chance.random() < self.broker.faults:
            raise BufferError
        self.queue.append((key, value, on_delivery))

    def flush(self, timeout):
        broker, gap = self.broker, False
        while self.queue:
            count = broker.chance.randint(1, self.most)
            batch, self.queue = self.queue[:count], self.queue[count:]
            error, written = None, False
            if gap and self.known:
                error = KafkaError._PURGE_INFLIGHT
            elif any(value.endswith(b"bad") for _, value, _ in batch):
                error = KafkaError.INVALID_RECORD
            elif broker.chance.random() < broker.faults:
                error, written = KafkaError.KAFKA_STORAGE_ERROR, broker.chance.random() < 0.5
            if written or not error:
                broker.log += [(key, value) for key, value, _ in batch]
                self.known |= not gap
            if error and self.gapless:
                gap = self.stopped = True
            for _, _, report in batch:
                report(error and KafkaError(error), None)

    def purge(self):
        self.queue = []


@pytest.mark.parametrize("seed", range(6))
def test_keys_first_appear_in_order_however_relays_interleave(outbox, engine, seed):
    chance, added = random.Random(seed), {key: [] for key in "abc"}
    broker, store = Broker(chance), Store(engine, outbox._schema)

    def relay():
        while True:
            batch = store.claim(chance.randint(1, 20), 3600, retries=chance.random() < 0.8)
            yield
            Publisher(broker).publish(batch, math.inf)
            yield
            store.settle(batch)
            yield

    relays = [relay() for _ in range(3)]
    for step in range(250):
        act = chance.random()
        if act < 0.3:
            key, value = chance.choice("abc"), f"{step}{'bad' * (chance.random() < 0.1)}"
            add(outbox, engine, "orders", key, value)
            added[key].append(value.encode())
        elif act < 0.4:
            lapse(engine)
        elif act < 0.43:
            relays[chance.randrange(3)] = relay()  # killed, wherever it was
        else:
            next(chance.choice(relays))
    broker.faults, last = 0, relay()
    for _ in range(1000):
        if not outbox.status(engine).backlog:
            break
        lapse(engine)
        for _ in range(3):
            next(last)

    for key, values in added.items():
        seen = dict.fromkeys(value for of, value in broker.log if of == key.encode())
        assert list(seen) == [value for value in values if not value.endswith(b"bad")]
    dead = {row.value for row in sql(engine, "SELECT value FROM guard_outbox WHERE dead_at IS NOT NULL")}
    assert dead == {value for values in added.values() for value in values if value.endswith(b"bad")}


def test_a_key_waits_out_its_backoff_and_others_do_not(outbox, engine):
    store = Store(engine, outbox._schema)
    add(outbox, engine, "orders", "a", 1, 2, 3)
    sql(engine, "UPDATE guard_outbox SET failures = 5000 WHERE position = 2")
    batch = store.claim(10, 3600)
    batch.delivered, batch.failed = {1}, {2: "no leader"}
    store.settle(batch)
    ((wait,),) = sql(engine, "SELECT max(held_until) - max(delivered_at) FROM guard_outbox")
    assert 0 < wait <= 16_000_000
    sql(engine, "UPDATE guard_outbox SET held_until = held_until + 1000000000")

    add(outbox, engine, "orders", "a", 4)
    add(outbox, engine, "orders", "b", 5)
    assert [event.position for event in store.claim(1, 3600).events] == [5]
    lapse(engine)
    assert [event.position for event in store.claim(10, 3600, retries=False).events] == [5]
    assert [event.position for event in store.claim(10, 3600).events] == [2, 3, 4]


def test_a_relay_that_was_taken_over_cannot_end_the_new_hold(outbox, engine):
    store = Store(engine, outbox._schema)
    add(outbox, engine, "orders", "a", 1, 2)
    stale = store.claim(10, 0)
    assert store.claim(10, 3600).heads == [1]
    store.settle(stale)
    stale.dead = {1: "its view"}
    store.settle(stale)
    assert not store.claim(10, 3600).events
    assert outbox.status(engine).backlog == 2
