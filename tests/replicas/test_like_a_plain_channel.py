"""Targets, options and the environment mean to `guard.channel` what they mean to grpcio."""

import json
import socket

import pytest

from interceptors import ClientGuard, ClientPolicy, PolicyError, Retry
from interceptors._client.replicas import targets
from tests.replicas.test_spread_channel import native_server
from tests.support.components import eventually, free_port
from tests.support.rig import SHAPES, Code


def config(**fields):
    return [("grpc.service_config", json.dumps(fields))]


@pytest.mark.parametrize("form", ["stock.localhost:{}", "DNS:///localhost:{}", "dns:///localhost%3A{}"])
def test_each_way_to_write_a_name_connects(fleet, monkeypatch, form):
    def only_localhost(host, port, **named):
        if host != "localhost":
            raise socket.gaierror
        return [(0, 0, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", only_localhost)
    _, port = native_server(fleet.rig, "127.0.0.1:0")
    assert fleet.open(form.format(port)).call().code is Code.OK


def test_addresses_are_dialled_as_grpc_would():
    assert targets.dialled("::1") == "ipv6:[::1]:443"
    assert targets.dialled("[fe80::1%10]:http") == "ipv6:[fe80::1%2510]:80"


def test_a_name_in_a_list_is_looked_up_again_within_seconds():
    options = targets.parse(["stock-0.stock:1"]).options([])
    assert dict(options)["grpc.dns_min_time_between_resolutions_ms"] <= 1000


@pytest.mark.parametrize("setting", ["no_proxy", "no_grpc_proxy"])
def test_a_name_that_is_exempt_from_the_http_proxy_is_dialled_directly(fleet, monkeypatch, setting):
    monkeypatch.delenv("no_grpc_proxy", raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    _, port = native_server(fleet.rig, "127.0.0.1:0")
    for listed, code in (("a.test, LocalHost", Code.OK), ("host", Code.UNAVAILABLE)):
        monkeypatch.setenv(setting, listed)
        assert fleet.open(f"localhost:{port}").call().code is code


@pytest.mark.parametrize("shape", SHAPES)
def test_a_service_configs_timeout_covers_the_wait_for_a_connection(fleet, shape):
    entries = [
        {"name": [{}], "timeout": "600s"},
        {"name": [{"service": "rig.Service"}], "timeout": "0.05s", "waitForReady": True},
    ]
    client = fleet.open(f"127.0.0.1:{free_port()}", options=config(methodConfig=entries))
    assert client.call(shape).code is Code.DEADLINE_EXCEEDED


def test_a_service_configs_wait_for_ready_waits_for_any_replica_unless_the_call_says_not_to(fleet):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    client = fleet.open(addresses, options=config(methodConfig=[{"name": [{}], "waitForReady": True}]))
    assert client.call(wait_for_ready=False).code is Code.UNAVAILABLE
    waiting = [client.start() for _ in range(6)]
    native_server(fleet.rig, addresses[1])
    assert {call.result().code for call in waiting} == {Code.OK}


def retrying(code):
    """With a backoff of a millisecond, a plain channel too may hang."""
    backoff = {"initialBackoff": "0.05s", "maxBackoff": "0.05s", "backoffMultiplier": 1}
    policy = {"maxAttempts": 2, "retryableStatusCodes": [code.name], **backoff}
    return config(methodConfig=[{"name": [{}], "retryPolicy": policy}])


def refusing(fleet, code):
    """A server that fails every call before it sends headers, and the calls that it has had."""
    calls = []
    _, port = native_server(
        fleet.rig, "127.0.0.1:0", handler=lambda _, call: calls.append(1) or call.abort(code, "")
    )
    return f"127.0.0.1:{port}", calls


@pytest.mark.parametrize("code", [Code.UNAVAILABLE, Code.ABORTED])
def test_a_write_is_sent_no_more_often_than_a_retry_policy_allows(fleet, code):
    (bad, calls), good = refusing(fleet, code), fleet.rig.server().target
    client = fleet.open([bad, good], options=retrying(code)).connected(2)
    while not calls:
        outcome = client.call()
    assert (outcome.code, len(calls), client.state()["retries"]) == (code, 2, 0)


def test_a_retry_policy_takes_a_call_that_is_safe_to_repeat_to_another_replica(fleet):
    code, safe = Code.ABORTED, {"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"]))}
    (bad, calls), good = refusing(fleet, code), fleet.rig.server().target
    client = fleet.open([bad, good], safe, options=retrying(code)).connected(2)
    while not calls:
        assert client.call().code is Code.OK
    for options in (retrying(Code.INTERNAL), [*retrying(code), ("grpc.enable_retries", 0)]):
        client = fleet.open([bad, good], safe, options=options).connected(2)
        eventually(lambda client=client: client.call().code is code)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_retry_policy_is_not_multiplied_when_every_replica_fails(fleet, replicas):
    addresses, calls = zip(*(refusing(fleet, Code.UNAVAILABLE) for _ in range(replicas)), strict=True)
    client = fleet.open(addresses, options=retrying(Code.UNAVAILABLE)).connected(replicas)
    assert client.call().code is Code.UNAVAILABLE
    before = sum(map(len, calls))
    assert client.call().code is Code.UNAVAILABLE
    assert sum(map(len, calls)) - before == 2


def test_a_service_config_that_does_not_parse_gets_grpcs_error(fleet):
    client = fleet.open(fleet.rig.server().target, options=[("grpc.service_config", '{"methodConfig": 1}')])
    assert client.call().code is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (config(loadBalancingConfig=[{"ring_hash_experimental": {}}]), "loadBalancingConfig"),
        (config(loadBalancingPolicy="grpclb"), "loadBalancingPolicy"),
        ([("grpc.lb_policy_name", "weighted_round_robin")], "grpc.lb_policy_name"),
    ],
)
def test_another_balancer_is_refused_by_name(options, named):
    for make in (ClientGuard().channel, ClientGuard().aio_channel):
        with pytest.raises(PolicyError, match=f"{named} must be .*affinity"):
            make("127.0.0.1:1", options=options)


def test_connections_apply_to_a_socket_and_are_refused_for_xds(fleet, tmp_path):
    native_server(fleet.rig, f"unix:{tmp_path}/s")
    client = fleet.open(f"unix:{tmp_path}/s", connections=2)
    assert client.call().code is Code.OK
    eventually(lambda: len(client.guard.snapshot()["replicas"]) == 2)
    with pytest.raises(PolicyError, match="connections must be 1"):
        fleet.open("xds:///stock", connections=2)
