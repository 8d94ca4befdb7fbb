"""What a request and its tenant take down the chain, and what a server's queue makes of it."""

import json
import logging
import re

import pytest

import interceptors
from interceptors import Bulkhead, ClientPolicy, PolicyError, ServerGuard, ServerPolicy, Shed, priority
from interceptors._cli import status_table
from interceptors._request import Tenant
from interceptors.status._service import count_calls, report
from tests.support.components import eventually
from tests.support.rig import SHAPES, Code, Rig, failing
from tests.telemetry.observed import Sdk

RANK, TENANT = "x-request-rank", "x-request-tenant"
ACME, ACME_DIGEST = [("x-tenant", "acme")], Tenant.named("acme").digest
TRUSTING = {"*": ServerPolicy(trust_priority=True)}
on_each_limit = pytest.mark.parametrize(
    "limit", [{"shed": Shed(max_limit=1)}, {"bulkhead": Bulkhead(1, 20)}], ids=["shed", "bulkhead"]
)


@pytest.fixture(params=["sync", "aio", "plain"])
def rig(request):
    with Rig("sync" if request.param == "sync" else "aio", request.param) as rig:
        yield rig


def relay(rig, to, policies=None, calls=1, outbound=None, **options):
    onward = rig.client(to, outbound)
    return rig.server(lambda visit: [onward.call(**options).unwrap() for _ in range(calls)][-1], policies)


def seen(server, key):
    return [visit.metadata.get(key) for visit in server.visits]


def served_order(rig, policies, calls):
    """Holds the only slot while these calls, each a name, a method and metadata, queue up in turn."""
    hold, release = rig.holding()
    server = rig.server(hold, policies, clock=(clock := Ticking()))
    client, pending = rig.client(server, guard=None), []
    for name, method, metadata in calls:
        pending.append(client.start(method, request=name.encode(), metadata=metadata))
        server.reaches(1, waiting=len(pending) - 1)
    clock.step = 1e-6
    release.set()
    assert {each.result().code for each in pending} == {Code.OK}
    return "".join(visit.requests[0].decode() for visit in server.visits)


class Ticking:
    """Too slow for a queue to stand, but calls take time."""

    now = step = 0.0

    def __call__(self):
        self.now += self.step
        return self.now


# Requests


def test_a_request_has_a_rank_once_it_has_had_an_answer(rig):
    leaf = rig.server()
    assert rig.client(relay(rig, leaf, calls=3)).call().code is Code.OK
    first, *later = seen(leaf, RANK)
    assert first is None and all(re.fullmatch(r"- \d+", rank) for rank in later)


def test_calls_that_are_sent_at_once_share_a_draw(rig):
    hold, release = rig.holding()
    leaf = rig.server(hold)
    onward = rig.client(leaf)

    def handler(visit):
        release.clear()
        calls = [onward.start() for _ in range(3)]
        leaf.visited(3 * visit.number)
        release.set()
        return [call.result().unwrap() for call in calls][-1]

    client = rig.client(rig.server(handler))
    assert [client.call().code for _ in range(3)] == [Code.OK] * 3
    second, third = set(seen(leaf, RANK)[3:6]), set(seen(leaf, RANK)[6:])  # the first taught it the habit
    assert len(second) == len(third) == 1 and second != third
    assert re.fullmatch(r"[0-9a-f]{8} -", second.pop())


@pytest.mark.parametrize("trusted", [False, True])
def test_only_a_trusting_hop_passes_a_rank_and_a_tenant_on(rig, trusted):
    leaf = rig.server()
    onward = rig.client(leaf)
    middle = rig.server(
        lambda visit: onward.call(metadata=visit.pairs[:2]).unwrap(), TRUSTING if trusted else None
    )
    for _ in range(2):
        rig.client(middle, guard=None).call(timeout=60, metadata=[(RANK, "- 5000"), (TENANT, ACME_DIGEST)])
    got = [pair for pair in leaf.visits[1].pairs if pair[0] in (RANK, TENANT)]
    assert [key for key, _ in got] == [RANK, TENANT] * trusted
    assert not trusted or (5000 <= int(got[0][1][2:]) < 65000 and got[1][1] == ACME_DIGEST)


@on_each_limit
@pytest.mark.parametrize(("trusted", "order"), [(True, "adcbe"), (False, "abcde")])
def test_the_oldest_begun_request_goes_first_where_callers_are_trusted(rig, limit, trusted, order):
    ranks = {"a": None, "b": None, "c": "- 100", "d": "- 900", "e": "00000000 -"}
    calls = [(name, "UU", [(RANK, rank)] if rank else []) for name, rank in ranks.items()]
    assert served_order(rig, {"*": ServerPolicy(**limit, trust_priority=trusted)}, calls) == order


# Tenants


@on_each_limit
@pytest.mark.parametrize("shape", SHAPES)
def test_a_quiet_tenant_overtakes_a_noisy_ones_queue(rig, limit, shape):
    calls = [(name, shape, ACME) for name in "abcd"] + [("Q", shape, [("x-tenant", "quiet")])]
    assert served_order(rig, {"*": ServerPolicy(**limit, tenant="x-tenant")}, calls) == "aQbcd"


@on_each_limit
def test_a_tenant_that_a_stranger_names_gains_nothing(rig, limit):
    calls = [(name, "UU", [(TENANT, ACME_DIGEST)]) for name in "abc"] + [("Q", "UU", [(TENANT, "0" * 16)])]
    assert served_order(rig, {"*": ServerPolicy(**limit)}, calls) == "abcQ"
    assert served_order(rig, {"*": ServerPolicy(**limit, trust_priority=True)}, calls) == "aQbc"


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("guarded", [True, False])
def test_a_digest_goes_only_to_a_backend_that_has_shown_its_guard(rig, guarded, timeout):
    leaf = rig.server(guard=ServerGuard() if guarded else None)
    client = rig.client(relay(rig, leaf, {"*": ServerPolicy(tenant="x-tenant")}), guard=None)
    assert [client.call(metadata=ACME, timeout=timeout).code for _ in range(3)] == [Code.OK] * 3
    assert seen(leaf, TENANT) == [None, *[ACME_DIGEST if guarded else None] * 2]
    assert "acme" not in str([visit.pairs for visit in leaf.visits])


def test_an_outage_further_down_does_not_stop_the_digest(rig):
    middle = relay(rig, rig.server(failing(Code.UNAVAILABLE)), {"*": ServerPolicy(idempotent=True)})
    client = rig.client(middle)
    with interceptors.tenant("acme"):
        assert [client.call(timeout=60).code for _ in range(4)] == [Code.UNAVAILABLE] * 4
    assert seen(middle, TENANT) == [None, *[ACME_DIGEST] * 3]


@on_each_limit
def test_a_flood_with_no_tenant_does_not_shut_a_named_one_out(rig, limit, monkeypatch):
    monkeypatch.setattr("interceptors._policies.compartment.full._FULL_FOR", 600)
    hold, _ = rig.holding()
    server = rig.server(hold, {"*": ServerPolicy(**limit | {"bulkhead": Bulkhead(1, 1)}, tenant="x-tenant")})
    client = rig.client(server, guard=None)
    for waiting in range(2):
        client.start(metadata=[("x-request-priority", "low")])
        server.reaches(1, waiting)
    assert client.call(metadata=[("x-request-priority", "low")]).code is Code.RESOURCE_EXHAUSTED
    client.start(metadata=[*ACME, ("x-request-priority", "low")])
    eventually(lambda: "tenants" in server.compartment())  # it was not refused at first sight


def test_an_ignored_rank_is_logged_once(rig, caplog):
    client = rig.client(rig.server(policies={"*": ServerPolicy(shed=Shed())}), guard=None)
    client.call(metadata=[(RANK, "- 5")]), client.call(metadata=[(RANK, "- 5")])
    eventually(lambda: "trust_priority=True" in caplog.text)
    assert caplog.text.count(RANK) == 1


def test_a_block_names_the_tenant_and_none_takes_it_away(rig):
    leaf = rig.server()
    client = rig.client(leaf)
    with interceptors.tenant("acme"):
        client.call(), client.call()
        for other in (None, "", 7, "\udc80"):
            with interceptors.tenant(other):
                assert client.call().code is Code.OK
    assert seen(leaf, TENANT)[1:5] == [ACME_DIGEST, None, None, Tenant.named("7").digest]


def test_the_peer_can_be_the_tenant(rig):
    server = rig.server(policies={"*": ServerPolicy(shed=Shed(), tenant="peer", show_tenant_names=True)})
    assert rig.client(server).call().code is Code.OK
    assert [each["tenant"] for each in eventually(lambda: server.compartment()["tenants"])] == [
        "ipv4:127.0.0.1"
    ]


@pytest.mark.parametrize("enforce", [True, False])
@pytest.mark.parametrize("names", [False, True])
def test_a_name_is_shown_only_in_a_status_that_asks_for_it(rig, caplog, names, enforce):
    caplog.set_level(logging.DEBUG, "interceptors")
    count_calls()
    sdk, policy = (
        Sdk(),
        ServerPolicy(shed=Shed(), tenant="x-tenant", show_tenant_names=names, enforce=enforce),
    )
    server = rig.server(policies={"*": policy}, **sdk.providers)
    assert rig.client(server, guard=None).call(metadata=[("x-tenant", "acme<b>")]).code is Code.OK
    digest, (span,) = Tenant.named("acme<b>").digest, sdk.spans(1)
    assert span.attributes["guard.tenant"] == digest
    assert "acme" not in span.to_json() + caplog.text
    shown = status_table.render([json.loads(json.dumps(report([server.guard]))) | {"address": server.target}])
    assert re.search(rf"rig.Service +{'acme<b>' if names else digest} +100%", shown)
    assert ("acme" in shown) is names


@pytest.mark.parametrize("value", ["", "-", "- -", "- -5", "zz 1", "- 1e9", "0" * 4000, "- " + "9" * 9])
def test_a_bad_rank_or_tenant_is_harmless_in_a_call(rig, value):
    server = rig.server(policies={"*": ServerPolicy(shed=Shed(), trust_priority=True, tenant="x-tenant")})
    metadata = [(key, value[:2000]) for key in (RANK, TENANT, "x-tenant")]
    assert rig.client(server, guard=None).call(metadata=metadata).code is Code.OK


# Priorities that policies give


@on_each_limit
def test_a_methods_own_priority_comes_before_tenants_and_claims(rig, limit):
    policies = {
        "*": ServerPolicy(**limit, tenant="x-tenant", trust_priority=True),
        "rig.Service/BeatUU": ServerPolicy(priority="critical"),
    }
    calls = [("a", "UU", ACME), ("Q", "UU", [("x-tenant", "quiet"), ("x-request-priority", "critical")])]
    calls.append(("H", "BeatUU", [*ACME, ("x-request-priority", "low")]))
    assert served_order(rig, policies, calls) == "aHQ"


@pytest.mark.parametrize(
    ("inbound", "claim", "sent"),
    [
        (ServerPolicy(), None, "low"),
        (ServerPolicy(), "critical", "low"),
        (ServerPolicy(), "normal", "low"),
        (ServerPolicy(trust_priority=True), "high", "high"),
        (ServerPolicy(priority="critical"), "low", "critical"),
    ],
    ids=str,
)
def test_a_clients_priority_yields_to_the_inbound_calls(rig, inbound, claim, sent):
    leaf = rig.server()
    middle = relay(rig, leaf, {"*": inbound}, outbound={"*": ClientPolicy(priority="low")})
    rig.client(middle, guard=None).call(metadata=[("x-request-priority", claim)] if claim else None)
    assert seen(leaf, "x-request-priority") == [sent]


def test_a_clients_priority_yields_to_a_block(rig):
    leaf = rig.server()
    client = rig.client(leaf, {"*": ClientPolicy(priority="low")})
    client.call()
    with priority("high"):
        client.call()
    assert seen(leaf, "x-request-priority") == ["low", "high"]


def test_a_file_sets_them_and_a_bad_value_is_named():
    section = {"*": {"tenant": "X-Tenant", "priority": "critical", "show_tenant_names": True}}
    assert ServerGuard.from_dict({"server": section})._plans["a.B/C"].priority == 0
    for field, value, allowed in (
        ("priority", "urgent", "critical, high"),
        ("tenant", "a b", "metadata key"),
    ):
        with pytest.raises(PolicyError, match=rf"{field}.*{allowed}.*{value}"):
            ServerGuard.from_dict({"server": {"*": {field: value}}})
        with pytest.raises(PolicyError, match=rf"ServerPolicy.{field}.*{allowed}"):
            ServerPolicy(**{field: 7})
