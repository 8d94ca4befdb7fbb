import re
from datetime import timedelta

import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    PolicyError,
    RateLimit,
    Retry,
    RetryBudget,
    ServerGuard,
    ServerPolicy,
    Shed,
    Throttle,
)

SAMPLE = """\
# Caf\u00e9 orders
[server."shop.Orders"]
bulkhead = { max_concurrent = 8, max_queue = 32 }

[client."shop.Stock/Get"]
timeout = "500ms"        # or 0.5, or "0.5s"
retry = { max_attempts = 3, codes = ["UNAVAILABLE"] }
breaker = false
"""
SERVER = {"shop.Orders": ServerPolicy(bulkhead=Bulkhead(8, 32))}
CLIENT = {"shop.Stock/Get": ClientPolicy(timeout=0.5, retry=Retry(3, ["UNAVAILABLE"]), breaker=None)}


def policies(guard):
    return guard._plans.table.policies


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved(content):
        (tmp_path / "p.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return "p.toml"

    return saved


def complaint(path):
    with pytest.raises(PolicyError) as caught:
        ClientGuard.from_toml(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# Caf", "\ufeff# Caf"),
        ("\n", "\r\n"),
        ("\n", " \t\n\n  "),
        ("UNAVAILABLE", "Unavailable"),
        ('"500ms" ', "0.5"),
        ('"500ms" ', '"0.5s"'),
        ('"500ms" ', "' 500 MS '"),
        ('"shop.Stock', '"/shop.Stock'),
        ("bulkhead = { max_concurrent = 8, ", "bulkhead.max_concurrent = 8\nbulkhead.max_queue = 32\n# "),
    ],
)
def test_files_as_people_save_them(saved, old, new):
    path = saved(SAMPLE.replace(old, new))
    assert policies(ServerGuard.from_toml(path)) == SERVER
    assert policies(ClientGuard.from_toml(path)) == CLIENT


def test_tables_switches_and_nested_settings(saved):
    path = saved("""
        [server."*"]
        shed = true
        enforce = false
        timeout = false
        rate_limit = { per_second = 5, per = "X-Client" }
        [client."*"]
        throttle = {}
        margin = false
        breaker = { failure_rate = false, open_for = "1m30s" }
        [client."*".retry.budget]
        ratio = 0.2
        [client."a.B"]
        retry.budget = false
    """)
    limit = RateLimit(5, per="x-client")
    assert policies(ServerGuard.from_toml(path)) == {
        "*": ServerPolicy(shed=Shed(), enforce=False, timeout=None, rate_limit=limit)
    }
    breaker, retry = Breaker(None, open_for=90), Retry(budget=RetryBudget(0.2))
    assert policies(ClientGuard.from_toml(path)) == {
        "*": ClientPolicy(throttle=Throttle(), margin=0, breaker=breaker, retry=retry),
        "a.B": ClientPolicy(retry=Retry(budget=None)),
    }


def test_a_dict_is_a_whole_file_or_one_side_and_may_hold_python_values():
    fields = {"timeout": timedelta(seconds=0.5), "retry": Retry(3, ["UNAVAILABLE"]), "breaker": None}
    for data in ({"client": {"shop.Stock/Get": fields}, "server": {}}, {"shop.Stock/Get": fields}, CLIENT):
        assert policies(ClientGuard.from_dict(data)) == CLIENT
    assert policies(ServerGuard.from_dict({"client": CLIENT})) == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "must be a mapping"),
        ({"clinet": {"a.B": {}}}, "clinet: unknown section. Did you mean client?"),
        ({"a.B": {"timeot": 1}}, 'client."a.B".timeot: unknown field. Did you mean timeout?'),
        ({"timeout": 1}, 'Put it under [client."*"]'),
    ],
)
def test_a_mistake_in_a_dict_has_a_place(data, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        ClientGuard.from_dict(data)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timeot = 1", 'client."a.B".timeot: unknown field. Did you mean timeout?'),
        ("deadline = 1", "Did you mean timeout?"),
        ("colour = 1", "The fields are timeout, "),
        ("max_attempts = 2", "It belongs inside retry = { ... }"),
        ("shed = true", 'Move it under [server."a.B"]'),
        ("bulkhed = { max_concurrent = 1 }", "Did you mean bulkhead?"),
        ("retry = { maxAttempts = 2 }", "retry.maxAttempts: unknown field. Did you mean max_attempts?"),
        ("retry = { max_attempts = 0 }", "retry.max_attempts: must be a whole number from 1 to 100, not 0"),
        ('retry = { max_attempts = "3" }', "Write 3, without quotes"),
        ('retry = { codes = "UNAVAILABLE" }', 'Write ["UNAVAILABLE"]'),
        ('retry = { codes = ["CANCELED"] }', 'Did you mean "CANCELLED"?'),
        ('retry = { initial_backoff = "3s" }', 'at most max_backoff (2 s), not "3s"'),
        ("retry = 3", "must be a table such as { max_attempts = ... }, or false, not 3"),
        ("bulkhead = true", "max_concurrent is missing"),
        ("bulkhead = { max_concurrent = 1, max_queue = false }", "max_queue: must be a whole number"),
        ('breaker = "off"', "Write false, without quotes"),
        ('breaker = { failure_rate = "50%" }', "Write 0.5"),
        ('enforce = "false"', "must be true or false"),
        ('timeout = "500"', 'Give the unit: "500s" or "500ms"'),
        ('timeout = "soon"', 'a duration such as "500ms"'),
        ("timeout = true", "not true"),
        ("timeout = nan", "not nan"),
        ('timeout = "0s"', "Write false to switch it off"),
        ("fallback = { last_good = true }", "needs a Python function"),
        ('rate_limit = { per_second = 1, per = "peer" }', "which are for servers"),
        ("timeout = 500ms", 'Put the duration in quotes: "500ms"'),
        ("timeout = 0,5", "(at line 3, column 12)\n    timeout = 0,5"),
        ("timeout: 5", "Expected '=' after a key"),
        ("timeout =\u00a05", r"timeout =\xa05"),
        ("timeout = \u201c5s\u201d", r"\u201c5s\u201d"),
        ("breaker = False", "Invalid value (at line 3, column 11)\n    breaker = False"),
        ("margin = 2", "Cannot overwrite a value"),
        ("```", "Invalid statement (at line 3, column 1)\n    ```"),
        ("[server.shop.Orders]\nshed = true", 'needs quotes. Write [server."shop.Orders"]'),
        ("[server.shop.v1.Orders.bulkhead]\nmax_concurrent = 1", 'Write [server."shop.v1.Orders"]'),
        ("[server.shop.Orders]", 'Write [server."shop.Orders"]'),
        ("[client.shop.Stock/Get]", 'Put the key in quotes: [client."shop.Stock/Get"]'),
        ("[server.*]", 'Put the key in quotes: [server."*"]'),
        ('[server."a.B/*"]', 'For a whole service, write "a.B"'),
        ('[server."a.B "]', "Remove the spaces"),
        ('[server."a.B/Get."]', "a key must be"),
        ("[server.bulkhead]\nmax_concurrent = 1", 'Put it under [server."*"]'),
        ('[[server."a.B"]]', "single brackets"),
        ('[client."/a.B"]', "given twice"),
        ('[servers."a.B"]', "Did you mean server?"),
        ('["shop.Orders"]', 'Policies go under [server."shop.Orders"] or'),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_a_mistake_names_the_file_the_line_and_the_fix(saved, line, message, ending):
    text = complaint(saved(f'[client."a.B"]\nmargin = 1\n{line}\n\n# the end\n'.replace("\n", ending)))
    assert text.startswith("p.toml:3: ")
    assert message in text


def test_every_mistake_is_listed_at_its_own_line(saved):
    path = saved("""[client."a.A"]
        timeout = 1
        [client."a.B"]
        # timeout = 1
        timeout = -1
        [client."a.B".retry]
        codes = [
            "UNAVAILABLE",
        ]
        max_attempts = 0""")
    assert [line.split(": ")[:2] for line in complaint(path).splitlines()] == [
        ["p.toml:5", 'client."a.B".timeout'],
        ["p.toml:10", 'client."a.B".retry.max_attempts'],
    ]


def test_a_flood_of_mistakes_is_cut_short(saved):
    path = saved('[client."*"]\n' + "".join(f"field{number} = 1\n" for number in range(500)))
    assert len(complaint(path).splitlines()) == 21


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.encode("utf-16"), "not UTF-8"),
        (SAMPLE.encode("cp1252"), "p.toml:1: the file is not UTF-8 (byte 0xe9)"),
        ("[server]\n".encode("utf-16-le"), r"[\x00s\x00e"),
        (SAMPLE.replace("\n", "\r"), r"invalid character '\r'"),
        ("#" * 1_000_001, "over 1 MB"),
        ("a = " + "[" * 5000, "too deeply nested"),
        ("a = " + "9" * 5000, "too long"),
        ('[client."*"]\nretry.max_attempts = 0x' + "f" * 5000, "a very large int"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_names_the_cause(saved, content, cause):
    assert cause in complaint(saved(content))


def test_a_file_of_exactly_the_limit_loads(saved):
    assert policies(ClientGuard.from_toml(saved(SAMPLE.encode().ljust(1_000_000, b"#")))) == CLIENT


def test_a_path_that_is_no_file(tmp_path):
    assert "missing.toml: cannot be read: No such file" in complaint(tmp_path / "missing.toml")
    assert "cannot be read" in complaint(tmp_path)
    assert "must be the path of a file" in complaint(SAMPLE)
    assert "must be the path of a file" in complaint(0)


@pytest.mark.parametrize(
    "line",
    [
        'rate_limit = "redis://:hunter2@cache"',
        'rate_limit = { per_second = 1, redis = "http://:hunter2@cache" }',
        'rate_limit = { per_second = 1 redis = "redis://:hunter2@cache" }',
        'rate_limit = { per_second = 1 redis = "redis://cache?password=hunter2" }',
    ],
)
def test_no_error_shows_a_password(saved, line):
    assert "hunter2" not in complaint(saved(f'[server."*"]\n{line}\n'))


def test_doubts_are_logged_by_the_side_they_concern(saved, own_log):
    path = saved('[client."*"]\ntimeout = 500\n')
    ServerGuard.from_toml(path)
    ClientGuard.from_toml(path)
    ClientGuard.from_toml(saved(""))
    assert own_log.messages == [
        'p.toml:2: client."*".timeout: 500 means seconds. Write "500ms", or "500s" to confirm',
        "p.toml: the file has no policies",
    ]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("[server.shop.Orders]\nbulkhed = { max_concurrent = 8 }", 'Write [server."shop.Orders"]'),
        ("[server.shop.v1.Orders]\ntimout = 1", 'Write [server."shop.v1.Orders"]'),
        ("[server.Acme.Shop.Orders]\nTimeout = 1", 'Write [server."Acme.Shop.Orders"]'),
        ('[client."shop.Stock"]\nRetry = { max_attempts = 2 }', "Did you mean retry?"),
        ('["server.shop.Orders"]\ntimeout = 1', 'the key alone: [server."shop.Orders"]'),
        ('[client."*"]\nbreaker = null', "Write false to switch it off"),
        ('[client."*"]\nbreaker.failure_rate = 50', "For 50%, write 0.5"),
    ],
)
def test_the_fix_that_is_offered_is_the_right_one(saved, text, fix):
    assert fix in complaint(saved(text))
