"""Opens the database that a URL names. No error here quotes the URL."""

from __future__ import annotations

import os

import sqlalchemy as sa

from .._checks import PolicyError
from ._sql import supported

_EXAMPLES = "postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
# A relay must notice a server that has vanished. Keepalives probe only once all that was sent is
# acknowledged. A query that gets no reply needs tcp_user_timeout, or Linux resends it for 15 minutes.
_PSYCOPG = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}


def open_engine(text: str | sa.URL) -> sa.Engine:
    url = text if isinstance(text, sa.URL) else _parse(text.strip())
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    options: dict[str, object] = {}
    if supported(url.get_backend_name()) == "sqlite":
        if "uri" not in url.query and not os.path.isfile(url.database or ""):
            raise PolicyError(f"the SQLite file {os.path.abspath(url.database or ':memory:')} does not exist")
    elif url.drivername == "postgresql+psycopg":
        options = {name: value for name, value in _PSYCOPG.items() if name not in url.query}
        options["prepare_threshold"] = None  # or it would run on a plan made for an empty table
    try:
        if url.get_dialect().is_async:
            raise PolicyError(
                f"the database URL must name a sync driver, not {url.drivername}: "
                f"start it with {url.get_backend_name()}://"
            )
        return sa.create_engine(url, connect_args=options, hide_parameters=True)
    except (ImportError, sa.exc.NoSuchModuleError):
        raise PolicyError(
            f"the driver for {url.drivername} is not installed; "
            "postgresql:// needs: pip install 'psycopg[binary]'"
        ) from None


def _parse(text: str) -> sa.URL:
    if text.count("@") > 1 and not text.startswith("sqlite"):  # half a password would pass for the host
        raise PolicyError("the database URL has more than one @: write it as %40 in a user name or password")
    try:
        return sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise PolicyError(f"the database URL must look like {_EXAMPLES}") from None
