"""Runs two of the demo's scenarios and draws docs/images/demo.png: `python -m benchmarks.demo_picture`."""

from __future__ import annotations

import asyncio
from contextlib import nullcontext

from matplotlib.figure import Figure

from demo_chain.chain import Chain
from demo_chain.plan import CAPACITY
from demo_chain.runner import Result, compare
from demo_chain.scenarios import SCENARIOS

from .results import ROOT

_WINDOW = 0.25


async def _run() -> list[Result]:
    with Chain("CRITICAL") as chain:
        return [
            await compare(chain, SCENARIOS[name], lambda *_: nullcontext()) for name in ("overload", "spike")
        ]


def _draw(results: list[Result]) -> Figure:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results)), results, strict=True):
        scenario = result.scenario
        off, on = (run.where(lambda call: call.traffic.method == "Browse") for run in (result.off, result.on))
        starts = [number * _WINDOW for number in range(int(scenario.seconds / _WINDOW))]
        for label, times, style, width in (
            ("guards off", off.answer_times(), "C1", 4),
            ("guards on", on.answer_times(), "C0", 2),
            ("requests", on.send_times(), "k--", 1),
        ):
            rates = [sum(start <= at < start + _WINDOW for at in times) / _WINDOW for start in starts]
            axes.plot([start + _WINDOW / 2 for start in starts], rates, style, linewidth=width, label=label)
        axes.axhline(CAPACITY, color="black", linestyle=":", linewidth=1, label="C's capacity")
        axes.set(title=scenario.title, xlabel="seconds", ylabel="answers in time, a second")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    _draw(asyncio.run(_run())).savefig(ROOT / "docs" / "images" / "demo.png", dpi=160)
