"""A queue outruns PostgreSQL's statistics, so a batch must stay cheap whatever they say."""

import pytest
import sqlalchemy as sa

from interceptors.outbox._store import Store
from tests.outbox.tools import add, on_postgres, on_sqlite, sql

FILL = (
    "INSERT INTO guard_outbox (id, stream, topic, value, headers, size, created_at, failures, delivered_at) "
    "SELECT n, mod(n, 100), 'orders', convert_to(repeat('x', 200), 'UTF8'), '{}', 300, 1, 0, :delivered "
    "FROM generate_series(1, :count) n"
)


@on_postgres
@pytest.mark.parametrize("analysed", ["never", "when all was delivered", "just now"])
def test_no_statement_scans_or_sorts_the_backlog_or_is_compiled(outbox, engine, analysed):
    sql(engine, "ALTER TABLE guard_outbox SET (autovacuum_enabled = off)")
    if analysed == "when all was delivered":
        sql(engine, FILL, count=5000, delivered=1)
        sql(engine, "ANALYZE")
    sql(engine, FILL, count=40_000, delivered=None)
    if analysed == "just now":
        sql(engine, "ANALYZE")

    statements = []
    sa.event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
    store = Store(engine, outbox._schema)
    batch = store.claim(500, 60)
    batch.delivered = {event.position for event in batch.events}
    store.settle(batch)
    store.clean(3600, 1000)

    assert len(statements) == 5
    with engine.connect() as connection:
        plans = [
            "\n".join(connection.exec_driver_sql(f"EXPLAIN {statement}", values).scalars())
            for statement, values in list(statements)
        ]
    assert "Sort" not in plans[0]
    assert not [plan for plan in plans if "JIT" in plan or "Seq Scan" in plan]


@on_sqlite
def test_sqlite_finds_the_rows_of_the_largest_batch_by_position(outbox, engine):
    add(outbox, engine, "orders", None, *range(10_000))
    statements = []
    sa.event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
    store = Store(engine, outbox._schema)
    batch = store.claim(10_000, 60)
    batch.delivered = {event.position for event in batch.events}
    store.settle(batch)

    _, hold, read, mark = statements
    assert outbox.status(engine).backlog == 0
    with engine.connect() as connection:
        for statement, values in hold, read, mark:
            steps = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values).all()
            assert not [step.detail for step in steps if step.detail.startswith("SCAN")]
