"""Finding the workers behind a balancer that gives each connection to the one with the fewest."""

import grpc

from tests.replicas import workers as processes
from tests.replicas.test_connections import named
from tests.support.components import eventually
from tests.support.rig import WAIT


def test_a_worker_that_has_more_of_other_callers_connections_is_found(fleet, monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "_HAPROXY", processes._HAPROXY.replace("roundrobin", "leastconn"))
    target = processes.Workers(fleet.rig.stack).behind_haproxy(2, "tcp", tmp_path / "haproxy.cfg")
    others = {}
    for _ in range(8):
        channel = grpc.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1)])
        fleet.rig.stack.enter_context(channel)
        others.setdefault(channel.unary_unary("/rig.Service/UU")(b"", timeout=WAIT), []).append(channel)
    for channel in others.popitem()[1]:
        channel.close()

    client = named(fleet.open(target, connections=2), 2)
    (pool,) = client.guard._pools._open()
    eventually(lambda: not pool._in_use[target].dialling)  # its duplicates are closed
