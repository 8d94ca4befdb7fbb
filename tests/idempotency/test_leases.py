"""A key is held for as long as its handler runs, and no longer."""

import signal
import threading
import time

import pytest
import redis
from grpc import StatusCode

from interceptors.idempotency import Deduplicator, MemoryStore, RedisStore
from tests.idempotency.serving import PAY, caller
from tests.idempotency.test_every_store import claim, held_until, receipt
from tests.support.components import eventually


class Watched(MemoryStore):
    """Notes its renewals, and fails the first of them."""

    def __init__(self):
        super().__init__()
        self.renewals = []

    def _renew(self, claim):
        self.renewals.append(claim)
        if len(self.renewals) == 1:
            raise ConnectionError
        return super()._renew(claim._replace(lease=60))  # so that a busy machine cannot end it


def test_a_handler_that_outlasts_its_lease_runs_once(bank):
    go, store = threading.Event(), Watched()
    server = bank(held_until(go), Deduplicator([PAY], store, scope=caller, lease=0.03))
    first = server.start()
    eventually(lambda: len(store.renewals) > 4)
    assert (server.start(timeout=0.1).code(), server.runs) == (StatusCode.DEADLINE_EXCEEDED, 1)
    go.set()
    assert (first.result().value, server.runs) == (server.pay(), 1)


@pytest.mark.parametrize("kind", ["sync"])
def test_a_handler_that_hangs_loses_its_key_after_ttl(bank):
    go = threading.Event()

    async def first_hangs(request, context):
        return await (held_until(go) if server.runs == 1 else receipt)(request, context)

    server = bank(first_hangs, Deduplicator([PAY], scope=caller, lease=0.03, ttl=0.1))
    first = server.start()
    eventually(lambda: server.runs)
    assert (server.start().code(), server.runs, first.done()) == (StatusCode.OK, 2, False)
    go.set()


def test_only_the_owner_of_a_running_key_renews_it(store):
    store._claim(claim("first"))
    store.end_leases()
    assert store._renew(claim("first"))
    assert store._claim(claim("second")).outcome is None
    store.end_leases()
    assert store._claim(claim("second")) is None
    assert not store._renew(claim("first"))
    store._save(claim("second"), b"done")
    assert not store._renew(claim("second", lease=0.001, ttl=0.001))
    time.sleep(0.005)
    assert store._claim(claim("third")).outcome == b"done"
    store._release(claim("second"))
    assert not store._renew(claim("second"))
    assert store._claim(claim("third")) is None


@pytest.mark.parametrize("kind", ["aio"])
def test_a_claim_that_the_store_took_too_late_is_given_back(bank, redis_server):
    with redis.Redis.from_url(redis_server.url, socket_timeout=0.5, retry=None) as client:
        server = bank(receipt, Deduplicator([PAY], RedisStore(client), scope=caller, lease=1000))
        eventually(lambda: server.start(key=str(time.monotonic())).code() == StatusCode.OK)
        redis_server.process.send_signal(signal.SIGSTOP)
        assert server.start().code() == StatusCode.UNAVAILABLE
        redis_server.process.send_signal(signal.SIGCONT)
        eventually(lambda: server.start(timeout=2).code() == StatusCode.OK, 10)


@pytest.mark.parametrize("kind", ["sync"])
@pytest.mark.parametrize(("trailer", "code"), [((b"count", b"1"), "OK"), (("count", 1), "INTERNAL")])
def test_an_odd_trailer_does_not_lose_the_outcome(bank, trailer, code):
    async def odd(request, context):
        context.set_trailing_metadata([trailer])
        return request

    store = MemoryStore()
    server = bank(odd, Deduplicator([PAY], store, scope=caller))
    first = server.start()
    eventually(lambda: store._saved, 5)
    first.cancel()
    assert (server.start().code().name, server.runs) == (code, 1)
