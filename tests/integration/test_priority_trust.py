"""A caller may always lower its priority. A raised one counts only where the server trusts its callers."""

import pytest

from interceptors import Bulkhead, ServerPolicy, Shed
from tests.support.components import eventually
from tests.support.rig import Code

KEY = "x-request-priority"


@pytest.mark.parametrize(
    ("trusted", "claims", "passed_on"),
    [
        (False, ["critical"], "normal"),
        (False, ["high"], "normal"),
        (False, ["low"], "low"),
        (False, ["low", "critical"], "low"),
        (False, ["junk", "critical"], "normal"),
        (True, ["critical"], "critical"),
        (True, ["low", "critical"], "low"),
    ],
)
def test_what_is_passed_on_even_by_a_handler_that_forwards_its_metadata(rig, trusted, claims, passed_on):
    leaf = rig.server()
    onward, policy = rig.client(leaf), ServerPolicy(trust_priority=True) if trusted else ServerPolicy()
    edge = rig.server(lambda visit: onward.call(metadata=visit.pairs[:2]).unwrap(), {"*": policy})
    assert rig.client(edge, guard=None).call(metadata=[(KEY, claim) for claim in claims]).code is Code.OK
    assert [value for key, value in leaf.visits[0].pairs if key == KEY] == [passed_on]


@pytest.mark.parametrize("limit", [{"shed": Shed(max_limit=1)}, {"bulkhead": Bulkhead(1)}], ids=str)
def test_a_claim_gains_nothing_and_is_logged_once(rig, caplog, limit):
    hold, release = rig.holding()
    server = rig.server(hold, {"*": ServerPolicy(**limit)}, clock=lambda: 0.0)
    client, calls = rig.client(server, guard=None), []
    for claim in ("normal", "low", "normal", "critical", "high"):
        calls.append(client.start(request=claim.encode(), metadata=[(KEY, claim)]))
        server.reaches(1, waiting=len(calls) - 1)
    release.set()
    assert {call.result().code for call in calls} == {Code.OK}
    assert [visit.requests[0] for visit in server.visits] == b"normal normal critical high low".split()
    eventually(lambda: "trust_priority=True" in caplog.text)
    assert caplog.text.count("sent x-request-priority, which is ignored") == 1
