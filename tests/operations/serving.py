"""A real server and channel of each kind, driven from plain test code."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import grpc

SERVICE = "ops.Echo"
SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
SERVERS = ("sync", "aio", "aio_def")  # the last is an aio server with plain `def` handlers
CLIENTS = ("sync", "interceptor", "aio")
PATIENCE = 30


class Outcome(NamedTuple):
    code: str
    details: str
    responses: tuple
    trailers: tuple


class Seen(NamedTuple):
    metadata: dict
    time_left: float | None


def until(condition):
    """For state that gives no event, such as a guard's snapshot."""
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.002)


class Rig(ExitStack):
    """Handlers echo. A request of b"hold" waits for `release`; a status code's name fails with it."""

    def __init__(self):
        super().__init__()
        self.release = threading.Event()
        self.seen = []
        self.act = lambda context: None
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.pool = self.enter_context(ThreadPoolExecutor(32))

    def close(self):
        self.release.set()
        super().close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    def _note(self, request, context):
        left = context.time_remaining()
        left = None if left is None or left > 1e9 else left
        self.seen.append(Seen(dict(iter(context.invocation_metadata())), left))
        context.set_trailing_metadata((("x-own", "kept"),))
        self.act(context)
        return grpc.StatusCode.__members__.get(request.decode())

    def _plain(self):
        def answer(request, context):
            code = self._note(request, context)
            if request == b"hold":
                assert self.release.wait(PATIENCE)
            if code is not None:
                context.abort(code, "asked for")
            return request

        def answers(request, context):
            yield answer(request, context)
            yield b"end"

        def joined(requests, context):
            return answer(b"".join(requests), context)

        def both(requests, context):
            yield from answers(b"".join(requests), context)

        return answer, answers, joined, both

    def _async(self):
        async def answer(request, context):
            code = self._note(request, context)
            if request == b"hold":
                assert await self._loop.run_in_executor(self.pool, self.release.wait, PATIENCE)
            if code is not None:
                await context.abort(code, "asked for")
            return request

        async def answers(request, context):
            yield await answer(request, context)
            yield b"end"

        async def joined(requests, context):
            return await answer(b"".join([each async for each in requests]), context)

        async def both(requests, context):
            await context.write(await joined(requests, context))
            await context.write(b"end")

        return answer, answers, joined, both

    def serve(self, kind, *layers):
        """`layers` are guards or fault injectors, outermost first."""
        functions = self._async() if kind == "aio" else self._plain()
        methods = {
            shape: getattr(grpc, f"{shape}_rpc_method_handler")(function)
            for shape, function in zip(SHAPES, functions, strict=True)
        }
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        if kind == "sync":
            server = grpc.server(self.pool, handlers, [layer.interceptor() for layer in layers])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            self.callback(lambda: server.stop(0).wait())
            return f"127.0.0.1:{port}"

        async def start():
            server = grpc.aio.server(self.pool, handlers, [layer.aio_interceptor() for layer in layers])
            port = server.add_insecure_port("127.0.0.1:0")
            await server.start()
            self.callback(lambda: self._run(server.stop(0)))
            return f"127.0.0.1:{port}"

        return self._run(start())

    def connect(self, target, guard=None, kind="sync"):
        """Returns call(request, shape, timeout), which gives an Outcome."""
        if kind == "aio":
            return self._connect_aio(target, guard)
        channel = self.enter_context(grpc.insecure_channel(target))
        if guard is not None and kind == "sync":
            channel = guard.intercept(channel)
        elif guard is not None:
            channel = grpc.intercept_channel(channel, guard.interceptor())

        def call(request=b"hi", shape="unary_unary", timeout=None):
            method, responses = getattr(channel, shape)(f"/{SERVICE}/{shape}"), []
            argument = iter([request]) if shape.startswith("stream") else request
            try:
                if shape.endswith("stream"):
                    ended = method(argument, timeout=timeout)
                    responses.extend(ended)
                else:
                    response, ended = method.with_call(argument, timeout=timeout)
                    responses.append(response)
            except grpc.RpcError as error:
                ended = error
            return _outcome(ended.code(), ended.details(), responses, ended.trailing_metadata())

        return call

    def _connect_aio(self, target, guard):
        async def open_channel():
            return grpc.aio.insecure_channel(target, interceptors=guard and guard.aio_interceptors())

        channel = self._run(open_channel())
        self.callback(lambda: self._run(channel.close()))

        async def call(request=b"hi", shape="unary_unary", timeout=None):
            method, responses = getattr(channel, shape)(f"/{SERVICE}/{shape}"), []
            sent = method(iter([request]) if shape.startswith("stream") else request, timeout=timeout)
            try:
                if shape.endswith("stream"):
                    async for response in sent:
                        responses.append(response)
                else:
                    responses.append(await sent)
            except grpc.RpcError as error:
                return _outcome(error.code(), error.details(), responses, error.trailing_metadata())
            return _outcome(await sent.code(), "", responses, await sent.trailing_metadata())

        return lambda *arguments, **named: self._run(call(*arguments, **named))


def _outcome(code, details, responses, trailers):
    return Outcome(code.name, details or "", tuple(responses), tuple(map(tuple, trailers or ())))
