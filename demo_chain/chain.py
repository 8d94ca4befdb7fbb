"""Starts, directs and ends the processes A, B and C."""

from __future__ import annotations

import asyncio
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

from .plan import DemoError, Entry, Plan
from .telemetry import Span, Telemetry, start_logging

_EXIT_TIME = 5.0


class _Process:
    def __init__(self, hop: str, guard_log_level: str) -> None:
        self.hop = hop
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "demo_chain.node", hop, guard_log_level],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the others in order
        )
        assert self.popen.stdin is not None and self.popen.stdout is not None
        self._commands, self._replies = self.popen.stdin, self.popen.stdout

    async def ask(self, command: str, *arguments: object) -> Any:
        try:
            self._commands.write(pickle.dumps((command, arguments)))
            self._commands.flush()
            reply = await asyncio.to_thread(pickle.load, self._replies)
        except (EOFError, BrokenPipeError):
            raise self.lost() from None
        if isinstance(reply, DemoError):
            raise reply
        return reply

    def lost(self) -> DemoError:
        return DemoError(f"process {self.hop} (pid {self.popen.pid}) ended unexpectedly")

    def dismiss(self) -> None:
        with suppress(BrokenPipeError):
            self._commands.close()

    def reap(self) -> None:
        try:
            self.popen.wait(_EXIT_TIME)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()


class Chain:
    """The three processes, and the telemetry of this one, which is their client."""

    def __init__(self, guard_log_level: str) -> None:
        start_logging("client", guard_log_level)
        self._processes = {hop: _Process(hop, guard_log_level) for hop in "ABC"}
        self._telemetry = Telemetry("client")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.dismiss()
        self._telemetry.close()
        for process in self._processes.values():
            process.reap()

    async def start(self, plan: Plan) -> dict[str, str]:
        """Returns the address of each hop."""
        c = await self._processes["C"].ask("start", plan, "")
        b = await self._processes["B"].ask("start", plan, c)
        a = await self._processes["A"].ask("start", plan, b)
        return {"A": a, "B": b, "C": c}

    async def plan_outage(self, down: float, up: float) -> None:
        await self._processes["C"].ask("plan_outage", down, up)

    async def stop(self) -> list[Entry]:
        """Lets each hop finish its work, from A to C, and returns what they did."""
        return [entry for process in self._processes.values() for entry in await process.ask("stop")]

    async def take_traces(self, trace_ids: list[int]) -> list[Span]:
        spans = self._telemetry.take_traces(trace_ids)
        for process in self._processes.values():
            spans += await process.ask("take_traces", trace_ids)
        return spans

    async def watch(self) -> None:
        """Runs until a process ends, and then raises."""
        while True:
            for process in self._processes.values():
                if process.popen.poll() is not None:
                    raise process.lost()
            await asyncio.sleep(0.2)
