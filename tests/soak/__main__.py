"""Runs four servers and Redis with every policy on, under load and faults, and checks what it leaves."""

import argparse
import asyncio
import sys

from .chain import libfaketime
from .run import Soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="time under load (default: 600)")
    parser.add_argument(
        "--seed", type=int, default=0, help="draws the calls, faults and policies (default: 0)"
    )
    options = parser.parse_args()
    if not 0 < options.seconds <= 86400:
        parser.error(f"--seconds must be above 0 and up to 86400, not {options.seconds:g}")
    if libfaketime() is None:
        parser.error("the clock steps need libfaketime (Debian: apt-get install faketime)")
    soak = Soak(options.seconds, options.seed, lambda line: print(line, flush=True))
    asyncio.run(soak.run())
    print(*soak.figures(), *(f"PROBLEM {problem}" for problem in soak.problems), sep="\n")
    print("FAILED" if soak.problems else "PASSED", flush=True)
    return bool(soak.problems)


sys.exit(main())
