"""Plays scripts on sync or aio channels, all at once and open-loop. Runs in a `Host`."""

from __future__ import annotations

import asyncio
import json
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc

from interceptors import ClientGuard, ClientPolicy, Retry, Throttle, refusal

from ..clients import address
from ..host import on_loop
from ..stats import Call
from .backend import CALL, WATCH
from .scripts import BARE, DOWN, FOREVER, RETRYING, THROTTLED, Script, Step

REFUSED = "REFUSED"  # by the client's guard

_POLICIES = {
    BARE: {},
    RETRYING: {"*": ClientPolicy(retry=Retry(codes=[DOWN]))},  # as for a method that its proto declares safe
    THROTTLED: {"*": ClientPolicy(throttle=Throttle())},
}
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
_REOPEN_AFTER = 0.1


class Part(NamedTuple):
    cell: str
    script: Script
    guarded: bool
    port: int


def play(kind: str, parts: list[Part], began: float) -> list[list[Call]]:
    """`began` is a time on the monotonic clock, far enough ahead for the channels to connect."""

    async def together() -> list[list[Call]]:
        return await asyncio.gather(*(_Caller(part, began, kind == "sync").play() for part in parts))

    return on_loop(together())


class _Caller:
    def __init__(self, part: Part, began: float, sync: bool) -> None:
        self._cell, self._script = part.cell, part.script
        self._began = began
        self._sync = sync
        self._calls: list[Call] = []
        self._channel: Any = (grpc if sync else grpc.aio).insecure_channel(
            address(part.port), _OWN_CONNECTION
        )
        if part.guarded:
            self._channel = ClientGuard(_POLICIES[part.script.guard]).intercept(self._channel)
        subscribes = part.script.subscribes
        self._stub = self._channel.unary_stream(WATCH) if subscribes else self._channel.unary_unary(CALL)

    def _now(self) -> float:
        return time.monotonic() - self._began

    async def play(self) -> list[Call]:
        if self._sync:
            await asyncio.to_thread(grpc.channel_ready_future(self._channel).result, 30)
        else:
            await asyncio.wait_for(self._channel.channel_ready(), 30)
        async with asyncio.TaskGroup() as group:
            for step in sorted(self._script.steps):
                await asyncio.sleep(step.at - self._now())
                group.create_task(self._subscribe() if self._script.subscribes else self._call(step))
        await (asyncio.to_thread(self._channel.close) if self._sync else self._channel.close())
        return self._calls

    async def _subscribe(self) -> None:
        """A stream that the backend takes stays quiet until its deadline, and counts as answered."""
        down, up = self._script.trouble
        while (now := self._now()) < self._script.deadline:
            step = Step(now, (DOWN,), max(0, down - now)) if now < up else Step(now, takes=FOREVER)
            if await self._call(step) == "OK":
                return
            await asyncio.sleep(_REOPEN_AFTER)

    async def _call(self, step: Step) -> str:
        request, sent = json.dumps([self._cell, step.codes, step.takes]).encode(), self._now()
        ended, error = await (self._send_sync if self._sync else self._send_aio)(request)
        code = "OK" if error is None else REFUSED if refusal(error) else error.code().name
        if self._script.subscribes and code == "DEADLINE_EXCEEDED":
            code = "OK"
        self._calls.append(Call(step.at, sent - step.at, ended - sent, code))
        return code

    async def _send_sync(self, request: bytes) -> tuple[float, Any]:
        """As a future or a stream, since a thread for each call would load the machine."""
        start = self._stub if self._script.subscribes else self._stub.future
        call, ended = start(request, timeout=self._script.deadline), Future[float]()
        call.add_done_callback(lambda _: ended.set_result(self._now()))
        return await asyncio.wrap_future(ended), call.exception()

    async def _send_aio(self, request: bytes) -> tuple[float, Any]:
        try:
            call = self._stub(request, timeout=self._script.deadline)
            await (call.read() if self._script.subscribes else call)
        except grpc.RpcError as error:
            return self._now(), error
        return self._now(), None
