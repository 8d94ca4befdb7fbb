"""The `demo-chain` command."""

from __future__ import annotations

import os
import sys


def main(arguments: list[str] | None = None) -> int:
    """Imports late, since the command is installed with or without the extra that it needs."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC logs each replica that stops
    try:
        from .command import run

        return run(arguments)
    except ModuleNotFoundError as error:
        print(f"demo-chain needs {error.name}: in a clone, pip install '.[demo]'", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
