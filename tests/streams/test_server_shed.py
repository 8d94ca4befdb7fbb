"""`Shed()` hears of the messages of each kind of handler. tests/simulator judges what it makes of them."""

import asyncio
import itertools
import threading
import time

import pytest

from interceptors import ServerGuard, ServerPolicy, Shed, refusal
from tests.streams.tools import Rig, handlers, serve, stalling
from tests.support.components import eventually
from tests.support.rig import Code

TOKENS, TOKEN_SECONDS, SLOTS = 10, 0.03, 3
POLICIES = {"*": ServerPolicy(shed=Shed())}
ENGINE = threading.Semaphore(SLOTS)


def token():
    with ENGINE:
        time.sleep(TOKEN_SECONDS)
    return b"."


def overload(client, guard):
    """Sends three times what the engine can do, until Shed refuses streams. Returns their outcomes."""
    streams = []
    for _ in itertools.takewhile(lambda _: "shed" not in refusals(guard), range(1000)):
        streams.append(client.start("US", timeout=3))
        time.sleep(TOKENS * TOKEN_SECONDS / SLOTS / 3)
    assert guard.snapshot()["compartments"]["rig.Service"]["method_limits"]["rig.Service/US"] < 30
    return [stream.result() for stream in streams]


def refusals(guard):
    return guard.snapshot()["methods"].get("rig.Service/US", {}).get("refusals", {})


def assert_some_were_refused_before_they_began(outcomes):
    refused = [each for each in outcomes if each.code == Code.RESOURCE_EXHAUSTED]
    assert all(refusal(each.error).reason == "shed" and not each.messages for each in refused)
    assert any("of its streams at work" in each.details for each in refused)


@pytest.mark.slow
def test_streams_that_share_an_engine_are_shed_and_a_watch_stays_open(servers):
    watch, release = stalling(servers, b"snapshot")

    def handler(visit):
        return watch(visit) if visit.requests == [b"watch"] else (token() for _ in range(TOKENS))

    server = servers.server(handler, POLICIES, workers=100)
    client = servers.client(server, guard=None, kind="aio")
    watching = client.start("US", b"watch", timeout=60)
    eventually(lambda: watching.messages)
    assert_some_were_refused_before_they_began(overload(client, server.guard))
    release.set()
    assert (watching.result().code, watching.messages) == (Code.OK, [b"snapshot", b"late"])
    server.reaches(0)


@pytest.mark.slow
@pytest.mark.parametrize("idle_timeout", [None, 30])
def test_so_are_those_of_a_handler_that_writes(idle_timeout):
    async def handler(request, context):
        for _ in range(TOKENS):
            await context.write(await asyncio.to_thread(token))

    guard = ServerGuard({"*": ServerPolicy(shed=Shed(), idle_timeout=idle_timeout)})
    with Rig("aio", "aio") as rig:
        _, target = serve(rig, guard, handlers(US=handler))
        assert_some_were_refused_before_they_began(overload(rig.client(target, guard=None), guard))
