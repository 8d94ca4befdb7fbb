"""Records that version 1 wrote stay readable. Never edit format_v1: a new format gets a folder of its own."""

import json
from pathlib import Path

import pytest
from grpc import StatusCode

from interceptors.idempotency import Deduplicator, RedisStore
from interceptors.idempotency._format import Outcome, stored_key
from tests.idempotency.serving import PAY, caller, trailers
from tests.idempotency.test_every_store import receipt

FROZEN = Path(__file__).with_name("format_v1")

pytestmark = pytest.mark.parametrize("kind", ["sync"])
lasting = pytest.mark.parametrize("store", ["redis", "sqlite", "postgres"], indirect=True)


@pytest.fixture
def server(bank, store):
    """Its store holds the records of ann's keys "paid", "failed" and "running", each for the request "10"."""
    if isinstance(store, RedisStore):
        for key, fields in json.loads((FROZEN / "redis.json").read_text()).items():
            store.raw.hset(key, mapping=fields)
    else:
        store.table.drop(store.raw)
        with store.raw.connect() as connection:
            for statement in (FROZEN / f"{store.raw.dialect.name}.sql").read_text().split(";\n")[:-1]:
                connection.exec_driver_sql(statement)
    return bank(receipt, Deduplicator([PAY], store, scope=caller))


def change_all(store, **fields):
    if isinstance(store, RedisStore):
        for key in store.raw.keys("*"):
            store.raw.hset(key, mapping=fields)
    else:
        with store.raw.connect() as connection:
            connection.execute(store.table.update().values(**fields))


@lasting
def test_frozen_records_are_read(server, store):
    paid, failed = server.start(key="paid"), server.start(key="failed")
    assert paid.result().value == "receipt 1"
    assert trailers(paid) == {"note": "a", "proof-bin": b"\x00\xff", "x-idempotency-replayed": "true"}
    assert (failed.code(), failed.details()) == (StatusCode.FAILED_PRECONDITION, "10 € short")
    assert server.start("11", key="paid").code() == StatusCode.INVALID_ARGUMENT
    assert (server.start(key="running", timeout=0.05).code(), server.runs) == (
        StatusCode.DEADLINE_EXCEEDED,
        0,
    )
    store.end_leases()
    assert (server.start(key="running").code(), server.runs) == (StatusCode.OK, 1)


@lasting
@pytest.mark.parametrize("key", ["paid", "running"])
def test_a_record_of_an_unknown_version_is_neither_run_nor_changed(server, store, key):
    change_all(store, version=2, lease_until=0)
    refused = server.start(key=key)
    assert (refused.code(), server.runs) == (StatusCode.UNAVAILABLE, 0)
    assert "has format 2" in refused.details()
    change_all(store, version=1)
    assert server.pay(key="paid") == "receipt 1"


@lasting
@pytest.mark.parametrize("outcome", [b"{", b"[]", b'{"code":"OK"}'])
def test_a_damaged_record_is_not_run(server, store, outcome):
    change_all(store, outcome=outcome)
    assert "is damaged" in server.start(key="paid").details()
    assert server.runs == 0


def test_todays_code_writes_the_same(kind):
    for fields in json.loads((FROZEN / "redis.json").read_text()).values():
        if outcome := fields.get("outcome", "").encode():
            assert Outcome.decode(outcome).encode() == outcome
    frozen = "cce7b3c8a19e0bbbdd25ba649bd4d6aa8021e6e0a30898b14f5267343b7b0e8f"
    assert stored_key(("shop", 7, b"\xff", None, "é"), PAY, "k") == frozen
