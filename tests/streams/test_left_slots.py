"""The client bulkhead slot of an aio call that its caller cancels, or stops reading."""

import asyncio
import contextlib
import gc
import sys

import grpc
import pytest

from interceptors import Bulkhead, ClientGuard, ClientPolicy, Resume, ServerGuard
from interceptors._private import grpcio
from tests.streams.tools import handlers, serve
from tests.support.components import eventually
from tests.support.rig import WAIT, Rig, path


@pytest.fixture
def rig():
    with Rig("aio", "sync") as rig:
        yield rig


def connect(server, guard):
    return guard.intercept(grpc.aio.insecure_channel(server.target))


def in_use(guard):
    return guard.snapshot()["compartments"]["rig.Service"]["in_use"]


def never_ending(visit):
    yield from (b"first", b"second")
    visit.ended.wait(3 * WAIT)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("resume", [None, Resume(lambda request, last: request)])
@pytest.mark.parametrize("leaves", ["read", "iterate", "cancel"])
def test_the_next_call_gets_the_slot_of_a_stream_that_was_left(rig, no_collector, leaves, resume):
    """A refusal gives the loop no turn, so the slot must not wait for one, nor for the collector."""
    server = rig.server(never_ending)
    guard = ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(1, max_queue=0), resume=resume)})

    async def first(channel):
        stream = channel.unary_stream(path("US"))(b"")
        if leaves == "iterate":
            async for message in stream:
                return message
        message = await stream.read()
        if leaves == "cancel":
            stream.cancel()
        return message

    async def main():
        async with connect(server, guard) as channel:
            return [await first(channel) for _ in range(3)]

    assert rig.run(main()) == [b"first"] * 3
    eventually(lambda: in_use(guard) == 0)


def test_a_stream_with_a_slot_lives_as_long_as_its_caller_has_any_part_of_it(rig):
    server, guard = (
        rig.server(lambda visit: [b"a", b"b", b"c"]),
        ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(1))}),
    )

    async def main():
        async with connect(server, guard) as channel:
            stub = channel.unary_stream(path("US"))
            stream = stub(b"")
            got = [await anext(aiter(stream)), await anext(aiter(stream))]
            last = asyncio.ensure_future(anext(aiter(stream)))
            del stream
            got.append(await last)
            async with contextlib.aclosing(aiter(stub(b""))) as messages:
                return got + [message async for message in messages]

    assert rig.run(main()) == [b"a", b"b", b"c"] * 2


@pytest.mark.skipif(grpcio.DROPPING_CANCELS, reason="this grpcio cancels a dropped stream itself")
def test_an_observing_bulkhead_leaves_a_dropped_stream_running(rig):
    server = rig.server(never_ending)
    guard = ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(1), enforce=False)})

    async def main():
        async with connect(server, guard) as channel:
            await channel.unary_stream(path("US"))(b"").read()
            gc.collect()
            await asyncio.sleep(0)
            return in_use(guard), server.visits[0].ended.is_set()

    assert rig.run(main()) == (1, False)


@pytest.mark.parametrize("leaves", ["read", "iterate"])
@pytest.mark.parametrize(
    "settings", [{}, {"bulkhead": Bulkhead(1)}, {"resume": Resume(lambda request, last: request)}]
)
def test_a_two_way_stream_that_was_left_finishes_its_upload(rig, leaves, settings):
    got, sent = [], [b"%d" % number for number in range(5)]

    def take(requests, context):
        yield b"ready"
        for request in requests:
            got.append(request)

    _, target = serve(rig, ServerGuard(), handlers(SS=take))
    guard = ClientGuard({"*": ClientPolicy(**settings)})

    async def requests(left):
        yield sent[0]
        await left.wait()
        for request in sent[1:]:
            yield request
        await asyncio.to_thread(eventually, lambda: got == sent)  # an older grpcio cancels once it ends

    async def leave(stream):
        if leaves == "read":
            return await stream.read()
        async for message in stream:
            return message

    async def main():
        async with guard.intercept(grpc.aio.insecure_channel(target)) as channel:
            left = asyncio.Event()
            assert await leave(channel.stream_stream(path("SS"))(requests(left))) == b"ready"
            gc.collect()
            left.set()
            await asyncio.to_thread(eventually, lambda: got == sent)

    rig.run(main())


def test_a_stream_that_was_left_gives_the_loop_no_generator_to_close(rig, no_collector):
    server, guard = rig.server(never_ending), ClientGuard({"*": ClientPolicy(bulkhead=Bulkhead(1))})

    async def main():
        hooks, dropped = sys.get_asyncgen_hooks(), []
        sys.set_asyncgen_hooks(hooks.firstiter, dropped.append)
        try:
            async with connect(server, guard) as channel:
                async for _ in channel.unary_stream(path("US"))(b""):
                    break
        finally:
            sys.set_asyncgen_hooks(*hooks)
        return [each.__name__ for each in dropped]

    assert "_read_all" not in rig.run(main())
