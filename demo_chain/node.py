"""One process of the chain. It takes commands on standard input, and ends when that closes or on SIGTERM.

The pipe closes however the parent ends, SIGKILL included, so no process is ever left behind.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import select
import signal
import sys
import threading
import traceback
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import servers
from .plan import DemoError, Entry, Place, Plan
from .services import World
from .telemetry import Span, Telemetry, start_logging

_STARTERS = {"A": servers.start_a, "B": servers.start_b, "C": servers.start_c}


class Node:
    def __init__(self, hop: str, folder: Path) -> None:
        self._hop = hop
        self._folder = folder
        self._stack = AsyncExitStack()
        self._world = World()
        self.reports_at_exit = False  # the parent sent the SIGTERM, and waits for the entries and spans
        self.telemetry = Telemetry(hop)

    async def start(self, plan: Plan, place: Place) -> str:
        """Starts a new server with new guards, so that no run inherits a queue or a breaker."""
        self._world = World(self._folder)
        return await _STARTERS[self._hop](self._stack, plan, self._world, place)

    async def plan_outage(self, down: float, up: float) -> None:
        self._world.outage = down, up

    async def stop(self) -> list[Entry]:
        self._world.on_sigterm = None
        await self._stack.aclose()
        return list(self._world.entries)

    async def ready(self) -> None:
        """Answers once the process has loaded."""

    async def expect_sigterm(self) -> None:
        self.reports_at_exit = True

    async def shut_down(self) -> tuple[list[Entry], list[Span]]:
        """The server first, and then the channels and the relay that its handlers use."""
        if self._world.on_sigterm is not None:
            await self._world.on_sigterm()
        self._world.note("exit", 0)
        return await self.stop(), self.telemetry.take_traces(None)

    async def take_traces(self, trace_ids: list[int]) -> list[Span]:
        return self.telemetry.take_traces(trace_ids)


def _reply(reply: object) -> None:
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _next_command() -> Any:
    """Python runs no handler for a signal that comes just before a blocking read, so the waits are short."""
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    return pickle.load(sys.stdin.buffer)


def _run_commands(node: Node) -> None:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # which interrupts the wait for a command
        while True:
            command, arguments = _next_command()
            try:
                _reply(asyncio.run_coroutine_threadsafe(getattr(node, command)(*arguments), loop).result())
            except DemoError as error:
                _reply(error)
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        report = asyncio.run_coroutine_threadsafe(node.shut_down(), loop).result()
        if node.reports_at_exit:
            _reply(report)


def main(hop: str, guard_log_level: str) -> None:
    start_logging(hop, guard_log_level)
    with TemporaryDirectory(prefix="demo-chain-", ignore_cleanup_errors=True) as folder:
        node = Node(hop, Path(folder))
        try:
            with suppress(EOFError, BrokenPipeError):
                _run_commands(node)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            node.telemetry.close()
        except Exception:
            traceback.print_exc()
    os._exit(0)  # a normal exit would wait for handlers, whose callers are gone


if __name__ == "__main__":
    main(*sys.argv[1:])
