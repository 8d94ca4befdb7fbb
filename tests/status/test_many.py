"""The status of several processes at once."""

import json
import socket
import tomllib

import grpc
import pytest

from interceptors import Bulkhead, ClientPolicy, PolicyError, ServerPolicy
from tests.status.fleet import row
from tests.support.components import free_port


def report(cli, *arguments):
    code, out, _ = cli(*arguments, "--json")
    assert code == 0
    return json.loads(out)


@pytest.fixture
def resolve(monkeypatch):
    """Gives shop.test these addresses."""

    def resolve(*hosts):
        def look_up(host, port, **options):
            assert host == "shop.test"
            return [(None, None, None, "", (each, port)) for each in hosts]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)

    return resolve


def test_replicas_are_added_up_and_other_services_are_kept_apart(fleet, cli):
    inbound = {"*": ServerPolicy(bulkhead=Bulkhead(3))}
    for calls in (4, 5, 6):
        fleet.send(fleet.add("a.Stock", inbound=inbound), calls)
    fleet.send(fleet.add("a.Orders"), 2)
    code, out, error = cli(*fleet.addresses)
    assert (code, error) == (0, "") and out.startswith("4 processes.") and "differs" not in out
    assert [row(out, "a.Stock/Get")[name] for name in ("CALLS", "OK", "LIMIT")] == ["15", "15", "9"]
    assert "server guard, in 3 processes" in out and row(out, "a.Orders/Get")["CALLS"] == "2"


def test_two_services_that_call_one_method_are_not_compared(fleet, cli):
    stock = fleet.add("a.Stock")
    for name, timeout in (("a.Orders", 5), ("a.Orders", 5), ("a.Search", 10)):
        fleet.send(fleet.add(name, stock, outbound={"*": ClientPolicy(timeout=timeout)}))
    out = cli(*fleet.addresses)[1]
    assert "client guard, in 2 processes" in out and "differs" not in out


def test_a_process_counts_once_however_it_is_named(fleet, cli):
    fleet.send(member := fleet.add("a.Stock"))
    out = cli(member.address, member.address, f"ipv4:{member.address}", "--connections", 3)[1]
    assert out.startswith("Process 1.") and row(out, "a.Stock/Get")["CALLS"] == "6"


def test_the_processes_that_differ_are_named(fleet, cli):
    def fail(member, context):
        context.abort(grpc.StatusCode.INTERNAL, "")

    for _ in range(4):
        fleet.send(fleet.add("a.Stock"), 25)
    fleet.send(sick := fleet.add("a.Stock", handler=fail), 25)
    fleet.send(stale := fleet.add("a.Stock", inbound={"*": ServerPolicy(timeout=60)}), 25)
    idle = fleet.add("a.Stock")
    fleet.send(slow := fleet.add("a.Stock"), 25)

    def taking(seconds):
        """The times that were measured depend on what else the machine was doing."""

        def edit(report):
            for method in report["guards"][0]["methods"].values():
                method["traffic"]["recent"]["seconds"] = 1
                method["traffic"]["recent"]["latency"]["p50"] = seconds
            return report

        return edit

    for member in fleet.members:
        member.edit = taking(9 if member is slow else 0.001)
    found = {at: " ".join(texts) for at, texts in report(cli, *fleet.addresses)["differences"].items()}
    assert found.keys() == {sick.address, stale.address, idle.address, slow.address}
    assert "100% of its calls of a.Stock/Get fail, against 0%" in found[sick.address]
    assert 'timeout is "1m" here, and not set elsewhere' in found[stale.address].replace("60s", "1m")
    assert "has 0.0 calls a second" in found[idle.address] and "takes 9s here" in found[slow.address]
    assert f"{sick.address} differs" in cli(*fleet.addresses)[1]


@pytest.mark.parametrize(("calls", "named"), [(20, False), (200, True)])
def test_failures_that_may_be_chance_name_no_process(fleet, cli, calls, named):
    def failing(share):
        def edit(report):
            recent = report["guards"][0]["methods"]["a.Stock/Get"]["traffic"]["recent"]
            failed = round(share * calls)
            recent |= {"calls": calls, "seconds": 60, "latency": None}
            recent["statuses"] = {"OK": calls - failed, "NOT_FOUND": failed}
            return report

        fleet.send(member := fleet.add("a.Stock"), 1)
        member.edit = edit
        return member.address

    addresses = [failing(share) for share in (0.1, 0.15, 0.35)]
    assert list(report(cli, *addresses)["differences"]) == addresses[2:] * named


@pytest.mark.parametrize("others", [0, 2])
def test_a_rejected_policy_is_shown_until_a_good_one_follows(fleet, cli, tmp_path, others):
    members = [fleet.add("a.Stock") for _ in range(1 + others)]
    (file := tmp_path / "policies.toml").write_text(good := '[server."*"]\ntimeout = "2s"\n')
    for member in members:
        member.inbound.update_from_toml(file)
    file.write_text('[server."*"]\ntimeuot = "5s"\n')
    with pytest.raises(PolicyError):
        members[0].inbound.update_from_toml(file)
    out = cli(*fleet.addresses)[1]
    assert out.count("was rejected") == 1 and "timeuot" in out and f"Policies from {file}" in out
    assert report(cli, *fleet.addresses)["guards"][0]["policies"]["in_force"] == {"*": {"timeout": '"2s"'}}
    file.write_text(good)
    members[0].inbound.update_from_toml(file)
    assert "was rejected" not in cli(*fleet.addresses)[1]


@pytest.mark.parametrize(
    "text",
    [
        'rate_limit = { per_second = 1, redis = "redis://user:s3cret@127.0.0.1:x/0" }',
        'rate_limit = { per_second = 1, redis = "redis://user:s3cret@127.0.0.1:1/0"',
        'timeout = "redis://user:s3cret@127.0.0.1:1/0"',
    ],
)
def test_a_rejected_files_password_is_not_shown(fleet, cli, tmp_path, text):
    (file := tmp_path / "policies.toml").write_text(f'[server."*"]\n{text}\n')
    with pytest.raises(PolicyError):
        fleet.add("a.Stock").inbound.update_from_toml(file)
    out = cli(*fleet.addresses, "--json")[1]
    assert "was rejected" in out and "s3cret" not in out


def garbling(*path):
    def edit(report):
        inner = report
        for key in path[:-1]:
            inner = inner[key]
        inner[path[-1]] = "?"
        return report

    return edit


@pytest.mark.parametrize("form", [[], ["--json"], ["--suggest"]])
@pytest.mark.parametrize(
    "edit",
    [lambda report: [], garbling("guards"), garbling("guards", 0, "methods", "a.Stock/Get", "traffic")],
)
def test_one_that_does_not_answer_is_named_and_skipped(fleet, cli, tmp_path, form, edit):
    for _ in range(3):
        fleet.send(fleet.add("a.Stock"))
    (garbled := fleet.members[0]).edit = edit
    absent, page = f"127.0.0.1:{free_port()}", tmp_path / "chain.html"
    code, out, error = cli(absent, *fleet.addresses, *form, "--html", page)
    assert code == 0 and ("2 processes" in out or len(json.loads(out)["processes"]) == 2)
    assert f"warning: no status from {absent}: UNAVAILABLE" in error
    assert f"warning: no status from {garbled.address}: the answer is not a status" in error
    assert absent in page.read_text() and garbled.address in page.read_text()
    assert cli(absent, garbled.address, *form)[:2] == (1, "")


def test_one_that_hangs_does_not_hold_up_the_others(fleet, cli):
    member = fleet.add("a.Stock")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        found = report(cli, address, member.address, "--timeout", 2)
    assert found["pid"] == member.pid and found["unanswered"][address].startswith("DEADLINE_EXCEEDED")


def test_each_address_of_a_name_is_asked(fleet, cli, resolve):
    port = free_port()
    for host in ("127.0.0.1", "127.0.0.2"):
        fleet.add("a.Stock", listen=f"{host}:{port}")
    resolve("127.0.0.1", "127.0.0.2", "127.0.0.3", "::1")
    found = report(cli, f"shop.test:{port}")
    assert [process["address"] for process in found["processes"]] == fleet.addresses
    assert list(found["unanswered"]) == [f"127.0.0.3:{port}"]  # none listens on IPv6, so none is missed there


def test_certificates_are_checked_against_the_name(fleet, cli, resolve, certificates):
    pair = (certificates / "own.key").read_bytes(), (certificates / "own.pem").read_bytes()
    port = free_port()
    for host in ("127.0.0.1", "127.0.0.2"):
        fleet.add("a.Stock", listen=f"{host}:{port}", tls=grpc.ssl_server_credentials([pair]))
    resolve("127.0.0.1", "127.0.0.2")
    assert len(report(cli, f"shop.test:{port}", "--ca", certificates / "own.pem")["processes"]) == 2
    assert cli(f"shop.test:{port}", "--ca", certificates / "stranger.pem")[0] == 1


def test_workers_that_share_a_port_are_reached_by_several_connections(fleet, cli):
    address = fleet.add("a.Stock").address
    fleet.add("a.Stock", listen=address)
    found = {process["address"] for process in report(cli, address, "--connections", 40)["processes"]}
    assert found == {f"{address} (process 1)", f"{address} (process 2)"}


def test_a_suggestion_uses_them_all(fleet, cli):
    for name in ("a.Stock", "a.Stock", "a.Orders"):
        fleet.send(fleet.add(name), 7, timeout=None)
    out = cli(*fleet.addresses, "--suggest")[1]
    assert tomllib.loads(out)["server"].keys() == {"*", "a.Stock/Get", "a.Orders/Get"}
    assert "in 3 processes" in out and "14 of its 14 calls" in out
