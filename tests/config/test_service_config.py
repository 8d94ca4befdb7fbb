import json
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2

from interceptors import ClientGuard, PolicyError, Retry
from tests.idempotency.serving import PAY, serve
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


def test_the_most_specific_entry_stands_alone_as_in_grpc(tmp_path, own_log):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG, indent=1), encoding="utf-8-sig", newline="\r\n")
    snake = re.sub("([a-z])([A-Z])", lambda m: f"{m[1]}_{m[2].lower()}", json.dumps(CONFIG))
    for config in (CONFIG, json.dumps(CONFIG), snake, path, str(path)):
        guard = ClientGuard.from_service_config(config)
        assert in_effect(guard, "x.Y/Z") == (20, Retry())
        assert in_effect(guard, "a.B/Get") == (None, Retry(4, ["UNAVAILABLE", "ABORTED"], 0.001, 1))
        assert in_effect(guard, "a.B/Put") == (0.5, Retry())
    assert all("unlike" in message or "only spelling" in message for message in own_log.messages)


def test_an_imported_policy_retries_real_calls(rig):
    server = rig.server(failing(Code.ABORTED))
    assert rig.client(server, guard=ClientGuard.from_service_config(CONFIG)).call().code is Code.ABORTED
    assert len(server.visits) == 4


def test_what_does_not_carry_over_is_logged(own_log):
    retry = RETRY | {"maxAttempts": "9", "backoffMultiplier": 1.5, "initialBackoff": "2s"}
    config = one(retryPolicy=retry, waitForReady=True, hedgingPolicy={}) | {"retryThrottling": {}}
    _, retry = in_effect(ClientGuard.from_service_config(config), "a.B/C")
    assert (retry.max_attempts, retry.initial_backoff) == (5, 1)
    named = {message.split(": ")[1].rpartition(".")[2] for message in own_log.messages}
    assert named == {"retryThrottling", "waitForReady", "hedgingPolicy", "retryPolicy", "maxAttempts"}


def without(name):
    return {key: value for key, value in RETRY.items() if key != name}


def imported(**changes):
    settings = {"max_attempts": 4, "codes": ["UNAVAILABLE", "ABORTED"], "initial_backoff": 0.001}
    return Retry(**settings | {"max_backoff": 1} | changes)


@pytest.mark.parametrize(
    ("policy", "retry", "note"),
    [
        (RETRY | {"backoffMultiplier": 1.3}, imported(backoff_multiplier=1.3), None),
        (RETRY | {"backoffMultiplier": "0.5"}, imported(backoff_multiplier=0.5), None),
        (RETRY | {"retryableStatusCodes": ["OK", "ABORTED"]}, imported(codes=["ABORTED"]), None),
        (RETRY | {"backoffMultiplier": 0}, imported(backoff_multiplier=1), "would reject 0. It is read as 1"),
        (RETRY | {"maxAttempts": 0}, imported(max_attempts=1), "would reject 0. It is read as 1"),
        (RETRY | {"retryableStatusCodes": []}, imported(codes=[]), "would reject []"),
        (RETRY | {"perAttemptRecvTimeout": "1s"}, imported(), "grpcio ignores it"),
        (without("maxAttempts") | {"MaxAttempts": 4}, imported(), "MaxAttempts: is read as maxAttempts"),
        (without("maxAttempts"), imported(max_attempts=5), "maxAttempts: is missing"),
        (without("retryableStatusCodes"), imported(codes=[]), "retryableStatusCodes: is missing"),
        (without("backoffMultiplier"), imported(), "backoffMultiplier: is missing"),
        (without("initialBackoff"), imported(initial_backoff=0.05), "initialBackoff: is missing"),
        (
            without("maxBackoff") | {"initialBackoff": "5s"},
            imported(initial_backoff=5, max_backoff=5),
            "maxBackoff: is missing",
        ),
    ],
)
def test_a_retry_policy_loads_with_a_note_for_each_guess(own_log, policy, retry, note):
    assert in_effect(ClientGuard.from_service_config(one(retryPolicy=policy)), "a.B/C")[1] == retry
    *guesses, difference = own_log.messages
    assert [note in guess for guess in guesses] == ([True] if note else [])
    assert "fails after headers" in difference


@pytest.mark.parametrize(
    ("name", "timeout", "note"),
    [
        ({"service": "a.B.", "method": "C"}, 1, "In grpcio it matches nothing"),
        ({"service": ".a.B", "method": " C"}, 1, "In grpcio it matches nothing"),
        ({"Service": "a.B", "method": "C"}, 1, "is read as service"),
        ({"service": "*"}, 1, "is read as every method"),
        ({"service": "a.B", "method": "*"}, None, "is left out"),
        ({"service": "a.B", "method": " "}, None, "is left out"),
        ({"service": "."}, None, "is left out"),
    ],
)
def test_a_slip_in_a_name_is_noted(own_log, name, timeout, note):
    assert in_effect(ClientGuard.from_service_config(one(name=[name], timeout="1s")), "a.B/C")[0] == timeout
    assert note in own_log.messages[0]


@pytest.mark.parametrize("order", [1, -1])
def test_the_name_that_grpcio_would_match_wins_over_a_guess(order):
    entries = [{"name": [{"service": name}], "timeout": f"{len(name)}s"} for name in ("a.B", "a.B.")]
    assert in_effect(ClientGuard.from_service_config({"methodConfig": entries[::order]}), "a.B/C")[0] == 3


def test_a_repeated_name_and_a_repeated_guess_are_noted_once(own_log):
    entry = {"name": [{"service": "a.B"}], "retryPolicy": without("maxAttempts")}
    ClientGuard.from_service_config({"methodConfig": [entry] * 30})
    missing, _, repeated = own_log.messages
    assert missing.endswith("It is read as 5 (and 29 more like it)")
    assert "methodConfig[1].name[0]: repeats a name" in repeated


@pytest.mark.parametrize("timeout", ["0s", "315576000000s"])
def test_a_timeout_that_grpcio_does_not_apply_is_none(timeout):
    config = {"methodConfig": [CONFIG["methodConfig"][0], {"name": [{"service": "a.B"}], "timeout": timeout}]}
    assert in_effect(ClientGuard.from_service_config(config), "a.B/C")[0] is None


def test_a_timeout_that_may_miss_a_stream_is_noted(caplog):
    health = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name

    def noted(*names):
        caplog.clear()
        ClientGuard.from_service_config(one(name=list(names), timeout="1s"))
        return "does not end streams" in caplog.text

    assert noted({}) and noted({"service": "not.Imported"}) and noted({"service": health})
    assert not noted({"service": health}, {"service": health, "method": "Watch"})
    assert not noted({"service": "not.Imported", "method": "Get"})


@pytest.mark.parametrize(
    ("more", "headers", "by_grpcio", "by_guard"),
    [({}, False, 4, 4), ({"perAttemptRecvTimeout": "0.000001s"}, False, 4, 4), ({}, True, 1, 4)],
)
def test_grpcio_and_the_guard_differ_only_as_the_note_says(more, headers, by_grpcio, by_guard):
    runs = []

    def handler(request, context):
        runs.append(request)
        if headers:
            context.send_initial_metadata([("a", "b")])
        context.abort(Code.ABORTED, "no")

    # With a backoff of about 1 ms, grpcio 1.86 often never sends its retry.
    policy = {"retryableStatusCodes": ["ABORTED"], "initialBackoff": "0.05s", "backoffMultiplier": 1}
    config = json.dumps(one(retryPolicy=RETRY | policy | more))
    with serve("sync", {"Pay": grpc.unary_unary_rpc_method_handler(handler)}) as address:
        native = grpc.insecure_channel(address, [("grpc.service_config", config)])
        guarded = ClientGuard.from_service_config(config).intercept(grpc.insecure_channel(address))
        for channel, request in (native, b"grpcio"), (guarded, b"guard"):
            with channel, pytest.raises(grpc.RpcError):
                channel.unary_unary(PAY)(request, timeout=30)
    assert (runs.count(b"grpcio"), runs.count(b"guard")) == (by_grpcio, by_guard)


def test_only_the_guard_gives_up_at_once_on_a_backoff_that_outlasts_the_deadline():
    slow = {"retryableStatusCodes": ["ABORTED"], "initialBackoff": "100s", "maxBackoff": "100s"}
    config = json.dumps(one(retryPolicy=RETRY | slow))
    handler = grpc.unary_unary_rpc_method_handler(lambda request, context: context.abort(Code.ABORTED, "no"))
    with serve("sync", {"Pay": handler}) as address:
        with grpc.insecure_channel(address, [("grpc.service_config", config)]) as native:
            assert native.unary_unary(PAY).future(b"", timeout=0.2).code() is Code.DEADLINE_EXCEEDED
        with ClientGuard.from_service_config(config).intercept(grpc.insecure_channel(address)) as guarded:
            assert guarded.unary_unary(PAY).future(b"", timeout=30).code() is Code.ABORTED


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"methodConfig":\n[1,]}', "service config:2: not valid JSON"),
        ('{"methodConfig": [], "methodConfig": []}', "given twice"),
        ({"methodConfigs": []}, "Did you mean methodConfig?"),
        ({"methodConfig": {}}, "methodConfig: must be a list"),
        (one(timeout="5"), "methodConfig[0].timeout: must be"),
        (one(timeout=-1), "methodConfig[0].timeout: must be"),
        (
            {"methodConfig": [{"name": [{}], "timeout": "1s"}, {"name": [{"service": ""}]}]},
            'name[0]: "*" is named twice, with other settings than in methodConfig[0]',
        ),
        (one(retryPolicy=RETRY | {"MaxAttempts": 2}), "MaxAttempts: is given twice"),
        (one(name=[{"method": "Get"}]), "name[0]: must be"),
        (one(name=[{"service": "a.B", "rpc": "Get"}]), "name[0]: must be"),
        (one(retryPolicy=RETRY | {"backoffMultiplier": -1}), "backoffMultiplier: must be a number above 0"),
        (one(retryPolicy=RETRY | {"maxAttempts": -1}), "retryPolicy.maxAttempts: must be a whole number"),
        (one(retryPolicy=RETRY | {"retryableStatusCodes": [17]}), "retryableStatusCodes: must be one of"),
        (7, "the path of a file"),
    ],
)
def test_a_mistake_is_named_in_the_configs_own_terms(config, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        ClientGuard.from_service_config(config)
