import pytest

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    PolicyError,
    RateLimit,
    ServerGuard,
    ServerPolicy,
    refusal,
)
from interceptors.__main__ import _main
from tests.config.test_command_line import rows
from tests.support.rig import WAIT, Client, Code, failing


def dial(rig, guard, target):
    """A client of the rig on the guard's own channel."""

    async def aio_channel():
        return guard.aio_channel(target)

    client = Client.__new__(Client)
    client.kind, client.guard, client._rig = rig.client_kind, guard, rig
    client.channel = rig.run(aio_channel()) if client.kind == "aio" else guard.channel(target)
    rig.stack.callback(client.close)
    return client


def timeout_seen(client, server):
    """To the nearest 100 seconds."""
    assert client.call().code is Code.OK
    return round(server.visits[-1].remaining, -2)


def test_each_channel_gets_the_keys_of_its_target_and_follows_updates(rig):
    one, two = rig.server(), rig.server()
    usual = {"*": ClientPolicy(timeout=100)}
    guard = ClientGuard(usual)
    first, second = dial(rig, guard, one.target), dial(rig, guard, f"dns:///{two.target}")
    assert (timeout_seen(first, one), timeout_seen(second, two)) == (100, 100)
    guard.update({**usual, f"rig.Service@{two.target}": ClientPolicy(timeout=200)})
    assert (timeout_seen(first, one), timeout_seen(second, two)) == (100, 200)
    guard.update({**usual, f"*@{one.target}": ClientPolicy(timeout=300)})
    assert (timeout_seen(first, one), timeout_seen(second, two)) == (300, 100)
    assert set(guard.snapshot()["methods"]) == {"rig.Service/UU", f"rig.Service/UU@{one.target}"}
    assert guard.snapshot()["unknown_keys"] == []


def test_a_target_with_its_own_key_has_its_own_breaker_which_outlives_an_update(rig):
    sick, well = rig.server(failing(Code.UNAVAILABLE)), rig.server()
    policies = {f"*@{sick.target}": ClientPolicy(breaker=Breaker(consecutive_failures=1, open_for=600))}
    guard = ClientGuard(policies)
    first, second = dial(rig, guard, sick.target), dial(rig, guard, well.target)
    first.call(timeout=WAIT)
    guard.update({**policies, "*": ClientPolicy(margin=0)})
    assert refusal(first.call(timeout=WAIT).error).reason == "breaker_open"
    assert second.call(timeout=WAIT).code is Code.OK


def test_a_key_that_sets_no_breaker_leaves_the_programs_own_in_place(rig):
    server, guard = rig.server(), ClientGuard()
    client = dial(rig, guard, server.target)
    (breaker := guard.breaker("rig.Service/UU")).open()
    guard.update({"*@127.0.0.1": ClientPolicy(timeout=100)})
    assert refusal(client.call().error).reason == "breaker_open"
    breaker.close()
    assert timeout_seen(client, server) == 100


def test_a_limit_is_shared_by_the_targets_of_the_key_that_set_it(rig):
    one, two = rig.server(), rig.server()
    limit = ClientPolicy(rate_limit=RateLimit(0.001, burst=1))
    guard = ClientGuard({"*": limit, f"*@{two.target}": ClientPolicy(margin=0)})
    first, second = dial(rig, guard, one.target), dial(rig, guard, two.target)
    assert first.call(timeout=WAIT).code is Code.OK
    assert refusal(second.call(timeout=WAIT).error).reason == "rate_limited"
    guard.update({"*": limit, f"*@{two.target}": limit})
    assert second.call(timeout=WAIT).code is Code.OK


def test_bulkheads_of_different_targets_are_apart(rig):
    one, two = rig.server(), rig.server()
    guard = ClientGuard(
        {"*": ClientPolicy(bulkhead=Bulkhead(3)), f"*@{two.target}": ClientPolicy(bulkhead=Bulkhead(5))}
    )
    for server in (one, two):
        dial(rig, guard, server.target).call(timeout=WAIT)
    limits = {name: each["limit"] for name, each in guard.snapshot()["compartments"].items()}
    assert limits == {"rig.Service": 3, f"rig.Service@{two.target}": 5}


def test_a_guard_that_cannot_see_the_target_skips_the_key_and_says_so(rig, own_log):
    server = rig.server()
    policies = {"*": ClientPolicy(timeout=100), "*@127.0.0.1": ClientPolicy(timeout=200)}
    assert timeout_seen(rig.client(server, policies, target=server.target), server) == 200
    named = ClientGuard(policies, target="127.0.0.1")
    assert timeout_seen(dial(rig, named, [server.target]), server) == 200
    assert not own_log.messages
    assert timeout_seen(rig.client(server, policies), server) == 100
    assert timeout_seen(dial(rig, ClientGuard(policies), [server.target]), server) == 100
    assert "the guard cannot see: *@127.0.0.1. Name it" in own_log.text


@pytest.mark.parametrize(
    ("target", "timeout"),
    [
        ("stock.internal:50051", 4),
        ("DNS:///Stock.Internal", 4),
        ("stock.internal.:50051", 4),
        ("orders.internal.", 3),
        ("orders.internal:443", 3),
        ("[::1]:50051", 5),
        ("unix-abstract:@stock", 6),
        ("stock.internal.example.com", 2),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_the_name_comes_first_and_then_the_longest_pattern(target, timeout, order):
    keys = ["*@stock.internal", "a.B", "a.B@*.internal", "a.B@STOCK.internal", "a.B@[::1]", "a.B@unix*@stock"]
    policies = dict(order([(key, {"timeout": number}) for number, key in enumerate(keys, 1)]))
    assert ClientGuard.from_dict(policies, target=target)._plans["a.B/C"].timeout == timeout


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("a.B@", "what follows the @"),
        ("a.B@one, two", "one gRPC target"),
        ("a.B@https://stock", "no quotes or https://"),
        ("a.B@10.0.0.0/8", "no range"),
        ("a.B@stock-[0-9]", "no range"),
        ("@stock", '"pkg.Service"'),
    ],
)
def test_a_bad_key_is_refused_in_code_and_in_files(key, message):
    with pytest.raises(PolicyError, match=message):
        ClientGuard({key: ClientPolicy()})
    with pytest.raises(PolicyError, match=message):
        ClientGuard.from_dict({"client": {key: {}}})


def test_a_server_has_no_target():
    with pytest.raises(PolicyError, match="only channels have targets"):
        ServerGuard({"*@stock": ServerPolicy()})
    with pytest.raises(PolicyError, match="for a client"):
        ServerGuard(target="stock")


def test_explain_takes_a_target_and_check_judges_each_pattern(tmp_path, capsys):
    text = '[client."*"]\ntimeout = 2\n[client."a.B/C@*.internal"]\ntimeout = 1\nretry.attempt_timeout = 1'
    (path := tmp_path / "p.toml").write_text(text)
    _main(["explain", str(path), "a.B/C", "--target", "stock.internal:1"])
    assert rows(capsys.readouterr().out)["timeout"] == ['"a.B/C@*.internal"', '"1s"']
    _main(["explain", str(path), "a.B/C"])
    assert 'Give --target to apply "a.B/C@*.internal"' in capsys.readouterr().out
    _main(["check", str(path)])
    assert 'p.toml:5: client."a.B/C@*.internal".retry: attempt_timeout' in capsys.readouterr().err
