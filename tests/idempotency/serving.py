"""A one-method service on loopback, served in each of the three ways that grpcio can run a handler."""

import asyncio
import contextlib
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import StringValue

KINDS = ["sync", "aio", "plain"]  # the last is a plain def handler on an aio server
SERVICE = "test.Bank"
PAY = f"/{SERVICE}/Pay"


def caller(context):
    return dict(context.invocation_metadata()).get("user")


def as_kind(kind, steps):
    """A handler from an async function. On a thread, it is run to its end without a loop."""

    def plain(request, context):
        try:
            steps(request, context).send(None)
        except StopIteration as stop:
            return stop.value
        raise AssertionError("a handler on a thread must not suspend")

    return steps if kind == "aio" else plain


async def done(result):
    """Makes a context's method look the same on sync and aio."""
    return await result if inspect.isawaitable(result) else result


async def wait(event):
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        assert event.wait(30)
    else:
        assert await asyncio.to_thread(event.wait, 30)


def unary(kind, steps):
    return grpc.unary_unary_rpc_method_handler(
        as_kind(kind, steps), StringValue.FromString, StringValue.SerializeToString
    )


@contextlib.contextmanager
def running_loop():
    """Gives a function that runs a coroutine on a loop in another thread, and returns its result."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def serve(kind, methods, *layers, service=SERVICE):
    """Gives the address. A layer is a guard, a deduplicator or an interceptor."""
    handlers = [grpc.method_handlers_generic_handler(service, methods)]
    make = "interceptor" if kind == "sync" else "aio_interceptor"
    interceptors = [getattr(layer, make)() if hasattr(layer, make) else layer for layer in layers]
    pool = ThreadPoolExecutor(16)

    async def start():
        server = grpc.aio.server(pool, handlers, interceptors)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, port

    with contextlib.ExitStack() as stack:
        if kind == "sync":
            server = grpc.server(pool, handlers, interceptors)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(lambda: server.stop(0).wait())
        else:
            run = stack.enter_context(running_loop())
            server, port = run(start())
            stack.callback(lambda: run(server.stop(0)))
        yield f"127.0.0.1:{port}"
    pool.shutdown(wait=False)


def stub(channel, method=PAY):
    return channel.unary_unary(method, StringValue.SerializeToString, StringValue.FromString)


def connected(channel):
    """`channel_ready_future` would make the channel take 0.2 s to close."""
    probe = channel.unary_unary("/test.Nobody/Home").future(b"", 30, wait_for_ready=True)
    assert probe.code() == grpc.StatusCode.UNIMPLEMENTED


class Bank:
    """Calls a served handler. `runs` counts how often that was entered."""

    def __init__(self, stack, kind, steps, *layers):
        self.runs = 0

        async def counted(request, context):
            self.runs += 1
            return await steps(request, context)

        methods = {"Pay": unary(kind, counted), "Refund": unary(kind, counted)}
        self.address = stack.enter_context(serve(kind, methods, *layers))
        self.channel = stack.enter_context(grpc.insecure_channel(self.address))
        connected(self.channel)

    def start(self, text="10", *, key="k", user="ann", timeout=30, method=PAY, more=()):
        metadata = [pair for pair in (("idempotency-key", key), ("user", user), *more) if pair[1] is not None]
        return stub(self.channel, method).future(StringValue(value=text), timeout, metadata)

    def pay(self, *arguments, **options):
        return self.start(*arguments, **options).result().value


def trailers(call):
    return dict(iter(call.trailing_metadata() or ()))
