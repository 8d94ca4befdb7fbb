"""A server process for test_transfers.py: KIND STORE_URL DATABASE_URL. It ends when its input closes."""

import asyncio
import random
import sys
import uuid

import grpc
import sqlalchemy as sa
from google.protobuf.wrappers_pb2 import StringValue

from interceptors import ServerGuard
from interceptors._server.handlers import with_behavior
from interceptors.idempotency import Deduplicator, RedisStore, SqlStore
from tests.idempotency.serving import PAY, as_kind, caller, done, serve, unary

kind, store_url, database_url = sys.argv[1:]
engine = sa.create_engine(database_url, isolation_level="AUTOCOMMIT")
chance = random.Random(kind)


def credit(account):
    """Nothing here stops a second run."""
    with engine.connect() as connection:
        connection.execute(
            sa.text("UPDATE accounts SET balance = balance + 1 WHERE id = :id"), {"id": account}
        )


async def transfer(request, context):
    account = int(request.value)
    await asyncio.to_thread(credit, account) if kind == "aio" else credit(account)
    return StringValue(value=f"{kind} {uuid.uuid4()}")


def lossy(handler):
    async def steps(request, context):
        response = await done(handler.unary_unary(request, context))
        if chance.random() < 0.3:
            await done(context.abort(grpc.StatusCode.UNAVAILABLE, "the response was lost"))
        return response

    return with_behavior(handler, as_kind(kind, steps))


class Lossy(grpc.ServerInterceptor):
    def intercept_service(self, continuation, details):
        return lossy(continuation(details))


class AioLossy(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        return lossy(await continuation(details))


if store_url.startswith("redis"):
    store = RedisStore(store_url)
else:
    store = SqlStore(store_url)
    store.create_tables()
layers = ServerGuard(), AioLossy() if kind == "aio" else Lossy(), Deduplicator([PAY], store, scope=caller)
with serve(kind, {"Pay": unary(kind, transfer)}, *layers) as address:
    print(address, flush=True)
    sys.stdin.read()
