"""Durations as files spell them: 0.5, "0.5s", "500ms" or "1m30s"."""

from __future__ import annotations

import re
from fractions import Fraction

_UNITS = {
    name: size
    for size, names in (
        (Fraction(1, 10**9), "ns"),
        (Fraction(1, 10**6), "us \N{GREEK SMALL LETTER MU}s"),
        (Fraction(1, 10**3), "ms msec millisecond milliseconds"),
        (Fraction(1), "s sec secs second seconds"),
        (Fraction(60), "m min mins minute minutes"),
        (Fraction(3600), "h hr hour hours"),
        (Fraction(86400), "d day days"),
    )
    for name in names.split()
}
_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([^\W\d]+)\s*")
_LONGEST_TEXT = 100


def parse(text: str) -> float | None:
    """Seconds, or None if the text is no duration. Every number needs a unit, and the units must shrink."""
    text = text.strip().casefold()
    if not 0 < len(text) <= _LONGEST_TEXT:
        return None
    total, at, last = Fraction(0), 0, None
    while at < len(text):
        part = _PART.match(text, at)
        unit = _UNITS.get(part[2]) if part else None
        if part is None or unit is None or (last is not None and unit >= last):
            return None
        total, at, last = total + Fraction(part[1]) * unit, part.end(), unit
    return float(total)


def spell(seconds: float) -> str:
    """Text that `parse` reads back, to the nanosecond."""
    digits, unit = (f"{seconds * 1000:.6f}", "ms") if 0 < seconds < 1 else (f"{seconds:.9f}", "s")
    return digits.rstrip("0").removesuffix(".") + unit
