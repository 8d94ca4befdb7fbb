"""Pins what interceptors/_private/grpcio.py lists. A `test_grpcio_` test fails when grpcio changes."""

import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2_grpc

from interceptors import (
    Breaker,
    Bulkhead,
    ClientGuard,
    ClientPolicy,
    RateLimit,
    ServerGuard,
    ServerPolicy,
    deadline,
    refusal,
)
from interceptors._private import grpcio
from interceptors._server.handlers import with_behavior
from interceptors.testing import ManualClock
from tests.support.components import eventually
from tests.support.rig import WAIT, Code, Rig

unary = grpc.unary_unary_rpc_method_handler


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def start(rig, handler, interceptors=(), pool=None, *, aio=False):
    """A server with one method, `/a.B/C`. Returns its address."""
    pool = pool or ThreadPoolExecutor(4)
    services = [grpc.method_handlers_generic_handler("a.B", {"C": handler})]

    async def listen():
        server = (grpc.aio.server if aio else grpc.server)(pool, services, interceptors)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start() if aio else server.start()
        rig.stack.callback(lambda: rig.run(server.stop(0)) if aio else server.stop(0).wait(WAIT))
        return f"127.0.0.1:{port}"

    return rig.run(listen())


def serve(rig, *arguments, **options):
    return rig.stack.enter_context(grpc.insecure_channel(start(rig, *arguments, **options)))


def call(channel, **options):
    return channel.unary_unary("/a.B/C")(b"", **options)


class Intercept(grpc.ServerInterceptor):
    def __init__(self, change):
        self._change = change

    def intercept_service(self, continuation, details):
        return self._change(continuation(details))


class AioIntercept(grpc.aio.ServerInterceptor):
    def __init__(self, change):
        self._change = change

    async def intercept_service(self, continuation, details):
        return self._change(await continuation(details))


class SubmitOnly(ThreadPoolExecutor):
    def __init__(self):
        self.submitted_on = []

    def submit(self, function, /, *arguments):
        self.submitted_on.append(threading.current_thread())
        future = Future()
        threading.Thread(target=lambda: future.set_result(function(*arguments)), name="chosen").start()
        return future


# The choice of a pool


def test_grpcio_submits_to_the_handlers_pool_on_the_thread_that_intercepted(rig):
    def behavior(request, context):
        return threading.current_thread().name.encode()

    pool, intercepted_on = SubmitOnly(), []
    grpcio.direct(behavior, None, pool)
    note = Intercept(lambda handler: intercepted_on.append(threading.current_thread()) or handler)
    assert call(serve(rig, unary(behavior), [note])) == b"chosen"
    assert pool.submitted_on == intercepted_on


@pytest.mark.parametrize("cured", [False, True])
def test_the_cap_holds_if_the_pool_is_ignored(rig, monkeypatch, caplog, cured):
    monkeypatch.setattr(grpcio, "direct", lambda *arguments: None)
    policies, release, inside = {"*": ServerPolicy(bulkhead=Bulkhead(1, 1))}, rig.event(), []
    guard = ServerGuard(policies, clock=ManualClock())  # a queue that ages refuses its stalest call instead
    handler = unary(lambda request, context: inside.append(1) or (release.wait(WAIT) and b"ok"))
    channel = serve(rig, handler, [guard.interceptor()], guard.executor(1) if cured else None)
    calls = [channel.unary_unary("/a.B/C").future(b"") for _ in range(2)]
    eventually(lambda: inside and guard.snapshot()["compartments"]["a.B"]["waiting"])
    assert channel.unary_unary("/a.B/C").future(b"").code() is Code.RESOURCE_EXHAUSTED
    assert len(inside) == 1
    release.set()
    assert [each.result(WAIT) for each in calls] == [b"ok", b"ok"]
    assert ("guard.executor" in caplog.text) is not cured


# Handlers that push their responses


def pushing(request, context, send=None):
    if send is None:
        return iter([b"pulled"])
    send(b"pushed")
    return send(None)


pushing.experimental_non_blocking = True


def responses(rig, *interceptors):
    channel = serve(rig, grpc.unary_stream_rpc_method_handler(pushing), interceptors)
    return list(channel.unary_stream("/a.B/C")(b"", timeout=WAIT))


def test_grpcio_gives_a_non_blocking_handler_a_third_argument(rig):
    assert responses(rig) == [b"pushed"]


def test_a_non_blocking_handler_works_whether_or_not_the_mark_is_read(rig, monkeypatch):
    assert responses(rig, ServerGuard().interceptor()) == [b"pushed"]
    monkeypatch.setattr(grpcio, "direct", lambda *arguments: None)
    assert responses(rig, ServerGuard().interceptor()) == [b"pulled"]


# Channels


class Recorder:
    def __init__(self):
        self.calls = []

    def __getattr__(self, shape):
        return lambda *arguments, **named: self.calls.append((arguments, named))


def test_grpcio_stubs_pass_a_private_argument():
    health_pb2_grpc.HealthStub(channel := Recorder())
    expected = {"request_serializer", "response_deserializer", "_registered_method"}
    assert {frozenset(named) for _, named in channel.calls} == {frozenset(expected)}


@pytest.mark.parametrize("shape", ["unary_unary", "unary_stream", "stream_unary", "stream_stream"])
def test_a_guarded_channel_passes_on_arguments_that_it_does_not_know(shape):
    getattr(ClientGuard().intercept(channel := Recorder()), shape)("/a.B/C", 1, 2, 3, _new=4)
    assert channel.calls == [(("/a.B/C", 1, 2, 3), {"_new": 4})]


def write_through(rig, *interceptors):
    async def write(target):
        async with grpc.aio.insecure_channel(target, interceptors=interceptors) as channel:
            stream = channel.stream_unary("/rig.Service/SU")()
            await stream.write(b"hello")
            await stream.done_writing()
            return await stream

    return rig.run(write(rig.server(guard=None).target))


def test_grpcio_reads_one_private_attribute_of_an_interceptors_call(rig):
    read = set()

    class Spy:
        def __init__(self, call):
            self.call = call

        def __getattr__(self, name):
            read.add(name)
            return getattr(self.call, name)

        def __await__(self):
            return self.call.__await__()

    class Spying(grpc.aio.StreamUnaryClientInterceptor):
        async def intercept_stream_unary(self, continuation, details, requests):
            return Spy(await continuation(details, requests))

    assert write_through(rig, Spying()) == b"ok"
    assert {name for name in read if name.startswith("_")} == {"_done_writing_flag"}


def test_a_guarded_aio_call_lends_the_attributes_of_grpcios(rig):
    flags = []

    class Outer(grpc.aio.StreamUnaryClientInterceptor):
        async def intercept_stream_unary(self, continuation, details, requests):
            guarded = await continuation(details, requests)
            flags.append((guarded._done_writing_flag, guarded._request_serializer))
            return guarded

    assert write_through(rig, Outer(), *ClientGuard().aio_interceptors()) == b"ok"
    assert flags == [(False, None)]


def unserializable(channel):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/a.B/C", request_serializer=lambda request: 1 / 0)(b"")
    return caught.value


def test_grpcio_names_a_request_that_cannot_be_serialized(rig):
    error = unserializable(serve(rig, unary(pushing)))
    assert (error.code(), grpcio.is_callers_fault(error)) == (Code.INTERNAL, True)


@pytest.mark.parametrize(("recognised", "state"), [(True, "closed"), (False, "open")])
def test_a_request_that_cannot_be_serialized_at_worst_counts_as_a_failure(
    rig, monkeypatch, recognised, state
):
    if not recognised:
        monkeypatch.setattr(grpcio, "is_callers_fault", lambda error: False)
    guard = ClientGuard({"*": ClientPolicy(breaker=Breaker(consecutive_failures=1, open_for=600))})
    assert unserializable(guard.intercept(serve(rig, unary(pushing)))).code() is Code.INTERNAL
    assert guard.breaker("a.B/C").current_state == state


def failed_write(rig):
    """Has a server end guarded calls during a write, until one fails. Returns grpcio's error and ours."""

    def behavior(requests, context):
        context.send_initial_metadata(())
        context.abort(Code.NOT_FOUND, "the server's own")

    async def write(target):
        async with ClientGuard().intercept(grpc.aio.insecure_channel(target)) as channel:
            for _ in range(200):
                stream = channel.stream_unary("/a.B/C")()
                try:
                    while True:
                        await stream.write(bytes(4_000_000))
                except grpc.aio.AioRpcError as error:
                    own = error.__context__ if isinstance(error.__context__, grpc.RpcError) else error
                    if own.code() is Code.INTERNAL:
                        return own, error
                except asyncio.InvalidStateError:  # the status came between two writes
                    pass
        pytest.fail("no write failed")

    return rig.run(write(start(rig, grpc.stream_unary_rpc_method_handler(behavior))))


def test_grpcio_names_a_failed_write_and_still_gives_the_servers_status(rig):
    for _ in range(10):  # either status can come first
        error, found = failed_write(rig)
        assert grpcio.is_failed_write(error)
        assert (found.code(), found.details()) == (Code.NOT_FOUND, "the server's own")


def test_a_failed_write_that_is_not_recognised_stays_grpcios_error(rig, monkeypatch):
    monkeypatch.setattr(grpcio, "is_failed_write", lambda error: False)
    error, found = failed_write(rig)
    assert found is error


# What a handler runs in


def test_grpcio_runs_each_sync_call_in_a_new_context(rig):
    variable = contextvars.ContextVar("left behind", default=b"new")

    def behavior(request, context):
        found = variable.get()
        variable.set(b"reused")
        return found

    channel = serve(rig, unary(behavior), pool=ThreadPoolExecutor(1))
    assert [call(channel), call(channel)] == [b"new", b"new"]


def test_a_reused_context_passes_no_deadline_on(rig):
    shared = contextvars.Context()
    reuse = Intercept(lambda handler: unary(lambda *arguments: shared.run(handler.unary_unary, *arguments)))
    handler = unary(lambda request, context: b"none" if deadline.remaining() is None else b"some")
    channel = serve(rig, handler, [reuse, ServerGuard().interceptor()])
    assert [call(channel, timeout=600), call(channel)] == [b"some", b"none"]


def test_grpcio_tells_a_sync_handler_its_status_and_a_huge_time_for_no_deadline(rig):
    def behavior(request, context):
        seen.append((context.code(), context.trailing_metadata(), context.time_remaining() > 1e9))
        context.set_code(Code.OK)
        context.set_trailing_metadata((("a", "b"),))
        seen.append((context.code(), context.trailing_metadata()))
        return b""

    seen = []
    call(serve(rig, unary(behavior)))
    assert seen == [(None, None, True), (Code.OK, (("a", "b"),))]


@pytest.mark.parametrize("change", ["code", "trailers", "cancel"])
def test_grpcio_keeps_a_sync_calls_status_and_activity_in_its_state(rig, change):
    def behavior(request, context):
        before = grpcio.is_untouched(context), grpcio.is_untouched(SimpleNamespace(_state=context._state))
        if change == "code":
            context.set_code(Code.OK)
        elif change == "trailers":
            context.set_trailing_metadata((("a", "b"),))
        else:
            context.cancel()
            eventually(lambda: not context.is_active())
        seen.set_result((*before, grpcio.is_untouched(context)))
        return b""

    seen = Future()
    serve(rig, unary(behavior)).unary_unary("/a.B/C").future(b"").exception()
    assert seen.result(WAIT) == (True, False, False)


def test_grpcio_sends_a_view_of_metadata_and_an_interceptor_added_later_gets_the_usual_kind(rig):
    class Beneath(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, continuation, details, request):
            kinds.append(type(details.metadata))
            return await continuation(details, request)

    async def calls():
        async with grpc.aio.insecure_channel(address) as channel:
            plain, guarded = (
                each.unary_unary("/a.B/C") for each in (channel, ClientGuard().intercept(channel))
            )
            before = grpcio.sends_directly(plain), len(await guarded(b""))
            channel._unary_unary_interceptors.append(Beneath())  # as Google's generated clients do
            return before, (grpcio.sends_directly(plain), len(await guarded(b"")))

    address = start(
        rig, unary(lambda _, context: dict(context.invocation_metadata())["x-request-tag"].encode())
    )
    kinds = []
    assert rig.run(calls()) == ((True, 12), (False, 12))
    assert kinds == [grpc.aio.Metadata]


def test_a_context_that_cannot_tell_its_status_changes_no_call(rig):
    class Mute:
        def __init__(self, context):
            self._context = context

        def __getattr__(self, name):
            if name in ("code", "trailing_metadata"):
                raise AttributeError(name)
            return getattr(self._context, name)

    def behavior(request, context):
        context.set_trailing_metadata((("a", "b"),))
        return context.abort(Code.NOT_FOUND, "none") if request else b"ok"

    mute = Intercept(lambda found: unary(lambda request, context: found.unary_unary(request, Mute(context))))
    guard = ServerGuard({"*": ServerPolicy(rate_limit=RateLimit(0.001, 2))})
    stub = serve(rig, unary(behavior), [mute, guard.interceptor()]).unary_unary("/a.B/C")
    calls = [(each := stub.future(request), each.code())[0] for request in (b"", b"fail", b"")]
    assert [each.code() for each in calls] == [Code.OK, Code.NOT_FOUND, Code.RESOURCE_EXHAUSTED]
    assert [each.trailing_metadata() for each in calls[:2]] == [(("a", "b"),)] * 2
    assert refusal(calls[2]).reason == "rate_limited"


@pytest.mark.parametrize("aio", [False, True])
def test_grpcio_takes_any_object_with_a_handlers_fields(rig, aio):
    fields = SimpleNamespace(**unary(None)._asdict())
    assert call(serve(rig, with_behavior(fields, lambda request, context: b"ok"), aio=aio)) == b"ok"


def test_grpcio_runs_an_aio_interceptor_and_its_handler_in_one_task(rig):
    async def behavior(request, context):
        return b"same" if tasks == [asyncio.current_task()] else b"another"

    tasks = []
    note = AioIntercept(lambda handler: tasks.append(asyncio.current_task()) or handler)
    assert call(serve(rig, unary(behavior), [note], aio=True)) == b"same"
    eventually(tasks[0].done)
    assert not grpcio.handed_on(tasks[0])


@pytest.mark.parametrize("streams", [False, True])
def test_a_plain_handler_runs_under_its_cap_if_the_interceptors_have_their_own_task(rig, streams):
    class OwnTask(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            return await asyncio.ensure_future(continuation(details))

    def in_use():
        return guard.snapshot()["compartments"]["a.B"]["in_use"]

    def behavior(request, context):
        return iter([b"%d" % in_use()]) if streams else b"%d" % in_use()

    guard = ServerGuard({"*": ServerPolicy(bulkhead=Bulkhead(1), rate_limit=RateLimit(1000, per="peer"))})
    make = grpc.unary_stream_rpc_method_handler if streams else unary
    handler = make(behavior, request_deserializer=int)
    channel = serve(rig, handler, [OwnTask(), guard.aio_interceptor()], aio=True)
    stub = channel.unary_stream("/a.B/C")
    assert list(stub(b"7", timeout=WAIT)) == [b"1"]
    assert stub(b"no number", timeout=WAIT).code() is Code.UNKNOWN
    eventually(lambda: gc.collect() >= 0 and in_use() == 0)


def test_grpcio_lets_go_of_a_handler_that_it_never_calls(rig):
    def fresh(_):
        handler = unary(lambda request, context: b"", request_deserializer=lambda data: 1 / 0)
        weakref.finalize(handler.unary_unary, freed.set)
        return handler

    freed = threading.Event()
    channel = serve(rig, unary(None), [Intercept(fresh)])
    assert channel.unary_unary("/a.B/C").future(b"").code() is Code.INTERNAL
    # The serving thread holds on to its latest call.
    eventually(lambda: channel.unary_unary("/a.B/C").future(b"").code() and (gc.collect(), freed.is_set())[1])


def test_grpcio_tells_an_aio_interceptor_the_deadline_the_peer_and_the_pool(rig):
    def note(handler):
        context, found = grpcio.aio_call(asyncio.current_task())
        seen.append((context.time_remaining(), context.peer(), found))
        return handler

    seen, pool = [], ThreadPoolExecutor(1)
    call(serve(rig, unary(lambda request, context: b""), [AioIntercept(note)], pool, aio=True), timeout=600)
    assert seen == [(pytest.approx(600, rel=0.1), seen[0][1], pool)]
    assert seen[0][1].startswith("ipv4:127.0.0.1:")
