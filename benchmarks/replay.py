"""Plays a `Workload` at a real server. `start` and `stop` run where the server is, and `play` anywhere."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc

from interceptors import Bulkhead, ServerGuard, ServerPolicy, Shed, refusal

from .clients import address
from .host import on_loop
from .stats import Call
from .workloads import Batcher, Job, Pool, Slots, Workload

_SERVICE = "/bench.Replay/"
_LARGE = bytes(1 << 16)  # for a slow reader, so that its stream has to wait for it
_PROMPT = 0.5  # seconds within which a stream that stays open must have been opened


class _Batches:
    def __init__(self, spec: Batcher) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._open: list[Future[None]] = []

    def submit(self, _: object, seconds: float) -> Future[None]:
        done: Future[None] = Future()
        with self._lock:
            batch = self._open
            batch.append(done)
            if len(batch) in (1, self._spec.size):
                wait = 0 if len(batch) == self._spec.size else self._spec.wait
                threading.Timer(wait, self._flush, (batch, seconds)).start()
        return done

    def _flush(self, batch: list[Future[None]], seconds: float) -> None:
        with self._lock:
            if batch is not self._open:
                return
            self._open = []
        time.sleep(seconds)
        for done in batch:
            if done.set_running_or_notify_cancel():
                done.set_result(None)


class _Turns:
    """A semaphore that serves its threads strictly in turn, as asyncio's does its tasks."""

    def __init__(self, size: int) -> None:
        self._changed = threading.Condition()
        self._came, self._may_enter = 0, size

    def __enter__(self) -> None:
        with self._changed:
            self._came = number = self._came + 1
            self._changed.wait_for(lambda: number <= self._may_enter)

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._may_enter += 1
            self._changed.notify_all()


class _Server(grpc.GenericRpcHandler):
    """A request says what its handler is to do. A stream's handler first sends its headers."""

    def __init__(self, workload: Workload, kind: str, policy: Shed | Bulkhead | None) -> None:
        self.kind, self._cancels = kind, workload.cancels
        self._streams = {job.method for job in workload.jobs if job.stream}
        self._resources = {
            name: ThreadPoolExecutor(spec.size) if isinstance(spec, Pool) else _Batches(spec)
            for name, spec in workload.resources.items()
            if not isinstance(spec, Slots)
        }
        self._slots: dict[str | None, Any] = {
            name: (_Turns if kind == "sync" else asyncio.Semaphore)(spec.size)
            for name, spec in workload.resources.items()
            if isinstance(spec, Slots)
        }
        self._stopping = threading.Event()
        self._running: set[object] = set()
        self.most_running = 0
        every = ServerPolicy(bulkhead=policy) if isinstance(policy, Bulkhead) else ServerPolicy(shed=Shed())
        own = ServerPolicy(first_message_timeout=workload.first_message_timeout)
        guard = ServerGuard({"*": every, **{_SERVICE[1:] + method: own for method in self._streams}})
        guarded = policy is not None
        if kind == "sync":
            interceptors = [guard.interceptor()] if guarded else []
            self._server: Any = grpc.server(ThreadPoolExecutor(workload.threads), [self], interceptors)
            self.port: int = self._server.add_insecure_port(address(0))
            self._server.start()
        else:
            on_loop(self._start_aio([guard.aio_interceptor()] if guarded else []))

    async def _start_aio(self, interceptors: list[Any]) -> None:
        self._server = grpc.aio.server(None, [self], interceptors)
        self.port = self._server.add_insecure_port(address(0))
        await self._server.start()

    def stop(self) -> None:
        self._stopping.set()
        self._server.stop(0).wait() if self.kind == "sync" else on_loop(self._server.stop(0))

    def service(self, handler_call_details: Any) -> Any:
        sync = self.kind == "sync"
        if handler_call_details.method.removeprefix(_SERVICE) in self._streams:
            return grpc.unary_stream_rpc_method_handler(self._watch if sync else self._aio_watch, json.loads)
        return grpc.unary_unary_rpc_method_handler(self._work if sync else self._aio_work, json.loads)

    def _work(self, request: list[Any], context: Any) -> bytes:
        job = Job(*request)
        self._running.add(context)
        self.most_running = max(self.most_running, len(self._running))
        if job.resource is None:
            self._stopping.wait(job.seconds)
        else:
            self._resources[job.resource].submit(self._stopping.wait, job.seconds).result()
        self._running.discard(context)
        context.set_code(grpc.StatusCode[job.code])
        return b""

    async def _aio_work(self, request: list[Any], context: Any) -> bytes:
        job = Job(*request)
        if job.resource is None:
            await asyncio.sleep(job.seconds)
        else:
            work: Any = self._resources[job.resource].submit(self._stopping.wait, job.seconds)
            await (asyncio.wrap_future(work) if self._cancels else asyncio.shield(asyncio.wrap_future(work)))
        context.set_code(grpc.StatusCode[job.code])
        return b""

    def _watch(self, request: list[Any], context: Any) -> Iterator[bytes]:
        job = Job(*request)
        context.send_initial_metadata((("open", "yes"),))
        with self._slots.get(job.resource, contextlib.nullcontext()):
            for gap in job.gaps:
                if not context.is_active():
                    return
                if job.resource in self._resources:
                    self._resources[job.resource].submit(self._stopping.wait, gap).result()
                else:
                    self._stopping.wait(gap)
                yield _LARGE if job.reads else b""
        self._stopping.wait(job.seconds)

    async def _aio_watch(self, request: list[Any], context: Any) -> AsyncIterator[bytes]:
        job = Job(*request)
        await context.send_initial_metadata((("open", "yes"),))
        async with self._slots.get(job.resource, contextlib.nullcontext()):
            for gap in job.gaps:
                if job.resource in self._resources:
                    work: Any = self._resources[job.resource].submit(self._stopping.wait, gap)
                    await asyncio.wrap_future(work)
                else:
                    await asyncio.sleep(gap)
                yield _LARGE if job.reads else b""
        await asyncio.sleep(job.seconds)


_running: dict[int, _Server] = {}


def start(workload: Workload, kind: str, policy: Shed | Bulkhead | None) -> int:
    """Returns the port. With no `policy`, the server has no guard."""
    server = _Server(workload, kind, policy)
    _running[server.port] = server
    return server.port


def stop(port: int) -> int:
    """Returns the most unary handlers that a sync server ran at once."""
    server = _running.pop(port)
    server.stop()
    return server.most_running


async def play(port: int, jobs: Sequence[Job], end: float, first_within: float = math.inf) -> list[Call]:
    """What became of each job by `end`, in their order.

    A stream that stays open is OK if its handler began promptly. Another must end, and is LATE if its first
    message took longer than `first_within`.
    """
    async with grpc.aio.insecure_channel(address(port)) as channel:
        await asyncio.wait_for(channel.channel_ready(), 30)
        began, tasks = time.monotonic(), []
        for job in jobs:
            if (wait := began + job.at - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            tasks.append(asyncio.create_task(_call(channel, job, began + job.at, first_within)))
        await asyncio.wait(tasks, timeout=max(0, began + end - time.monotonic()))
        for task in tasks:
            task.cancel()
        ended = await asyncio.gather(*tasks, return_exceptions=True)
    return [
        Call(job.at, *each) if isinstance(each, tuple) else Call(job.at, 0, end - job.at, "OPEN")
        for job, each in zip(jobs, ended, strict=True)
    ]


async def _call(channel: Any, job: Job, planned: float, first_within: float) -> tuple[float, float, str]:
    late, request, code = time.monotonic() - planned, json.dumps(job).encode(), "OK"
    method, timeout = _SERVICE + job.method, job.timeout and job.timeout - late
    try:
        if job.stream and not job.seconds:
            first = math.inf
            async for _ in channel.unary_stream(method)(request, timeout=timeout):
                first = min(first, time.monotonic() - planned)
                if job.reads:
                    await asyncio.sleep(job.reads)
            code = "OK" if first <= first_within else "LATE"
        elif job.stream:
            stream = channel.unary_stream(method)(request, timeout=timeout)
            opened = "open" in await stream.initial_metadata()
            took = time.monotonic() - planned
            _OPEN_STREAMS.add(stream)
            stream.add_done_callback(_OPEN_STREAMS.discard)
            return (
                late,
                took,
                (await stream.code()).name if not opened else "OK" if took < _PROMPT else "LATE",
            )
        else:
            await channel.unary_unary(method)(request, timeout=timeout)
    except grpc.aio.AioRpcError as error:
        code = "REFUSED" if refusal(error) else "OK" if error.code().name == job.code else error.code().name
    took = time.monotonic() - planned
    return late, took, "LATE" if code == "OK" and job.timeout and took > job.timeout else code


_OPEN_STREAMS: set[object] = set()  # grpcio cancels a call that nothing refers to
