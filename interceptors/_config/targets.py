"""Patterns for the targets of channels, such as the `*.internal` of the key `"shop.Stock@*.internal"`."""

from __future__ import annotations

import fnmatch
import re

_SCHEME = re.compile(r"^([a-z][a-z0-9+.-]*://[^/]*/|(dns|ipv4|ipv6):)")
# Lists, quotes, URLs and ranges (`10.0.0.0/8`, `[0-9]`) would match no target, and so go unnoticed.
_NOT_A_TARGET = re.compile(
    r"""^(?!unix|ipv[46]:).*[\s,;'"]|^https?://|^[0-9.]+/[0-9]+$|^(?!unix).*\[[^][:*?]*\]""", re.IGNORECASE
)
ALLOWED = "one gRPC target with no quotes or https:// and no range, such as *.internal or 10.0.*"


def is_pattern(text: str) -> bool:
    return bool(text) and text == text.strip() and text.isprintable() and not _NOT_A_TARGET.search(text)


def matches(pattern: str, target: str) -> bool:
    """A pattern may leave out the target's scheme, its port and its final dot. Letter case does not count."""
    address = _SCHEME.sub("", target := target.lower())
    glob = pattern.lower().replace("[", "[[]")  # brackets are IPv6's
    forms = target, address, re.sub(r":[0-9]+$", "", address)
    undotted = (re.sub(r"\.(?=(:[0-9]+)?$)", "", form) for form in forms)
    return any(fnmatch.fnmatchcase(form, glob) for form in (*forms, *undotted))


def specificity(pattern: str) -> tuple[int, int, str]:
    """The more characters a pattern spells out, the more specific it is. The order of keys never counts."""
    wildcards = pattern.count("*") + pattern.count("?")
    return len(pattern) - wildcards, -wildcards, pattern
