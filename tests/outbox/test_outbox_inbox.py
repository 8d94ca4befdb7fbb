import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from interceptors.outbox import Inbox
from tests.outbox.test_outbox_add import async_url
from tests.outbox.tools import on_sqlite, sql

EVENT = [("x-event-id", b"e1"), ("other", b"\xff"), ("empty", None)]


@pytest.fixture
def inbox(engine):
    inbox = Inbox("billing")
    inbox.create_tables(engine)
    return inbox


def receive(inbox, engine, headers=EVENT):
    with engine.begin() as connection, inbox.receive(connection, headers) as new:
        return new


def test_each_consumer_sees_an_event_once(inbox, engine):
    mail = Inbox("mail", metadata=inbox.metadata)
    assert [receive(box, engine) for box in (inbox, inbox, mail, mail)] == [True, False, True, False]


def test_a_failed_effect_can_be_tried_again(inbox, engine):
    with pytest.raises(KeyError), engine.begin() as connection, inbox.receive(connection, EVENT):
        raise KeyError
    assert receive(inbox, engine)


def test_of_copies_that_arrive_together_one_is_applied(inbox, engine):
    barrier = threading.Barrier(4)

    def consume(_):
        barrier.wait()
        return receive(inbox, engine)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(consume, range(4))) == 1


def test_an_expired_event_is_skipped_but_counts_once_requeued(inbox, engine):
    assert not receive(inbox, engine, [*EVENT, ("x-event-expires", b"1700000000000000")])
    assert receive(inbox, engine)
    assert receive(inbox, engine, {"x-event-id": "e2", "x-event-expires": "9000000000000000"})


def test_async(inbox, url):
    async def main():
        database, seen = create_async_engine(async_url(url)), []
        for expires in b"1700000000000000", b"9000000000000000", b"9000000000000000":
            headers = [*EVENT, ("x-event-expires", expires)]
            async with AsyncSession(database) as s, s.begin(), inbox.receive(s, headers) as new:
                seen.append(new)
        await database.dispose()
        return seen

    assert asyncio.run(main()) == [False, True, False]


def test_forget_deletes_only_this_consumers_old_ids(inbox, engine):
    receive(inbox, engine)
    receive(Inbox("mail"), engine)
    sql(engine, "UPDATE guard_inbox SET received_at = 1")
    receive(inbox, engine, {"x-event-id": "e2"})
    assert inbox.forget(engine, older_than=86400) == 1
    assert sorted(sql(engine, "SELECT consumer, id FROM guard_inbox")) == [("billing", "e2"), ("mail", "e1")]


def test_an_id_stays_text(inbox, engine):
    assert receive(inbox, engine, {"x-event-id": "');--%s:id"})
    assert sql(engine, "SELECT id FROM guard_inbox") == [("');--%s:id",)]


@on_sqlite
@pytest.mark.parametrize(
    "headers", [None, [], [("x-event-id", b"\0")], [*EVENT, ("x-event-expires", b"soon")]]
)
def test_a_foreign_record_is_an_error(inbox, engine, headers):
    with pytest.raises(ValueError, match="x-event-"):
        receive(inbox, engine, headers)


def test_debeziums_id_header_in_each_form_that_kafka_connect_writes(inbox, engine):
    debezium = Inbox("billing", id_header="id")
    enveloped = b'{"schema":{"type":"string","optional":false},"payload":"4d47-e190"}'
    values = [b"4d47-e190", b"4d47-e190", b'"4d47-e190"', enveloped, b"17", b'{"payload":17}']
    seen = [receive(debezium, engine, [("id", value)]) for value in values]
    assert seen == [True, False, False, False, True, False]
    assert receive(debezium, engine, [*EVENT, ("id", b"17")])  # our own id comes first
    for value in None, b'{"payload":null}', b'""':
        with pytest.raises(ValueError, match="needs the header id "):
            receive(debezium, engine, [("id", value)])
    with pytest.raises(ValueError, match='id_header="id"'):
        receive(inbox, engine, [("id", b"17")])
