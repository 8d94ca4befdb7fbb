"""Every test here runs on the 16 variants (2 clients x 2 servers x 4 shapes), and on 8 more: the sync
client's `interceptor()`, and plain `def` handlers on an aio server."""

import pytest

from tests.support.rig import SHAPES, Rig

PAIRS = [(client, server) for client in ("sync", "aio") for server in ("sync", "aio")]
PAIRS += [("interceptor", "sync"), ("aio", "plain")]


@pytest.fixture(params=PAIRS, ids="-".join)
def rig(request):
    with Rig(*request.param) as rig:
        yield rig


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param
