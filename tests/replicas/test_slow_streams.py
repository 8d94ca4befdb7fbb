"""Through real servers, the time to a stream's first message reaches the ejector."""

import time

from tests.replicas.test_spread_calls import until
from tests.support.rig import Code


def test_a_replica_that_is_slow_to_its_first_message_is_shunned(fleet, monkeypatch):
    monkeypatch.setattr("interceptors._policies.replicas.load.Load.penalize", lambda *_: None)
    slow = fleet.rig.server(lambda visit: time.sleep(0.5) or b"late")
    client = fleet.client([slow, *fleet.servers(2)])
    assert set(until(client, lambda: client.replicas()[slow.target] == "shunned", "US")) == {Code.OK}
