"""Places a graph in columns from left to right, in the usual way for layered drawings (Sugiyama's).

Services have the even columns. An edge has a box of its own in each column that it crosses, and the one
beside its caller holds its label. So no label covers another, and no line runs through a service.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

Edge: TypeAlias = tuple[str, str]

WIDTH = 196  # of a box, in pixels
_DOWN, _MARGIN = 16, 18
_LEAST_ACROSS, _MOST_ACROSS = 38, 160  # between columns: the lines of a tall drawing need more
_SWEEPS = 12


@dataclass(eq=False)
class Box:
    column: int
    height: float
    y: float = 0  # of its middle
    x: float = 0  # of its left side
    neighbours: list[Box] = field(default_factory=list)


@dataclass
class Layout:
    nodes: dict[str, Box]
    routes: dict[Edge, list[Box]]  # from the caller, by way of the label, to the service that it calls
    width: float
    height: float


def _in_order(nodes: Iterable[str], edges: Iterable[Edge]) -> list[str]:
    """Callers before those that they call, as far as cycles allow."""
    following: dict[str, list[str]] = {node: [] for node in nodes}
    called = set()
    for source, target in edges:
        following[source].append(target)
        called |= {target} - {source}
    seen, finished = set[str](), []
    stack = [("", iter(sorted(following, key=lambda node: node in called)))]
    while stack:
        node = next((each for each in stack[-1][1] if each not in seen), None)
        if node is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(node)
            stack.append((node, iter(following[node])))
    return finished[-2::-1]


def _settle(column: list[Box], wanted: Mapping[Box, float]) -> None:
    """Puts each box as near to where it is wanted as the others allow: those that would touch move as one."""
    column.sort(key=lambda box: wanted[box])
    offsets, runs = (
        [0.0],
        list[tuple[float, int]](),
    )  # a run has the sum of its boxes' wishes, and their number
    for above, below in pairwise(column):
        offsets.append(offsets[-1] + (above.height + below.height) / 2 + _DOWN)
    for box, offset in zip(column, offsets, strict=False):
        total, count = wanted[box] - offset, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            earlier = runs.pop()
            total, count = total + earlier[0], count + earlier[1]
        runs.append((total, count))
    shifts = (total / count for total, count in runs for _ in range(count))
    for box, offset, shift in zip(column, offsets, shifts, strict=False):
        box.y = offset + shift


def place(nodes: Mapping[str, float], edges: Mapping[Edge, float]) -> Layout:
    """Takes the height of each service's box, and of each edge's label."""
    order = {node: at for at, node in enumerate(_in_order(nodes, edges))}
    boxes = {node: Box(0, height) for node, height in nodes.items()}
    for first, second in sorted(sorted((order[end], end) for end in edge) for edge in edges):
        if first != second:
            boxes[second[1]].column = max(boxes[second[1]].column, boxes[first[1]].column + 2)
    routes = {}
    for edge, height in edges.items():
        source, target = boxes[edge[0]], boxes[edge[1]]
        step = -1 if target.column < source.column else 1
        crossed = range(source.column + 2 * step, target.column, step)
        routes[edge] = [source, Box(source.column + step, height), *(Box(at, 0) for at in crossed), target]
        for one, other in pairwise(routes[edge]):
            one.neighbours.append(other)
            other.neighbours.append(one)
    every = [*boxes.values(), *(box for route in routes.values() for box in route[1:-1])]
    columns: list[list[Box]] = [[] for _ in range(1 + max((box.column for box in every), default=0))]
    for box in every:
        columns[box.column].append(box)
    for sweep in range(_SWEEPS + 1):  # each box moves toward its neighbours in the column just settled
        step = -1 if sweep % 2 else 1
        for column in columns[::step]:
            pulls = {box: [n.y for n in box.neighbours if n.column == box.column - step] for box in column}
            _settle(column, {box: statistics.fmean(pulls[box] or [box.y]) for box in column})
    top = min((box.y - box.height / 2 for box in every), default=0)
    bottom = max((box.y + box.height / 2 for box in every), default=0)
    across = min(max(_LEAST_ACROSS, (bottom - top) / 16), _MOST_ACROSS)
    for box in every:
        box.x, box.y = _MARGIN + box.column * (WIDTH + across), box.y + _MARGIN - top
    width = len(columns) * (WIDTH + across) - across
    return Layout(boxes, routes, width + 2 * _MARGIN, bottom - top + 2 * _MARGIN)
