"""`grpc-guards`: run a program under guards, look at their status, and work on policy files."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from ._checks import PolicyError
from ._cli import policy_files, run, status

__all__: list[str] = []

_PIPE_CLOSED = 141  # as a shell reports SIGPIPE. Not 0, since `check` may have been about to fail


def _main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _command(argv)
        finally:
            print(end="", flush=True)
    except BrokenPipeError:  # the reader has left, as `head` does
        for stream in (1, 2):  # Python flushes them again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        return _PIPE_CLOSED


def _command(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="grpc-guards", description="Tools for gRPC guards.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, status, policy_files):
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    try:
        code: int = arguments.run(arguments)
    except PolicyError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return code


if __name__ == "__main__":
    sys.exit(_main())
