"""Reads the command line, and runs what it asks for until that ends or a signal comes."""

from __future__ import annotations

import argparse
import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from .chain import Chain
from .plan import DemoError
from .serve import serve
from .telemetry import otlp_protocol


def _whole(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return convert


def _serve_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "demo-chain serve", description="Keeps the guarded chain up on loopback, with reflection and health."
    )
    parser.add_argument("--port", type=_whole(0, 65535), default=0, help="of A (default: a free one)")
    parser.add_argument(
        "--load",
        type=_whole(1, 3600),
        nargs="?",
        const=60,
        metavar="SECONDS",
        help="send mixed traffic for this long (default: 60), so that the metrics move",
    )
    return parser


async def _until_signalled(work: Coroutine[Any, Any, None]) -> int:
    """Returns the exit status."""
    task, status = asyncio.create_task(work), 0

    def stop(number: int) -> None:
        nonlocal status
        status = 128 + number
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # on Windows, where Ctrl-C raises KeyboardInterrupt
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return status


async def _serve(options: argparse.Namespace) -> None:
    with Chain("WARNING") as chain:
        await serve(chain, options.port, options.load)


def run(arguments: list[str] | None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        for kind in ("TRACES", "METRICS"):
            otlp_protocol(kind)  # a wrong setting is better reported once than by four processes
        return asyncio.run(_until_signalled(_serve(_serve_parser().parse_args(arguments[1:]))))
    except DemoError as error:
        print(f"demo-chain: {error}", file=sys.stderr)
        return 1
