"""Figures as tables. Whether a target is met and where an alternative wins are read off the same cells."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

PLAIN, NAIVE, LIMIT = "plain grpcio", "naive retries", "`maximum_concurrent_rpcs`"
NATIVE, HAND, KIT = "gRPC's retries", "hand-assembled", "grpc-client-kit"

_BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Column(NamedTuple):
    name: str
    form: str
    better: int = 0  # 1 if higher is better, -1 if lower is, 0 if the figure is not compared
    margin: float = 0.0  # a smaller difference is a tie
    scale: float = 1.0

    def show(self, value: float) -> str:
        if math.isnan(value):
            return "-"
        return "never" if math.isinf(value) else self.form.format(value * self.scale)


def percent(name: str, better: int = 1, margin: float = 0.03) -> Column:
    return Column(name, "{:.1%}", better, margin)


def millis(name: str, better: int = -1) -> Column:
    return Column(name, "{:.0f} ms", better, 0.01, 1000)


LATENESS = millis("generator late, p99", 0)


class Target(NamedTuple):
    claim: str
    bound: str
    worst: str
    where: str
    verdict: str


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


@dataclass
class Table:
    title: str
    columns: Sequence[Column]
    ours: Collection[str] = ()  # the contenders that are compared with the alternatives
    alternatives: Collection[str] = ()
    rows: dict[tuple[str, str], dict[Column, float]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def put(self, setup: str, contender: str, figures: dict[Column, float]) -> None:
        self.rows.setdefault((setup, contender), {}).update(figures)

    def require(
        self,
        claim: str,
        contenders: Collection[str],
        columns: Sequence[Column],
        bound: Literal["at least", "at most", "under"],
        limit: float,
        within: str = "",
    ) -> None:
        """Adds a target, which every cell that it covers must meet. A cell with no figure misses it."""
        cells = [
            (row[column], f"{setup}; {contender}; {column.name}")
            for (setup, contender), row in self.rows.items()
            for column in columns
            if contender in contenders and within in setup and column in row
        ]
        if cells:
            sign = -1 if bound == "at least" else 1
            worst, where = max(cells, key=lambda cell: math.inf if math.isnan(cell[0]) else sign * cell[0])
            missed = sum(not _BOUNDS[bound](value, limit) for value, _ in cells)
            verdict = f"**missed** in {missed} of {len(cells)}" if missed else "met"
            show = columns[0].show
            self.targets.append(Target(claim, f"{bound} {show(limit)}", show(worst), where, verdict))

    def wins(self) -> Iterator[str]:
        """For each of our rows, the figures in which the best alternative is ahead by more than a tie."""
        for (setup, contender), row in self.rows.items():
            if contender in self.ours and (lost := [*filter(None, (self._win(setup, row, c) for c in row))]):
                yield f"{self.title}, {setup}, against {contender}: {'; '.join(lost)}."

    def _win(self, setup: str, ours: dict[Column, float], column: Column) -> str | None:
        rivals = {
            name: row[column]
            for (where, name), row in self.rows.items()
            if where == setup and name in self.alternatives and column in row
            if column.better * (row[column] - ours[column]) > column.margin
        }
        if not rivals:
            return None
        best = max(rivals, key=lambda name: column.better * rivals[name])
        return f"{best} in {column.name} ({column.show(rivals[best])} to {column.show(ours[column])})"

    def __str__(self) -> str:
        setups = [setup for setup, _ in self.rows]
        rows = [
            [*key, *(column.show(self.rows[key].get(column, math.nan)) for column in self.columns)]
            for key in sorted(self.rows, key=lambda key: setups.index(key[0]))
        ]
        return markdown(["setup", "contender", *(column.name for column in self.columns)], rows)


def verdicts(tables: Iterable[Table]) -> str:
    targets = [target for table in tables for target in table.targets]
    return markdown(["target", "bound", "worst measured", "where", "verdict"], targets)
