"""Progress and results as plain ASCII."""

from __future__ import annotations

import asyncio
import sys
import textwrap
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..plan import CAPACITY, DEADLINE
from ..runner import Result
from ..scenarios import Scenario
from ..waterfall import Waterfall

_WIDTH = 80
_TRACK = 28


def _wrap(text: str, indent: str = "  ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def introduction(scenarios: list[Scenario]) -> str:
    seconds = sum(2 * scenario.seconds + 0.75 for scenario in scenarios)
    return "client -> A (aio) -> B (sync) -> C (sync), each a process on loopback.\n" + _wrap(
        f"C can serve {CAPACITY:g} calls a second, and the client waits {DEADLINE * 1000:g} ms. "
        f"Each scenario runs with guards off, then on. This takes about {seconds:.0f} s.",
        indent="",
    )


@asynccontextmanager
async def progress(label: str, seconds: float) -> AsyncIterator[None]:
    """A bar on a terminal. In a log, each scenario's heading is progress enough."""
    if not sys.stdout.isatty():
        yield
        return

    async def draw() -> None:
        began = time.monotonic()
        while True:
            done = round(_TRACK * min(1.0, (time.monotonic() - began) / seconds))
            print(f"\r  {label:<10} [{'#' * done:<{_TRACK}}]", end="", flush=True)
            await asyncio.sleep(0.1)

    drawing = asyncio.create_task(draw())
    try:
        yield
    finally:
        drawing.cancel()
        print(f"\r{' ' * (_WIDTH - 1)}\r", end="", flush=True)


def findings(result: Result, *, with_waterfalls: bool) -> str:
    scenario = result.scenario
    lines = [f"  {'':<44}{'guards off':>12}{'guards on':>12}"]
    for figure in scenario.figures:
        lines.append(f"  {figure.name:<44}{figure.text(result.off):>12}{figure.text(result.on):>12}")
    judgement = "Aim met." if result.held else f"AIM MISSED ({scenario.aim})."
    lines.append(_wrap(f"{judgement} {result.verdict} {result.caveat}"))
    if with_waterfalls and result.waterfalls:
        span = max(waterfall.end for waterfall in result.waterfalls.values())
        for mode, waterfall in result.waterfalls.items():
            lines += [
                "",
                f"  One request, guards {mode} (0 to {span * 1000:.0f} ms; = served, x failed, . queued)",
            ]
            lines += _waterfall(waterfall, span)
    return "\n".join(lines)


def _waterfall(waterfall: Waterfall, span: float) -> list[str]:
    def column(seconds: float) -> int:
        return max(0, min(_TRACK - 1, int(seconds / span * _TRACK)))

    lines = []
    for lane in waterfall.lanes:
        track = [" "] * _TRACK
        for bar in lane.bars:
            for at in range(column(bar.start), column(bar.end) + 1):
                queued = at < column(bar.start + bar.waited)
                track[at] = "." if queued else "=" if bar.status == "OK" else "x"
        lines.append(f"  {lane.hop:<8}{lane.time_left:>13} |{''.join(track)}| {lane.note}")
    return lines
