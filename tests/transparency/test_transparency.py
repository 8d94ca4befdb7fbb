"""Plays each random script with and without guards. Both sides must see the same, but for the keys below.

A seed gives the steps that a caller and a handler follow: messages, metadata, trailers and an ending, such as
an abort, a crash or a cancellation. It runs on every kind of server, call shape and client.
TRANSPARENCY_SEEDS=200 plays more of them.
"""

import logging
import os

import grpc
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

from interceptors import Bulkhead, ClientGuard, ClientPolicy, RateLimit, ServerGuard, ServerPolicy, Throttle
from tests.support.components import eventually

from . import scripts
from .theatre import Loop, Theatre

SEEDS = range(int(os.environ.get("TRANSPARENCY_SEEDS", "20")))
DOCUMENTED_KEYS = ("x-request-deadline", "x-request-tag", "x-server-time")
# In an older grpcio, closing an aio channel can leave a bare call running, and so nothing to compare with.
CLOSE_CANCELS = tuple(map(int, grpc.__version__.split(".")[:2])) >= (1, 86)


@pytest.fixture(autouse=True)
def no_log_records(caplog):
    """A captured traceback would keep a handler's generator alive, and so unclosed."""
    caplog.set_level(logging.CRITICAL, "grpc")


@pytest.fixture(scope="module")
def loop():
    loop = Loop()
    yield loop
    loop.close()


@pytest.fixture(scope="module")
def theatres(loop):
    """`roomy` has limits that never bind, and telemetry: other code runs, and should show no more."""
    providers = {"tracer_provider": TracerProvider(), "meter_provider": MeterProvider()}
    limits = {"bulkhead": Bulkhead(100), "rate_limit": RateLimit(1e6)}
    theatres = {
        "bare": Theatre(loop),
        "both": Theatre(loop, ServerGuard(), ClientGuard),
        "server only": Theatre(loop, ServerGuard()),
        "client only": Theatre(loop, None, ClientGuard),
        "roomy": Theatre(
            loop,
            ServerGuard({"*": ServerPolicy(**limits)}, **providers),
            lambda: ClientGuard({"*": ClientPolicy(throttle=Throttle(), **limits)}, **providers),
        ),
    }
    yield theatres
    for theatre in theatres.values():
        theatre.close()


def without(keys, seen):
    if isinstance(seen, dict):
        return {name: without(keys, value) for name, value in seen.items()}
    if isinstance(seen, list | tuple):
        return [
            without(keys, item) for item in seen if not (type(item) is tuple and item and item[0] in keys)
        ]
    return seen


def view(play, keys):
    assert ("raised", "Stuck") not in play.handler_saw, play.script
    # A call that is cancelled at once may or may not reach its handler.
    handler = None if play.script.ending == "cancel_at_once" else play.handler_saw
    return without(keys, {"caller": play.caller_saw, "handler": handler})


@pytest.mark.parametrize("shape", scripts.SHAPES)
@pytest.mark.parametrize("client", scripts.CLIENTS)
@pytest.mark.parametrize("server", scripts.SERVERS)
def test_guards_change_only_what_is_documented(theatres, server, client, shape):
    for seed in SEEDS:
        script = scripts.make(seed, server, client, shape)
        if script.ending.startswith("close") and script.on_loop and not CLOSE_CANCELS:
            continue
        expected = view(theatres["bare"].play(script), ())
        for name in ("both", ("roomy", "server only", "roomy", "client only")[seed % 4]):
            keys = (*DOCUMENTED_KEYS, "traceparent") if name == "roomy" else DOCUMENTED_KEYS
            assert view(theatres[name].play(script), keys) == expected, (name, script)
            eventually(theatres[name].idle)


def test_the_scripts_reach_every_ending_and_step():
    made = [
        scripts.make(seed, server, client, shape)
        for seed in SEEDS
        for server in scripts.SERVERS
        for client in scripts.CLIENTS
        for shape in scripts.SHAPES
    ]
    assert len({script.ending for script in made}) == 18
    assert len({step for script in made for step, _ in script.steps}) == 7
    assert {script.code for script in made} == set(scripts.ERRORS)
