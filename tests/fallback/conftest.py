import contextlib

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue

from interceptors import ClientGuard, ClientPolicy
from tests.idempotency.serving import PAY, connected, running_loop, serve, stub, trailers, unary

WAYS = ["call", "with_call", "future", "interceptor", "interceptor future", "aio", "aio interceptors"]


class Backend:
    """Each call takes the next step of `script`: a status code to fail with, or a function of the context."""

    def __init__(self):
        self.script, self.seen = [], []

    async def handle(self, request, context):
        self.seen.append(list(context.invocation_metadata()))
        step = self.script.pop(0) if self.script else None
        if isinstance(step, str):
            context.abort(grpc.StatusCode[step], "scripted")
        elif step is not None:
            step(context)
        return StringValue(value=f"{request.value} {len(self.seen)}")


@pytest.fixture
def backend():
    backend = Backend()
    methods = {
        "Pay": unary("sync", backend.handle),
        "Watch": grpc.unary_stream_rpc_method_handler(unary("sync", backend.handle).unary_unary),
    }
    with serve("sync", methods) as backend.address:
        yield backend


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def connect(backend, way):
    """Gives `ask(text, ...)` for a policy. That returns the text and, if the way shows it, x-degraded."""
    with contextlib.ExitStack() as stack:

        def connect(guard=None, **policy):
            guard = guard or ClientGuard({PAY: ClientPolicy(**policy)})
            send = (_aio if "aio" in way else _sync)(stack, guard, backend.address, way)

            def ask(text="a", timeout=30, **metadata):
                pairs = [(key.replace("_", "-"), value) for key, value in metadata.items()]
                response, ask.trailers = send(StringValue(value=text), timeout, pairs)
                return response.value

            ask.guard = guard
            ask.degraded_is = lambda source: way == "call" or ask.trailers.get("x-degraded") == source
            return ask

        yield connect


def _sync(stack, guard, address, way):
    bare = stack.enter_context(grpc.insecure_channel(address))
    connected(bare)
    method = stub(
        grpc.intercept_channel(bare, guard.interceptor()) if "interceptor" in way else guard.intercept(bare)
    )

    def send(request, timeout, metadata):
        if way == "call":
            return method(request, timeout, metadata), None
        if "future" in way:
            call = method.future(request, timeout, metadata)
            response = call.result()
            assert call.exception() is None and call.done() and not call.cancelled()
        else:
            response, call = method.with_call(request, timeout, metadata)
        assert call.code() == grpc.StatusCode.OK
        return response, trailers(call)

    return send


def _aio(stack, guard, address, way):
    async def open_channel():
        if way == "aio":
            channel = guard.intercept(grpc.aio.insecure_channel(address))
        else:
            channel = grpc.aio.insecure_channel(address, interceptors=guard.aio_interceptors())
        await channel.channel_ready()
        return channel

    async def send(request, timeout, metadata):
        call = stub(channel)(request, timeout=timeout, metadata=metadata)
        response = await call
        assert await call.code() == grpc.StatusCode.OK
        return response, dict(iter(await call.trailing_metadata()))

    run = stack.enter_context(running_loop())
    channel = run(open_channel())
    stack.callback(lambda: run(channel.close()))
    return lambda *arguments: run(send(*arguments))
