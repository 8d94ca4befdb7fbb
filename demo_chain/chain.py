"""Starts, directs and ends the processes A, B and C."""

from __future__ import annotations

import asyncio
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

from .plan import DemoError, Entry, Place, Plan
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
        except BrokenPipeError:
            raise self.lost() from None
        return await self._reply()

    async def terminate(self) -> tuple[list[Entry], list[Span]]:
        """Sends SIGTERM, and returns what the process did once its server has stopped."""
        await self.ask("expect_sigterm")
        self.popen.terminate()
        entries, spans = await self._reply()
        return entries, spans

    async def _reply(self) -> Any:
        try:
            reply = await asyncio.to_thread(pickle.load, self._replies)
        except EOFError:
            raise self.lost() from None
        if isinstance(reply, DemoError):
            raise reply
        return reply

    def lost(self) -> DemoError:
        return DemoError(f"process {self.hop} (pid {self.popen.pid}) ended unexpectedly")

    def close_input(self) -> None:
        with suppress(BrokenPipeError):
            self._commands.close()

    def reap(self) -> None:
        try:
            self.popen.wait(_EXIT_TIME)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()


class Chain:
    """The processes, and the telemetry of this one, which is their client."""

    def __init__(self, guard_log_level: str) -> None:
        start_logging("client", guard_log_level)
        self._level = guard_log_level
        self._a, self._b, first = (_Process(hop, guard_log_level) for hop in "ABC")
        self._cs = [first]  # the replicas in use, and then spare ones
        self._replicas: list[Place] = []
        self._replaced: list[_Process] = []
        self._entries: list[Entry] = []  # of the replicas that were replaced
        self._spans: list[Span] = []
        self._telemetry = Telemetry("client")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = [self._a, self._b, *self._cs, *self._replaced]
        for process in processes:
            process.close_input()
        self._telemetry.close()
        for process in processes:
            process.reap()

    @property
    def _serving(self) -> list[_Process]:
        return [self._a, self._b, *self._cs[: len(self._replicas)]]

    @property
    def replicas(self) -> list[str]:
        return [f"127.0.0.1:{place.port}" for place in self._replicas]

    async def start(self, plan: Plan, spares: int = 0) -> dict[str, str]:
        """Returns the address of each hop, which for C is its first replica's.

        Each `restart` takes one of the `spares`, which are loaded now so that they take no CPU from a run.
        """
        self._cs += [_Process("C", self._level) for _ in range(plan.replicas + spares - len(self._cs))]
        for process in self._cs:
            await process.ask("ready")
        self._plan, self._replicas = plan, []
        for replica, process in enumerate(self._cs[: plan.replicas]):
            address = await process.ask("start", plan, Place(replica=replica))
            self._replicas.append(Place(port=int(address.rpartition(":")[2]), replica=replica))
        b = await self._b.ask("start", plan, Place(tuple(self.replicas)))
        a = await self._a.ask("start", plan, Place((b,), plan.port))
        return {"A": a, "B": b, "C": self.replicas[0]}

    async def plan_outage(self, down: float, up: float) -> None:
        await self._cs[0].ask("plan_outage", down, up)

    async def restart(self, replica: int) -> None:
        """Ends a replica of C by SIGTERM, and starts another process on its port."""
        entries, spans = await self._cs[replica].terminate()
        self._entries += entries
        self._spans += spans
        self._replaced.append(self._cs[replica])
        self._cs[replica] = self._cs.pop()
        await self._cs[replica].ask("start", self._plan, self._replicas[replica])

    async def drain(self) -> None:
        """Sends SIGTERM to each hop once its caller has stopped."""
        for processes in ([self._a], [self._b], self._serving[2:]):
            await asyncio.gather(*(process.terminate() for process in processes))

    async def stop(self) -> list[Entry]:
        """Lets each hop finish its work, from A to C, and returns what they did."""
        entries, self._entries = self._entries, []
        return entries + [entry for process in self._serving for entry in await process.ask("stop")]

    async def take_traces(self, trace_ids: list[int]) -> list[Span]:
        spans, self._spans = [span for span in self._spans if span.trace_id in trace_ids], []
        spans += self._telemetry.take_traces(trace_ids)
        for process in (self._a, self._b, *self._cs):
            spans += await process.ask("take_traces", trace_ids)
        return spans

    async def watch(self) -> None:
        """Runs until a process ends, and then raises."""
        while True:
            for process in self._serving:
                if process.popen.poll() is not None:
                    raise process.lost()
            await asyncio.sleep(0.2)
