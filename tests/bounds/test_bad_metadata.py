"""Malformed values under the guards' own keys, through real servers and channels."""

import random
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

from interceptors import Bulkhead, ClientPolicy, RateLimit, ServerPolicy, Shed, refusal
from tests.support.rig import SHAPES, Abort, Code, Rig

REQUEST_KEYS = (
    "x-request-deadline",
    "x-request-attempt",
    "x-request-tag",
    "x-request-priority",
    "traceparent",
    "baggage",
    "who",
)
TRAILER_KEYS = (
    "x-refused",
    "x-refused-for",
    "x-refused-downstream",
    "x-server-time",
    "grpc-retry-pushback-ms",
    "x-degraded",
)


def nonsense(rng):
    now = int(time.time())
    values = [
        "",
        "0",
        "-1",
        "nan",
        "inf",
        "1e400",
        "0x10",
        "%s%n{0}",
        "a=b,,;",
        "LOW",
        "9" * 1000,
        "00-0-0-0",
    ]
    times = [str(now), str(now * 10**3), str(now * 10**9), f"{now}.000000", "1" + "0" * 15, "9" * 16]
    refusals = ["shed", "shed /other.Service/UU", "SHED /rig.Service/UU", "/rig.Service/UU"]
    return rng.choice(values + times + refusals)


def pairs(rng, keys):
    return tuple((rng.choice(keys), nonsense(rng)) for _ in range(rng.randint(1, 5)))


def telemetry():
    return {"tracer_provider": TracerProvider(), "meter_provider": MeterProvider()}


def faults(caplog):
    return [record for record in caplog.records if record.name == "interceptors" and record.exc_info]


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("kind", ["sync", "aio", "plain"])
def test_bad_request_metadata_fails_no_call(kind, limited, caplog):
    rng = random.Random(kind)
    limits = ServerPolicy(bulkhead=Bulkhead(8, per="who"), rate_limit=RateLimit(1e6, per="who"), shed=Shed())
    with Rig("sync", kind) as rig:
        server = rig.server(policies={"*": limits} if limited else None, **telemetry())
        client = rig.client(server, guard=None)
        for _ in range(150):
            metadata, timeout = pairs(rng, REQUEST_KEYS), rng.choice([None, 600])
            outcome = client.call(rng.choice(SHAPES), metadata=metadata, timeout=timeout)
            assert (outcome.code, outcome.messages) == (Code.OK, [b"ok"]), metadata
            left = server.visits[-1].remaining
            assert left is None if timeout is None else 500 < left < 700, metadata
        server.reaches(0)
    assert not faults(caplog)


@pytest.mark.parametrize("kind", ["sync", "interceptor", "aio"])
def test_bad_trailers_change_no_outcome_and_cause_no_retry(kind, caplog):
    rng = random.Random(kind)

    def handler(visit):
        visit.context.set_trailing_metadata(trailers)
        if code is not Code.OK:
            raise Abort(code)
        return b"ok"

    with Rig(kind, "sync") as rig:
        server = rig.server(handler, guard=None)
        client = rig.client(server, {"*": ClientPolicy(breaker=None)}, **telemetry())
        for number in range(1, 151):
            trailers = pairs(rng, TRAILER_KEYS)
            code = rng.choice([Code.OK, Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED])
            outcome = client.call(rng.choice(SHAPES), timeout=rng.choice([None, 600]))
            assert (outcome.code, len(server.visits)) == (code, number), trailers
            assert outcome.error is None or refusal(outcome.error) is None, trailers
        guarded = rig.client(rig.server(), guard=client.guard)
        assert guarded.call(timeout=600).code is Code.OK  # whatever it has come to believe about clocks
    assert not faults(caplog)
