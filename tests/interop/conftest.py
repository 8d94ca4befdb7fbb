import pytest

from tests.support.rig import Rig


@pytest.fixture(params=["sync-sync", "interceptor-plain", "aio-aio"])
def any_rig(request):
    """Also `grpc.intercept_channel`, and plain `def` handlers on an aio server."""
    with Rig(*request.param.split("-")) as rig:
        yield rig
