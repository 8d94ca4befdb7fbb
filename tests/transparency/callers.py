"""The caller's part of a script, on a sync channel or an aio one."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc

from .scripts import PATIENCE, Cue, settled

_FAULT = object()


def _pairs(metadata):
    return None if metadata is None else [tuple(pair) for pair in metadata]


async def _status(call):
    return {
        "code": await settled(call.code()),
        "details": await settled(call.details()),
        "headers": _pairs(await settled(call.initial_metadata())) or [],
        "trailers": _pairs(await settled(call.trailing_metadata())) or [],
    }


async def _outcome(action):
    """What `action` returns or raises, as plain data."""
    try:
        return await settled(action())
    except grpc.RpcError as error:
        kinds = [kind.__name__ for kind in (grpc.Call, grpc.aio.AioRpcError) if isinstance(error, kind)]
        return kinds, await _status(error)
    except (Exception, asyncio.CancelledError) as error:
        return type(error).__name__


class _Caller:
    on_loop = False

    def __init__(self, play, channel, method):
        self.play, self.script, self.channel = play, play.script, channel
        self.method = getattr(channel, self.script.shape)(method)
        self.saw = play.caller_saw.append

    async def perform(self):
        script, called_back, callbacks = self.script, Cue(), []
        self.call = self.begin()
        if script.ending != "drop":  # a callback keeps a call alive
            self.call.add_done_callback(lambda call: (callbacks.append(call), called_back.give()))
        for step, value in script.steps:
            if step in ("request", "half_close"):
                await self.send(value if step == "request" else None)
            elif step == "response":
                self.saw((step, await _outcome(self.receive)))
            elif step == "awaited_headers":
                self.saw((step, _pairs(await settled(self.call.initial_metadata()))))
        if script.ending != "cancel_at_once":
            await self.play.handler_ready.wait(self.on_loop)
        self.saw(("under way", await self.state()))
        await self.meddle()
        self.play.caller_ready.give()
        if script.ending == "drop":
            del self.call
            return
        await self.end()
        for step, _ in script.steps:
            if step == "unread_response":
                await self.play.handler_done.wait(self.on_loop)
                self.saw((step, await _outcome(self.receive)))
        if script.ending not in ("cancel_waiter", "time_out") or script.client == "aio":
            self.saw(("end", await _outcome(self.receive)))
        self.saw(("status", await _status(self.call)))
        await called_back.wait(self.on_loop)
        self.saw(("callbacks", [call is self.call for call in callbacks]))
        self.saw(("over", await self.state(), self.call.cancel()))
        await self.afterwards()

    async def meddle(self):
        """Does what should leave a running call as it is."""

    def stop_sending(self):
        self.outbox.put_nowait(None)

    async def end(self):
        if self.script.ending in ("cancel", "cancel_at_once"):
            self.saw(("cancel", self.call.cancel()))
        elif self.script.ending == "cancel_waiter":
            await self.cancel_waiter()
        elif self.script.ending == "close":
            await settled(self.channel.close())
        elif self.script.ending == "bad_iterator":
            await self.send(_FAULT)


class SyncCaller(_Caller):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.outbox = queue.SimpleQueue()

    def request(self):
        def requests(outbox):
            for message in iter(outbox.get, None):
                if message is _FAULT:
                    self.play.handler_ready.block()
                    raise ValueError("no more requests")
                yield message

        return requests(self.outbox) if self.script.streams_requests else b"question"

    async def perform(self):
        await (self.block() if self.script.style in ("call", "with_call") else super().perform())

    async def block(self):
        for step, value in self.script.steps:
            if step in ("request", "half_close"):
                await self.send(value if step == "request" else None)
        await self.end()
        self.play.caller_ready.give()

        async def with_call():
            response, call = self.method.with_call(self.request(), **self.script.options)
            return response, await _status(call), call.is_active(), call.cancel()

        plain = self.script.style == "call"
        self.saw(
            await _outcome(
                (lambda: self.method(self.request(), **self.script.options)) if plain else with_call
            )
        )

    def begin(self):
        start = self.method if self.script.streams_responses else self.method.future
        return start(self.request(), **self.script.options)

    async def send(self, message):
        self.outbox.put(message)

    def receive(self):
        return next(self.call, "EOF") if self.script.streams_responses else self.call.result()

    async def state(self):
        call = self.call
        return {
            "flags": (call.done(), call.cancelled(), call.running(), call.is_active()),
            "deadline": call.time_remaining() is not None,
            "exception": await _outcome(lambda: isinstance(call.exception(timeout=0), grpc.RpcError)),
            "add_callback": call.add_callback(lambda: None),
        }

    async def cancel_waiter(self):
        with ThreadPoolExecutor(1) as pool:
            waiter = pool.submit(self.receive)
            self.saw(("cancel", self.call.cancel()))
        self.saw(("waiter", await _outcome(waiter.result)))

    async def afterwards(self):
        self.saw(("again", await _outcome(self.receive)))


class AioCaller(_Caller):
    on_loop = True

    def begin(self):
        self.outbox = outbox = asyncio.Queue()

        async def requests():
            while (message := await outbox.get()) is not None:
                if message is _FAULT:
                    raise ValueError("no more requests")
                yield message

        if not self.script.streams_requests:
            return self.method(b"question", **self.script.options)
        return self.method(None if self.script.style == "read_write" else requests(), **self.script.options)

    async def send(self, message):
        if self.script.style != "read_write":
            self.outbox.put_nowait(message)
        else:
            await (self.call.done_writing() if message is None else self.call.write(message))

    async def receive(self):
        if not self.script.streams_responses:
            return await self.call
        if self.script.style == "read_write":
            return await self.call.read()
        return await anext(aiter(self.call), grpc.aio.EOF)

    async def state(self):
        call, kinds = self.call, ("UnaryUnaryCall", "UnaryStreamCall", "StreamUnaryCall", "StreamStreamCall")
        return {
            "flags": (call.done(), call.cancelled()),
            "kinds": [kind for kind in kinds if isinstance(call, getattr(grpc.aio, kind))],
            "deadline": self.script.client == "aio" and call.time_remaining() is not None,
        }

    async def meddle(self):
        script, call = self.script, self.call
        if script.ending == "cancel_at_once":
            return
        for question in (call.code, call.details, call.trailing_metadata):
            self.saw(("impatient", await _outcome(lambda ask=question: asyncio.wait_for(ask(), 0.001))))
        if script.client == "aio_interceptors":  # grpcio's intercepted call stands between
            return
        done = dict(script.steps)
        if script.streams_requests and (script.style != "read_write" or "half_close" in done):
            self.saw(("wrong write", await _outcome(lambda: call.write(b"late"))))
            self.saw(("done writing", await _outcome(call.done_writing)))
        if script.client == "aio" and "response" in done:
            mixed = (lambda: aiter(call)) if script.style == "read_write" else call.read
            self.saw(("mixed styles", await _outcome(mixed)))

    async def end(self):
        if self.script.ending == "time_out":
            self.saw(("timed out", await _outcome(lambda: asyncio.wait_for(self.receive(), 0.001))))
        elif self.script.ending == "close_with_grace":
            await self.channel.close(PATIENCE)
        else:
            await super().end()
        if self.script.ending.startswith("close") and self.script.client == "aio":
            self.saw(("closed", await self.state(), await _outcome(lambda: self.method(b"another"))))

    async def cancel_waiter(self):
        waiter = asyncio.create_task(self.receive())
        await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
        self.saw(("waiter", await _outcome(waiter.result)))

    async def afterwards(self):
        if self.script.client != "aio_interceptors":
            self.saw(("again", await _outcome(self.receive)))
        if self.script.ending != "cancel_at_once":  # then grpcio's own waits for ever
            self.saw(("connection", await _outcome(self.call.wait_for_connection)))
        if self.script.streams_requests and self.script.style == "read_write":
            if self.script.client != "aio_interceptors":
                self.saw(("done writing", await _outcome(self.call.done_writing)))
            self.saw(("late write", await _outcome(lambda: self.call.write(b"late"))))
