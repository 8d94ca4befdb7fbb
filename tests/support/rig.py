"""Real servers and channels behind one blocking interface, so that a test is written once for sync and aio.

A server answers every method whose name ends in its shape: UU, US, SU or SS (U unary, S stream; the request
comes first). A test's handler takes a `Visit`, and returns a response or an iterator of them.
"""

import asyncio
import contextlib
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool

from interceptors import ClientGuard, ServerGuard, deadline
from tests.support.components import eventually, wait_until_ready

SHAPES = ("UU", "US", "SU", "SS")
WAIT = 20  # for what must happen: only a failing test takes this long
Code = grpc.StatusCode

FACTORIES = dict(zip(SHAPES, ("unary_unary", "unary_stream", "stream_unary", "stream_stream"), strict=True))


def _declare_idempotent_service():
    file = descriptor_pb2.FileDescriptorProto(name="rig.proto", package="rig", syntax="proto3")
    file.message_type.add(name="Empty")
    service = file.service.add(name="Reads")
    for shape in SHAPES:
        method = service.method.add(name=shape, input_type=".rig.Empty", output_type=".rig.Empty")
        method.options.idempotency_level = descriptor_pb2.MethodOptions.NO_SIDE_EFFECTS
    descriptor_pool.Default().Add(file)


_declare_idempotent_service()


def path(method):
    """`UU` is short for `/rig.Service/UU`."""
    return f"/{method}" if "/" in method else f"/rig.Service/{method}"


def aio_interceptors(intercept):
    """One for each shape, from `async def intercept(continuation, details, request)`."""
    return [
        type(
            name,
            (getattr(grpc.aio, f"{name.title().replace('_', '')}ClientInterceptor"),),
            {f"intercept_{name}": staticmethod(intercept)},
        )()
        for name in FACTORIES.values()
    ]


class Abort(Exception):
    """Raised by a test's handler to have the server's own `context.abort` called."""

    def __init__(self, code, details="aborted", trailers=()):
        self.code, self.details, self.trailers = code, details, trailers


def failing(code, times=None, trailers=()):
    """A handler that aborts its first `times` calls, or all of them."""

    def handler(visit):
        if times is None or visit.number <= times:
            raise Abort(code, f"failure {visit.number}", trailers)
        return b"ok"

    return handler


class Visit:
    """One run of a handler."""

    def __init__(self, server, method, context):
        self.method, self.context = method, context
        self.pairs = [tuple(pair) for pair in context.invocation_metadata()]
        self.metadata = dict(self.pairs)
        self.remaining = deadline.remaining()
        self.native_remaining = context.time_remaining()
        self.thread = threading.current_thread().name
        self.ended = threading.Event()  # the RPC, which may be before the handler
        self.requests = []
        self._server = server

    def __enter__(self):
        server = self._server
        with server.lock:
            server.visits.append(self)
            self.number = len(server.visits)
            server.inside += 1
            server.most_inside = max(server.most_inside, server.inside)
        return self

    def __exit__(self, *error):
        with self._server.lock:
            self._server.inside -= 1

    def responses(self):
        answer = self._server.handler(self)
        yield from [answer] if isinstance(answer, bytes) else answer


def _parse(data):
    if data == b"garbage":
        raise ValueError("does not parse")
    return data


class Server(grpc.GenericRpcHandler):
    def __init__(self, rig, kind, handler, guard, pool, options):
        self.kind, self.handler, self.guard = kind, handler, guard
        self.lock = threading.Lock()
        self.visits, self.inside, self.most_inside = [], 0, 0
        self._rig = rig
        rig.stack.callback(pool.shutdown, wait=False)
        if kind == "sync":
            self.native = grpc.server(pool, [self], [guard.interceptor()] if guard else [], **options)
            port = self.native.add_insecure_port("127.0.0.1:0")
            self.native.start()
        else:

            async def start():
                interceptors = [guard.aio_interceptor()] if guard else []
                self.native = grpc.aio.server(pool, [self], interceptors, **options)
                port = self.native.add_insecure_port("127.0.0.1:0")
                await self.native.start()
                return port

            port = rig.run(start(), contextvars.Context())
        self.target = f"127.0.0.1:{port}"

    def stop(self):
        if self.kind == "sync":
            self.native.stop(0).wait(1)  # grpcio never finishes if a streamed request did not parse
        else:
            self._rig.run(self.native.stop(0))

    def service(self, details):
        method, shape = details.method, details.method[-2:]
        if shape not in SHAPES:
            return None
        make = self._async_behavior if self.kind == "aio" else self._plain_behavior
        factory = getattr(grpc, f"{FACTORIES[shape]}_rpc_method_handler")
        return factory(make(method, shape), request_deserializer=_parse)

    def _plain_behavior(self, method, shape):
        def stream(request, context):
            with Visit(self, method, context) as visit:
                context.add_callback(visit.ended.set)
                visit.requests = list(request) if shape[0] == "S" else [request]
                try:
                    yield from visit.responses()
                except Abort as abort:
                    if abort.trailers:
                        context.set_trailing_metadata(abort.trailers)
                    context.abort(abort.code, abort.details)

        return stream if shape[1] == "S" else lambda *arguments: b"".join(stream(*arguments))

    def _async_behavior(self, method, shape):
        async def stream(request, context):
            with Visit(self, method, context) as visit:
                context.add_done_callback(lambda _: visit.ended.set())
                visit.requests = [each async for each in request] if shape[0] == "S" else [request]
                responses = visit.responses()
                try:
                    while (response := await asyncio.to_thread(next, responses, None)) is not None:
                        yield response
                except Abort as abort:
                    await context.abort(abort.code, abort.details, abort.trailers)

        async def once(request, context):
            return b"".join([response async for response in stream(request, context)])

        return stream if shape[1] == "S" else once

    def compartment(self, name="rig.Service"):
        return self.guard.snapshot()["compartments"].get(name, {"in_use": 0, "limit": None, "waiting": 0})

    def reaches(self, in_use, waiting=0):
        """Waits until the compartment holds this many calls."""
        eventually(lambda: (now := self.compartment())["in_use"] == in_use and now["waiting"] == waiting)

    def visited(self, times):
        eventually(lambda: len(self.visits) >= times)
        return self.visits[times - 1]


@dataclass
class Outcome:
    code: grpc.StatusCode | None = None
    details: str = ""
    messages: list = field(default_factory=list)
    trailers: dict = field(default_factory=dict)
    error: Exception | None = None

    def unwrap(self):
        """The first response; or raises the error, as it would escape a handler."""
        if self.error is not None:
            raise self.error
        return self.messages[0]


class Pending:
    """A call under way."""

    def __init__(self, future, cancel, outcome):
        self._future, self.cancel, self.messages = future, cancel, outcome.messages
        self.done = future.done

    def result(self):
        return self._future.result(WAIT)


class Client:
    def __init__(self, rig, kind, target, guard, options):
        """Of the kinds, `sync` and `aio` use `intercept`. The others are named after the guard's method."""
        self.kind, self.guard, self._rig = "aio" if kind == "aio_interceptors" else kind, guard, rig
        if self.kind == "aio":

            async def connect():
                interceptors = guard.aio_interceptors() if guard and kind != "aio" else None
                channel = grpc.aio.insecure_channel(target, options, interceptors=interceptors)
                await channel.channel_ready()
                return guard.intercept(channel) if guard and kind == "aio" else channel

            self.channel = rig.run(connect())
        else:
            self.channel = grpc.insecure_channel(target, options)
            wait_until_ready(self.channel)
            if guard and kind == "sync":
                self.channel = guard.intercept(self.channel)
            elif guard:
                self.channel = grpc.intercept_channel(self.channel, guard.interceptor())

    def close(self):
        self._rig.run(self.channel.close()) if self.kind == "aio" else self.channel.close()

    def stub(self, method):
        return getattr(self.channel, FACTORIES[method[-2:]])(path(method))

    def compare_clocks(self, server, method="UU"):
        """Calls until the guard knows the server's clock. Returns the seconds by which it may be out."""
        began = time.monotonic()
        eventually(
            lambda: self.call(method, timeout=WAIT) and "x-request-tag" not in server.visits[-1].metadata
        )
        return time.monotonic() - began

    def state(self, method="UU"):
        return self.guard.snapshot()["methods"][path(method)[1:]]

    def call(self, method="UU", request=b"hello", **options):
        if self.kind == "aio" or method[-1] == "S":
            return self.start(method, request, **options).result()
        request = iter([request]) if method[-2] == "S" else request
        try:
            response, call = self.stub(method).with_call(request, **options)
        except grpc.RpcError as error:
            return Outcome(error.code(), error.details(), [], dict(error.trailing_metadata() or ()), error)
        return Outcome(call.code(), call.details(), [response], dict(call.trailing_metadata() or ()))

    def start(self, method="UU", request=b"hello", **options):
        """`request` is bytes, or an iterator of them for a request stream."""
        request = iter([request]) if method[-2] == "S" and isinstance(request, bytes) else request
        outcome, streams = Outcome(), method[-1] == "S"
        if self.kind == "aio":

            async def begin():
                return self.stub(method)(request, **options)

            call, loop = self._rig.run(begin()), self._rig.loop
            future = asyncio.run_coroutine_threadsafe(_follow_aio(call, streams, outcome), loop)
            return Pending(future, lambda: loop.call_soon_threadsafe(call.cancel), outcome)
        call = (self.stub(method) if streams else self.stub(method).future)(request, **options)
        return Pending(self._rig.threads.submit(_follow, call, streams, outcome), call.cancel, outcome)


def _follow(call, streams, outcome):
    try:
        for message in call if streams else [call.result()]:
            outcome.messages.append(message)
    except (grpc.RpcError, grpc.FutureCancelledError) as error:
        outcome.error = error
    outcome.code, outcome.details = call.code(), call.details()
    outcome.trailers = dict(call.trailing_metadata() or ())
    return outcome


async def _follow_aio(call, streams, outcome):
    try:
        if streams:
            async for message in call:
                outcome.messages.append(message)
        else:
            outcome.messages.append(await call)
    except (grpc.RpcError, asyncio.CancelledError) as error:
        outcome.error = error
    outcome.code, outcome.details = await call.code(), await call.details()
    outcome.trailers = dict(iter(await call.trailing_metadata() or ()))
    return outcome


class Rig:
    """Makes servers and clients of the given kinds, and closes them all."""

    def __init__(self, client_kind="sync", server_kind="sync", new_loop=asyncio.new_event_loop):
        self.client_kind, self.server_kind = client_kind, server_kind
        self.stack = contextlib.ExitStack()
        self.threads = ThreadPoolExecutor(128)
        self.loop = new_loop()
        self.loop.set_default_executor(self.threads)
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._events = []

    def run(self, coroutine, context=None):
        """Runs it on the loop, under the caller's deadline and priority."""
        context = contextvars.copy_context() if context is None else context
        return context.run(asyncio.run_coroutine_threadsafe, coroutine, self.loop).result(3 * WAIT)

    def event(self):
        """An event that is set at the end of the test at the latest."""
        self._events.append(threading.Event())
        return self._events[-1]

    def holding(self):
        """A handler that waits for an event, and that event."""
        release = self.event()
        return lambda visit: b"ok" if release.wait(3 * WAIT) else b"never released", release

    def server(self, handler=lambda visit: b"ok", policies=None, *, kind=None, workers=16, **settings):
        """`guard=None` leaves it unguarded. `pool` and `native` go to grpcio, and the rest to the guard."""
        native = settings.pop("native", {})
        pool = settings.pop("pool", None) or ThreadPoolExecutor(workers, thread_name_prefix="own-pool")
        guard = settings["guard"] if "guard" in settings else ServerGuard(policies, **settings)
        server = Server(self, kind or self.server_kind, handler, guard, pool, native)
        self.stack.callback(server.stop)
        return server

    def client(self, server, policies=None, *, kind=None, options=(), **settings):
        guard = settings["guard"] if "guard" in settings else ClientGuard(policies, **settings)
        client = Client(self, kind or self.client_kind, getattr(server, "target", server), guard, options)
        self.stack.callback(client.close)
        return client

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for event in self._events:
            event.set()
        self.stack.close()
        # What is cancelled here is collected during a later test, and must not show in that one's log.
        self.loop.set_exception_handler(lambda loop, context: None)
        self.run(_settle())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(WAIT)
        self.loop.close()


async def _settle():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()
