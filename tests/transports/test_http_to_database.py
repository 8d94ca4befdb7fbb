"""A 300 ms request through HTTP, gRPC and PostgreSQL stops a 5 s query. Run with -s to see the times."""

import queue
import statistics
import time

import grpc
import httpx
import pytest
import sqlalchemy as sa
from google.protobuf.wrappers_pb2 import StringValue
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from interceptors import ClientGuard, ClientPolicy, ServerGuard, deadline
from interceptors.asgi import DeadlineMiddleware
from interceptors.sqlalchemy import obey_deadline
from tests.idempotency.serving import serve, stub, unary
from tests.support.components import eventually
from tests.transports.web import serve_http

SLOW = "SELECT pg_sleep(5)"


@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_the_database_stops_the_query(postgres_url, kind):
    engine = (create_async_engine if kind == "aio" else sa.create_engine)(postgres_url)
    obey_deadline(engine)
    ends = queue.SimpleQueue()

    @sa.event.listens_for(getattr(engine, "sync_engine", engine), "handle_error", insert=True)
    def note(context):
        ends.put((time.monotonic(), str(context.original_exception)))

    async def report(request, context):
        if request.value == "close":
            await engine.dispose() if kind == "aio" else engine.dispose()
        elif kind == "aio":
            async with engine.connect() as connection:
                await connection.exec_driver_sql(request.value)
        else:
            with engine.connect() as connection:
                connection.exec_driver_sql(request.value)
        return request

    def page(request):
        return PlainTextResponse(call(StringValue(value=SLOW)).value)

    app = Starlette(routes=[Route("/", page)], middleware=[Middleware(DeadlineMiddleware, timeout=0.3)])
    running = sa.text("SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = :query")
    watcher = sa.create_engine(postgres_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    outbound = ClientGuard({"*": ClientPolicy(breaker=None)})  # every second call times out, which opens one
    with (
        serve(kind, {"Pay": unary(kind, report)}, ServerGuard()) as address,
        outbound.intercept(grpc.insecure_channel(address)) as channel,
        serve_http(app) as url,
        httpx.Client(trust_env=False, timeout=30) as browser,
        watcher.connect() as watching,
    ):
        call, stopped, answered = stub(channel), [], []
        for _ in range(20):  # on a busy machine, a request may expire before it reaches the database
            with deadline.after(30):
                call(StringValue(value="SELECT 1"))
            began = time.monotonic()
            assert browser.get(url).status_code == 504
            answered.append(time.monotonic() - began)
            try:
                ended, why = ends.get(timeout=1)
            except queue.Empty:
                continue
            if why:  # else gRPC cancelled the aio handler first, and the driver then cancelled the query
                assert "canceling statement due to statement timeout" in why
                stopped.append(ended - began)
            eventually(lambda: watching.scalar(running, {"query": SLOW}) == 0, timeout=3)
            if len(stopped) == 5:
                break
        call(StringValue(value="close"))
    assert stopped
    print(
        f"\n{kind}: PostgreSQL cancelled the query after {statistics.median(stopped) * 1000:.0f} ms "
        f"(median of {len(stopped)}, longest {max(stopped) * 1000:.0f} ms); "
        f"504 after {statistics.median(answered) * 1000:.0f} ms (median of {len(answered)})"
    )
