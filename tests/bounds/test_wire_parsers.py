"""A parser takes whatever a peer or a file gives it: it never raises, and it accepts only its own format."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from interceptors import _wire
from interceptors._config import durations
from interceptors._refusals import Refused

NEARLY_NUMBERS = st.text("0123456789" * 4 + "-+._e \n\0٣²", max_size=20)
ANYTHING = st.one_of(st.text(), st.binary(), st.none(), NEARLY_NUMBERS, st.integers(0, 10**20).map(str))
METHODS = st.from_regex(r"/[a-z.]{1,9}/[A-Za-z ]{1,9}", fullmatch=True)


def matches(pattern, value):
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def test_every_parser_is_tested_here():
    parsers = {name.removeprefix("parse_") for name in vars(_wire) if name.startswith("parse_")}
    assert parsers == {"time", "timeout", "attempt", "priority", "pushback", "reason", "refused", "id"}


@given(ANYTHING | st.text("0123456789 _٣", min_size=16, max_size=16))
@example("9" * 5000)
@example("0" * 16)
@example(b"1700000000000000")
def test_a_time_is_sixteen_digits(value):
    assert _wire.parse_time(value) == (int(value) / 1e6 if matches("[1-9][0-9]{15}", value) else None)


@given(st.floats(1e9, 9.9e9))
def test_a_time_survives_the_wire(seconds):
    assert _wire.parse_time(_wire.format_time(seconds)) == pytest.approx(seconds, abs=4e-6, rel=0)


@given(st.integers(10**9, 10**10 - 1), st.sampled_from([1, 10**3, 10**9]))
def test_a_time_in_another_unit_is_ignored(seconds, unit):
    assert _wire.parse_time(str(seconds * unit)) is None


@given(ANYTHING)
@example("9" * 5000)
@example("9999")
def test_an_attempt_is_a_small_number(value):
    assert _wire.parse_attempt(value) == (int(value) if matches("[0-9]{1,4}", value) else 0)


@given(ANYTHING | st.text("aZ09", max_size=40))
def test_a_process_id_is_a_few_letters_and_digits(value):
    assert _wire.parse_id(value) == (value if matches("[0-9A-Za-z]{1,32}", value) else None)


@given(ANYTHING | st.sampled_from(["critical", "high", "normal", "low", "LOW", " low", b"low"]))
def test_a_priority_is_one_of_four_names(value):
    assert _wire.parse_priority(value) == {"critical": 0, "high": 1, "normal": 2, "low": 3}.get(value)


@given(ANYTHING)
@example("9" * 5000)
@example("-1")
@example("0")
@example(str(-(2**63)))  # what gRPC makes of a value that is no number
def test_a_pushback_is_a_wait_or_else_stops_retries(value):
    assert _wire.parse_pushback(value) == (
        int(value) / 1000 if matches("[0-9]{1,18}", value) else _wire.NEVER
    )


@given(ANYTHING | st.text("az_09 A\n", max_size=45))
@example("a" * 40)
@example("a" * 41)
@example("shed\n")
def test_a_reason_is_a_short_word(value):
    assert _wire.parse_reason(value) == (value if matches("[a-z][a-z0-9_]{0,39}", value) else None)


@given(ANYTHING | st.text("ab /", max_size=8), st.none() | st.just("/a"))
def test_a_refusal_is_a_reason_and_a_method(value, method):
    expected = matches(f"(?s)[a-z][a-z0-9_]{{0,39}} {method or '/.*'}", value)
    assert _wire.parse_refused(value, method) == (value.split(" ")[0] if expected else None)


@given(st.sampled_from(sorted(_wire.STATUS_OF)), METHODS, METHODS, st.floats(0, 1e6))
def test_a_refusal_speaks_for_its_own_method_only(reason, method, other, wait):
    trailers = dict(Refused(reason, "why", wait).trailers(method))
    assert _wire.parse_refused(trailers[_wire.REFUSED], method) == reason
    assert _wire.parse_refused(trailers[_wire.REFUSED], other) == (reason if other == method else None)
    assert -1e-9 <= _wire.parse_pushback(trailers[_wire.PUSHBACK]) - wait <= 0.001 + 1e-9


@given(st.text())
def test_any_method_name_makes_a_legal_trailer(method):
    assert all(matches("[ -~]+", value) for _, value in Refused("shed", "why").trailers(method))


@given(ANYTHING)
def test_a_tags_timeout_is_microseconds(value):
    expected = int(value) / 1e6 if matches("[0-9]{1,15}", value) else None
    assert _wire.parse_timeout(f"a1 {value}" if isinstance(value, str) else value) == expected


@given(ANYTHING, ANYTHING)
@example("a" * 5000, "1" * 5000)
def test_a_refusal_quotes_little_of_a_callers_text(tag, deadline):
    name = _wire.attempt_name([(_wire.TAG, tag), (_wire.DEADLINE, deadline)])
    assert matches("[0-9a-z]{0,32}/([0-9]{16})?", name)


@given(st.text() | st.text("0123456789.-e mshdµ٣²", max_size=12))
@example("9" * 5000 + "s")
@example("9" * 99 + "d")
def test_a_duration_is_seconds_or_nothing(text):
    seconds = durations.parse(text)
    assert seconds is None or (0 <= seconds < float("inf") and re.search("[0-9]", text))


@given(st.floats(1e-6, 365 * 86400))
def test_a_duration_survives_its_spelling(seconds):
    assert durations.parse(durations.spell(seconds)) == pytest.approx(seconds, abs=1e-9, rel=1e-15)
