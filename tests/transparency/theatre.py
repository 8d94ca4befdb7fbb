"""A sync and an aio server, with or without guards, on which to play scripts."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.support.rig import aio_interceptors

from .callers import AioCaller, SyncCaller
from .handlers import Stage
from .scripts import PATIENCE, Play, finish


class Loop:
    """An event loop on a thread of its own."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(2 * PATIENCE)

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Theatre:
    def __init__(self, loop, server_guard=None, make_client_guard=None):
        """Each play gets a client guard of its own, so that earlier failures open no breaker."""
        self._loop, self._make_client_guard = loop, make_client_guard
        self._server_guard, self._client_guard = server_guard, None
        self._stage, self._numbers = Stage(), itertools.count()
        interceptors = server_guard and [server_guard.interceptor()]
        self._sync = grpc.server(ThreadPoolExecutor(8), [self._stage], interceptors)
        self._sync_port = self._sync.add_insecure_port("127.0.0.1:0")
        self._sync.start()
        loop.run(self._start_aio(server_guard and [server_guard.aio_interceptor()]))
        targets = [f"127.0.0.1:{port}" for port in (self._sync_port, self._aio_port)]
        self._channels = {target: grpc.insecure_channel(target) for target in targets}

    async def _start_aio(self, interceptors):
        self._aio = grpc.aio.server(ThreadPoolExecutor(8), [self._stage], interceptors)
        self._aio_port = self._aio.add_insecure_port("127.0.0.1:0")
        await self._aio.start()

    def close(self):
        for channel in self._channels.values():
            channel.close()
        self._sync.stop(None).wait()
        self._loop.run(self._aio.stop(None))

    def idle(self):
        """Whether every slot is free."""
        guards = filter(None, (self._server_guard, self._client_guard))
        return not any(
            slots["in_use"] for guard in guards for slots in guard.snapshot()["compartments"].values()
        )

    def play(self, script):
        play, method = Play(script), f"/proof.Stage/Play{next(self._numbers)}"
        self._stage.plays[method] = play
        target = f"127.0.0.1:{self._sync_port if script.server == 'sync' else self._aio_port}"
        guard = self._client_guard = self._make_client_guard and self._make_client_guard()
        try:
            if script.on_loop:
                self._loop.run(self._call_aio(play, target, method, guard))
            else:
                self._call_sync(play, target, method, guard)
        except Exception as error:
            error.add_note(f"{script}\ncaller: {play.caller_saw}\nhandler: {play.handler_saw}")
            raise
        return play

    def _call_sync(self, play, target, method, guard):
        channel = grpc.insecure_channel(target) if play.script.ending == "close" else self._channels[target]
        if guard and play.script.client == "intercept":
            channel = guard.intercept(channel)
        elif guard:
            channel = grpc.intercept_channel(channel, guard.interceptor())
        finish(_perform(SyncCaller(play, channel, method)))

    async def _call_aio(self, play, target, method, guard):
        client = play.script.client
        interceptors = aio_interceptors(_pass_on) if client == "aio_above" else None
        if guard and client == "aio_interceptors":
            interceptors, guard = guard.aio_interceptors(), None
        plain = grpc.aio.insecure_channel(target, interceptors=interceptors)
        async with guard.intercept(plain) if guard else plain as channel:
            await _perform(AioCaller(play, channel, method))


async def _pass_on(continuation, details, request):
    return await continuation(details, request)


async def _perform(caller):
    """The channel stays open until the handler is out, so that only the script can have ended the call."""
    play = caller.play
    try:
        await caller.perform()
        play.caller_done.give()
        if play.script.ending != "cancel_at_once":
            await play.handler_done.wait(caller.on_loop)
    finally:
        caller.stop_sending()
