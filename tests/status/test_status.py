import json
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from interceptors import (
    Bulkhead,
    ClientGuard,
    PolicyError,
    RateLimit,
    ServerGuard,
    ServerPolicy,
    Shed,
    status,
)
from interceptors.__main__ import _main
from interceptors._server.handlers import behavior_of, with_behavior
from tests.status.fleet import row
from tests.support.components import eventually, free_port
from tests.support.rig import SHAPES, Code, Rig, failing


@pytest.fixture
def serve(rig, monkeypatch):
    """The rig's server, with the status of its guard and of `others`."""

    def serve(*arguments, others=(), before=(), after=(), **settings):
        guard = ServerGuard(settings.pop("policies", None))
        owner = grpc if rig.server_kind == "sync" else grpc.aio
        make = owner.server

        def with_status(pool, handlers, interceptors):
            server = make(pool, handlers, [*before, *interceptors, *after])
            status.add_to_server(server, [guard, *others])
            return server

        with monkeypatch.context() as patch:
            patch.setattr(owner, "server", with_status)
            return rig.server(*arguments, guard=guard, **settings)

    return serve


def methods(cli, server, guard=0):
    code, out, _ = cli(server.target, "--json")
    assert code == 0
    return json.loads(out)["guards"][guard]["methods"]


def test_nothing_is_counted_until_status_is_asked_for(rig):
    client = rig.client(server := rig.server())
    client.call()
    plans = [guard._plans["/rig.Service/UU"] for guard in (client.guard, server.guard)]
    assert [plan.traffic for plan in plans] == [None, None]
    status.add_to_server(grpc.server(ThreadPoolExecutor(1)))
    client.call()
    assert client.guard._plans["/rig.Service/UU"].traffic.snapshot()["total"]["calls"] == 1


def test_each_shape_is_counted_on_both_sides(rig, serve, cli):
    outbound = ClientGuard(name="rig")
    server = serve(failing(Code.NOT_FOUND, times=1), others=[outbound])
    client = rig.client(server, guard=outbound)
    client.call()
    for shape in SHAPES:
        client.call(shape, timeout=30)
    for side in (0, 1):
        eventually(
            lambda side=side: (
                sum(m["traffic"]["total"]["calls"] for m in methods(cli, server, side).values()) == 5
            )
        )
        seen = {name[-2:]: method["traffic"] for name, method in methods(cli, server, side).items()}
        assert {shape: each["streams"] for shape, each in seen.items()} == {s: s != "UU" for s in SHAPES}
        assert {each["on_executor"] for each in seen.values()} == {side == 0 and rig.server_kind != "aio"}
        total = seen["UU"]["total"]
        assert (total["statuses"], total["no_deadline"]) == ({"NOT_FOUND": 1, "OK": 1}, 1)
        assert 10 < total["time_left"]["p50"] < 32 and 0 < total["latency"]["p50"] < 20
        assert [each["running"] for each in seen.values()] == [0] * 4
    shown = row(cli(server.target)[1].partition("client guard rig")[2], "rig.Service/UU")
    assert (shown["CALLS"], shown["OK"], shown["BREAKER"]) == ("2", "1", "closed") and int(
        shown["BUDGET"]
    ) > 0


def test_a_streams_first_message_has_columns_on_both_sides(rig, serve, cli):
    outbound = ClientGuard(name="rig")
    server = serve(lambda visit: time.sleep(0.1) or b"ok", others=[outbound])
    (client := rig.client(server, guard=outbound)).call()
    assert "FIRST" not in cli(server.target)[1]
    # A client cannot time a message that came before it began to read.
    eventually(lambda: client.call("US") and cli(server.target)[1].count("FIRST P99") == 2)
    for table in cli(server.target)[1].split("client guard"):
        assert row(table, "rig.Service/US")["FIRST P50"].endswith("s")
        assert row(table, "rig.Service/UU")["FIRST P50"] == "-"


def test_it_answers_while_every_slot_and_token_is_taken(rig, serve, cli):
    hold, _ = rig.holding()
    policy = ServerPolicy(bulkhead=Bulkhead(1, 1), rate_limit=RateLimit(0.001, burst=2))
    server = serve(hold, policies={"*": policy}, workers=1)
    client = rig.client(server, guard=None)
    for waiting in (0, 1):
        client.start(timeout=60)
        server.reaches(1, waiting)
    server.visited(1)
    assert [client.call().code for _ in range(4)] == [Code.RESOURCE_EXHAUSTED] * 4
    shown = row(cli(server.target)[1], "rig.Service/UU")
    assert [shown[name] for name in ("CALLS", "RUNNING", "SLOTS", "QUEUE", "LIMIT")] == [
        "4",
        "1",
        "1",
        "1",
        "1",
    ]
    assert shown["REFUSED"] == "rate_limited 4"


class Auth(grpc.ServerInterceptor):
    """It wraps the handler, which hides the handler's own threads."""

    def intercept_service(self, continuation, details):
        handler = continuation(details)

        def checked(request, context):
            if (
                "Status" in details.method
                and ("authorization", "Bearer s3cret") not in details.invocation_metadata
            ):
                context.abort(Code.UNAUTHENTICATED, "who\x1b[2J are you?")
            return behavior_of(handler)(request, context)

        return with_behavior(handler, checked)


@pytest.mark.parametrize("rig", ["sync"], indirect=True)
def test_it_passes_through_authentication_and_needs_none_of_the_servers_threads(rig, serve, cli, monkeypatch):
    hold, _ = rig.holding()
    server = serve(hold, after=[Auth()], workers=1)
    rig.client(server, guard=None).start()
    server.visited(1)
    code, out, error = cli(server.target)
    assert (code, out) == (1, "") and "UNAUTHENTICATED: who\\x1b[2J are you?" in error and "--header" in error
    monkeypatch.setenv("TOKEN", "s3cret")
    code, out, _ = cli(server.target, "--header", "Authorization: Bearer ${TOKEN}")
    assert code == 0 and row(out, "rig.Service/UU")["RUNNING"] == "1"


def test_callers_text_stays_text_and_their_secrets_stay_out(rig, serve, cli):
    limits = {"rate_limit": RateLimit(1000, per="x-tenant"), "bulkhead": Bulkhead(4, per="x-tenant")}
    server = serve(failing(Code.INTERNAL), policies={"*": ServerPolicy(**limits, shed=Shed())})
    client = rig.client(server, guard=None)
    for name in ("rig.Service/UU", 'a\x1b]0;title\x07\x9b\u202e\x7f/"]\nUU'):
        client.call(name, b"private payload", metadata=[("x-tenant", "private tenant")])
    assert len(server.visits) == 2
    for form in ([], ["--json"], ["--suggest"]):
        code, out, _ = cli(server.target, *form)
        assert code == 0 and out.replace("\n", "").isprintable()
        assert "private" not in out and "failure" not in out
    assert "a\\x1b]0;title\\x07" in cli(server.target)[1]


def test_replicas_are_listed(rig, serve, cli):
    outbound = ClientGuard()
    server = serve(others=[outbound])
    with outbound.channel([server.target]) as channel:
        channel.unary_unary("/rig.Service/UU")(b"", timeout=30)
        shown = row(cli(server.target)[1], server.target)
    assert (shown["SHARE"], shown["ATTEMPTS"], shown["FAILURES"]) == ("100%", "1", "0")


def test_watch_goes_on_through_an_outage_until_interrupted(rig, serve, cli, monkeypatch):
    server = serve()
    steps = iter([rig.client(server).call, server.stop])

    def sleep(seconds):
        if seconds != 7:
            return real_sleep(seconds)
        if (step := next(steps, None)) is None:
            raise KeyboardInterrupt
        return step()

    real_sleep = time.sleep
    monkeypatch.setattr(time, "sleep", sleep)
    code, out, error = cli(server.target, "--watch", "--json", "--interval", "7s")
    assert [len(json.loads(line)["guards"][0]["methods"]) for line in out.splitlines()] == [0, 1]
    assert code == 0 and "no status from" in error


def test_tls(cli, certificates):
    server = grpc.server(ThreadPoolExecutor(1))
    status.add_to_server(server, [])
    pair = (certificates / "own.key").read_bytes(), (certificates / "own.pem").read_bytes()
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.ssl_server_credentials([pair]))}"
    server.start()
    try:
        code, out, _ = cli(address, "--ca", certificates / "own.pem", "--server-name", "shop.test")
        assert code == 0 and "It has no guards" in out
        assert cli(address, "--ca", certificates / "stranger.pem", "--server-name", "shop.test")[0] == 1
        assert "--tls" in cli(address)[2]
    finally:
        server.stop(0)


def test_mistakes_are_named(cli, certificates, capsys):
    with Rig() as rig:
        assert "has no status service" in cli(rig.server().target)[2]
    address = f"127.0.0.1:{free_port()}"
    for arguments, message in [
        ([address], "UNAVAILABLE"),
        ([f"http://{address}"], "must be HOST:PORT"),
        ([address, "--ca", "absent.pem"], "--ca: absent.pem cannot be read"),
        ([address, "--ca", certificates / "own.key"], "must hold certificates in PEM"),
        ([address, "--cert", certificates / "own.pem"], "together"),
        (
            [address, "--cert", certificates / "own.pem", "--key", certificates / "stranger.key"],
            "its own key",
        ),
        ([address, "--connections", "0"], "--connections must be"),
        ([address, "--watch", "--suggest"], "cannot go with --watch"),
    ]:
        code, _, error = cli(*arguments)
        assert code == 1 and message in error
    for arguments in (["--header", "s3cret"], ["--interval", "0"], ["--timeout", "nan"]):
        with pytest.raises(SystemExit):
            cli(address, *arguments)
        assert "must be" in (error := capsys.readouterr().err) and "s3cret" not in error
    with pytest.raises(PolicyError, match="a list of guards"):
        status.add_to_server(grpc.server(ThreadPoolExecutor(1)), ServerGuard())
    with pytest.raises(PolicyError, match=r"a grpc\.Server"):
        status.add_to_server(ServerGuard())


def test_a_suggested_file_answers_the_traffic_that_it_came_from(rig, serve, cli, tmp_path):
    def send(client):
        bursts = [[call.result() for call in [client.start() for _ in range(50)]] for _ in range(4)]
        return {outcome.code for burst in bursts for outcome in burst}

    server = serve(workers=2)
    send(client := rig.client(server, guard=None))
    client.call("rig.Other/UU", timeout=30)
    eventually(lambda: methods(cli, server)["rig.Service/UU"]["traffic"]["total"]["calls"] == 200)
    (file := tmp_path / "suggested.toml").write_text(text := cli(server.target, "--suggest")[1])
    on_executor = rig.server_kind != "aio"
    assert "timeout = " in text and ("max_concurrent" in text) != on_executor
    assert ("off the server's executor" if on_executor else "1 of the 200 calls") in text
    assert _main(["check", "--strict", str(file)]) == 0
    assert send(rig.client(rig.server(guard=ServerGuard.from_toml(file), workers=2), guard=None)) == {Code.OK}
