"""A client's response streams: beside a replica that is slow to begin, through restarts, and their cost."""

from __future__ import annotations

import asyncio
import functools
import statistics
import time
from typing import Any

import grpc

from interceptors import ClientGuard, ClientPolicy, Resume

from .. import clients, echo, stats, tokens
from ..host import on_loop
from ..lab import Cell, Key, Lab, Record, Rounds, steady
from ..tables import PLAIN, Column, Table, millis, percent
from ..tokens import RESUMING, ROUND_ROBIN, SPREAD, Caller, Replica

_KINDS = ("sync", "aio")
_SLOW_START, _RESTARTS, _COST = "slow start", "restarts", "cost"

_FIRST, _SLOWER, _GAP, _TOKENS = 0.05, 20, 0.4, 5
_LOADS = {20: 10.0, 60: 8.0}  # streams a second, and for how many seconds
_STREAMS, _STREAMS_GAP = 1000, 0.5
_ALL_SET = f"{RESUMING}, `first_message_timeout`"
_DOWN = "bench.Echo/Down"

COUNT = Column("streams", "{:.0f}")
SLOW = percent("slow", -1, 0.01)
FIRST = millis("first message, p95")
WHOLE = percent("whole", 1, 0)
RESUMES = Column("resumes", "{:.0f}")
CUT = Column("cut by a drain", "{:.0f}")
PAUSE = millis("longest pause between tokens", 0)
RATIO = Column("to plain grpcio", "{:.2f}x")
MESSAGE = Column("CPU for a message", "{:.0f} µs", scale=1e6)
NOISE = percent("standard error", 0)


async def measure(lab: Lab) -> list[Record]:
    records = []
    for rate, seconds in _LOADS.items():
        rivals = [("sync", SPREAD), ("aio", SPREAD), ("aio", ROUND_ROBIN)]
        keys = [(f"{_SLOW_START}/{rate} streams a second", kind, name) for kind, name in rivals]
        if keys := [key for key in keys if lab.wants(key)]:
            for seed in range(lab.rounds(2)):
                records += await _slow_start(lab, keys, steady(rate, seconds, seed))
    restarts: dict[Key, Cell] = {(_RESTARTS, kind): functools.partial(_restarts, kind) for kind in _KINDS}
    records += await lab.interleave(restarts, rounds=1)
    for kind in _KINDS:
        if lab.wants((_COST, kind)):
            port = await lab.hosts[1](echo.serve, "sync", PLAIN)
            cells: dict[Key, Cell] = {
                (f"{_COST}/{kind}", name): functools.partial(_cost, lab, kind, name, port)
                for name in (PLAIN, echo.DEFAULTS, _ALL_SET)
            }
            records += await lab.interleave(cells, rounds=160, select=False)
    return records


async def _slow_start(lab: Lab, keys: list[tuple[str, str, str]], arrivals: list[float]) -> list[Record]:
    """The callers run side by side, each in a process of its own, since the replicas only sleep."""
    replicas = [Replica(_FIRST * factor, _GAP, _TOKENS) for factor in (1, 1, _SLOWER)]
    await asyncio.gather(*(lab.hosts[number](_loaded) for number in range(len(keys))))
    async with tokens.serving(*replicas) as addresses:
        runs = (
            lab.hosts[n](_call, kind, name, addresses, arrivals) for n, (_, kind, name) in enumerate(keys)
        )
        firsts = await asyncio.gather(*runs)
    return [{"key": key, "firsts": each} for key, each in zip(keys, firsts, strict=True)]


def _loaded() -> None:
    """Has a `Host` import this module before any caller is timed."""


def _call(kind: str, name: str, addresses: list[str], arrivals: list[float]) -> list[float]:
    """Runs in a `Host`, and gives each stream's time to its first message."""

    async def call() -> list[float]:
        async with Caller(kind, name, addresses) as caller:
            began = time.monotonic()
            for due in arrivals:
                await asyncio.sleep(began + due - time.monotonic())
                caller.open()
            await caller.all_end()
            return [stream.first for stream in caller.streams]

    return on_loop(call())


async def _restarts(kind: str, seed: int) -> Record:
    run = await tokens.outlive(kind, _STREAMS, _STREAMS_GAP)
    return {
        "whole": [stream.whole for stream in run.streams],
        "pause": max(stream.longest_pause for stream in run.streams),
        "resumes": run.resumes,
        "cut": run.cut,
    }


async def _cost(lab: Lab, kind: str, name: str, port: int, seed: int) -> Record:
    return {"cpu": await lab.hosts[0](_read_one, kind, name, port) / echo.MESSAGES}


@functools.cache
def _method(kind: str, name: str, port: int) -> tuple[Any, Any]:
    """With its channel, which must be kept."""
    address, sync = clients.address(port), kind == "sync"
    if name == _ALL_SET:
        guard = ClientGuard({_DOWN: ClientPolicy(resume=Resume(lambda *_: None), first_message_timeout=30)})
        channel: Any = (guard.channel if sync else guard.aio_channel)([address])
    else:
        channel = (grpc.insecure_channel if sync else grpc.aio.insecure_channel)(address)
        channel = channel if name == PLAIN else ClientGuard().intercept(channel)
    return channel.unary_stream(f"/{_DOWN}"), channel


def _read_one(kind: str, name: str, port: int) -> float:
    """Runs in a `Host`, and gives its CPU time for one stream."""

    async def read() -> list[bytes]:
        return [message async for message in _method(kind, name, port)[0](b"")]

    began = time.process_time()
    messages = on_loop(read()) if kind == "aio" else list(_method(kind, name, port)[0](b""))
    assert len(messages) == echo.MESSAGES
    return time.process_time() - began


def tables(cells: dict[Key, Rounds]) -> list[Table]:
    spread = [f"{kind} {SPREAD}" for kind in _KINDS]
    slow = Table(
        "One replica slow to its first message", [COUNT, SLOW, FIRST], spread, [f"aio {ROUND_ROBIN}"]
    )
    restarts = Table("Streams through restarts", [COUNT, WHOLE, RESUMES, CUT, PAUSE])
    cost = Table("Cost of a message on a client", [RATIO, MESSAGE, NOISE])
    for (where, *who), rounds in cells.items():
        part, _, setup = where.partition("/")
        if part == _SLOW_START:
            firsts = [first for each in rounds.each("firsts") for first in each]
            share = statistics.fmean(first > _FIRST * _SLOWER / 2 for first in firsts)
            slow.put(
                setup, " ".join(who), {COUNT: len(firsts), SLOW: share, FIRST: stats.quantile(firsts, 0.95)}
            )
        elif part == _RESTARTS:
            whole = [one for each in rounds.each("whole") for one in each]
            figures = {COUNT: len(whole), WHOLE: statistics.fmean(whole), PAUSE: max(rounds.each("pause"))}
            figures |= {RESUMES: sum(rounds.each("resumes")), CUT: sum(rounds.each("cut"))}
            restarts.put(f"{who[0]} client", RESUMING, figures)
        else:
            ratio, error = stats.ratio(rounds.each("cpu"), cells[where, PLAIN].each("cpu"))
            figures = {RATIO: ratio, MESSAGE: statistics.median(rounds.each("cpu")), NOISE: error}
            cost.put(f"{setup} client", who[0], figures)
    slow.require("Streams that are slow to begin, beside a slow replica", spread, [SLOW], "under", 0.03)
    restarts.require("Resumed streams that give every message once", [RESUMING], [WHOLE], "at least", 1)
    return [table for table in (slow, restarts, cost) if table.rows]
