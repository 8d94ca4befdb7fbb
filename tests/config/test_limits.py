"""A file past the limits is refused before a parser sees it, and text in quotes never counts."""

import tomllib

import pytest

from interceptors import ClientGuard, PolicyError, Retry
from interceptors._config import source
from interceptors._policies.retry import delay

PARTS = ".".join(["a"] * 30_000)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "p.toml").write_text(text, encoding="utf-8")
        return ClientGuard.from_toml(path)

    return load


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        (f"{PARTS} = 1", "16 dotted parts"),
        (f"[{PARTS}]", "16 dotted parts"),
        (f"[[{PARTS}]]", "16 dotted parts"),
        (f"x = {{ {PARTS} = 1 }}", "16 dotted parts"),
        (" .\t".join(['"a"', "'#'", '""'] * 5000) + " = 1", "16 dotted parts"),
        (f'x = {{ y = """a"""", {PARTS} = 1 }}', "16 dotted parts"),
        (f"x = {{ y = '\\', {PARTS} = 1 }}", "16 dotted parts"),
        (".".join("a" * 17) + " = 1", "16 dotted parts"),
        ("x = " + "[" * 33 + "]" * 33, "32 levels"),
        ("x = " + "{a=" * 50_000, "32 levels"),
    ],
    ids=range(10),
)
def test_nesting_past_the_limit_is_never_parsed(load, monkeypatch, line, limit):
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(PolicyError, match=f"p.toml:4: .* the limit is {limit}"):
        load(f'z = """\n\n"""\n{line}\n')


def test_nesting_at_the_limit_is_parsed():
    text = ".".join("a" * 16) + " = " + "[" * 32 + "]" * 32
    assert source.Source("p.toml", text).parse() == tomllib.loads(text)


def test_dots_and_brackets_in_quotes_and_comments_do_not_count(load):
    guard = load(f'# {PARTS} {"[" * 99}\n[client."{PARTS[:199]}"]  # it\'s {"{" * 99}\ntimeout = 1.5\n')
    assert list(guard._plans.table.policies) == [PARTS[:199]]


def test_json_text_has_the_same_limits():
    with pytest.raises(PolicyError, match=r"service config:1: .* 32 levels"):
        ClientGuard.from_service_config('{"a":' * 100_000)
    with pytest.raises(PolicyError, match="over 1 MB"):
        ClientGuard.from_service_config("{" + " " * 1_000_000 + "}")


@pytest.mark.parametrize("read", [ClientGuard.from_dict, ClientGuard.from_service_config])
def test_data_that_repeats_or_holds_itself_is_refused(read):
    repeated, circular = [0], {}
    for _ in range(12):
        repeated = [repeated] * 10
    circular["*"] = circular
    with pytest.raises(PolicyError, match="the limit is 500,000"):
        read({"*": {"timeout": repeated}})
    with pytest.raises(PolicyError, match="the limit is 32 levels"):
        read(circular)


@pytest.mark.parametrize(
    ("multiplier", "waits"), [(1, [1, 1, 1]), (1.5, [1, 1.5, 2.25]), (0.5, [1, 0.5, 0.25]), (1000, [1, 9, 9])]
)
def test_a_files_backoff_multiplier_sets_the_waits(load, multiplier, waits):
    settings = f"initial_backoff = 1, max_backoff = 9, backoff_multiplier = {multiplier}"
    retry = load(f'[client."*"]\nretry = {{ {settings} }}')._plans.table.policies["*"].retry
    assert retry == Retry(3, None, 1, 9, None, Retry().budget, multiplier)
    assert [delay(retry, n, None, lambda: 0) / 0.8 for n in (1, 2, 3)] == pytest.approx(waits)
    assert delay(retry, 100, None, lambda: 1) <= 9
