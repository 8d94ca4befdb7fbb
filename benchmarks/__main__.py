"""Runs the benchmarks. With no suite named, runs them all and rewrites the figures of docs/benchmarks.md."""

from __future__ import annotations

import argparse
import asyncio
import importlib
import re
import sys
import time
from collections.abc import Sequence

from . import page, results, tables
from .host import hush
from .lab import Lab
from .suites import NAMES


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suite", nargs="?", choices=("harm", *NAMES), help="run this one and only print its tables"
    )
    parser.add_argument("--only", metavar="PATTERN", default="", help="a regular expression for cell names")
    parser.add_argument("--rounds", metavar="N", type=int, help="instead of the suite's own number")
    parser.add_argument("--save", action="store_true", help="replace the suite's saved results, and redraw")
    parser.add_argument("--redraw", action="store_true", help="write the page from the saved results")
    arguments = parser.parse_args()
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only {arguments.only!r} is not a regular expression: {error}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds must be 1 or more, not {arguments.rounds}")
    if arguments.only and (arguments.save or not arguments.suite):
        parser.error("--only needs a suite, and its partial results cannot be saved")
    if arguments.redraw and (arguments.suite or arguments.rounds):
        parser.error("--redraw measures nothing, so it takes no suite and no --rounds")
    return arguments


async def _run(names: Sequence[str], lab: Lab, *, save: bool) -> None:
    for name in names:
        print(f"\n## {name}\n", flush=True)
        began = time.monotonic()
        try:
            records = await importlib.import_module(f".suites.{name}", __package__).measure(lab)
        finally:
            lab.close()
        if not records:
            raise results.Missing(f"No cell of {name} matches. A cell is named by its setup and contender.")
        result = results.Result(name, records, dict(lab.sweeps), time.monotonic() - began, results.machine())
        if save:
            result.save()
        if sys.stderr.isatty():
            print(end="\033[K", file=sys.stderr, flush=True)
        print(*result.tables, sep="\n\n")
        if any(table.targets for table in result.tables):
            print(f"\n{tables.verdicts(result.tables)}")
        print(f"\nTook {result.seconds:.0f} s.", flush=True)


def main() -> None:
    arguments = _arguments()
    publish = arguments.save or not arguments.suite
    hush()
    try:
        if not arguments.redraw:
            names = [name for name in NAMES if arguments.suite in (None, name, name.partition("_")[0])]
            asyncio.run(_run(names, Lab(arguments.only, arguments.rounds), save=publish))
        if publish:
            page.write({name: results.load(name) for name in NAMES})
            print(f"\nWrote {page.PAGE}")
    except results.Missing as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
