"""`Shed` on real servers: what it starts from, and what it tells of its limits."""

import logging
import threading

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from interceptors import ServerPolicy, Shed, refusal
from tests.support.components import eventually
from tests.support.rig import SHAPES, WAIT, Abort, Code, Rig

SHED = {"*": ServerPolicy(shed=Shed())}


def test_a_sync_server_starts_from_its_own_pool():
    with Rig() as rig:
        handler, release = rig.holding()
        server = rig.server(handler, SHED, workers=5)
        client = rig.client(server, guard=None)
        calls = [client.start(timeout=WAIT) for _ in range(20)]
        server.reaches(5, 15)
        assert server.compartment()["limit"] == 5
        release.set()
        assert {call.result().code for call in calls} == {Code.OK}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_aio_server_starts_with_no_limit(shape):
    with Rig("aio", "aio") as rig:
        handler, release = rig.holding()
        server = rig.server(handler, SHED)
        client = rig.client(server, guard=None)
        calls = [client.start(shape, timeout=WAIT) for _ in range(40)]
        server.reaches(40)
        release.set()
        assert {call.result().code for call in calls} == {Code.OK}


def test_quiet_streams_all_open_and_starve_nothing(rig):
    hold, _ = rig.holding()
    server = rig.server(lambda visit: hold(visit) if visit.method[-1] == "S" else b"ok", SHED, workers=41)
    client = rig.client(server, guard=None)
    streams = [client.start("US") for _ in range(40)]
    assert client.call(timeout=WAIT).code is Code.OK
    server.reaches(40)
    assert not any(stream.done() for stream in streams)


@pytest.mark.parametrize("kind", ["sync", "plain"])
def test_a_server_sees_a_plain_callers_deadline_in_its_queue(kind):
    with Rig("sync", kind) as rig:
        server = rig.server(rig.holding()[0], SHED, workers=1)
        client = rig.client(server, guard=None)
        client.start()
        server.visited(1)
        assert client.call(timeout=0.3).code is Code.DEADLINE_EXCEEDED
        server.reaches(1, 0)


def _points(reader, name):
    scopes = [scope for each in reader.get_metrics_data().resource_metrics for scope in each.scope_metrics]
    metrics = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
    return [point for metric in metrics for point in metric.data.data_points]


@pytest.mark.parametrize("code", [Code.OK, Code.NOT_FOUND])
def test_the_log_and_the_metrics_tell_of_a_limit(rig, caplog, code):
    """Calls pass one at a time through a lock, and error answers are evidence as much as good ones."""
    caplog.set_level(logging.INFO, "interceptors")
    lock, never, reader = threading.Lock(), rig.event(), InMemoryMetricReader()

    def handler(visit):
        with lock:
            never.wait(0.02)
            # On a busy machine the calls are sent slowly, and they must still be too many.
            eventually(lambda: never.is_set() or len(calls) >= 3 * visit.number)
        if code is not Code.OK:
            raise Abort(code)
        return b"ok"

    server = rig.server(handler, SHED, meter_provider=MeterProvider([reader]))
    client, calls = rig.client(server, guard=None), []

    def refused_for_overload():
        calls.extend(client.start(timeout=1) for _ in range(3))
        errors = [call.result().error for call in calls if call.done()]
        return any(error and refusal(error) for error in errors) and server.compartment()["method_limits"]

    eventually(refused_for_overload)
    eventually(lambda: "Shed limits 'rig.Service/UU' to " in caplog.text)
    named = {"rpc.method": "rig.Service/UU", "guard.compartment": "rig.Service"}
    (point,) = eventually(lambda: refused_for_overload() and _points(reader, "guard.server.method_limit"))
    assert point.attributes == {**named, "guard.side": "server"}
    never.set()
    eventually(lambda: client.call() and "Shed lifts the limit on 'rig.Service/UU' (" in caplog.text)
    changes = [dict(point.attributes) for point in _points(reader, "guard.server.limit_changes")]
    assert {change["guard.change"] for change in changes} == {"started", "ended"}
    assert changes[0].keys() == {*named, "rpc.system.name", "guard.change", "guard.evidence"}
