"""The shared rate limit and the idempotency stores, when their server fails over."""

import logging

import pytest
import redis
import sqlalchemy as sa
from grpc import StatusCode

from interceptors import RateLimit, ServerGuard, ServerPolicy
from interceptors.idempotency import Deduplicator, RedisStore, SqlStore, _redis
from tests.idempotency.serving import PAY, caller
from tests.idempotency.test_every_store import claim, receipt
from tests.stores.test_shared_limit import patient, shared  # noqa: F401
from tests.support.components import eventually
from tests.support.failover import Pair

pytestmark = pytest.mark.usefixtures("patient")


@pytest.mark.parametrize("pool", [None, redis.ConnectionPool, redis.BlockingConnectionPool])
def test_both_follow_a_primary_that_has_become_read_only(pool, caplog, monkeypatch):
    monkeypatch.setattr(_redis, "_TIMEOUT", 20)
    with Pair() as pair:

        def where():
            if pool is None:
                return pair.url
            client = redis.Redis(connection_pool=pool.from_url(pair.url))
            for single in [client.client() for _ in range(4)]:  # so that the pool holds several connections
                single.close()
            return client

        limit, store = shared(where()), RedisStore(where())
        assert limit.take(None) is store._claim(claim("a")) is None
        pair.replicate()
        pair.switch()
        assert store._save(claim("a"), b"done")
        assert [store._claim(claim("b", key=str(number))) for number in range(5)] == [None] * 5
        assert store._claim(claim("b")).outcome == b"done"
        assert [limit.take(None) is None for _ in range(3)] == [True, True, False]
    assert not [record for record in caplog.records if "rate limit" in record.message]


@pytest.mark.slow
def test_a_sentinel_failover_keeps_what_was_replicated_and_loses_the_rest(served, caplog):
    caplog.set_level(logging.INFO, "interceptors")
    with Pair() as pair:
        client = pair.watch()
        policy = ServerPolicy(rate_limit=RateLimit(0.001, 2, per="user", redis=client))
        limited = [served(kind, receipt, ServerGuard({"*": policy})) for kind in ("sync", "aio")]
        keyed = [
            served(kind, receipt, Deduplicator([PAY], RedisStore(client), scope=caller))
            for kind in ("sync", "aio")
        ]

        def use(name):
            assert [limited[0].start(user=name).code() for _ in "12"] == [StatusCode.OK] * 2
            answer = keyed[0].pay(key=name)
            assert keyed[1].pay(key=name) == answer
            return answer

        kept = use("replicated")
        pair.replicate()
        pair.cut_off_the_replica()
        lost = use("lost")
        pair.primary.kill()
        assert keyed[0].start(key="during").code() == StatusCode.UNAVAILABLE
        assert limited[0].start(user="during").code() == StatusCode.OK
        pair.crash()

        assert [server.pay(key="replicated") for server in keyed] == [kept, kept]
        assert keyed[1].pay(key="lost") != lost
        assert keyed[0].pay(key="during") == keyed[1].pay(key="during")
        assert limited[1].start(user="replicated").code() == StatusCode.RESOURCE_EXHAUSTED
        assert limited[1].start(user="lost").code() == StatusCode.OK
        users = map(str, range(10**6))
        eventually(lambda: limited[0].pay(user=next(users)) and "Redis answers again" in caplog.text)


def test_a_sql_store_drops_a_connection_that_is_read_only(postgres_url, stack):
    engine = sa.create_engine(postgres_url)
    stack.callback(engine.dispose)
    store = SqlStore(engine)
    store.create_tables()
    with engine.begin() as connection:
        connection.exec_driver_sql("SET default_transaction_read_only = on")  # as on a standby
    store._rows._claims = iter(range(1, 9))  # no purge, which would meet the fault first
    with pytest.raises(sa.exc.DBAPIError, match="read-only"):
        store._claim(claim("a"))
    assert store._claim(claim("a")) is None
