"""What a process's report leaves out."""

import contextlib
import json

import pytest

from interceptors import ClientGuard, ClientPolicy, PolicyError, ServerGuard
from interceptors.status._service import report


@pytest.mark.parametrize(
    "line",
    [
        'redis_password = "hunter2',
        "timeout = 5 5  # the token is hunter2",
        'rate_limit = { per_second = 5, redis = "redis://user:hunter2',
    ],
)
def test_a_line_that_does_not_parse_is_not_served(tmp_path, line):
    (path := tmp_path / "policies.toml").write_text(f'[server."a.B"]\n{line}')
    guard = ServerGuard()
    with pytest.raises(PolicyError):
        guard.update_from_toml(path)
    text = json.dumps(report([guard]))
    assert "policies.toml:2: not valid TOML" in text and "hunter2" not in text


@pytest.mark.parametrize("password", ["hunter2", "a hunter2", "hunter2 ", "a@b hunter2/c"])
def test_a_password_in_a_url_is_hidden(password):
    guard, limit = ServerGuard(), {"per_second": 5, "redis": f"redis://:{password}@127.0.0.1:1"}
    with contextlib.suppress(PolicyError):
        guard.update_from_dict({"a.B": {"rate_limit": limit}})
    text = json.dumps(report([guard]))
    assert "redis" in text and "hunter2" not in text


def test_a_key_that_another_guard_uses_is_not_unknown(fleet):
    policies = {"a.Stock": ClientPolicy(timeout=20), "a.Stok": ClientPolicy(timeout=20)}
    fleet.send(orders := fleet.add("a.Orders", fleet.add("a.Stock"), outbound=policies), 1)
    guards = report([orders.outbound, ClientGuard(policies)])["guards"]
    assert [guard["unknown_keys"] for guard in guards] == [["a.Stok"], ["a.Stok"]]
