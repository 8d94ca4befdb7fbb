"""Charts and waterfalls. Shapes stretch with the page; labels are HTML, so they keep their size."""

from __future__ import annotations

import math
from xml.etree.ElementTree import Element

from ..measures import Chart
from ..runner import Result
from ..waterfall import Bar, Lane, Waterfall
from .markup import share, tag

WINDOW = 0.25  # seconds over which a rate is counted

_Points = list[tuple[float, float]]


def rates(times: list[float], seconds: float) -> _Points:
    """The middle of each window, and its events a second."""
    starts = [step * WINDOW for step in range(round(seconds / WINDOW))]
    return [(at + WINDOW / 2, sum(at <= t < at + WINDOW for t in times) / WINDOW) for at in starts]


def _ticks(top: float, most: int) -> list[float]:
    """Round numbers from 0 to at most `top`."""
    unit = 10 ** math.floor(math.log10(top / most))
    step = next(unit * size for size in (1, 2, 5, 10) if top / (unit * size) <= most)
    return [step * n for n in range(int(top / step + 1e-9) + 1)]


def _axis(ticks: list[float], whole: float, unit: str) -> Element:
    labels = [tag("span", f"{at:g}{unit if at else ''}", style=f"left:{share(at, whole)}") for at in ticks]
    return tag("div.axis", *labels)


def _key(kind: str, name: str) -> Element:
    return tag("span.key", tag(f"i.{kind}"), name)


def chart(result: Result, spec: Chart) -> Element:
    seconds, trouble = result.scenario.seconds, result.scenario.trouble
    series = {
        "demand": rates(spec.demand(result.on), seconds),
        "off": rates(spec.times(result.off), seconds),
        "on": rates(spec.times(result.on), seconds),
    }
    top = 1.18 * max(1.0, spec.capacity or 0, *(rate for points in series.values() for _, rate in points))

    def path(points: _Points) -> str:
        points = [(0, points[0][1]), *points, (seconds, points[-1][1])]
        return " ".join(f"{100 * at / seconds:.2f},{100 - 100 * rate / top:.2f}" for at, rate in points)

    shapes = [tag("polygon.on", points=f"0,100 {path(series['on'])} 100,100")]
    if spec.capacity:
        shapes.append(tag("polyline.capacity", points=path([(0, spec.capacity)])))
    shapes += [tag(f"polyline.{name}", points=path(points)) for name, points in series.items()]
    band = None
    if trouble:
        place = f"left:{share(trouble.start, seconds)};width:{share(trouble.end - trouble.start, seconds)}"
        band = tag("div.band", trouble.name, style=place)
    grid = [
        tag("div.grid", tag("span", f"{at:g}"), style=f"bottom:{share(at, top)}") for at in _ticks(top, 4)
    ]
    totals = (
        f"{len(spec.times(result.off))} in all with guards off, {len(spec.times(result.on))} with guards on"
    )
    drawing = tag(
        "svg",
        *shapes,
        viewBox="0 0 100 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{spec.title}: {totals}",
    )
    keys = [_key("off", "guards off"), _key("on", "guards on"), _key("demand", "requests")]
    return tag(
        "figure.chart",
        tag("figcaption", spec.title, tag("small", " per second")),
        tag("div.plot", band, *grid, drawing, _axis(_ticks(seconds, 5), seconds, " s")),
        tag("div.keys", *keys, _key("capacity", "C's capacity") if spec.capacity else None),
    )


def waterfalls(result: Result) -> list[Element]:
    if not result.waterfalls:
        return [tag("p.note", "No request was sampled, so there is no trace to draw.")]
    span = 1.04 * max(waterfall.end for waterfall in result.waterfalls.values())
    drawn = [_waterfall(mode, waterfall, span) for mode, waterfall in result.waterfalls.items()]
    keys = [_key("served", "answered"), _key("failed", "failed"), _key("queued", "in a queue")]
    if any(waterfall.deadline and waterfall.deadline < span for waterfall in result.waterfalls.values()):
        keys.append(_key("late", "past the client's deadline"))
    return [tag("div.pair", *drawn), tag("div.keys", *keys)]


def _waterfall(mode: str, waterfall: Waterfall, span: float) -> Element:
    return tag(
        "figure.waterfall",
        tag(f"figcaption.{mode}", f"Guards {mode}"),
        *(_lane(lane, waterfall.deadline, span) for lane in waterfall.lanes),
        _axis(_ticks(span * 950, 4), span * 1000, " ms"),
    )


def _lane(lane: Lane, deadline: float | None, span: float) -> Element:
    late = tag("div.late", style=f"left:{share(deadline, span)}") if deadline and deadline < span else None
    rows = [tag("div.row", *(_bar(bar, span) for bar in row)) for row in lane.rows()]
    label = tag("div.label", tag("b", lane.hop, title=lane.method), tag("span.left", lane.time_left))
    label.append(tag("span.outcome", lane.note))
    return tag("div.lane", label, tag("div.track", late, *rows))


def _bar(bar: Bar, span: float) -> Element:
    length = max(bar.end - bar.start, 1e-6)
    left = "" if bar.time_left is None else f", {bar.time_left * 1000:.0f} ms left on arrival"
    return tag(
        "div.bar.served" if bar.status == "OK" else "div.bar.failed",
        tag("div.queued", style=f"width:{share(min(bar.waited, length), length)}")
        if bar.waited > 0.005
        else None,
        style=f"left:{share(bar.start, span)};width:{share(length, span)}",
        title=f"{bar.status} after {length * 1000:.0f} ms{left}",
    )
