"""Hedges in policy files, in `check`, and from a gRPC service config."""

import json

import pytest

from interceptors import ClientGuard, ClientPolicy, Hedge, PolicyError, Retry
from interceptors.__main__ import _main
from tests.replicas.test_hedging import first_hangs

HEDGING = {"maxAttempts": 3, "hedgingDelay": "0.01s", "nonFatalStatusCodes": ["ABORTED"]}
CONFIG = {
    "methodConfig": [
        {"name": [{}, {"service": "rig.Service", "method": "UU"}], "hedgingPolicy": HEDGING},
        {"name": [{"service": "a.B"}], "timeout": "1s"},
    ]
}


def policies(guard):
    return guard._plans.table.policies


def test_a_policy_file_sets_a_hedge(tmp_path):
    (tmp_path / "p.toml").write_text('[client."*"]\nhedge = {}\n[client."a.B".hedge]\ndelay = "30ms"\n')
    assert policies(ClientGuard.from_toml(tmp_path / "p.toml")) == {
        "*": ClientPolicy(hedge=Hedge()),
        "a.B": ClientPolicy(hedge=Hedge(delay=0.03)),
    }


@pytest.mark.parametrize(
    ("key", "fields", "warning"),
    [
        ("rig.Reads/UU", "hedge = {}", None),
        ("*", "hedge = {}", None),
        ("a.B/Put", "hedge = false", None),
        ("a.B/Put", 'hedge = {}\nretry = {codes = ["UNAVAILABLE"]}', None),
        ("a.B/Put", "hedge = {}", "safe to run twice at once"),
        ("rig.Reads/UU", 'hedge = {delay = "2s"}\ntimeout = "1s"', "is not under the timeout"),
        ("*", "hedge = {}\nbulkhead = {max_concurrent = 1}", "a second slot"),
        ("grpc.health.v1.Health", "hedge = {}", "NO_SIDE_EFFECTS, and it has none"),
        ("grpc.health.v1.Health/Watch", "hedge = {}", "streams are not hedged"),
    ],
)
def test_check_warns_of_a_hedge_that_will_never_be_sent(tmp_path, capsys, key, fields, warning):
    (tmp_path / "p.toml").write_text(f'[client."{key}"]\n{fields}\n')
    pytest.importorskip("grpc_health.v1.health_pb2")
    assert _main(["check", str(tmp_path / "p.toml"), "--strict"]) == bool(warning)
    assert (warning or "0 warnings") in "".join(capsys.readouterr())


def test_a_hedging_policy_is_left_out_unless_it_is_asked_for(caplog):
    assert policies(ClientGuard.from_service_config(CONFIG))["*"] == ClientPolicy()
    assert "hedging=True" in caplog.text


def test_only_a_method_that_is_named_becomes_safe_to_repeat(rig):
    guard, hedge = ClientGuard.from_service_config(CONFIG, hedging=True), Hedge(delay=0.01)
    assert policies(guard) == {
        "*": ClientPolicy(hedge=hedge),
        "rig.Service/UU": ClientPolicy(hedge=hedge, retry=Retry(3, ["UNAVAILABLE", "ABORTED"])),
        "a.B": ClientPolicy(hedge=None, timeout=1),
    }
    assert rig.client(rig.server(first_hangs), guard=guard).call().messages == [b"hedge"]


def test_convert_gives_the_same_policies(tmp_path, capsys):
    (tmp_path / "c.json").write_text(json.dumps(CONFIG))
    assert _main(["convert", str(tmp_path / "c.json"), "--hedging"]) == 0
    (tmp_path / "p.toml").write_text(capsys.readouterr().out)
    imported = ClientGuard.from_service_config(CONFIG, hedging=True)
    assert policies(ClientGuard.from_toml(tmp_path / "p.toml")) == policies(imported)


@pytest.mark.parametrize(
    "wrong", [{"hedgingDelay": "soon"}, {"maxAttempts": 0}, {"nonFatalStatusCodes": "x"}]
)
def test_a_mistake_in_a_hedging_policy_is_named(wrong):
    config = {"methodConfig": [{"name": [{}], "hedgingPolicy": wrong}]}
    with pytest.raises(PolicyError, match=next(iter(wrong))):
        ClientGuard.from_service_config(config, hedging=True)
