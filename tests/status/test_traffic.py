"""The summary of a method's calls, and the policies suggested from it."""

import math
import tomllib

from hypothesis import given
from hypothesis import strategies as st

from interceptors import ClientGuard, ServerGuard
from interceptors._cli.suggest import policy_file
from interceptors._policies.traffic import Traffic
from interceptors.testing import ManualClock

TIMES = st.lists(st.floats(1e-4, 1e5), min_size=1, max_size=300)


async def handler(request, context):
    return request


def traffic(latencies, status="OK", time_left=None, streams=False, at_once=1, late=0):
    made = Traffic(ManualClock())
    for start in range(0, len(latencies), at_once):
        for _ in latencies[start : start + at_once]:
            made.started(handler)
        for latency in latencies[start : start + at_once]:
            made.ended(status, latency, time_left, streams=streams, ran=True)
    for _ in range(late):
        made.turned_away("UNAVAILABLE")
    return made.snapshot()


def suggested(side, *guards):
    states = [
        {"side": side, "methods": {name: {"traffic": each} for name, each in g.items()}} for g in guards
    ]
    text = policy_file({"pid": 1, "guards": states})
    parsed = tomllib.loads(text)
    ServerGuard.from_dict(parsed), ClientGuard.from_dict(parsed)
    return parsed[side], " ".join(text.replace("# ", "").split())


@given(TIMES)
def test_quantiles_are_within_three_percent(latencies):
    found, ordered = traffic(latencies)["total"]["latency"], sorted(latencies)
    for name, share in (("p50", 0.5), ("p99", 0.99)):
        assert 0.995 <= found[name] / ordered[math.ceil(share * len(ordered)) - 1] <= 1.03


def test_recent_calls_are_the_last_minutes_and_memory_stays_bounded():
    made = Traffic(clock := ManualClock())
    for second in range(1000):
        made.ended("OK", 10.0 if second < 900 else 0.01, float(second - 5), streams=False)
        clock.advance(1)
    seen = made.snapshot()
    assert 50 <= seen["recent"]["calls"] == seen["recent"]["seconds"] <= 60 and len(made._periods) <= 6
    assert seen["recent"]["latency"]["p99"] < 0.011 < seen["total"]["latency"]["p50"]
    clock.advance(60)
    assert made.snapshot()["recent"]["latency"] is None


@given(TIMES)
def test_a_suggested_timeout_spares_the_slowest_backend(latencies):
    quick, slow = traffic([0.001] * 200), traffic(latencies)
    policies, _ = suggested("client", {"a.B/C": quick}, {"a.B/C": slow})
    timeout = ClientGuard.from_dict({"client": policies})._plans["/a.B/C"].timeout
    assert max(0.25, 1.98 * max(latencies)) <= timeout <= max(0.25, 2.4 * max(latencies))


def test_each_value_has_its_evidence():
    policies, text = suggested("server", {"a.B/C": traffic([1.0] * 300, at_once=5)})
    assert policies == {
        "*": {"shed": True},
        "a.B/C": {"bulkhead": {"max_concurrent": 10, "max_queue": 300}, "timeout": "2s"},
    }
    assert (
        "at most 5 ran at once" in text and "99.9% up to 1s" in text and "300 of its 300 calls came" in text
    )
    assert "timeout" not in suggested("server", {"a.B/C": traffic([1.0] * 300, time_left=5)})[0]["a.B/C"]


def test_it_says_where_it_has_seen_too_little():
    methods = {
        "a.B/Few": traffic([0.1] * 10),
        "a.B/Ill": traffic([0.1] * 300, late=30),
        "a.B/Watch": traffic([0.1] * 300, streams=True),
        "grpc.health.v1.Health/Check": traffic([0.1] * 300),
        "_OTHER/_OTHER": traffic([0.1] * 300),
    }
    policies, text = suggested("client", methods)
    assert policies == {"a.B/Few": {}, "a.B/Ill": {}, "a.B/Watch": {}}
    for reason in ("10 of the 200 calls", "30 of 330 calls were late", "a stream may", "safe to run twice"):
        assert reason in text
    assert "has had no calls" in suggested("client")[1]
