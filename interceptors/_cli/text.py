"""Formats numbers, tables and untrusted text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

_LONGEST = 300
_MOST_LISTED = 4


def printable(text: object, longest: int = _LONGEST) -> str:
    """A method's name comes from whoever calls it, and could otherwise control the terminal."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text)[: longest + 1])
    return shown if len(shown) <= longest else f"{shown[:longest]}..."


def sentences(text: str) -> str:
    """Like `printable`, for our own words with a peer's names among them."""
    return printable(text, 10 * _LONGEST)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(names: Iterable[str]) -> str:
    *first, last = sorted(set(names))
    if len(first) >= _MOST_LISTED:
        first, last = first[: _MOST_LISTED - 1], f"{len(first) - _MOST_LISTED + 2} others"
    return f"{', '.join(first)} and {last}" if first else last


def by_count(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {counts[name]}" for name in sorted(counts, key=lambda each: -counts[each]))


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    return f"{seconds:.3g}s" if seconds < 999 else f"{seconds:.0f}s"


def table(rows: list[dict[str, str]], text_columns: tuple[str, ...]) -> Iterator[str]:
    """Leaves out the columns that no row fills. Text is aligned left, and numbers right."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, *([printable(row[name]) or "-" for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(names, line, widths, strict=True)
        yield "  ".join(
            f"{text:{'<' if name in text_columns else '>'}{width}}" for name, text, width in cells
        ).rstrip()
