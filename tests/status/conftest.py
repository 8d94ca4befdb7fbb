import pytest

from interceptors._policies.traffic import Traffic
from tests.support.certificates import certificates  # noqa: F401


@pytest.fixture(autouse=True)
def status_is_off_at_first(monkeypatch):
    monkeypatch.setattr(Traffic, "wanted", False)
