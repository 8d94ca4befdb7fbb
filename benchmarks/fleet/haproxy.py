"""HAProxy in front of the replicas, sending each call or connection to the one with the fewest."""

from __future__ import annotations

import asyncio
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import grpc

from ..clients import address

PROGRAM = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")

_CONFIG = """
global
    nbthread 1
    maxconn 1000
defaults
    mode {mode}
    timeout connect 1s
    timeout client 60s
    timeout server 60s
    retries 2
    option redispatch 1
listen fleet
    bind fd@{listener} {protocol}
    balance leastconn
    {reuse}
    default-server {protocol} check inter 500ms fall 1
"""
_HTTP = {"mode": "http", "protocol": "proto h2", "reuse": "http-reuse always"}
_TCP = {"mode": "tcp", "protocol": "", "reuse": ""}


@asynccontextmanager
async def running(ports: Sequence[int], *, each_call: bool = True) -> AsyncIterator[int]:
    """Gives its port, once it answers."""
    assert PROGRAM is not None
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.NamedTemporaryFile("w") as config:
        config.write(_CONFIG.format(listener=listener.fileno(), **_HTTP if each_call else _TCP))
        config.writelines(f"    server r{port} {address(port)}\n" for port in ports)
        config.flush()
        process = await asyncio.create_subprocess_exec(
            PROGRAM, "-q", "-db", "-f", config.name, pass_fds=[listener.fileno()]
        )
        try:
            port = listener.getsockname()[1]
            async with grpc.aio.insecure_channel(address(port)) as channel:
                await asyncio.wait_for(channel.channel_ready(), 30)
            yield port
        finally:
            process.kill()
            await process.wait()
