"""An unguarded server that does as each request asks, and proxies that cut connections. Runs in a `Host`."""

from __future__ import annotations

import asyncio
import json
import socket
import struct
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import grpc

from ..clients import address
from ..host import on_loop

CALL, WATCH = "/bench.Scripted/Call", "/bench.Scripted/Watch"

_arrivals: dict[str, list[float]] = defaultdict(list)
_connections: dict[str, list[float]] = defaultdict(list)
_running: list[object] = []


async def _answer(request: bytes, context: Any) -> bytes:
    cell, codes, takes = json.loads(request)
    _arrivals[cell].append(time.monotonic())
    attempt = int(dict(context.invocation_metadata()).get("x-request-attempt", 0))
    await asyncio.sleep(takes)
    if (code := codes[min(attempt, len(codes) - 1)]) != "OK":
        await context.abort(grpc.StatusCode[code], "scripted")
    return b""


def start() -> int:
    async def serve() -> int:
        methods: dict[str, Any] = {
            "Call": grpc.unary_unary_rpc_method_handler(_answer),
            "Watch": grpc.unary_stream_rpc_method_handler(_answer),
        }
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bench.Scripted", methods)])
        port = server.add_insecure_port(address(0))
        await server.start()
        _running.append(server)
        return port

    return on_loop(serve())


class _Proxy:
    def __init__(self, cell: str, backend: int) -> None:
        self._cell = cell
        self._backend = backend
        self._callers: list[asyncio.StreamWriter] = []

    async def start(self, down: float, up: float) -> int:
        listener = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self._cutting = asyncio.create_task(self._cut(listener, down, up))
        return int(listener.sockets[0].getsockname()[1])

    async def _cut(self, listener: asyncio.Server, down: float, up: float) -> None:
        port = listener.sockets[0].getsockname()[1]
        await asyncio.sleep(down - time.monotonic())
        for caller in self._callers:
            linger = struct.pack("ii", 1, 0)  # makes closing send a reset
            caller.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            caller.transport.abort()
        if up > down:
            listener.close()
            await asyncio.sleep(up - time.monotonic())
            _running.append(await asyncio.start_server(self._join, "127.0.0.1", port))

    async def _join(self, from_caller: asyncio.StreamReader, to_caller: asyncio.StreamWriter) -> None:
        _connections[self._cell].append(time.monotonic())
        self._callers.append(to_caller)
        from_backend, to_backend = await asyncio.open_connection("127.0.0.1", self._backend)
        await asyncio.gather(_copy(from_caller, to_backend), _copy(from_backend, to_caller))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


def proxy(cell: str, backend: int, down: float, up: float) -> int:
    """A port whose connections are reset at `down` and refused until `up`, on the monotonic clock."""
    _running.append(made := _Proxy(cell, backend))
    return on_loop(made.start(down, up))


def seen(cell: str, began: float) -> dict[str, list[float]]:
    times = {"arrivals": _arrivals, "connections": _connections}
    return {name: [at - began for at in each.pop(cell, ())] for name, each in times.items()}
