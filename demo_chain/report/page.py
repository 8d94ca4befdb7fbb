"""The report: one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import os
import platform
import time
from importlib import resources
from xml.etree.ElementTree import Element, tostring

import grpc

from ..measures import Figure
from ..plan import CAPACITY, DEADLINE, WORK, WORKERS
from ..runner import Result, tally
from . import drawings, settings
from .markup import tag

_NOTICEABLE = 0.1  # a smaller difference between two figures is not marked


def render(results: list[Result]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "grpc-guards: guards off and on"),
        tag("style", resources.files("demo_chain.report").joinpath("style.css").read_text("utf-8")),
    )
    body = tag("body", tag("main", _header(results), _summary(results), *map(_section, results), _method()))
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _header(results: list[Result]) -> Element:
    hops = {
        "Client": f"waits {DEADLINE * 1000:g} ms",
        "A": "aio gateway",
        "B": "sync orders",
        "C": f"sync, {CAPACITY:g} calls/s",
    }
    return tag(
        "header",
        tag("p.brand", "grpc-guards"),
        tag("h1", "The same chain, with guards off and on"),
        tag("p.lead", f"{tally(results)} Every figure here was measured in this run."),
        tag("ol.chain", *(tag("li", tag("b", hop), tag("small", role)) for hop, role in hops.items())),
    )


def _badge(result: Result) -> Element:
    return tag("span.badge.met", "✓ Aim met") if result.held else tag("span.badge.missed", "✗ Aim missed")


def _values(result: Result, figure: Figure) -> list[Element]:
    """The two cells of a figure, with the clearly better one marked, whichever that is."""
    off, on = figure.read(result.off), figure.read(result.on)
    winner = None
    if figure.better and min(off, on) < (1 - _NOTICEABLE) * max(off, on):
        winner = "on" if (on > off) == (figure.better == "more") else "off"
    return [
        tag(f"td.{mode}.better" if mode == winner else f"td.{mode}", figure.show(value))
        for mode, value in (("off", off), ("on", on))
    ]


def _table(selector: str, first: str, rows: list[Element]) -> Element:
    heads = tag("tr", tag("th", first), tag("th.off", "Guards off"), tag("th.on", "Guards on"))
    return tag(selector, tag("thead", heads), tag("tbody", *rows))


def _summary(results: list[Result]) -> Element:
    rows = []
    for result in results:
        scenario, figure = result.scenario, result.scenario.figures[0]
        link = tag("a", scenario.title, href=f"#{scenario.name}")
        name = tag("th", _badge(result), link, tag("small", figure.name), scope="row")
        rows.append(tag("tr", name, *_values(result, figure)))
    return tag("section", _table("table.summary", "Scenario", rows))


def _section(result: Result) -> Element:
    scenario = result.scenario
    rows = [tag("tr", tag("th", f.name, scope="row"), *_values(result, f)) for f in scenario.figures]
    verdict = tag(
        "div.verdict.met" if result.held else "div.verdict.missed",
        tag("p", result.verdict),
        tag("p.note", f"Aim: {scenario.aim}. {result.caveat}"),
    )
    plans = [
        tag("figure", tag(f"figcaption.{mode}", f"Guards {mode}"), tag("pre", settings.describe(plan)))
        for mode, plan in (("off", scenario.off), ("on", scenario.on))
    ]
    return tag(
        "section",
        tag("div.title", tag("h2", scenario.title), _badge(result)),
        tag("p.story", scenario.story),
        tag("div.pair", verdict, _table("table", f"{len(result.on.calls)} requests", rows)),
        tag("div.pair", *(drawings.chart(result, chart) for chart in scenario.charts)),
        tag(
            "h3", "The same request in both runs", tag("small", " with the time that each hop thought it had")
        ),
        *drawings.waterfalls(result),
        tag(
            "details",
            tag("summary", "Settings of ", tag("code", f"demo-chain {scenario.name}")),
            tag("div.pair", *plans),
        ),
        id=scenario.name,
    )


def _method() -> Element:
    return tag(
        "footer",
        tag(
            "p",
            "The client, A, B and each replica of C are processes on loopback, with the same code in both "
            f"runs. C has {WORKERS} threads and {WORKERS} database connections, and a call holds one for "
            f"{WORK * 1000:g} ms. Requests are evenly spaced and do not wait for each other. Without guards, "
            f"each hop gives its call a fixed {DEADLINE * 1000:g} ms. Charts count events in windows of "
            f"{drawings.WINDOW * 1000:g} ms. Wasted work is C's time on answers that no client got in time. "
            "A chain has recovered once it answers every call for half a second; “never” means not in this "
            "run.",
        ),
        tag(
            "p",
            f"{time.strftime('%Y-%m-%d %H:%M %Z')} · Python {platform.python_version()} · "
            f"grpcio {grpc.__version__} · {platform.system()}, {os.cpu_count()} cores",
        ),
    )
