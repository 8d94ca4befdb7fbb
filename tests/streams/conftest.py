import pytest

from tests.streams.tools import Rig
from tests.telemetry.observed import Sdk


@pytest.fixture(params=["sync", "aio", "plain"])
def servers(request):
    """A rig for each kind of server. `plain` is an aio server with plain `def` handlers."""
    with Rig("sync", request.param) as rig:
        yield rig


@pytest.fixture(params=["sync", "aio", "interceptor", "aio_interceptors"])
def clients(request):
    """A rig for each kind of client."""
    with Rig(request.param, "sync") as rig:
        yield rig


@pytest.fixture
def sdk():
    return Sdk()
