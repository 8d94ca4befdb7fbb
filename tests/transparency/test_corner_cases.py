"""What the random scripts cannot reach."""

import asyncio
import itertools

import grpc

from interceptors import Bulkhead, ServerGuard, ServerPolicy, deadline
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, Rig


def test_a_detached_call_does_not_forward_the_requests_deadline(rig):
    leaf = rig.server()
    client = rig.client(leaf)
    with deadline.detached():
        outcome = client.call(metadata=(("x-request-deadline", "1700000000000000"), ("a", "b")))
    assert outcome.code is Code.OK
    assert leaf.visits[0].metadata.keys() == {"a", "user-agent", "x-request-tag"}


def test_a_plain_generator_whose_caller_left_returns_its_slot():
    """grpcio's thread stays blocked, handing over a response that nobody will take."""
    with Rig("sync", "plain") as rig:
        policies = {"*": ServerPolicy(bulkhead=Bulkhead(1))}
        server = rig.server(lambda visit: itertools.repeat(b"more"), policies)
        client = rig.client(server, guard=None)
        for _ in range(5):
            stream = client.stub("US")(b"")
            assert next(stream) == b"more"
            stream.cancel()
            server.reaches(0)
            assert server.inside == 0
        rig.run(_unblock_grpcio())


async def _unblock_grpcio():
    """Its threads would otherwise keep the interpreter from exiting."""
    for _ in range(20):
        await asyncio.sleep(0.025)
        for task in asyncio.all_tasks():
            if task.get_coro().__qualname__ == "Queue.put":
                task.cancel()


def test_an_async_generator_holds_its_slot_while_it_cleans_up():
    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1))})

    def in_use():
        return guard.snapshot()["compartments"]["a.B"]["in_use"]

    async def main():
        cleaning, cleaned = asyncio.Event(), asyncio.Event()

        async def endless(request, context):
            try:
                while True:
                    yield b"more"
            finally:
                cleaning.set()
                await cleaned.wait()

        service = grpc.method_handlers_generic_handler(
            "a.B", {"C": grpc.unary_stream_rpc_method_handler(endless)}
        )
        server = grpc.aio.server(handlers=[service], interceptors=[guard.aio_interceptor()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                await channel.unary_stream("/a.B/C")(b"").read()
            await asyncio.wait_for(cleaning.wait(), WAIT)
            assert in_use() == 1
            cleaned.set()
            await asyncio.to_thread(eventually, lambda: in_use() == 0)
        finally:
            cleaned.set()
            await server.stop(0)

    with Rig() as rig:
        rig.run(main())
