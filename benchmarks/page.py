"""Writes results into the marked regions of docs/benchmarks.md. The prose around them is left alone."""

from __future__ import annotations

import re

from .lab import best_limit
from .results import ROOT, Result
from .tables import markdown, verdicts

PAGE = ROOT / "docs" / "benchmarks.md"


def write(results: dict[str, Result]) -> None:
    from . import plots  # only this needs matplotlib

    PAGE.write_text(fill(PAGE.read_text(encoding="utf-8"), regions(results)), encoding="utf-8")
    plots.draw(results, PAGE.parent / "images")


def fill(text: str, contents: dict[str, str]) -> str:
    for name, content in contents.items():
        start, end = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
        found = re.search(f"{start}.*?{end}", text, re.DOTALL)
        if found is None:
            raise ValueError(f"The page has no region from {start} to {end}")
        text = f"{text[: found.start()]}{start}\n\n{content}\n\n{end}{text[found.end() :]}"
    return text


def regions(results: dict[str, Result]) -> dict[str, str]:
    tables = [table for result in results.values() for table in result.tables]
    machines = "; and on ".join(dict.fromkeys(result.machine for result in results.values()))
    minutes = sum(result.seconds for result in results.values()) / 60
    wins = "\n".join(f"- {win}" for table in tables for win in table.wins())
    return {
        "machine": f"Measured in {minutes:.0f} minutes on {machines}.",
        "targets": verdicts(tables),
        "wins": wins or "No alternative was ahead by more than a tie.",
        "tuning": _tuning(results),
        **{name: "\n\n".join(map(str, result.tables)) for name, result in results.items()},
    }


def _tuning(results: dict[str, Result]) -> str:
    """Each setup as the first suite to use it found it."""
    capacities: dict[str, float] = {}
    sweeps: dict[str, str] = {}
    for result in results.values():
        for record in result.records:
            if "capacity" in record:
                capacities.setdefault(record["key"][0], record["capacity"])
        for setup, sweep in result.sweeps.items():
            tried = (
                f"{f'**{limit}**' if limit == best_limit(sweep) else limit}: {success:.0%} and {goodput:.0%}"
                for limit, (success, goodput) in sweep.items()
            )
            sweeps.setdefault(setup, "; ".join(tried))
    rows = [[setup, f"{capacity:.0f}", sweeps.get(setup, "-")] for setup, capacity in capacities.items()]
    return markdown(["setup", "capacity, calls a second", "limit: success at 0.7x and goodput at 2x"], rows)
