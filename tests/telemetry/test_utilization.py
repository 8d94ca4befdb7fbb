"""`guard.server.utilization` rises with each kind of load, while nothing is refused."""

import time

import grpc
import pytest

from interceptors import Bulkhead, ServerGuard, ServerPolicy, Shed
from interceptors._telemetry import utilization
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, Rig


@pytest.fixture(autouse=True)
def short_memory(monkeypatch):
    monkeypatch.setattr(utilization, "_MEMORY", 0.3)


def reading(sdk):
    [point] = sdk.metrics()["guard.server.utilization"].data.data_points
    return point.value


@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("sync", ServerPolicy()),
        ("sync", ServerPolicy(shed=Shed())),
        ("plain", ServerPolicy()),
        ("sync", ServerPolicy(bulkhead=Bulkhead(4))),
        ("aio", ServerPolicy(bulkhead=Bulkhead(4))),
    ],
)
def test_it_follows_the_threads_or_slots_in_use(sdk, kind, policy):
    with Rig("sync", kind) as rig:
        handler, release = rig.holding()
        workers = 64 if isinstance(policy.bulkhead, Bulkhead) else 4
        server = rig.server(handler, {"*": policy}, workers=workers, **sdk.providers)
        client, calls = rig.client(server), []
        for count in (1, 2, 3):
            calls.append(client.start(timeout=3 * WAIT))
            server.visited(count)
            eventually(lambda count=count: reading(sdk) == pytest.approx(count / 4, abs=0.01))
        release.set()
        assert [call.result().code for call in calls] == [Code.OK] * 3
        eventually(lambda: reading(sdk) < 0.1)


def test_one_call_can_fill_the_interpreter(sdk):
    def compute(visit):
        while not over:
            pass
        return b""

    over = []
    with Rig() as rig:
        server = rig.server(compute, workers=64, **sdk.providers)
        fills(sdk, rig.client(server).start(timeout=3 * WAIT), over)


def test_one_call_that_blocks_fills_the_loop(sdk):
    async def block(request, context):
        while not over:
            time.sleep(0.01)
        return b""

    async def serve():
        handler = grpc.method_handlers_generic_handler(
            "a.B", {"C": grpc.unary_unary_rpc_method_handler(block)}
        )
        server = grpc.aio.server(None, [handler], [ServerGuard(**sdk.providers).aio_interceptor()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, f"127.0.0.1:{port}"

    over = []
    with Rig("sync", "aio") as rig:
        server, target = rig.run(serve())
        with grpc.insecure_channel(target) as channel:
            fills(sdk, channel.unary_unary("/a.B/C").future(b"", timeout=3 * WAIT), over)
        rig.run(server.stop(0))


def fills(sdk, call, over):
    try:
        eventually(lambda: "guard.server.utilization" in sdk.metrics() and reading(sdk) > 0.9)
    finally:
        over.append(True)
    call.result()
    eventually(lambda: reading(sdk) < 0.1)
