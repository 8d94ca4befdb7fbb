"""20,000 events while relays are killed and the broker and the database crash."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from interceptors.outbox import Inbox, Outbox
from tests.outbox.tools import drained, id_of, sql
from tests.support.components import Postgres, eventually
from tests.support.kafka import Kafka

EVENTS, KEYS, WRITERS, ROUNDS = 20_000, 100, 4, 10


def write(outbox, engine, topic, seed, lost):
    """One writer's share of a round. Writers share the keys, numbering events under the key's row lock."""
    chance, committed = random.Random(seed), []
    while len(committed) < EVENTS // ROUNDS // WRITERS:
        with engine.connect() as connection:
            ids = []
            for key in sorted(chance.sample(range(KEYS), 4)):
                count = sa.text("UPDATE keys SET n = n + 5 WHERE key = :key RETURNING n")
                end = connection.scalar(count, {"key": key})
                ids += [outbox.add(connection, topic, b"%d" % n, str(key)) for n in range(end - 5, end)]
            if chance.random() < 0.1:
                lost.update(ids)
            else:
                connection.commit()
                committed += ids
    return committed


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_nothing_is_lost_invented_reordered_or_applied_twice(commands):
    with Postgres() as postgres, Kafka() as kafka, ThreadPoolExecutor(WRITERS) as pool:
        url, topic = postgres.new_database(), kafka.new_topic(8)
        engine, outbox, inbox = sa.create_engine(url, pool_pre_ping=True), Outbox(), Inbox("ledger")
        outbox.create_tables(engine)
        inbox.create_tables(engine)
        sql(engine, f"CREATE TABLE keys AS SELECT key, 0 AS n FROM generate_series(0, {KEYS - 1}) key")
        sql(engine, "CREATE TABLE effects (turn serial, key int, n int)")

        def start():
            options = ["--timeout", 2, "--batch-size", 50, "--keep", 0]
            return commands.start("relay", "--database", url, "--kafka", kafka.address, *options)

        def busy():
            """Whether a relay has a batch in hand. A fault at any other moment would prove little."""
            holds = "SELECT 1 FROM guard_outbox WHERE held_until > extract(epoch FROM now()) * 1e6 + 2e6"
            return sql(engine, holds + " AND failures = 0 LIMIT 1")

        relays, committed, rolled_back = [start(), start()], set(), set()
        for turn in range(ROUNDS):
            for relay in relays:
                eventually(lambda relay=relay: "has started" in relay.output(), 60)
                assert relay.poll() is None, relay.output()
                relay.send_signal(signal.SIGSTOP)  # a backlog builds, whatever the machine's speed
            seeds = range(turn * WRITERS, (turn + 1) * WRITERS)
            shares = [pool.submit(write, outbox, engine, topic, seed, rolled_back) for seed in seeds]
            eventually(lambda shares=shares: any(share.done() for share in shares), 200)
            crashes_database = turn in (3, 7)
            if crashes_database:  # a writer cut off in its commit could not tell us what to expect
                for share in shares:
                    share.result()
            for relay in relays:
                relay.send_signal(signal.SIGCONT)
            eventually(lambda: busy() or not outbox.status(engine, limit=0).backlog, 60)
            time.sleep(random.Random(turn).uniform(0, 0.1))  # varies where the fault strikes
            if crashes_database:
                postgres.stop("immediate")
                postgres.start()
            elif turn in (1, 5):
                kafka.stop()
                kafka.start()
            else:
                for relay in relays:
                    relay.kill()
                relays = [start(), start()]
            committed.update(*(share.result() for share in shares))
        assert drained(outbox, engine, 300).dead_letters == 0
        assert [relay.poll() for relay in relays] == [None, None]

        records = kafka.read(topic)
        print(f"{len(records) - EVENTS} duplicates, {len(rolled_back)} events rolled back")
        assert len(committed) == EVENTS and rolled_back
        assert set(map(id_of, records)) == committed

        replayed = records[:5000] + records  # the consumer too crashes and starts again
        for start_at in range(0, len(replayed), 500):
            with engine.begin() as connection:
                effects = []
                for record in replayed[start_at : start_at + 500]:
                    with inbox.receive(connection, record.headers()) as new:
                        effects += [{"key": int(record.key()), "n": int(record.value())}] * new
                if effects:
                    connection.execute(sa.text("INSERT INTO effects (key, n) VALUES (:key, :n)"), effects)
        applied = dict(sql(engine, "SELECT key, array_agg(n ORDER BY turn) FROM effects GROUP BY key"))
        assert len(applied) == KEYS
        assert applied == {key: list(range(n)) for key, n in sql(engine, "SELECT key, n FROM keys")}
        engine.dispose()
