"""A PostgreSQL primary with a real streaming standby."""

import contextlib

import sqlalchemy as sa

from tests.outbox.tools import sql
from tests.support.components import Postgres, eventually


def ask(server, query, **values):
    url = f"postgresql+psycopg://postgres@127.0.0.1:{server.port}/postgres"
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    rows = sql(engine, query, **values)
    return rows and rows[0][0]


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def _run(self, name, *arguments):
        if name == "initdb":  # its data comes from the primary instead
            source = f"host=127.0.0.1 port={self.primary.port} user=postgres"
            name, arguments = "pg_basebackup", ("-D", "data", "-d", source, "-R", "-c", "fast", "--no-sync")
        super()._run(name, *arguments)

    def fall_behind(self):
        """Replays what the primary has committed so far, and receives nothing after it."""
        written = ask(self.primary, "SELECT CAST(pg_current_wal_flush_lsn() AS text)")
        eventually(lambda: ask(self, "SELECT pg_last_wal_replay_lsn() >= CAST(:lsn AS pg_lsn)", lsn=written))
        ask(self, "ALTER SYSTEM SET primary_conninfo = ''")
        ask(self, "SELECT pg_reload_conf()")
        eventually(lambda: not ask(self.primary, "SELECT count(*) FROM pg_stat_replication"))

    def take_over(self):
        """The primary crashes, and the standby is promoted."""
        self.primary.stop("immediate")
        assert ask(self, "SELECT pg_promote()")


@contextlib.contextmanager
def replicated():
    """Yields a standby, and a URL that tries its primary first and then it."""
    with Postgres() as primary, Standby(primary) as standby:
        hosts = f"host=127.0.0.1:{primary.port}&host=127.0.0.1:{standby.port}"
        yield standby, f"postgresql+psycopg://postgres@/postgres?{hosts}"
