"""Any input gives policies or a PolicyError, and what is printed loads again."""

import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interceptors import ClientGuard, PolicyError, ServerGuard
from interceptors._config import advice, document, durations, spelling
from interceptors._config.policy import given as given_fields
from interceptors._config.schema import SIDES, fields_of
from tests.config.test_policy_files import SAMPLE
from tests.config.test_service_config import CONFIG

SIZES = {"h": 3600_000_000, "m": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}

words = st.sampled_from(
    ["*", "a.B", "a.B/C", "server", "client", "timeout", "retry", "1s", "unavailable", ""]
)
scalars = st.one_of(
    words, st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=8), st.dates()
)
junk = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words | scalars, inner, max_size=3),
    max_leaves=6,
)


def tables(kind, noise=None):
    def values(name, field):
        if field.table is not None:
            return tables(field.table, noise) | st.booleans()
        if field.is_duration:
            return st.sampled_from([0.25, 2, "1ms", "1m30s", False])
        if name == "codes":
            return st.sampled_from([[], ["aborted", "UNAVAILABLE"]])
        return st.booleans() if field.is_flag else st.sampled_from([1, 2, 0.5])

    fields = {name: values(name, field) for name, field in fields_of(kind).items()}
    if noise is not None:
        fields = {name: each | noise for name, each in fields.items()}
    names = st.lists(st.sampled_from(list(fields)), max_size=3)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: fields[name] for name in chosen}))


def documents(noise=None):
    keys = st.sampled_from(["*", "a.B", "a.B/C"])
    return st.one_of(
        st.fixed_dictionaries({side: st.dictionaries(keys, tables(kind, noise), min_size=1, max_size=2)})
        for side, kind in SIDES.items()
    )


def loads_or_explains(load, argument):
    try:
        assert load(argument).snapshot()["methods"] == {}
    except PolicyError as error:
        assert 0 < len(str(error)) < 20_000


@given(
    st.dictionaries(st.sampled_from(list(SIZES)), st.integers(0, 999), min_size=1), st.sampled_from(["", " "])
)
def test_a_duration_is_the_sum_of_its_parts(parts, gap):
    text = gap.join(f"{parts[unit]}{gap}{unit}" for unit in SIZES if unit in parts)
    expected = sum(count * SIZES[unit] for unit, count in parts.items()) / 1e6
    assert durations.parse(text) == durations.parse(text.upper()) == expected


@given(st.integers(0, 10**13))
def test_a_spelled_duration_reads_back(microseconds):
    assert durations.parse(durations.spell(microseconds / 1e6)) == pytest.approx(
        microseconds / 1e6, rel=1e-15
    )


@given(st.text() | st.text("0123456789.,- emsuhd"))
def test_any_text_is_a_duration_or_none(text):
    seconds = durations.parse(text)
    assert seconds is None or 0 <= seconds < float("inf")


@pytest.mark.parametrize(
    "text", ["", "5", "s", "-1s", "1,5s", "1e3s", "1s1m", "1s1s", "1m30", "1.2.3s", "nans"]
)
def test_an_ambiguous_duration_is_refused(text):
    assert durations.parse(text) is None


@settings(max_examples=300)
@given(junk | documents(junk))
def test_any_dict(data):
    loads_or_explains(ServerGuard.from_dict, data)
    loads_or_explains(ClientGuard.from_dict, data)


@settings(max_examples=300)
@given(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text('[]{}".=,\n\r\\a1').map(str.encode),
)
def test_any_damage_to_a_file(tmp_path_factory, at, cut, put):
    path, data = tmp_path_factory.getbasetemp() / "damaged.toml", SAMPLE.encode()
    path.write_bytes(data[:at] + put + data[at + cut :])
    loads_or_explains(ClientGuard.from_toml, path)


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@settings(max_examples=300)
@given(st.data(), junk)
def test_any_value_anywhere_in_a_service_config(data, value):
    config = json.loads(json.dumps(CONFIG))
    places = list(slots(config))
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    node[key] = value
    loads_or_explains(ClientGuard.from_service_config, config)


@settings(max_examples=200)
@given(documents())
def test_what_loads_can_be_checked_and_printed_and_loads_again(data):
    [side] = data
    try:
        table = document.from_dict(data, side).table(side)
    except PolicyError:
        return
    assert all(place[1] in table.policies for place, _ in advice.conflicts(side, table))
    text = "".join(
        f"[{spelling.place((side, key))}]\n"
        + "".join(
            f"{name} = {spelling.setting(fields_of(table.kind)[name], value)}\n"
            for name, value in given_fields(policy).items()
        )
        for key, policy in table.policies.items()
    )
    assert document.from_dict(tomllib.loads(text), side).table(side).policies == table.policies
