"""A backend, and a gateway that makes several calls for each request. Each runs in a `Host` of its own."""

from __future__ import annotations

import asyncio
import gc
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc

from interceptors import ClientGuard, ServerGuard, ServerPolicy

from .clients import address
from .host import on_loop
from .servers import WORK, WORKERS

SECONDS = "x-work-seconds"  # metadata: for how long each call of the request holds a slot

_GATEWAY_THREADS = 512  # more than a deadline's worth of requests, so that none waits for a thread


@dataclass(frozen=True)
class Tier:
    """With no `backends`, a backend of four slots."""

    kind: str
    guarded: bool = False
    policy: dict[str, Any] | None = None  # the fields of a ServerPolicy for every method
    limit: int | None = None  # maximum_concurrent_rpcs
    stages: tuple[int, ...] = ()  # how many calls go at once, stage after stage
    backends: tuple[tuple[int, ...], ...] = ()  # the ports of each one's replicas; they get calls in turn


class _Service:
    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.channels = [self._channel([*map(address, ports)]) for ports in tier.backends]
        self._stubs = [channel.unary_unary(WORK) for channel in self.channels]
        self._slots = asyncio.Semaphore(WORKERS)

    def _channel(self, addresses: list[str]) -> Any:
        sync = self.tier.kind == "sync"
        plain: Any = grpc.insecure_channel if sync else grpc.aio.insecure_channel
        if not self.tier.guarded:
            return plain(f"ipv4:{','.join(addresses)}", [("grpc.lb_policy_name", "round_robin")])
        guard = ClientGuard()
        if len(addresses) == 1:
            return guard.intercept(plain(addresses[0]))
        return guard.channel(addresses) if sync else guard.aio_channel(addresses)

    def server(self, make: Any, threads: ThreadPoolExecutor | None, handler: Any) -> Any:
        tier, interceptors = self.tier, []
        if tier.guarded:
            guard = ServerGuard({"*": ServerPolicy(**tier.policy)} if tier.policy else None)
            interceptors.append(guard.interceptor() if tier.kind == "sync" else guard.aio_interceptor())
        _, service, method = WORK.split("/")
        methods: dict[str, Any] = {method: grpc.unary_unary_rpc_method_handler(handler)}
        handlers = [grpc.method_handlers_generic_handler(service, methods)]
        return make(threads, handlers, interceptors, maximum_concurrent_rpcs=tier.limit)

    def _stages(self, context: Any) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Each stage's stubs and options. Guards pass the deadline on; the alternatives get it by hand."""
        stubs, metadata = itertools.cycle(self._stubs), ((SECONDS, _seconds(context)),)
        for calls in self.tier.stages:
            left = None if self.tier.guarded else context.time_remaining()
            yield [*itertools.islice(stubs, calls)], {"timeout": left, "metadata": metadata}

    def work(self, request: bytes, context: Any) -> bytes:
        time.sleep(float(_seconds(context)))  # its slot is one of the server's four threads
        return b""

    async def aio_work(self, request: bytes, context: Any) -> bytes:
        async with self._slots:
            await asyncio.sleep(float(_seconds(context)))
        return b""

    def fan_out(self, request: bytes, context: Any) -> bytes:
        try:
            for stubs, options in self._stages(context):
                others = [stub.future(request, **options) for stub in stubs[1:]]
                stubs[0](request, **options)
                for call in others:
                    call.result()
        except grpc.RpcError as error:
            context.abort(error.code(), "a backend failed")
        return b""

    async def aio_fan_out(self, request: bytes, context: Any) -> bytes:
        try:
            for stubs, options in self._stages(context):
                await asyncio.gather(*(stub(request, **options) for stub in stubs))
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), "a backend failed")
        return b""


def _seconds(context: Any) -> str:
    return str(next(value for key, value in context.invocation_metadata() if key == SECONDS))


_running: dict[int, tuple[_Service, Any, ThreadPoolExecutor | None]] = {}


def start(tier: Tier) -> int:
    gc.collect()
    gc.freeze()  # or a full collection would stall every call for a tenth of a second
    if tier.kind == "aio":
        return on_loop(_start_aio(tier))
    service, threads = _Service(tier), ThreadPoolExecutor(_GATEWAY_THREADS if tier.backends else WORKERS)
    server = service.server(grpc.server, threads, service.fan_out if tier.backends else service.work)
    port = int(server.add_insecure_port(address(0)))
    server.start()
    _running[port] = service, server, threads
    return port


async def _start_aio(tier: Tier) -> int:
    service = _Service(tier)
    server = service.server(grpc.aio.server, None, service.aio_fan_out if tier.backends else service.aio_work)
    port = int(server.add_insecure_port(address(0)))
    await server.start()
    _running[port] = service, server, None
    return port


def stop(port: int) -> None:
    service, server, threads = _running.pop(port)
    if threads is None:
        on_loop(server.stop(0))
        for channel in service.channels:
            on_loop(channel.close(None))
    else:
        server.stop(0).wait()
        for channel in service.channels:
            channel.close()
        threads.shutdown()
