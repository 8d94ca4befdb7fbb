"""Builds HTML as a tree, so that a peer's text is always escaped."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from ..text import sentences


def tag(selector: str, *children: Element | str | None, **attributes: str) -> Element:
    """`tag("p.note", "text", aria_label="x")` is `<p class="note" aria-label="x">text</p>`."""
    name, *classes = selector.split(".")
    element = Element(name, {key.replace("_", "-"): sentences(value) for key, value in attributes.items()})
    if any(classes):
        element.set("class", " ".join(filter(None, classes)))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + sentences(child)
        elif child:
            element.text = (element.text or "") + sentences(child)
    return element
