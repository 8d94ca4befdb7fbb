"""A MemoryStore that fills up."""

import random
import tracemalloc

import pytest
from grpc import StatusCode

from interceptors.idempotency import Deduplicator, MemoryStore, _memory
from interceptors.idempotency._store import OutcomeDropped, StoreFull
from tests.idempotency.serving import PAY, caller, trailers
from tests.idempotency.test_every_store import claim

DAY = 86_400


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_memory, "monotonic", lambda: now[0])
    return now


async def echo(request, context):
    return request


def send(store, key, *, size=10, ttl=DAY, caller=0):
    held = claim("owner", key=str(key), ttl=ttl, caller=caller)
    try:
        if store._claim(held) is not None:
            return "replayed"
    except (OutcomeDropped, StoreFull) as error:
        return type(error).__name__
    assert store._save(held, bytes(size))
    return "ran"


@pytest.mark.parametrize("limit", [{"max_entries": 20}, {"max_bytes": 200_000}])
def test_a_caller_that_fills_it_is_refused_and_the_others_are_served(bank, limit):
    server = bank(echo, Deduplicator([PAY], MemoryStore(**limit), scope=caller))
    big = "x" * 10_000
    codes = [server.start(big, key=str(number), user="bob").code() for number in range(30)]
    assert (codes[0], codes[-1]) == (StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED)
    assert (server.pay(), server.pay(), server.pay(big, key="0", user="bob")) == ("10", "10", big)
    assert server.runs == codes.count(StatusCode.OK) + 1


def test_a_key_whose_outcome_was_dropped_does_not_run_again(bank, now):
    server = bank(echo, Deduplicator([PAY], MemoryStore(max_bytes=20_000), scope=caller))
    server.pay()
    now[0] = 660
    for number in range(30):
        server.pay(user=str(number))
    again = server.start()
    assert (again.code(), trailers(again)) == (
        StatusCode.FAILED_PRECONDITION,
        {"grpc-retry-pushback-ms": "-1"},
    )
    assert "no longer stored" in again.details() and server.runs == 31
    now[0] = DAY
    assert (server.pay(), server.runs) == ("10", 32)


def test_a_heavy_caller_loses_its_own_outcomes_first(now):
    store = MemoryStore(max_bytes=100_000)
    send(store, "light", caller=1)
    for number in range(50):
        now[0] += 601
        assert send(store, number, size=9000, caller=2) == "ran"
    assert [send(store, key) for key in ("light", 0, 49)] == ["replayed", "OutcomeDropped", "replayed"]


def test_calls_that_were_running_when_it_filled_lock_nobody_out(now, caplog):
    store = MemoryStore(max_bytes=100_000)
    send(store, "before", caller=1)
    claims = [claim("owner", key=str(number), ttl=DAY, caller=2) for number in range(50)]
    assert not any(map(store._claim, claims))
    assert all(store._save(each, bytes(9000)) for each in claims)
    assert store._bytes <= 100_000 and "before min_age" in caplog.text
    assert [send(store, key, caller=1) for key in ("before", "new", "new")] == ["replayed", "ran", "replayed"]


def test_an_outcome_that_could_never_fit_pushes_out_no_other(now):
    store = MemoryStore(max_bytes=100_000)
    send(store, "old")
    now[0] = 601
    assert [send(store, "huge", size=100_000) for _ in range(2)] == ["ran", "OutcomeDropped"]
    assert send(store, "old") == "replayed"


def test_a_pause_does_not_free_a_running_key(now):
    store = MemoryStore()
    store._claim(claim("first", ttl=DAY))
    now[0] = 3600
    assert store._claim(claim("second", ttl=DAY)).outcome is None


def test_a_short_ttl_makes_room_behind_a_long_one(now):
    store = MemoryStore(max_entries=2)
    assert [send(store, ttl, ttl=ttl) for ttl in (1000, 10, 20)] == ["ran", "ran", "StoreFull"]
    now[0] = 11
    assert send(store, 20, ttl=20) == "ran"


@pytest.mark.parametrize("seed", range(5))
def test_no_key_runs_twice_within_its_ttl_and_the_limits_hold(now, seed):
    chance, store, ran = random.Random(seed), MemoryStore(max_entries=100, max_bytes=30_000, min_age=5), {}
    seen = set()
    for _ in range(5000):
        now[0] += chance.expovariate(3)
        key = chance.randrange(400)
        ttl = (30, 200)[key % 2]
        seen.add(result := send(store, key, size=chance.choice([1, 3000]), ttl=ttl, caller=min(key % 9, 4)))
        assert (result in ("replayed", "OutcomeDropped")) == (now[0] < ran.get(key, -DAY) + ttl)
        if result == "ran":
            ran[key] = now[0]
        assert store._bytes <= 30_000 and store._tally.total <= 100
    assert len(seen) == 4
    now[0] += DAY
    for _ in range(10):
        store._admit(0, now[0])
    assert (store._tally.total, store._bytes, store._holdings, store._heavy) == (0, 0, {}, set())


@pytest.mark.slow
def test_a_key_takes_under_40_bytes(now):
    store = MemoryStore(max_bytes=10_000, min_age=0.1)
    tracemalloc.start()
    try:
        for number in range(600_000):
            now[0] += 0.1
            assert send(store, number, caller=number) == "ran"
        assert tracemalloc.get_traced_memory()[0] < 40 * 600_000
    finally:
        tracemalloc.stop()
