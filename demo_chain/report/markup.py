"""Builds HTML as a tree, so that text is always escaped."""

from __future__ import annotations

from xml.etree.ElementTree import Element


def tag(selector: str, *children: Element | str | None, **attributes: str) -> Element:
    """`tag("p.note", "text", aria_label="x")` is `<p class="note" aria-label="x">text</p>`."""
    name, *classes = selector.split(".")
    element = Element(name, {key.replace("_", "-"): value for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def share(part: float, whole: float) -> str:
    """A CSS length."""
    return f"{100 * part / whole:.2f}%"
