import email.message
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import MutableHeaders

from interceptors import deadline, priority

OURS = {"grpc-timeout", "x-request-deadline", "x-request-priority"}
CARRIERS = {
    "dict": lambda: {"X-Request-Deadline": "1", "other": "a"},
    "amqp table": lambda: {"x-death": [{"count": 1}], "n": 3, "x-request-deadline": 1},
    "dict of bytes": lambda: {b"GRPC-TIMEOUT": b"1n"},
    "kafka": lambda: [("grpc-timeout", b"1n"), ("empty", None), ("grpc-timeout", b"2n")],
    "empty list": list,
    "asgi": lambda: [(b"Grpc-Timeout", b"1n")],
    "text pairs": lambda: [("Accept", "*/*")],
    "httpx": lambda: httpx.Headers([("Grpc-Timeout", "1n"), ("grpc-timeout", "1n")]),
    "starlette": lambda: MutableHeaders({"grpc-timeout": "1n"}),
    "http.client": email.message.Message,
}


def micros(seconds_from_now):
    return int((time.time() + seconds_from_now) * 1e6)


def left(headers):
    with deadline.extract(headers):
        return deadline.remaining()


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_round_trip_replaces_what_was_there(carrier):
    headers = CARRIERS[carrier]()
    with deadline.after(500), priority("low"):
        assert deadline.inject(deadline.inject(headers)) is headers
    pairs = headers if isinstance(headers, list) else headers.items()
    names = [(key.decode() if isinstance(key, bytes) else key).lower() for key, _ in pairs]
    assert sorted(name for name in names if name in OURS) == sorted(OURS)
    with deadline.extract(headers):
        assert 450 < deadline.remaining() <= 500
        assert deadline.inject({})["x-request-priority"] == "low"
    assert deadline.inject({}) == {}


@pytest.mark.parametrize(
    ("carrier", "types"),
    [
        ("kafka", (str, bytes)),
        ("empty list", (str, bytes)),
        ("asgi", (bytes, bytes)),
        ("text pairs", (str, str)),
    ],
)
def test_new_pairs_look_like_the_others(carrier, types):
    with deadline.after(5):
        assert tuple(map(type, deadline.inject(CARRIERS[carrier]())[-1])) == types


def test_other_headers_stay():
    with deadline.after(5):
        assert deadline.inject(CARRIERS["kafka"]())[0] == ("empty", None)
        assert deadline.inject(CARRIERS["amqp table"]())["x-death"] == [{"count": 1}]


def test_time_in_a_queue_counts_however_long():
    assert left({"grpc-timeout": "5S", "x-request-deadline": micros(-86400)}) == 0
    with deadline.after(0):
        assert left(deadline.inject([])) == 0


def test_the_earliest_deadline_wins():
    assert 50 < left({"GRPC-Timeout": " 100S ", "X-Request-Deadline": str(micros(900))}) <= 100
    assert 50 < left([("grpc-timeout", b"1H"), ("x-request-deadline", b"%d" % micros(100))]) <= 100
    assert 50 < left({"grpc-timeout": "1H, 100000m"}) <= 100
    with deadline.after(100):
        assert 50 < left({"grpc-timeout": "15M"}) <= 100
        assert 50 < left(None) <= 100


def test_the_longest_deadline_travels():
    with deadline.extract({"grpc-timeout": "99999999H"}):
        assert left({"grpc-timeout": deadline.inject({})["grpc-timeout"]}) > 364 * 86400


@pytest.mark.parametrize("value", ["", "5", "-1S", "1.5S", "5s", "1e9", b"\xff", None, 1_800_000_000, ["1S"]])
def test_a_malformed_value_is_ignored(value):
    assert left(dict.fromkeys(OURS, value)) is None


@given(
    st.lists(
        st.tuples(
            st.sampled_from([*sorted(OURS), "x-server-deadline"]) | st.binary(),
            st.text() | st.binary() | st.integers(),
        )
    )
)
def test_no_header_raises(pairs):
    assert (left(pairs) or 0) >= 0


@pytest.mark.parametrize("headers", [None, (), "text"])
def test_inject_needs_something_to_write_to(headers):
    with pytest.raises(TypeError, match="a mutable mapping or a list of pairs"):
        deadline.inject(headers)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_headers_passed_on_by_detached_work_lose_their_deadline(carrier):
    with deadline.after(5):
        headers = deadline.inject(CARRIERS[carrier]())
    assert left(deadline.inject(headers)) is not None  # a relay that has not looked at them
    with deadline.extract(headers), deadline.detached():
        deadline.inject(headers)
    assert left(headers) is None


def test_a_raised_priority_is_passed_on_only_if_it_is_trusted():
    claim = {"x-request-priority": "critical"}
    with deadline.extract(claim, trust_priority=True):
        assert deadline.inject({}) == claim
    with deadline.extract(claim):
        assert deadline.inject(dict(claim)) == {}
        with priority("high"):
            assert deadline.inject(dict(claim)) == {"x-request-priority": "high"}
    with priority("low"), deadline.extract({"x-request-priority": "normal"}):
        assert deadline.inject({}) == {"x-request-priority": "low"}
