"""1,000 transfers, each sent four times at once to two processes that lose 30% of their responses."""

import collections
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import sqlalchemy as sa
from google.protobuf.wrappers_pb2 import StringValue

from tests.idempotency.serving import stub
from tests.support.components import ROOT

TRANSFERS = 1000


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_each_transfer_changes_its_balance_once(store, postgres_url, redis_server):
    engine = sa.create_engine(postgres_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as database, contextlib.ExitStack() as stack:
        database.exec_driver_sql(f"ALTER DATABASE {engine.url.database} SET synchronous_commit = off")
        database.exec_driver_sql("CREATE TABLE accounts (id int PRIMARY KEY, balance int DEFAULT 0)")
        database.exec_driver_sql(f"INSERT INTO accounts SELECT generate_series(0, {TRANSFERS - 1})")
        servers, urls = [], [redis_server.url if store == "redis" else postgres_url, postgres_url]
        for kind in ("sync", "aio"):
            command = [sys.executable, "-m", "tests.idempotency.ledger_server", kind, *urls]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            servers.append(
                stub(stack.enter_context(grpc.insecure_channel(process.stdout.readline().strip())))
            )

        def transfer(number):
            request, metadata = (
                StringValue(value=str(number)),
                [("idempotency-key", f"t{number}"), ("user", "a")],
            )
            receipts, lost, pending = set(), 0, (servers if number % 2 else servers[::-1]) * 2
            while pending:
                calls = [(server, server.future(request, 60, metadata)) for server in pending]
                pending = [server for server, call in calls if call.code() == grpc.StatusCode.UNAVAILABLE]
                receipts |= {call.result().value for _, call in calls if call.code().name != "UNAVAILABLE"}
                lost += len(pending)
                assert lost < 100
            (receipt,) = receipts
            return receipt.split()[0], lost

        with ThreadPoolExecutor(4) as pool:
            winners, losses = zip(*pool.map(transfer, range(TRANSFERS)), strict=True)
        balances = collections.Counter(database.scalars(sa.text("SELECT balance FROM accounts")))
    ran = collections.Counter(winners)
    print(
        f"\n{store}: {4 * TRANSFERS + sum(losses)} calls, {sum(losses)} lost, ran {ran}, balances {balances}"
    )
    assert balances == {1: TRANSFERS}
    assert ran.keys() == {"sync", "aio"} and sum(losses) > TRANSFERS
