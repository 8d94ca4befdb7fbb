"""Every test here runs on the 16 variants (2 clients x 2 servers x 4 shapes), and on 12 more: each client's
interceptors, plain `def` handlers on an aio server, and both sides on uvloop."""

import asyncio

import pytest

from tests.support.rig import SHAPES, Rig

PAIRS = [(client, server) for client in ("sync", "aio") for server in ("sync", "aio")]
PAIRS += [("interceptor", "sync"), ("aio_interceptors", "plain"), ("aio", "aio", "uvloop")]


@pytest.fixture(params=PAIRS, ids="-".join)
def rig(request):
    client, server, *loop = request.param
    new_loop = pytest.importorskip("uvloop").new_event_loop if loop else asyncio.new_event_loop
    with Rig(client, server, new_loop) as rig:
        yield rig


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param
