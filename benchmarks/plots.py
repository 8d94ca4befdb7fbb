"""The page's plots."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from . import stats
from .results import Result
from .servers import KINDS, LOG_NORMAL
from .suites import overload, shed, spike


def draw(results: dict[str, Result], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with _figure(folder / "bench-overload.png", 1, 3) as axes:
        _overload(results["overload"], axes)
    with _figure(folder / "bench-shed.png", 2, 2) as axes:
        _shed(results["shed"], axes)
    with _figure(folder / "bench-spike.png", 1, 1) as axes:
        _spike(results["spike"], axes[0])


@contextmanager
def _figure(path: Path, rows: int, columns: int) -> Iterator[list[Any]]:
    figure = Figure((10, 1.6 + 2.2 * rows), layout="constrained")
    axes = [*figure.subplots(rows, columns, squeeze=False, sharey=True).flat]
    yield axes
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, [*map(_plain, labels)], loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def _plain(name: str) -> str:
    return name.replace("`", "")


def _overload(result: Result, axes: list[Any]) -> None:
    rows = result.tables[0].rows
    names = [name for setup, name in rows if setup == f"sync, {LOG_NORMAL}"]
    columns = (overload.GOODPUT["5x"], overload.MEDIAN["5x"], overload.SECOND["5x"])
    for axis, column in zip(axes, columns, strict=True):
        for offset, kind in zip((-0.2, 0.2), KINDS, strict=True):
            values = [rows.get((f"{kind}, {LOG_NORMAL}", name), {}).get(column, math.nan) for name in names]
            bars = axis.barh([n + offset for n in range(len(names))], values, 0.4, label=f"{kind} server")
            axis.bar_label(bars, [*map(column.show, values)], padding=2, fontsize=8)
        axis.set(title=column.name, xticks=[], xmargin=0.25)
        axis.spines["bottom"].set_visible(False)
    axes[0].set_yticks(range(len(names)), [*map(_plain, names)])
    axes[0].invert_yaxis()


def _shed(result: Result, axes: list[Any]) -> None:
    setups = [*dict.fromkeys(setup for setup, _ in result.cells)]
    times = [tenth / 10 for tenth in range(3, round(shed.END * 10) - 2)]
    for (setup, name), rounds in result.cells.items():
        goodput = [rounds.goodput((at - 0.25, at + 0.25)) for at in times]
        axes[setups.index(setup)].plot(times, goodput, label=name)
    for axis, setup in zip(axes, setups, strict=True):
        axis.set(title=setup, xlabel="seconds", ylabel="goodput, of first capacity", ylim=(0, 1.3))
        axis.yaxis.set_major_formatter(PercentFormatter(1))
        axis.label_outer()
        start = 0.0
        for seconds, factor in shed.PHASES:
            _mark(axis, start, f"{factor}x")
            start += seconds
        _mark(axis, shed.HALVES, "capacity halves")


def _mark(axis: Any, at: float, text: str) -> None:
    axis.axvline(at, color="0.7", linewidth=0.8)
    axis.annotate(text, (at, 1.2), (3, 0), textcoords="offset points", color="0.3")


def _spike(result: Result, axis: Any) -> None:
    times = [tenth / 10 for tenth in range(1, round((spike.END - stats.DEADLINE) * 10))]
    for (setup, name), rounds in result.cells.items():
        if setup.startswith("sync"):
            success = [stats.share(rounds.calls(), (at - 0.1, at + 0.1)) for at in times]
            axis.plot(times, success, "-" if name in result.tables[0].ours else "--", label=name)
    axis.axvspan(*spike.SPIKE, color="0.92")
    axis.set(title="a 10x spike (grey) on a sync server", xlabel="seconds", ylabel="calls that succeed")
    axis.yaxis.set_major_formatter(PercentFormatter(1))
