import pytest

from interceptors import _log as log
from tests.support.rig import Rig
from tests.telemetry.observed import Sdk


@pytest.fixture(params=["sync-sync", "interceptor-plain", "aio-aio"])
def any_rig(request):
    """Also `grpc.intercept_channel`, and plain `def` handlers on an aio server."""
    with Rig(*request.param.split("-")) as rig:
        yield rig


@pytest.fixture
def sdk():
    return Sdk()


@pytest.fixture(autouse=True)
def fresh_log(monkeypatch):
    monkeypatch.setattr(log, "_topics", {})
