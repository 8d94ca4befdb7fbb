"""The steps under "Adding a policy" give a policy that works everywhere."""

from dataclasses import dataclass

import pytest

from interceptors import ServerGuard, ServerPolicy, refusal
from interceptors import _checks as checks
from interceptors._config.policy import Inherit, _setting
from interceptors._server import plan
from tests.docs.test_examples import program
from tests.support.components import ROOT, eventually
from tests.support.rig import SHAPES, Code, Rig


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy(ServerPolicy):
    spacing: checks.Duration | Inherit | None = _setting(checks.optional_seconds, None)


class Guard(ServerGuard):
    _policy_kind = Policy


@pytest.fixture(params=["sync", "aio", "plain"])
def rig(request, monkeypatch):
    exec(program(ROOT / "docs/architecture.md"), names := {})
    monkeypatch.setattr(plan, "STAGES", (names["SpacingStage"], *plan.STAGES))
    with Rig("sync", request.param) as rig:
        yield rig


@pytest.mark.parametrize("shape", SHAPES)
def test_calls_wait_for_it(rig, shape):
    client = rig.client(rig.server(guard=Guard({"*": Policy(spacing=0.02)})), guard=None)
    assert {call.result().code for call in [client.start(shape) for _ in range(3)]} == {Code.OK}


def test_it_refuses(rig):
    server = rig.server(guard=Guard({"*": Policy(spacing=600)}))
    client = rig.client(server, guard=None)
    calls = [client.start() for _ in range(5)]
    eventually(lambda: sum(call.done() for call in calls) == 2)
    errors = [call.result().error for call in calls if call.done()]
    assert {error and refusal(error).reason for error in errors} == {None, "rate_limited"}
    assert len(server.visits) == 1


def test_it_can_be_observed(rig):
    server = rig.server(guard=Guard({"*": Policy(spacing=600, enforce=False)}))
    client = rig.client(server, guard=None)
    assert {client.call().code for _ in range(5)} == {Code.OK}
    assert server.guard.snapshot()["methods"]["rig.Service/UU"]["would_refuse"] == {"rate_limited": 1}
