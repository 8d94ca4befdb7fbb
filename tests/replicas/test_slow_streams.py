"""Through real servers, the time to a stream's first message reaches the ejector."""

import time

from tests.replicas.test_spread_calls import until
from tests.support.rig import Code


def test_a_replica_that_is_slow_to_its_first_message_is_shunned(fleet, monkeypatch):
    monkeypatch.setattr("interceptors._policies.replicas.load.Load.penalize", lambda *_: None)
    slow, *_ = servers = fleet.servers(3)
    client = fleet.client(servers)
    until(client, lambda: all(len(server.visits) > 25 for server in servers), "US")  # past their slow starts
    slow.handler = lambda visit: time.sleep(0.5) or b"late"
    assert set(until(client, lambda: client.replicas()[slow.target] == "shunned", "US")) == {Code.OK}
