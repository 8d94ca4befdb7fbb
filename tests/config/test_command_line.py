import json
import os
import re
import subprocess
import sys

import pytest

from interceptors import ClientGuard
from interceptors.__main__ import _main
from tests.config.test_policy_files import SAMPLE, policies
from tests.config.test_service_config import CONFIG
from tests.support.components import ROOT

HEALTH = "grpc_health.v1.health_pb2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, command, *rest, file="p.toml"):
        (tmp_path / file).write_text(text, encoding="utf-8")
        return _main([command, file, *rest]), *capsys.readouterr()

    return run


def rows(output):
    return {
        row[0]: row[1:]
        for row in (re.split(r"  +", line.strip(), maxsplit=2) for line in output.splitlines())
    }


def test_it_runs_as_a_module(tmp_path):
    (path := tmp_path / "p.toml").write_text(SAMPLE, encoding="utf-8")
    command = [sys.executable, "-m", "interceptors", "check", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "is valid: 1 server key, 1 client key, 0 warnings" in done.stdout


def console_script(*arguments, cwd, **streams):
    """Like the installed one, and unlike `python -m`, it does not have the current folder on its path."""
    script = "import sys; from interceptors.__main__ import _main; sys.exit(_main())"
    command, environment = [sys.executable, "-P", "-c", script], os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([*command, *arguments], cwd=cwd, env=environment, text=True, **streams)


def test_protos_are_imported_from_the_current_folder(tmp_path):
    (tmp_path / "p.toml").write_text('[client."grpc.health.v1.Health/Chek"]')
    (tmp_path / "own_pb2.py").write_text(f"import {HEALTH}")
    done = console_script("check", "p.toml", "--import", "own_pb2", cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and "grpc.health.v1.Health/Check" in done.stderr


@pytest.mark.parametrize(
    ("command", "unbuffered", "errors_too"),
    [
        ("check p.toml p.toml", "", False),
        ("explain p.toml a.B/C", "1", False),
        ("check absent.toml", "", True),
        ("--help", "", False),
    ],
)
def test_a_reader_that_leaves_early_causes_no_traceback(
    tmp_path, monkeypatch, command, unbuffered, errors_too
):
    (tmp_path / "p.toml").write_text(SAMPLE, encoding="utf-8")
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        errors = pipe if errors_too else subprocess.PIPE
        done = console_script(*command.split(), cwd=tmp_path, stdout=pipe, stderr=errors)
    assert done.returncode == 141 and not done.stderr


def test_explain_names_the_key_behind_each_field(run):
    text = '[client."*"]\ntimeout = 2\nenforce = false\n'
    text += '[client."a.B"]\nenforce = true\n[client."a.B/C"]\nretry = false'
    status, output, _ = run(text, "explain", "/a.B/C")
    found = rows(output)
    assert status == 0
    assert found["timeout"] == ['"*"', '"2s"  (not for streams)']
    assert found["enforce"] == ['"a.B"', "true"]
    assert found["retry"] == ['"a.B/C"', "false"]
    assert found["margin"] == ["default", '"5ms"']
    assert "server" not in output


def test_explain_shows_an_exemption_and_hides_a_password(run):
    text = '[server."*"]\nrate_limit = { per_second = 1, redis = "redis://:hunter2@cache" }'
    assert rows(run(text, "explain", "grpc.health.v1.Health/Check")[1])["rate_limit"] == ["exempt", "false"]
    assert 'redis = "redis://***@cache"' in run(text, "explain", "a.B/C")[1]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ('[client."*"]\ntimeot = 1', ["check"], "error: p.toml:2: "),
        ("[client", ["explain", "a.B/C"], "error: p.toml:1: not valid TOML"),
        ("", ["convert"], "the file is empty"),
    ],
)
def test_an_error_exits_with_1(run, text, arguments, message):
    status, output, errors = run(text, *arguments)
    assert (status, output) == (1, "")
    assert message in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "a.B.C"], "'a.B.C' must name a method"),
        (["explain", "a b/C"], "must name a method"),
        (["check", "--import", "no_such_module"], "No module named"),
    ],
)
def test_bad_usage_exits_with_2(run, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(SAMPLE, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ('retry = { initial_backoff = "2s" }', "initial_backoff (2s) is longer than the timeout (1s)"),
        ("retry = { max_attempts = 9 }", "only 5 of 9 attempts fit"),
        ("retry = { attempt_timeout = 1 }", "attempt_timeout (1s) is not under the timeout"),
        ('retry = { max_attempts = 1, codes = ["ABORTED"] }', "never retried"),
        ('retry = { codes = ["INVALID_ARGUMENT"] }', "in the same way again"),
        ("retry.budget = { ratio = 0, min_per_second = 0 }", "never refills"),
        ("breaker = { slow_call = 1 }", "no call counts as slow"),
        ("breaker = { codes = [] }", "nothing counts as a failure"),
        ("throttle.window = 5", "only with a ratio"),
        ("breaker.failure_rate = 0.5\nrate_limit.per_second = 1", "allows 11 calls"),
        ("bulkhead = { max_concurrent = 1, max_wait = 2 }", "max_wait (2s) is not under"),
        ("bulkhead = { max_concurrent = 1, max_queue = 0, max_wait = 0.1 }", "no call waits"),
        ("margin = 100", "100 means seconds"),
        ('margin = "500m"', '"500m" means minutes. Write "500ms"'),
        ("retry.budget.ratio = 20", "For 20%, write 0.2"),
    ],
)
def test_check_warns_once_where_a_conflict_arises(run, fields, warning):
    text = f'[client."*"]\ntimeout = 1\n[client."a.B"]\n{fields}\n[client."a.B/C"]\nenforce = true'
    status, _, errors = run(text, "check")
    [line] = errors.splitlines()
    assert line.startswith('warning: p.toml:4: client."a.B".')
    assert warning in line
    strict, output, _ = run(text, "check", "--strict")
    assert (status, strict) == (0, 1)
    assert output.startswith("p.toml fails --strict")


def test_check_warns_of_a_shed_that_cannot_adapt(run):
    assert "never adapts" in run('[server."*"]\nshed.min_limit = 9\nbulkhead.max_concurrent = 2', "check")[2]


def test_names_are_checked_against_imported_protos(run):
    text = '[server."grpc.health.v1.Health"]\n[server."grpc.health.v1.Health.Check"]'
    [line] = run(text, "check", "--import", HEALTH)[2].splitlines()
    assert line.startswith("warning: p.toml:2: ")
    assert line.endswith('Did you mean "grpc.health.v1.Health/Check"?')
    assert "Health/Watch?" in run(text, "explain", "grpc.health.v1.Health/Wach", "--import", HEALTH)[2]


def test_a_converted_service_config_gives_the_same_policies(run, tmp_path):
    _, output, _ = run(json.dumps(CONFIG), "convert", file="c.json")
    assert run(output, "check", "--strict")[0] == run(json.dumps(CONFIG), "check", file="c.json")[0] == 0
    assert policies(ClientGuard.from_toml("p.toml")) == policies(ClientGuard.from_service_config(CONFIG))


@pytest.mark.parametrize("url", ["redis://cache:port", "redis://:hunter2/x@cache"])
def test_check_fails_a_redis_url_that_a_guard_would_refuse(run, url):
    status, _, errors = run(f'[server."*"]\nrate_limit = {{ per_second = 1, redis = "{url}" }}', "check")
    assert status == 1
    assert "port is a number" in errors
    assert "hunter2" not in errors
