import asyncio
import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from interceptors import PolicyError, _private, deadline
from interceptors.sqlalchemy import obey_deadline
from tests.support.components import Postgres, eventually


@pytest.fixture(scope="module")
def database(postgres):
    return sa.make_url(postgres.new_database())


@pytest.fixture(params=["psycopg", "async psycopg", "async asyncpg"])
def on_engine(request, database):
    """Runs a function of an engine with one connection. For an async one, it runs as `run_sync` would."""
    url = database.set(drivername=f"postgresql+{request.param.split()[-1]}")

    def run(steps, **options):
        make = create_async_engine if "async " in request.param else sa.create_engine
        engine = make(url, **{"pool_size": 1, "max_overflow": 0, "pool_timeout": 100, **options})
        obey_deadline(engine)
        obey_deadline(engine)

        def whole(engine):
            try:
                engine.connect().close()
                steps(engine)
            finally:
                engine.dispose()

        if make is sa.create_engine:
            whole(engine)
        else:
            asyncio.run(greenlet_spawn(whole, engine.sync_engine))

    return run


MODES = pytest.mark.parametrize("mode", ["READ COMMITTED", "AUTOCOMMIT"])


def value(connection, statement):
    return connection.exec_driver_sql(statement).scalar()


def timeout(connection):
    return int(value(connection, "SELECT setting FROM pg_settings WHERE name = 'statement_timeout'")) / 1000


@MODES
def test_the_database_cancels_a_statement_and_nothing_is_left(on_engine, mode):
    def steps(engine):
        with engine.connect() as connection:
            backend = value(connection, "SELECT pg_backend_pid()")
            with deadline.after(0.5), pytest.raises(deadline.Exceeded) as caught:
                value(connection, "SELECT pg_sleep(100)")
        assert "statement timeout" in str(caught.value.__cause__)
        with engine.begin() as connection, deadline.after(100):
            assert 50 < timeout(connection) < 100
        with engine.connect() as connection:
            assert (timeout(connection), value(connection, "SELECT pg_backend_pid()")) == (0, backend)

    on_engine(steps, isolation_level=mode)


@MODES
def test_each_statement_gets_what_is_left_then(on_engine, mode):
    def steps(engine):
        with engine.connect() as connection, deadline.after(200):
            with deadline.after(100):
                assert 50 < timeout(connection) < 100
            assert 150 < timeout(connection) < 200
            with deadline.detached():
                assert timeout(connection) == 0
            with deadline.after(0), pytest.raises(deadline.Exceeded, match="not sent"):
                timeout(connection)
            assert 150 < timeout(connection) < 200

    on_engine(steps, isolation_level=mode)


@MODES
def test_a_timeout_of_the_users_is_only_ever_shortened(on_engine, mode):
    def steps(engine):
        with engine.begin() as connection, deadline.after(500):
            assert timeout(connection) > 400
            connection.exec_driver_sql("set statement_timeout = '2min'")
            assert timeout(connection) == 120
            with deadline.after(100):
                assert timeout(connection) < 100
            assert timeout(connection) == 120
        with engine.connect() as connection, deadline.after(500):
            assert timeout(connection) == 120
            connection.exec_driver_sql("SET statement_timeout = 200")
            with pytest.raises(sa.exc.DBAPIError, match="statement timeout"):
                value(connection, "SELECT pg_sleep(100)")

    on_engine(steps, isolation_level=mode)


def test_savepoints(on_engine):
    def steps(engine):
        with engine.begin() as connection:
            with deadline.after(100):
                savepoint = connection.begin_nested()
            assert timeout(connection) == 0
            with deadline.after(0):
                savepoint.rollback()
            assert timeout(connection) == 0
            with deadline.after(0.3), pytest.raises(deadline.Exceeded), connection.begin_nested():
                value(connection, "SELECT pg_sleep(100)")
            assert timeout(connection) == 0

    on_engine(steps)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_session_and_a_server_side_cursor(on_engine, streamed):
    def steps(engine):
        query = sa.select(sa.func.pg_sleep(100)).execution_options(stream_results=streamed)
        with Session(engine) as session:
            with deadline.after(0.3), pytest.raises(deadline.Exceeded):
                session.execute(query).all()
            session.rollback()
            assert timeout(session.connection()) == 0

    on_engine(steps)


def test_a_transaction_may_still_choose_its_isolation(on_engine):
    def steps(engine):
        with deadline.after(100), engine.begin() as connection:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            assert value(connection, "SHOW transaction_isolation") == "serializable"

    on_engine(steps)


@MODES
def test_writes_of_many_rows_and_their_results_are_unchanged(on_engine, mode):
    table = sa.Table("rows", sa.MetaData(), sa.Column("n", sa.Integer), prefixes=["TEMPORARY"])

    def steps(engine):
        with deadline.after(100), engine.begin() as connection:
            table.create(connection)
            rows = [{"n": 1}, {"n": 2}]
            assert connection.scalars(table.insert().returning(table.c.n), rows).all() == [1, 2]
            connection.execute(table.insert(), rows)
            assert connection.execute(table.delete()).rowcount == 4

    on_engine(steps, isolation_level=mode)


@MODES
def test_other_errors_and_lost_connections_are_sqlalchemys(on_engine, database, mode):
    def steps(engine):
        with deadline.after(100), engine.connect() as connection:
            backend = value(connection, "SELECT pg_backend_pid()")
            with pytest.raises(sa.exc.DBAPIError, match="division by zero"):
                value(connection, "SELECT 1 / 0")
            connection.rollback()
            with sa.create_engine(database, poolclass=sa.NullPool).connect() as other:
                assert value(other, f"SELECT pg_terminate_backend({backend}, 30000)")
            with pytest.raises(sa.exc.DBAPIError) as caught:
                timeout(connection)
            assert caught.value.connection_invalidated
            connection.rollback()
            assert 50 < timeout(connection) < 100

    on_engine(steps, isolation_level=mode)


def test_the_wait_for_a_connection_ends_at_the_deadline(on_engine):
    def steps(engine):
        for left in (0.05, 0):
            with engine.connect(), deadline.after(left), pytest.raises(deadline.Exceeded, match="connection"):
                engine.connect()
            with engine.connect() as connection:
                assert timeout(connection) == 0
            engine.dispose()  # which makes a new pool

    on_engine(steps)


def test_a_shorter_pool_timeout_stays(on_engine):
    def steps(engine):
        with engine.connect(), deadline.after(100), pytest.raises(sa.exc.TimeoutError):
            engine.connect()

    on_engine(steps, pool_timeout=0.01)


def test_on_sqlite_no_statement_starts_late(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/a.db")
    obey_deadline(engine)
    with engine.connect() as connection, deadline.after(100):
        assert value(connection, "SELECT 1") == 1
        with deadline.after(0), pytest.raises(deadline.Exceeded):
            value(connection, "SELECT 1")
    engine.dispose()


def test_a_url_is_not_an_engine():
    with pytest.raises(PolicyError, match="an Engine or an AsyncEngine"):
        obey_deadline("sqlite://")


@pytest.mark.parametrize(
    "script", ["BEGIN, SELECT 1, ROLLBACK", "START TRANSACTION;, SAVEPOINT a, ROLLBACK TO a, COMMIT"]
)
def test_a_rollback_by_hand_in_autocommit_mode_brings_no_cap_back(on_engine, script):
    def steps(engine):
        with engine.connect() as connection, deadline.after(100):
            for statement in script.split(","):
                connection.exec_driver_sql(statement)
        with engine.connect() as connection:
            assert timeout(connection) == 0

    on_engine(steps, isolation_level="AUTOCOMMIT")


SLOW_INSERT = sa.text("INSERT INTO batch SELECT 1 FROM pg_sleep(CAST(:seconds AS float))")


@MODES
def test_a_batch_is_timed_as_a_whole(on_engine, mode):
    def steps(engine):
        with engine.connect() as connection:
            connection.exec_driver_sql("CREATE TEMPORARY TABLE batch (n int)")
            connection.commit()
            with deadline.after(0.3), pytest.raises(deadline.Exceeded):
                connection.execute(SLOW_INSERT, [{"seconds": 0.2}] * 3000)  # longer than a test may take
            connection.rollback()
            assert (value(connection, "SELECT count(*) FROM batch"), timeout(connection)) == (0, 0)
            with deadline.after(100):
                counted = connection.execute(SLOW_INSERT, [{"seconds": 0.0}] * 15).rowcount
            assert counted == connection.execute(SLOW_INSERT, [{"seconds": 0.0}] * 15).rowcount
            assert value(connection, "SELECT count(*) FROM batch") == 30
            with deadline.after(100), pytest.raises(sa.exc.DBAPIError, match="division by zero"):
                connection.execute(sa.text("INSERT INTO batch VALUES (1 / :n)"), [{"n": 1}, {"n": 0}])

    on_engine(steps, isolation_level=mode)


def test_a_script_is_timed_as_a_whole(on_engine):
    def steps(engine):
        with engine.connect() as connection:
            script = (
                "SELECT pg_sleep(0.2);" * 3000 if engine.driver == "psycopg" else "SELECT pg_sleep(600), ';x'"
            )
            with deadline.after(0.3), pytest.raises(deadline.Exceeded):
                connection.exec_driver_sql(script)
            connection.rollback()
            assert timeout(connection) == 0

    on_engine(steps)


@MODES
def test_timeouts_take_no_place_among_the_prepared_statements(on_engine, mode):
    def steps(engine):
        with engine.connect() as connection:
            for _ in range(8):
                value(connection, "SELECT 'mine'")
            for number in range(110):
                with deadline.after(100 + number):
                    value(connection, "SELECT 1")
            prepared = (
                connection.exec_driver_sql("SELECT statement FROM pg_prepared_statements").scalars().all()
            )
            assert "SELECT 'mine'" in prepared and not [each for each in prepared if each.startswith("SET")]

    on_engine(steps, isolation_level=mode)


@pytest.mark.parametrize("on_engine", ["psycopg", "async psycopg"], indirect=True)
def test_a_script_in_autocommit_mode_leaves_only_its_own_timeout(on_engine):
    def steps(engine):
        with engine.connect() as connection:
            with deadline.after(100):
                connection.exec_driver_sql("SELECT 1; COMMIT; BEGIN; SELECT 2")
                connection.exec_driver_sql("ROLLBACK")
            assert timeout(connection) == 0
            with deadline.after(100):
                connection.exec_driver_sql("SELECT 1; SET statement_timeout = '5min'")
            assert timeout(connection) == 300

    on_engine(steps, isolation_level="AUTOCOMMIT")


class TestWithAnAbsentStandby:
    @pytest.fixture(scope="class")
    @staticmethod
    def database():
        with Postgres() as server:
            url = sa.make_url(server.new_database())
            engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
            with engine.connect() as connection:
                for statement in (
                    "CREATE TABLE t (n int)",
                    "CREATE PROCEDURE put() AS 'BEGIN INSERT INTO t SELECT 1; COMMIT; END' LANGUAGE plpgsql",
                    "ALTER SYSTEM SET synchronous_commit = on",
                    "ALTER SYSTEM SET synchronous_standby_names = 'absent'",
                    "SELECT pg_reload_conf()",
                ):
                    connection.exec_driver_sql(statement)
                eventually(lambda: value(connection, "SHOW synchronous_standby_names"))
                connection.exec_driver_sql(
                    "CHECKPOINT"
                )  # commits wait only once the checkpointer has read it
            yield url
            server.stop("immediate")

    @pytest.mark.parametrize(
        ("mode", "statement", "rows"),
        [
            ("AUTOCOMMIT", "INSERT INTO t VALUES (:n)", [{"n": 1}, {"n": 2}]),
            ("AUTOCOMMIT", "CALL put()", None),
            ("AUTOCOMMIT", "DO 'BEGIN INSERT INTO t VALUES (1); COMMIT; END'", None),
            ("AUTOCOMMIT", "INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)", None),
            ("READ COMMITTED", "INSERT INTO t VALUES (1); COMMIT", None),
        ],
    )
    def test_a_commit_whose_wait_was_cancelled_is_not_reported_as_done(
        self, on_engine, mode, statement, rows
    ):
        def steps(engine):
            if engine.driver == "asyncpg" and statement.startswith("INSERT INTO t VALUES (1);"):
                pytest.skip("asyncpg runs no scripts")
            with engine.connect() as connection:
                with deadline.after(0.3), pytest.raises(deadline.Exceeded):
                    connection.execute(sa.text(statement), rows)
                connection.rollback()
                assert timeout(connection) == 0

        on_engine(steps, isolation_level=mode)

    @MODES
    def test_any_other_commit_goes_on_waiting(self, on_engine, database, mode):
        other, waited = sa.create_engine(database, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool), []
        end_a_long_wait = (
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE wait_event = 'SyncRep' AND query_start < now() - interval '0.7 s'"
        )

        def watch():
            with other.connect() as connection:
                eventually(lambda: value(connection, end_a_long_wait))
                waited.append(True)

        def steps(engine):
            with pytest.raises(sa.exc.DBAPIError), deadline.after(0.5), engine.begin() as connection:
                connection.exec_driver_sql("INSERT INTO t VALUES (1)")

        (watcher := threading.Thread(target=watch)).start()
        on_engine(steps, isolation_level=mode)
        watcher.join()
        assert waited


@pytest.mark.parametrize("name", ["sqlalchemy.util.greenlet_spawn", "sqlalchemy.util.queue.Empty"])
def test_a_missing_private_name_is_reported_and_statements_are_still_capped(database, monkeypatch, name):
    monkeypatch.setattr(_private, "LOST", {})
    engine = create_async_engine(database.set(drivername="postgresql+psycopg"))

    def steps():
        with engine.sync_engine.connect() as connection, deadline.after(100), monkeypatch.context() as patch:
            patch.delattr(name)
            obey_deadline(engine)
            connection.exec_driver_sql("SELECT 1; SELECT 2")
        with engine.sync_engine.connect() as connection, deadline.after(100):
            assert 50 < timeout(connection) < 100
        engine.sync_engine.dispose()

    asyncio.run(greenlet_spawn(steps))
    assert len(_private.LOST) == 1
