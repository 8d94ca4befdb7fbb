import pytest

from tests.support.rig import Rig


@pytest.fixture(params=["sync", "interceptor", "aio", "aio_interceptors"])
def rig(request):
    """Each way to guard a channel. `call` blocks on the sync ones, and `start` makes a future or a stream."""
    with Rig(request.param, "sync") as rig:
        yield rig
