import pytest

from interceptors._client.replicas import pool
from tests.replicas.fleet import Fleet


@pytest.fixture
def fleet(rig):
    return Fleet(rig)


@pytest.fixture
def brisk(monkeypatch):
    """Addresses are read again within hundredths of a second."""
    monkeypatch.setattr(pool, "LOOK_UP_EVERY", 0.03)
    monkeypatch.setattr(pool, "LOOK_UP_GAP", 0.01)
    monkeypatch.setattr(pool, "CHORES_EVERY", 0.01)
