"""One HTML file with the call graph and its findings. It has no script, and loads nothing."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from .. import totals
from ..text import by_count, counted
from . import drawing, findings
from .graph import Graph, Hop
from .markup import tag

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LEGEND = (
    "An edge shows its calls a second, its 99th percentile against the median time left, and its retries, "
    "refusals and failures. With several methods, the times are those of the one with the least to spare."
)
_NUMBERS = ("Rate", "Calls", "Failed", "Retries")


def _section(title: str, *children: Element | None) -> Element:
    return tag("section", tag("h2", title), *children)


def _finding(number: int, finding: findings.Finding, place: str) -> Element:
    words = tag("div", tag("h3", finding.kind), tag("p", finding.text), tag("p.note", finding.advice))
    return tag("li", tag("a.mark", str(number), href=f"#{place}"), words)


def _cells(hop: Hop) -> dict[str, str]:
    seen, calls = hop.seen, hop.source is not None
    failed = hop.events["failed"] if calls else seen["calls"] - seen["statuses"].get("OK", 0)
    return {
        **({"Caller": hop.service} if calls else {}),
        "Method": hop.method + " (observing)" * (not hop.state["enforce"]),
        "Rate": drawing.per_second(hop.rate),
        "Calls": f"{hop.calls:,}",
        "Failed": f"{failed:,}",
        **({"Retries": f"{hop.events['retries']:,}"} if calls else {}),
        "Latency": drawing.latency(hop),
        "Refused" if calls else "Refused in all": by_count(hop.refusals) or "0",
    }


def _table(
    title: str, hops: list[Hop], marks: Mapping[Hop, list[int]], rows: Mapping[Hop, str]
) -> Element | None:
    def cell(kind: str, name: str, text: str) -> Element:
        return tag(kind + ".number" * (name in _NUMBERS), text)

    if not hops:
        return None
    table = tag("table", tag("tr", *(cell("th", name, name) for name in _cells(hops[0])), tag("th")))
    for hop in hops:
        numbers = tag("td", *(tag("span.mark", str(each)) for each in marks.get(hop, ())))
        table.append(tag("tr", *(cell("td", *pair) for pair in _cells(hop).items()), numbers, id=rows[hop]))
    return _section(title, tag("div.scroll", table))


def _by_address(title: str, texts: Mapping[str, Iterable[str]]) -> Element | None:
    items = (item for at in texts for item in (tag("dt", at), *(tag("dd", each) for each in texts[at])))
    return _section(title, tag("dl", *items)) if texts else None


def render(processes: list[totals.Data], unanswered: Mapping[str, str]) -> str:
    graph = Graph(processes)
    found = findings.find(graph)
    rows = {hop: f"hop-{number}" for number, hop in enumerate(graph.hops)}
    marks = defaultdict[Hop, list[int]](list)
    for number, finding in enumerate(found, 1):
        for hop in dict.fromkeys(finding.hops):
            marks[hop].append(number)
    figure, labels = drawing.draw(graph, marks, rows)
    places = rows | labels
    items = (_finding(number, each, places[each.hops[0]]) for number, each in enumerate(found, 1))
    verdict = f"{len(found)} {'inconsistency' if len(found) == 1 else 'inconsistencies'}"
    summary = (
        f"{counted(len(graph.nodes), 'service')}, from {counted(len(processes), 'process')}"
        f"{f' ({len(unanswered):,} more did not answer)' if unanswered else ''}, at "
        f"{time.strftime('%Y-%m-%d %H:%M:%S %Z')}. Figures are of the last minute or, for a quiet method, "
        "since counting began."
    )
    body = tag(
        "main",
        tag(
            "h1", "Call graph", tag("span.verdict" + ".wrong" * bool(found), verdict) if graph.hops else None
        ),
        tag("p.note", summary),
        tag("section", figure, tag("p.note", _LEGEND))
        if graph.hops
        else tag("section", "No calls have been counted yet."),
        _section("Inconsistencies", tag("ol.findings", *items)) if found else None,
        _by_address("No answer", {address: [why] for address, why in unanswered.items()}),
        _by_address("Processes that differ", totals.differences(processes)),
        _table("Calls made", graph.calls, marks, rows),
        _table("Calls served", [hop for hop in graph.hops if hop.source is None], marks, rows),
    )
    style = tag("style")
    style.text = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"Call graph: {verdict}"),
        style,
    )
    html = tag("html", head, tag("body", body), lang="en")
    return f"<!doctype html>\n{tostring(html, 'unicode', method='html')}\n"
