import contextlib
from functools import partial

import pytest
import redis
import sqlalchemy as sa

from interceptors.idempotency import MemoryStore, RedisStore, SqlStore
from tests.idempotency.serving import KINDS, Bank
from tests.support.components import Redis


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def bank(kind):
    with contextlib.ExitStack() as stack:
        yield partial(Bank, stack, kind)


@pytest.fixture(scope="module")
def lasting_redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def lasting_database(postgres):
    return postgres.new_database()


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres"])
def store(request, tmp_path):
    """An empty store. `end_leases()` does to it what the passing of time would; `raw` is its client."""
    if request.param == "memory":
        store = MemoryStore()
        entries = store._running
        store.end_leases = lambda: entries.update({k: e._replace(lease_until=0) for k, e in entries.items()})
        yield store
    elif request.param == "redis":
        url = request.getfixturevalue("lasting_redis").url
        store = RedisStore(url)
        with redis.Redis.from_url(url) as store.raw:
            store.raw.flushall()
            store.end_leases = lambda: [store.raw.hset(key, "lease_until", 0) for key in store.raw.keys("*")]
            yield store
    else:
        sqlite = request.param == "sqlite"
        url = f"sqlite:///{tmp_path}/keys.db" if sqlite else request.getfixturevalue("lasting_database")
        engine = sa.create_engine(url, connect_args={"timeout": 30} if sqlite else {})
        store = SqlStore(engine)
        store.raw = engine.execution_options(isolation_level="AUTOCOMMIT")

        def end_leases():
            with store.raw.connect() as connection:
                connection.execute(store.table.update().values(lease_until=0))

        store.end_leases = end_leases
        store.table.drop(engine, checkfirst=True)
        store.create_tables()
        yield store
        engine.dispose()
