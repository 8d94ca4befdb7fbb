import pytest

from interceptors import ClientGuard, ClientPolicy, Resume, ServerGuard, ServerPolicy
from tests.config.test_command_line import HEALTH, rows, run  # noqa: F401
from tests.config.test_policy_files import policies

# ruff: noqa: F811
WATCH, CHECK = "grpc.health.v1.Health/Watch", "grpc.health.v1.Health/Check"


def test_a_file_gives_what_code_gives(tmp_path):
    (path := tmp_path / "p.toml").write_text(
        '[server."a.B/C"]\nfirst_message_timeout = "500ms"\nrefusal_code = "unavailable"\n'
        '[client."a.B/C"]\nfirst_message_timeout = 2\naffinity = "X-User"\nresume = false'
    )
    server = ServerPolicy(first_message_timeout=0.5, refusal_code="UNAVAILABLE")
    assert policies(ServerGuard.from_toml(path)) == {"a.B/C": server}
    guard = ClientGuard.from_toml(path, base={"a.B/C": ClientPolicy(resume=Resume(max))})
    assert policies(guard) == {"a.B/C": ClientPolicy(first_message_timeout=2, affinity="x-user", resume=None)}


@pytest.mark.parametrize("value", ["true", '"app:rest"', '{ function = "rest" }'])
@pytest.mark.parametrize("field", ["resume", "fallback"])
def test_check_says_where_a_function_goes(run, field, value):
    status, _, errors = run(f'[client."a.B/C"]\n{field} = {value}', "check")
    assert status == 1
    assert f"only set it to false. Make ClientPolicy({field}={field.title()}(...)) in code" in errors


@pytest.mark.parametrize("side", ["server", "client"])
@pytest.mark.parametrize(
    ("key", "more", "why"),
    [
        ("*", "", "only under a method's own key"),
        ("grpc.health.v1.Health", "", "only under a method's own key"),
        (CHECK, "", "the method has no response stream"),
        (WATCH, "timeout = 2", "2s is not under the timeout (2s)"),
        (WATCH, "timeout = 3", None),
        (WATCH, '[SIDE."*"]\ntimeout = 1', None),  # a wider timeout is not for streams
    ],
)
def test_a_first_message_timeout_with_no_effect_is_pointed_out(run, side, key, more, why):
    text = f'[SIDE."{key}"]\nfirst_message_timeout = 2\n{more}'.replace("SIDE", side)
    status, _, errors = run(text, "check", "--strict", "--import", HEALTH)
    explained = rows(run(text, "explain", key if "/" in key else WATCH, "--import", HEALTH)[1])
    if why is None:
        assert (status, errors, explained["first_message_timeout"][1]) == (0, "", '"2s"')
    else:
        assert status == 1
        assert why in errors
        assert why in explained["first_message_timeout"][1]


def test_explain_says_which_channels_have_affinity(run):
    found = rows(run('[client."*"]\naffinity = "x-user"', "explain", "a.B/C")[1])
    assert found["affinity"] == ['"*"', '"x-user"  (only with guard.channel or --replicas)']
