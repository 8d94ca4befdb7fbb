"""What an aio caller sees of `intercept`, beside the plain channel and the interceptors."""

import asyncio
import gc
import weakref

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from interceptors import Bulkhead, ClientGuard, ClientPolicy, Retry, deadline
from interceptors._aio import status
from interceptors._private import grpcio
from tests.support.components import eventually
from tests.support.rig import FACTORIES, WAIT, Code, Rig, aio_interceptors, failing, path

ONE_SLOT = {"*": ClientPolicy(bulkhead=Bulkhead(1))}
plain_and_wrapped = pytest.mark.parametrize("way", ["plain", "intercept"])
every_way = pytest.mark.parametrize("way", ["plain", "intercept", "aio_interceptors"])


@pytest.fixture
def rig():
    with Rig("aio", "sync") as rig:
        yield rig


def connect(way, server, guard=None, interceptors=()):
    """`interceptors` come before the guard's own, and beneath the wrapper."""
    guard = guard or ClientGuard()
    interceptors = [*interceptors, *(guard.aio_interceptors() if way == "aio_interceptors" else ())]
    channel = grpc.aio.insecure_channel(server.target, interceptors=interceptors)
    return guard.intercept(channel) if way == "intercept" else channel


def in_use(guard):
    return guard.snapshot()["compartments"]["rig.Service"]["in_use"]


@plain_and_wrapped
def test_a_message_may_be_changed_once_it_is_written(rig, way):
    server = rig.server(lambda visit: b"".join(visit.requests))

    async def main():
        async with connect(way, server) as channel:
            call, message = channel.stream_unary(path("SU"), request_serializer=bytes)(), bytearray(1)
            for message[0] in b"123456":
                await call.write(message)
            await call.done_writing()
            return await call

    assert rig.run(main()) == b"123456"


@plain_and_wrapped
def test_a_late_write_and_a_second_read_raise(rig, way):
    release = rig.event()
    server = rig.server(lambda visit: release.wait(WAIT) and failing(Code.NOT_FOUND)(visit))

    async def main():
        async with connect(way, server) as channel:
            call = channel.stream_stream(path("SS"))(timeout=100)
            await call.write(b"one")
            await call.done_writing()
            with pytest.raises(asyncio.InvalidStateError, match="half closed"):
                await call.write(b"two")
            assert 50 < call.time_remaining() <= 100
            release.set()
            for _ in range(2):
                with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
                    await call.read()

    rig.run(main())


@every_way
def test_giving_up_on_the_code_leaves_the_call_running(rig, way):
    handler, release = rig.holding()
    server = rig.server(handler)

    async def main():
        async with connect(way, server) as channel:
            call = channel.unary_unary(path("UU"))(b"")
            await asyncio.to_thread(server.visited, 1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call.code(), 0.01)
            release.set()
            return await call

    assert rig.run(main()) == b"ok"


@plain_and_wrapped
@pytest.mark.parametrize("shape", ["UU", "US"])
def test_cancelling_or_closing_right_after_the_call(rig, way, shape):
    server = rig.server()

    async def main():
        channel = connect(way, server)
        stub = (channel.unary_unary if shape == "UU" else channel.unary_stream)(path(shape))
        first, second = stub(b""), stub(b"")
        assert first.cancel() and first.cancelled() and not first.cancel()
        await channel.close()
        assert second.cancelled() or grpcio.DROPPING_CANCELS  # an older grpcio does not know its calls
        with pytest.raises(grpc.aio.UsageError):
            stub(b"")

    rig.run(main())


@plain_and_wrapped
def test_a_call_just_before_a_graceful_close_is_answered(rig, way):
    server = rig.server()

    async def main():
        channel = connect(way, server)
        call = channel.unary_unary(path("UU"))(b"")
        await channel.close(grace=WAIT)
        return await call

    assert rig.run(main()) == b"ok"


def test_a_graceful_close_serves_the_queue_too(rig):
    server = rig.server()

    async def main():
        channel = connect("intercept", server, ClientGuard(ONE_SLOT))
        calls = [channel.unary_unary(path("UU"))(b"") for _ in range(3)]
        await channel.close(grace=WAIT)
        return [await call for call in calls]

    assert rig.run(main()) == [b"ok"] * 3


@every_way
def test_writing_works_with_an_interceptor_that_returns_its_own_responses(rig, way):
    server = rig.server(lambda visit: visit.requests)

    async def shouting(continuation, details, requests):
        return (message.upper() async for message in await continuation(details, requests))

    async def main():
        async with connect(way, server, interceptors=aio_interceptors(shouting)) as channel:
            call = channel.stream_stream(path("SS"))()
            await call.write(b"echo")
            await call.done_writing()
            seen = [message async for message in call], await call.code()
            await asyncio.sleep(0)  # an older grpcio's `close` fails if its own task has yet to end
            return seen

    assert rig.run(main()) == ([b"ECHO"], Code.OK)


def test_a_queued_call_sends_its_request_and_writes_as_they_were(rig):
    handler, release = rig.holding()
    server = rig.server(handler)

    async def main():
        async with connect("intercept", server, ClientGuard(ONE_SLOT)) as channel:
            stub, request = channel.unary_unary(path("UU"), request_serializer=bytes), bytearray(b"2")
            calls = [stub(b"1"), stub(request), channel.stream_unary(path("SU"))()]
            request[:] = b"changed"
            asyncio.get_running_loop().call_soon(release.set)
            await calls[2].write(b"3")
            await calls[2].done_writing()
            return [await call for call in calls]

    assert rig.run(main()) == [b"ok"] * 3
    assert sorted(visit.requests for visit in server.visits) == [[b"1"], [b"2"], [b"3"]]


def test_a_call_that_nobody_awaits_is_retried_and_returns_its_slot(rig):
    server = rig.server(failing(Code.UNAVAILABLE, 1))
    policy = ClientPolicy(bulkhead=Bulkhead(1), retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0))
    client = rig.client(server, {"*": policy})

    async def fire():
        client.stub("UU")(b"")

    rig.run(fire())
    gc.collect()
    server.visited(2)
    eventually(lambda: in_use(client.guard) == 0)


def test_a_stream_that_is_dropped_half_read_ends_when_grpcios_own_would_or_if_it_has_a_slot(rig):
    def endless(visit):
        yield b"first"
        visit.ended.wait(WAIT)

    server, guard = rig.server(endless), ClientGuard(ONE_SLOT)

    async def main():
        for way in ("plain", "intercept"):
            async with connect(way, server, guard) as channel:
                await channel.unary_stream(path("US"))(b"").read()
                gc.collect()
                ended = server.visits[-1].ended.wait
                ends = grpcio.DROPPING_CANCELS or way != "plain"
                assert await asyncio.to_thread(ended, WAIT if ends else 0.05) == ends

    rig.run(main())
    eventually(lambda: in_use(guard) == 0)


@pytest.mark.parametrize("way", ["intercept", "aio_interceptors"])
def test_a_coroutine_that_is_closed_as_its_call_ends_returns_the_slot(rig, way):
    hold, release = rig.holding()
    server, guard = rig.server(hold), ClientGuard(ONE_SLOT)

    async def main():
        async with connect(way, server, guard) as channel, asyncio.timeout(WAIT):
            call = channel.unary_unary(path("UU"))(b"")
            await asyncio.to_thread(server.visited, 1)
            awaiting, answered = call.__await__(), asyncio.Event()
            next(awaiting).add_done_callback(lambda _: answered.set())
            release.set()
            await answered.wait()
            awaiting.close()
            assert (await call.code(), in_use(guard)) == (Code.OK, 0)

    rig.run(main())


def test_a_unary_call_leaves_nothing_for_the_collector(rig):
    server = rig.server()

    async def main():
        async with connect("intercept", server) as channel:
            call = channel.unary_unary(path("UU"))(b"")
            rpc = weakref.ref(call._driver.rpc)
            await call
            del call
            await asyncio.sleep(0)
            return rpc()

    gc.disable()
    try:
        assert rig.run(main()) is None
    finally:
        gc.enable()


def test_invalid_metadata_fails_the_call_and_returns_its_slot(rig):
    server, guard = rig.server(), ClientGuard(ONE_SLOT)

    async def error_of(way):
        async with connect(way, server, guard) as channel:
            with pytest.raises(Exception) as caught:
                await channel.unary_unary(path("UU"))(b"", metadata=[("a", 1)])
            return caught.type, way == "plain" or in_use(guard) == 0

    assert rig.run(error_of("intercept")) == rig.run(error_of("plain"))


def test_an_interceptor_beneath_sees_each_attempt_and_may_answer_by_itself(rig):
    server, seen = rig.server(failing(Code.UNAVAILABLE)), []

    async def beneath(continuation, details, request):
        seen.append(sorted(key for key, _ in details.metadata))
        return b"cached" if len(seen) > 1 else await continuation(details, request)

    async def main():
        guard = ClientGuard({"*": ClientPolicy(retry=Retry(codes=["UNAVAILABLE"], initial_backoff=0))})
        async with connect("intercept", server, guard, aio_interceptors(beneath)) as channel:
            with deadline.after(WAIT):
                return await channel.unary_unary(path("UU"))(b"")

    assert rig.run(main()) == b"cached"
    first, second = seen  # the first answer told the server's time
    assert first == ["x-request-tag"] and second[:2] == ["x-request-attempt", "x-request-deadline"]


def test_generated_stubs_and_channel_state(rig):
    async def main():
        server = grpc.aio.server()
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        plain = grpc.aio.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
        async with ClientGuard().intercept(ClientGuard().intercept(plain)) as channel:
            assert isinstance(channel, grpc.aio.Channel)
            assert channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.IDLE
            await channel.wait_for_state_change(grpc.ChannelConnectivity.IDLE)
            await channel.channel_ready()
            stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
            answers = [await stub.Check(request), await stub.Watch(request).read()]
            assert grpcio.loop_of(channel) is plain._loop
            assert channel._unary_unary_interceptors is plain._unary_unary_interceptors
        await server.stop(0)
        return [answer.status for answer in answers], plain.get_state()

    serving = health_pb2.HealthCheckResponse.SERVING
    assert rig.run(main()) == ([serving] * 2, grpc.ChannelConnectivity.SHUTDOWN)


def test_a_call_may_be_made_before_the_loop_runs(rig):
    server = rig.server()

    def main():
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            channel = connect("intercept", server, ClientGuard(ONE_SLOT))
            calls = [channel.unary_unary(path("UU"))(b"") for _ in range(2)]
            responses = [loop.run_until_complete(call) for call in calls]
            loop.run_until_complete(channel.close())
            return responses

    assert rig.threads.submit(main).result(WAIT) == [b"ok"] * 2


def test_closing_the_channel_beneath_ends_calls_without_a_retry(rig):
    server = rig.server(rig.holding()[0])
    policy = ClientPolicy(bulkhead=Bulkhead(1), retry=Retry(codes=["CANCELLED"], initial_backoff=0))
    guard = ClientGuard({"*": policy})

    async def main():
        plain = connect("plain", server)
        calls = [guard.intercept(plain).unary_unary(path("UU"))(b"") for _ in range(2)]
        await asyncio.to_thread(server.visited, 1)
        await plain.close()
        return [(await call.code(), call.cancelled()) for call in calls]

    assert rig.run(main()) == [(Code.CANCELLED, True)] * 2
    eventually(lambda: in_use(guard) == 0)
    assert guard.snapshot()["methods"]["rig.Service/UU"]["retries"] == 0


def test_a_crash_beneath_ends_a_call_that_nobody_awaits(rig):
    async def broken(*_):
        raise RuntimeError("a bug")

    async def main():
        async with connect("intercept", server, guard, aio_interceptors(broken)) as channel:
            with pytest.raises(RuntimeError, match="a bug"):
                await channel.unary_unary(path("UU"))(b"").code()

    server, guard = rig.server(), ClientGuard(ONE_SLOT)
    rig.run(main())
    assert in_use(guard) == 0


@pytest.mark.parametrize("way", ["intercept", "aio_interceptors"])
@pytest.mark.parametrize("shape", ["UU", "US", "SU", "SS"])
def test_a_loop_that_ends_with_calls_open_leaves_no_slot(rig, way, shape):
    def handler(visit):
        visit.context.send_initial_metadata(())
        return holding(visit)

    holding, guard, kept = rig.holding()[0], ClientGuard(ONE_SLOT), []
    server = rig.server(handler)

    async def main():
        channel = connect(way, server, guard)
        stub = getattr(channel, FACTORIES[shape])(path(shape))
        kept.extend(stub(b"" if shape[0] == "U" else [b""]) for _ in range(2))
        await (asyncio.to_thread(server.visited, 1) if shape == "UU" else kept[0].initial_metadata())

    rig.threads.submit(asyncio.run, main()).result(WAIT)
    eventually(
        lambda: guard.snapshot()["compartments"]["rig.Service"] == {"in_use": 0, "limit": 1, "waiting": 0}
    )


@every_way
@pytest.mark.parametrize("shape", ["UU", "US"])
def test_a_failed_write_that_a_server_passes_on_holds_up_no_call(rig, way, shape, monkeypatch):
    monkeypatch.setattr(status, "_PAUSES", (10 * WAIT,))
    server = rig.server(lambda visit: visit.context.abort(Code.INTERNAL, grpcio._FAILED_WRITE))

    async def main():
        async with connect(way, server) as channel, asyncio.timeout(WAIT):
            call = getattr(channel, FACTORIES[shape])(path(shape))(b"")
            with pytest.raises(grpc.aio.AioRpcError, match="INTERNAL"):
                await (call if shape == "UU" else call.read())

    rig.run(main())


@pytest.mark.parametrize("shape", ["UU", "US", "SU", "SS"])
@pytest.mark.parametrize("operation", ["read", "wait_for_connection"])
def test_a_task_cancelled_as_it_makes_a_call_holds_no_slot(rig, shape, operation):
    server, guard = rig.server(), ClientGuard(ONE_SLOT)

    async def make(channel):
        stub = getattr(channel, FACTORIES[shape])(path(shape))
        calls.append(call := stub(iter([b""]) if shape[0] == "S" else b""))
        asyncio.current_task().cancel()  # takes effect at the next await, before grpcio's task has started
        if operation == "wait_for_connection":
            await call.wait_for_connection()
        await (call if shape[1] == "U" else call.read())

    async def main():
        async with connect("intercept", server, guard) as channel:
            await asyncio.wait([asyncio.create_task(make(channel))])
            if goes_on and shape == "SS":
                await calls[0].read()
            ended = await asyncio.wait_for(calls[0].code(), WAIT)
            await asyncio.to_thread(eventually, lambda: in_use(guard) == 0)
            return ended

    calls = []
    goes_on = shape[0] == "S" and operation == "wait_for_connection"  # as with no guard
    assert rig.run(main()) is (Code.OK if goes_on else Code.CANCELLED)
