"""Replicas that stream numbered tokens, each in a process of its own, and callers that read them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any, Self

import grpc

from interceptors import ClientGuard, ClientPolicy, Resume, ServerGuard

from .host import Host, on_loop

METHOD = "bench.Tokens/Generate"
ROUND_ROBIN, SPREAD, RESUMING = "`round_robin`", "`guard.channel`", "`guard.channel`, `Resume`"
NOTICE, GRACE = 0.5, 10.0

_END = b"end"
_PATIENCE = 60.0  # seconds, for what must happen
_DEADLINE = 240.0
_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),  # so that a restart is soon over
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]
_here: dict[str, Any] = {}  # the replica in this process


def _serve(port: int, first: float, gap: float, count: float) -> tuple[int, int]:
    """A request is the number of the first token that is wanted. Gives the port and the process's id."""

    async def generate(request: bytes, context: Any) -> AsyncIterator[bytes]:
        await asyncio.sleep(first)
        for number in itertools.count(int(request)):
            if number >= _here["count"]:
                break
            yield b"%d" % number
            await asyncio.sleep(gap)
        yield _END

    async def start() -> int:
        guard, (service, name) = ServerGuard(), METHOD.split("/")
        server = grpc.aio.server(interceptors=[guard.aio_interceptor()])
        handlers: dict[str, Any] = {name: grpc.unary_stream_rpc_method_handler(generate)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        bound = server.add_insecure_port(f"127.0.0.1:{port}")
        _here.update(guard=guard, server=server, count=count)
        await server.start()
        return bound

    return on_loop(start()), os.getpid()


def _drain() -> int:
    return int(on_loop(_here["guard"].aio_drain(_here["server"], NOTICE, GRACE)))


def _finish() -> None:
    _here["count"] = 0


class Replica:
    def __init__(self, first: float, gap: float, count: float = math.inf) -> None:
        """Seconds before the first token and between tokens, and how many a stream has."""
        self._settings = first, gap, count
        self._host: Host | None = None
        self.port = 0

    async def start(self) -> Self:
        self._host = Host()
        self.port, self._pid = await self._host(_serve, self.port, *self._settings)
        return self

    def kill(self) -> None:
        host, self._host = self._host, None
        if host is not None:
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(BrokenProcessPool):
                host.close()

    async def drain(self) -> int:
        """Gives the number of streams that were cut."""
        assert self._host is not None
        cut = await self._host(_drain)
        self.kill()
        return cut

    async def finish(self) -> None:
        """Ends its streams, as their last token would."""
        assert self._host is not None
        await self._host(_finish)


@contextlib.asynccontextmanager
async def serving(*replicas: Replica) -> AsyncIterator[list[str]]:
    try:
        await asyncio.gather(*(replica.start() for replica in replicas))
        yield [f"127.0.0.1:{replica.port}" for replica in replicas]
    finally:
        for replica in replicas:
            replica.kill()


@dataclass
class Stream:
    began: float = field(default_factory=time.monotonic)
    tokens: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    status: str | None = None

    def add(self, token: bytes) -> None:
        self.tokens.append(token)
        self.times.append(time.monotonic())

    @property
    def whole(self) -> bool:
        """It gave every token once, in order, and then its end."""
        expected = [b"%d" % number for number in range(len(self.tokens) - 1)]
        return self.status == "OK" and self.tokens == [*expected, _END]

    @property
    def first(self) -> float:
        return self.times[0] - self.began if self.times else math.inf

    @property
    def longest_pause(self) -> float:
        return max((after - before for before, after in itertools.pairwise(self.times)), default=math.inf)


def _rest(request: bytes, last: bytes | None) -> bytes:
    return request if last is None else b"%d" % (int(last) + 1)


class Caller:
    def __init__(self, kind: str, contender: str, addresses: list[str]) -> None:
        self._kind = kind
        self.streams: list[Stream] = []
        self._tasks: list[asyncio.Task[None]] = []
        self.guard = ClientGuard(
            {METHOD: ClientPolicy(resume=Resume(_rest) if contender == RESUMING else None)}
        )
        self._channel: Any
        if contender == ROUND_ROBIN:
            options = [*_OPTIONS, ("grpc.lb_policy_name", "round_robin")]
            dial: Any = grpc.insecure_channel if kind == "sync" else grpc.aio.insecure_channel
            self._channel = dial(f"ipv4:{','.join(addresses)}", options)
        else:
            spread = self.guard.channel if kind == "sync" else self.guard.aio_channel
            self._channel = spread(addresses, options=_OPTIONS)
        self._generate = self._channel.unary_stream(f"/{METHOD}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._channel.close() if self._kind == "sync" else await self._channel.close()

    def open(self) -> None:
        self.streams.append(stream := Stream())
        call = self._generate(b"0", timeout=_DEADLINE)
        if self._kind == "sync":
            threading.Thread(target=_read, args=(call, stream), daemon=True).start()
        else:
            self._tasks.append(asyncio.create_task(_read_aio(call, stream)))

    async def all_flow(self) -> None:
        """Waits until each open stream has given another token."""
        now = time.monotonic()
        await _until(
            lambda: all(each.status or (each.times and each.times[-1] > now) for each in self.streams)
        )

    async def all_end(self) -> None:
        await _until(lambda: all(each.status for each in self.streams))

    async def all_connected(self) -> None:
        await _until(lambda: all(each["state"] != "down" for each in self.guard.snapshot()["replicas"]))


def _read(call: Any, stream: Stream) -> None:
    with contextlib.suppress(grpc.RpcError):
        for token in call:
            stream.add(token)
    stream.status = call.code().name


async def _read_aio(call: Any, stream: Stream) -> None:
    with contextlib.suppress(grpc.RpcError):
        async for token in call:
            stream.add(token)
    stream.status = (await call.code()).name


async def _until(condition: Any) -> None:
    async with asyncio.timeout(_PATIENCE):
        while not condition():
            await asyncio.sleep(0.05)


@dataclass
class Survival:
    streams: list[Stream]
    resumes: int
    cut: int  # by the drains


async def outlive(kind: str, streams: int, gap: float) -> Survival:
    """Under these open streams, each of three replicas is killed and replaced, and then each is drained."""
    replicas, cut = [Replica(0.0, gap) for _ in range(3)], 0
    async with serving(*replicas) as addresses, Caller(kind, RESUMING, addresses) as caller:
        for _ in range(streams):
            caller.open()
            await asyncio.sleep(0.001)
        for killed, replica in itertools.product((True, False), replicas):
            await caller.all_connected()
            await caller.all_flow()
            if killed:
                replica.kill()
            else:
                cut += await replica.drain()
            await replica.start()
        await caller.all_flow()
        await asyncio.gather(*(replica.finish() for replica in replicas))
        await caller.all_end()
        return Survival(caller.streams, caller.guard.snapshot()["methods"][METHOD]["resumes"], cut)
