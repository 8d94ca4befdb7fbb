"""Draws the call graph: boxes of HTML, whose text the browser cuts to fit, over lines of SVG."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from xml.etree.ElementTree import Element

from ..text import counted, duration
from . import layout
from .graph import Graph, Hop, service_of
from .layout import WIDTH, Box, Edge
from .markup import tag

MOST_EDGES = MOST_NODES = 300  # that are drawn. The tables have them all
_NODE_HEIGHT, _LABEL_HEIGHT = 68, 68
_SCREEN = 1300, 640  # pixels. A larger drawing opens as an overview of this size
_TIGHT = 0.8  # of the time left


def per_second(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"


def _times(hop: Hop) -> tuple[float | None, float | None]:
    """A slow call's time, and the time that a usual call has. A stream is judged by its first message."""
    first = hop.time("first_message", "p99")
    return hop.time("latency", "p99") if first is None else first, hop.time("time_left", "p50")


def _used(hop: Hop) -> float:
    took, left = _times(hop)
    return took / left if took and left else 0


def latency(hop: Hop) -> str:
    took, left = _times(hop)
    if took is None:
        return "no call ran"
    which = "p99" if hop.time("first_message", "p99") is None else "first"
    return f"{which} {duration(took)}" + (", no deadline" if left is None else f" of {duration(left)} left")


def _bar(hop: Hop) -> Element:
    used = min(1, _used(hop))
    return tag("span.bar" + ".tight" * (used >= _TIGHT), tag("span", style=f"width:{used:.0%}"))


def _at(box: Box) -> str:
    return f"left:{box.x:.0f}px;top:{box.y - box.height / 2:.0f}px;width:{WIDTH}px;height:{box.height}px"


def _marks(numbers: list[int]) -> Element | None:
    return tag("span.marks", *(tag("span.mark", str(each)) for each in numbers[:5])) if numbers else None


def _line(route: list[Box]) -> str:
    """It passes through each box between its ends. An edge to its own caller comes back from its label."""
    path = ""
    for at, (one, other) in enumerate(pairwise(route)):
        start, end = (one.x + WIDTH, other.x) if other.column > one.column else (one.x, other.x + WIDTH)
        shift = 0 if route[0] is not route[-1] else 28 * at - 14
        middle, first, last = (start + end) / 2, one.y + shift, other.y + shift
        path += f"{'L' if at else 'M'}{start:.0f} {first:.0f}"
        path += f"C{middle:.0f} {first:.0f} {middle:.0f} {last:.0f} {end:.0f} {last:.0f}"
    return path


def _node(graph: Graph, name: str, served: list[Hop], numbers: list[int], box: Box) -> Element:
    lines = ["not asked, or has no guard"]
    if processes := graph.processes.get(name):
        lines = [counted(len(processes), "process") + " · only calls" * (not served)]
    if served:
        refused = sum(sum(hop.refusals.values()) for hop in served)
        lines[0] += f" · {per_second(sum(hop.rate for hop in served))}"
        lines.append(f"{refused:,} refused in all" if refused else latency(max(served, key=_used)))
    kind = ".wrong" * bool(numbers) + ".unasked" * (not processes)
    text = (tag("span", line) for line in lines)
    return tag(f"div.node{kind}", tag("b", name), *text, _marks(numbers), style=_at(box), title=name)


def _label(edge: Edge, hops: list[Hop], main: Hop, numbers: list[int], box: Box, row: str) -> Element:
    events = sum((hop.events for hop in hops), Counter[str]())
    refused = sum(sum(hop.refusals.values()) for hop in hops)
    others = len({hop.method for hop in hops}) - 1
    service, _, method = main.method.partition("/")
    method = f"{service.rpartition('.')[2]}/{method}" + f" +{others}" * bool(others)
    retries = f"{events['retries']:,} {'retry' if events['retries'] == 1 else 'retries'}"
    troubles = f"{retries} · {refused:,} refused"
    if failed := events["failed"] / max(1, events["calls"]):
        counts = [each for each in troubles.split(" · ") if not each.startswith("0 ")]  # for room
        troubles = " · ".join([*counts, f"{max(0.01, failed):.0%} failed"])
    return tag(
        "a.label",
        tag("span.head", tag("b", method), tag("span", per_second(sum(hop.rate for hop in hops)))),
        tag("span", latency(main)),
        _bar(main),
        tag("span" + ".some" * bool(failed or events["retries"]), troubles),
        _marks(numbers),
        style=_at(box),
        id=f"edge-{row}",
        href=f"#{row}",
        title=f"{edge[0]} calls {main.method}: {troubles}",
    )


def draw(
    graph: Graph, marks: Mapping[Hop, list[int]], rows: Mapping[Hop, str]
) -> tuple[Element, dict[Hop, str]]:
    """`marks` are the numbers of each hop's findings, and `rows` the ids of their rows in the tables.

    Also gives the id of the label of each hop that has one.
    """

    def numbers(hops: list[Hop]) -> list[int]:
        return sorted({number for hop in hops for number in marks.get(hop, ())})

    def weight(hops: list[Hop]) -> tuple[bool, float]:
        return bool(numbers(hops)), sum(hop.rate for hop in hops)

    calls, served = defaultdict[Edge, list[Hop]](list), defaultdict[str, list[Hop]](list)
    for hop in graph.hops:
        (served[hop.service] if hop.source is None else calls[hop.source, service_of(hop.method)]).append(hop)
    edges = sorted(sorted(calls, key=lambda edge: weight(calls[edge]), reverse=True)[:MOST_EDGES])
    joined = {end for edge in edges for end in edge}
    apart = sorted((n for n in graph.nodes if n not in joined), key=lambda n: weight(served[n]), reverse=True)
    nodes = sorted([*joined, *apart[: max(0, MOST_NODES - len(joined))]])
    placed = layout.place(dict.fromkeys(nodes, _NODE_HEIGHT), dict.fromkeys(edges, _LABEL_HEIGHT))
    zoom = min(_SCREEN[0] / max(1, placed.width), _SCREEN[1] / placed.height)
    size = f"width:{placed.width:.0f}px;height:{placed.height:.0f}px;--zoom:{zoom:.2f}"
    tip = {"markerWidth": "9", "markerHeight": "8", "refX": "9", "refY": "4", "markerUnits": "userSpaceOnUse"}
    arrow = tag("marker", tag("path", d="M0 0L9 4L0 8z"), id="arrow", orient="auto", **tip)
    canvas, labels = tag("div.canvas", tag("svg", arrow), style=size), dict[Hop, str]()
    for edge, route in placed.routes.items():
        hops = calls[edge]
        main = max(hops, key=lambda hop: (hop in marks, _used(hop), hop.rate))
        line = tag("path", marker_end="url(#arrow)")
        line.set("d", _line(route))
        label = _label(edge, hops, main, numbers(hops), route[1], rows[main])
        labels |= dict.fromkeys(hops, label.attrib["id"])
        canvas.append(tag("div.edge" + ".wrong" * bool(numbers(hops)), tag("svg", line), label))
    canvas.extend(_node(graph, n, served[n], numbers(served[n]), box) for n, box in placed.nodes.items())
    left_out = len(calls) - len(edges) + len(graph.nodes) - len(nodes)
    note = f"The {left_out:,} quietest services and edges are only in the tables." if left_out else None
    words = " Overview. Untick it to read the figures, and point at an edge to follow it."
    switch = tag("label.note", tag("input", type="checkbox", checked=""), words) if zoom < 0.9 else None
    scroll = tag("div.scroll", canvas, tabindex="0")
    return tag("figure", switch, scroll, tag("figcaption", note) if note else None), labels
