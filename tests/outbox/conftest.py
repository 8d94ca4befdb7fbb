import pytest
import sqlalchemy as sa

from interceptors.outbox import Outbox
from tests.outbox.tools import Commands
from tests.support.kafka import Kafka


@pytest.fixture(scope="package")
def kafka():
    with Kafka(secure=True, light=True) as broker:
        yield broker


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        (tmp_path / "shop.db").touch()
        return f"sqlite:///{tmp_path}/shop.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def engine(url):
    engine = sa.create_engine(url)
    yield engine
    engine.dispose()


@pytest.fixture
def outbox(engine):
    outbox = Outbox()
    outbox.create_tables(engine)
    return outbox


@pytest.fixture
def commands(tmp_path):
    with Commands(tmp_path) as commands:
        yield commands
