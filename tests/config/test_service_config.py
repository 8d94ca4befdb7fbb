import json
import re

import pytest

from interceptors import ClientGuard, PolicyError, Retry
from tests.support.rig import Code, failing

RETRY = {
    "maxAttempts": 4,
    "initialBackoff": "0.001s",
    "maxBackoff": "1s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["unavailable", 10],
}
CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [
        {"name": [{}], "timeout": "20s"},
        {"name": [{"service": "rig.Service"}, {"service": "a.B", "method": ""}], "retryPolicy": RETRY},
        {"name": [{"service": "a.B", "method": "Put"}], "timeout": "0.5s"},
    ],
}


def in_effect(guard, method):
    values = guard._plans.table.resolve(method).values
    return values["timeout"], values["retry"]


def one(**entry):
    return {"methodConfig": [{"name": [{}], **entry}]}


def test_the_most_specific_entry_stands_alone_as_in_grpc(tmp_path, caplog):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG, indent=1), encoding="utf-8-sig", newline="\r\n")
    snake = re.sub("([a-z])([A-Z])", lambda m: f"{m[1]}_{m[2].lower()}", json.dumps(CONFIG))
    for config in (CONFIG, json.dumps(CONFIG), snake, path, str(path)):
        guard = ClientGuard.from_service_config(config)
        assert in_effect(guard, "x.Y/Z") == (20, Retry())
        assert in_effect(guard, "a.B/Get") == (None, Retry(4, ["UNAVAILABLE", "ABORTED"], 0.001, 1))
        assert in_effect(guard, "a.B/Put") == (0.5, Retry())
    assert not caplog.messages


def test_an_imported_policy_retries_real_calls(rig):
    server = rig.server(failing(Code.ABORTED))
    assert rig.client(server, guard=ClientGuard.from_service_config(CONFIG)).call().code is Code.ABORTED
    assert len(server.visits) == 4


def test_what_does_not_carry_over_is_logged(caplog):
    retry = RETRY | {"maxAttempts": "9", "backoffMultiplier": 1.5, "initialBackoff": "2s"}
    config = one(retryPolicy=retry, waitForReady=True, hedgingPolicy={}) | {"retryThrottling": {}}
    _, retry = in_effect(ClientGuard.from_service_config(config), "a.B/C")
    assert (retry.max_attempts, retry.initial_backoff) == (5, 1)
    named = {message.split(": ")[1].rpartition(".")[2] for message in caplog.messages}
    assert named == {"retryThrottling", "waitForReady", "hedgingPolicy", "backoffMultiplier", "maxAttempts"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"methodConfig":\n[1,]}', "service config:2: not valid JSON"),
        ('{"methodConfig": [], "methodConfig": []}', "given twice"),
        ({"methodConfigs": []}, "Did you mean methodConfig?"),
        ({"methodConfig": {}}, "methodConfig: must be a list"),
        (one(timeout="5"), "methodConfig[0].timeout: must be"),
        (one(timeout="0s"), "Leave it out"),
        (one(name=[{}, {"service": ""}]), 'name[1]: "*" is named twice'),
        (one(name=[{"method": "Get"}]), "name[0]: must be"),
        (one(name=[{"service": "a.B", "rpc": "Get"}]), "name[0]: must be"),
        (one(name=[{"service": "a.B "}]), "no spaces"),
        (one(retryPolicy={"maxAttempts": 2}), "retryableStatusCodes is missing"),
        (one(retryPolicy=RETRY | {"maxAttempts": 0}), "retryPolicy.maxAttempts: must be a whole number"),
        (one(retryPolicy=RETRY | {"retryableStatusCodes": [0]}), "retryableStatusCodes: must be one of"),
        (7, "the path of a file"),
    ],
)
def test_a_mistake_is_named_in_the_configs_own_terms(config, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        ClientGuard.from_service_config(config)
