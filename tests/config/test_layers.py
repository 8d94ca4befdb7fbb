import tomllib

import pytest
import redis

from interceptors import (
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    Fallback,
    PolicyError,
    RateLimit,
    Retry,
    RetryBudget,
    ServerGuard,
    ServerPolicy,
    Shed,
)
from interceptors.__main__ import _main
from interceptors._config import document
from tests.config.test_command_line import rows
from tests.config.test_policy_files import policies

BASE = """\
[server."*"]
bulkhead = { max_concurrent = 8, max_queue = 32 }
shed = { min_limit = 2 }

[client."*"]
timeout = "2s"
retry = { max_attempts = 4, codes = ["ABORTED", "UNAVAILABLE"], budget.ratio = 0.2 }

[client."/rig.Service/UU"]
timeout = "100s"
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files(*texts):
        names = ["base.toml", "team.toml", "pod.toml"][: len(texts)]
        for name, text in zip(names, texts, strict=True):
            (tmp_path / name).write_text(text)
        return names

    return files


def test_calls_get_the_later_file_except_under_a_narrower_key(rig, files):
    guard = ClientGuard.from_toml(files(BASE, '[client."*"]\ntimeout = "50s"'))
    server = rig.server()
    client = rig.client(server, guard=guard)
    client.call("rig.Other/UU")
    client.call("UU")
    other, exact = (visit.remaining for visit in server.visits)
    assert 25 < other <= 51 < exact


@pytest.mark.parametrize(
    ("later", "retry"),
    [
        (["retry.max_attempts = 2"], Retry(2, ["ABORTED", "UNAVAILABLE"], budget=RetryBudget(0.2))),
        (['retry.codes = ["ABORTED"]'], Retry(4, ["ABORTED"], budget=RetryBudget(0.2))),
        (["retry.budget.burst = 7"], Retry(4, ["ABORTED", "UNAVAILABLE"], budget=RetryBudget(0.2, burst=7))),
        (["retry.budget = false"], Retry(4, ["ABORTED", "UNAVAILABLE"], budget=None)),
        (["retry = true"], Retry()),
        (["retry = false"], None),
        (["retry = false", "retry.max_attempts = 2"], Retry(2)),
    ],
)
def test_tables_merge_and_anything_else_replaces(files, later, retry):
    paths = files(BASE, *(f'[client."*"]\n{line}' for line in later))
    assert policies(ClientGuard.from_toml(paths))["*"] == ClientPolicy(timeout=2, retry=retry)
    merged = document.from_toml(paths).data  # as the launcher hands it to its workers
    assert policies(ClientGuard.from_dict(merged)) == policies(ClientGuard.from_toml(paths))


def test_a_later_file_need_not_repeat_a_required_setting(files):
    guard = ServerGuard.from_toml(files(BASE, '[server."*"]\nbulkhead.max_queue = 64'))
    assert policies(guard) == {"*": ServerPolicy(bulkhead=Bulkhead(8, 64), shed=Shed(min_limit=2))}


def test_a_key_is_the_same_with_and_without_its_slash(files):
    guard = ClientGuard.from_toml(files(BASE, '[client."rig.Service/UU"]\ntimeout = false'))
    assert policies(guard)["rig.Service/UU"] == ClientPolicy(timeout=None)


@pytest.mark.parametrize(
    ("base", "team", "message"),
    [
        (BASE, '[client."*"]\ntimeot = 1', "team.toml:2: "),
        (BASE.replace('"2s"', '"soon"'), '[client."*"]\ntimeout = 1', "base.toml:6: "),
        (BASE, "[client", "team.toml:1: not valid TOML"),
        (BASE, "", "team.toml: there is no client section"),
        ("", '[client."*"]\nmargin = 0', "base.toml: there is no client section"),
        (
            '[client."*"]\nretry.initial_backoff = 1',
            '[client."*"]\n\nretry.max_backoff = 0.5',
            "team.toml:3: ",
        ),
    ],
)
def test_a_mistake_names_its_file_and_loses_nothing(files, base, team, message):
    guard = ClientGuard.from_toml(files(BASE, '[client."*"]\ntimeout = 1'))
    before = guard.snapshot()["policies"]
    with pytest.raises(PolicyError, match=message):
        guard.update_from_toml(files(base, team))
    after = guard.snapshot()["policies"]
    assert after["error"].startswith(message)
    assert after["error_at"] >= after["loaded_at"]
    assert after | {"error": None, "error_at": None} == before


def test_a_reload_follows_each_file_and_clears_the_error(files):
    team = '[client."*"]\ntimeout = 1'
    guard = ClientGuard.from_toml(paths := files(BASE, team))
    first = guard.snapshot()["policies"]
    assert first["files"] == paths
    with pytest.raises(PolicyError, match=r"gone\.toml: cannot be read"):
        guard.update_from_toml([*paths, "gone.toml"])
    guard.update_from_toml(paths)
    assert guard.snapshot()["policies"] == first

    guard.update_from_toml(files(BASE.replace("100s", "9s"), team))
    now = guard.snapshot()["policies"]
    assert now["in_force"]["rig.Service/UU"] == {"timeout": '"9s"'}
    assert now["loaded_at"] > first["loaded_at"]
    guard.update_from_toml(files(BASE, "[client]"))
    assert policies(guard)["*"].timeout == 2
    guard.update({})
    assert guard.snapshot()["policies"]["files"] == []


def test_a_policy_with_its_defaults_is_in_force_as_true():
    guard = ServerGuard.from_dict({"*": {"shed": True}, "a.B": {"shed": {"min_limit": 2}}})
    in_force = guard.snapshot()["policies"]["in_force"]
    assert in_force == {"*": {"shed": "true"}, "a.B": {"shed": "{ min_limit = 2 }"}}


def test_the_policies_in_force_hold_no_secret_and_no_address():
    client = redis.Redis(password="hunter2")
    limits = {"a.B": RateLimit(1, redis=client), "a.C": RateLimit(1, redis="redis://:hunter2@127.0.0.1:1")}
    server = ServerGuard({key: ServerPolicy(rate_limit=limit) for key, limit in limits.items()})
    shown = str(server.snapshot()["policies"])
    assert "redis = <Redis>" in shown
    assert "hunter2" not in shown
    guard = ClientGuard({"a.B/C": ClientPolicy(fallback=Fallback(tomllib.loads))})
    assert "function = <loads>" in guard.snapshot()["policies"]["in_force"]["a.B/C"]["fallback"]


@pytest.mark.parametrize("paths", [[], {"base.toml"}, ["base.toml", None], iter(["base.toml"])])
def test_the_paths_are_a_list_that_has_an_order(paths):
    with pytest.raises(PolicyError, match="a list of one or more"):
        ClientGuard.from_toml(paths)


def test_a_doubt_is_told_once_and_only_while_its_setting_stands(files, own_log):
    base = '[client."*"]\ntimeout = 500\nretry.max_backoff = 300'
    ClientGuard.from_toml(files(base, '[client."*"]\ntimeout = 1\nretry.max_attempts = 2'))
    [message] = own_log.messages
    assert message.startswith('base.toml:3: client."*".retry.max_backoff: 300 means seconds')


def test_explain_names_the_file_behind_each_setting(files, capsys):
    paths = files(BASE, '[client."*"]\nmargin = 0.5\nretry.budget.burst = 7')
    assert _main(["explain", *paths, "rig.Service/UU"]) == 0
    found = rows(capsys.readouterr().out.partition("\n\n")[2])
    assert found["timeout"] == ['"rig.Service/UU" in base.toml:10', '"100s"']
    assert found["margin"] == ['"*" in team.toml:2', '"500ms"']
    assert found["retry.max_attempts"] == ['"*" in base.toml:7', "4"]
    assert found["retry.budget.ratio"] == ['"*" in base.toml:7', "0.2"]
    assert found["retry.budget.burst"] == ['"*" in team.toml:3', "7"]


def test_check_judges_the_merged_files_and_names_the_file_of_each_field(files, capsys):
    paths = files(BASE, '[client."*"]\ntimeout = "3s"\n[server."*"]\nshed.min_limit = 9')
    assert _main(["check", *paths]) == 0
    output, errors = capsys.readouterr()
    assert errors.startswith(
        'warning: team.toml:4: server."*".shed: min_limit (9) is over max_concurrent (8)'
    )
    found = rows(output.partition('[client."rig')[0])
    assert found["timeout"] == ["team.toml:2", '"3s"']
    assert found["bulkhead"][0] == "base.toml:2"
    assert 'note: this timeout wins over that of the wider "*" in team.toml:2' in output
    assert "base.toml + team.toml is valid: 1 server key, 2 client keys, 1 warning" in output


def test_a_service_config_is_not_layered(files, capsys):
    assert _main(["check", *files(BASE), "c.json"]) == 1
    assert "c.json: a service config cannot be layered" in capsys.readouterr().err
