import pytest

from interceptors.__main__ import _main
from interceptors._policies.traffic import Traffic
from tests.status.fleet import Fleet
from tests.support.certificates import certificates  # noqa: F401


@pytest.fixture(autouse=True)
def status_is_off_at_first(monkeypatch):
    monkeypatch.setattr(Traffic, "wanted", False)
    monkeypatch.setattr("interceptors.status._service.LOST", {})  # by other tests in this process


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        return _main(["status", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def fleet():
    with Fleet() as made:
        yield made
