"""The summary of a method's calls, and the policies suggested from it."""

import math
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interceptors import ClientGuard, ServerGuard
from interceptors._cli.suggest import policy_file
from interceptors._cli.totals import add_summaries
from interceptors._policies.traffic import Traffic
from interceptors.testing import ManualClock

TIMES = st.lists(st.floats(1e-4, 1e5), min_size=1, max_size=300)


async def handler(request, context):
    return request


def traffic(latencies, status="OK", time_left=None, streams=False, at_once=1, late=0, every=0):
    made = Traffic(clock := ManualClock())
    for start in range(0, len(latencies), at_once):
        for _ in latencies[start : start + at_once]:
            made.started(handler)
        for latency in latencies[start : start + at_once]:
            made.ended(status, latency, time_left, streams=streams, ran=True)
        clock.advance(every)
    for _ in range(late):
        made.turned_away("UNAVAILABLE")
    return made.snapshot()


def suggested(side, *guards):
    states = [
        {"side": side, "methods": {name: {"traffic": each} for name, each in g.items()}} for g in guards
    ]
    text = policy_file([{"pid": 1, "guards": [state]} for state in states])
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


@given(st.lists(TIMES, min_size=2, max_size=4))
def test_a_total_has_the_quantiles_of_all_calls_together(processes):
    total = add_summaries([traffic(each)["total"] for each in processes])
    together = traffic([latency for each in processes for latency in each])["total"]
    assert (total["calls"], total["latency"]) == (together["calls"], together["latency"])


@given(TIMES)
def test_a_suggested_timeout_spares_the_slowest_call_of_any_process(latencies):
    quick, slow = traffic([0.001] * 200, every=5), traffic(latencies)
    policies, _ = suggested("client", {"a.B/C": quick}, {"a.B/C": slow})
    timeout = ClientGuard.from_dict({"client": policies})._plans["/a.B/C"].timeout
    if timeout is None:
        assert max(latencies) > 2 * slow["total"]["latency"]["p99"] * 0.97
    else:
        assert max(0.25, 1.98 * max(latencies)) <= timeout <= max(0.25, 2.4 * max(latencies))


def test_each_value_has_its_evidence():
    policies, text = suggested("server", {"a.B/C": traffic([1.0] * 500, at_once=5, every=10)})
    assert policies == {"*": {"shed": True}, "a.B/C": {"timeout": "2s"}}
    assert "99% took up to 1s" in text and "500 of its 500 calls came" in text
    with_deadlines = traffic([1.0] * 300, time_left=5, every=10)
    assert suggested("server", {"a.B/C": with_deadlines})[0]["a.B/C"] == {}


def test_traffic_shows_no_capacity_so_a_bulkhead_is_only_offered():
    methods = {"a.B/Infer": traffic([1.0] * 300, at_once=5), "a.B/Ready": traffic([0.001] * 300, every=10)}
    policies, text = suggested("server", methods, methods)
    assert not any("bulkhead" in policy for policy in policies.values())
    assert "at most 5 ran at once" in text and "bulkhead = { max_concurrent = 10, max_queue = 300 }" in text


@pytest.mark.parametrize("side", ["server", "client"])
@pytest.mark.parametrize(
    ("seen", "doubt"),
    [
        (traffic([0.01] * 450, every=0.01), "for up to 10s of the 600s"),
        (traffic([0.01] * 450, at_once=225, every=86400), "for up to 20s of the 600s"),
        (traffic([0.01] * 2000 + [3.0], every=1), "another may take longer still"),
    ],
)
def test_a_timeout_that_could_cut_a_later_call_is_only_offered(side, seen, doubt):
    policies, text = suggested(side, *[{"a.B/C": seen}] * 100)
    assert policies["a.B/C"] == {} and doubt in text and "timeout = " in text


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
    assert "has had no calls" in suggested("client", {})[1]
