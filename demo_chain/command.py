"""Reads the command line, and runs what it asks for until that ends or a signal comes."""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from .chain import Chain
from .plan import DemoError
from .report import page, terminal
from .runner import compare, tally
from .scenarios import SCENARIOS, Outbox, Scenario
from .serve import serve
from .telemetry import otlp_protocol


def _whole(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return convert


def _scenario(name: str) -> Scenario:
    if name not in SCENARIOS:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(SCENARIOS)}, not {name!r}")
    return SCENARIOS[name]


def _address(text: str) -> str:
    if not re.fullmatch(r"[\w.:\[\]-]+:[0-9]{1,5}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, not {text!r}")
    return text


def _writable(text: str) -> Path:
    """Checked first, so that a minute's run is not lost."""
    path = Path(text).expanduser().absolute()
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(f"must be a writable file in a folder that exists, not {text!r}")
    return path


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


def _parser() -> argparse.ArgumentParser:
    names = "\n".join(f"  {name:<12}{scenario.title}" for name, scenario in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        "demo-chain",
        description="Runs a chain of three gRPC services through trouble, with guards off and then on.",
        epilog=f"scenarios:\n{names}\n\n`demo-chain serve` keeps the chain up instead; see its --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", type=_scenario, metavar="SCENARIO", help="default: all")
    parser.add_argument(
        "--report",
        type=_writable,
        default="demo-report.html",
        metavar="FILE",
        help="where to write the HTML report (default: %(default)s)",
    )
    parser.add_argument(
        "--kafka",
        type=_address,
        metavar="HOST:PORT",
        help="a real broker for the outbox scenario (default: librdkafka's mock cluster)",
    )
    return parser


async def _until_signalled(work: Coroutine[Any, Any, None]) -> int:
    """Returns the exit status."""
    task, status = asyncio.create_task(work), 0

    def stop(number: int) -> None:
        nonlocal status
        status = 128 + number
        task.cancel(number)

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


async def _compare(options: argparse.Namespace) -> None:
    scenarios = list(dict.fromkeys(options.scenarios or SCENARIOS.values()))
    if options.kafka:
        if SCENARIOS["outbox"] not in scenarios:
            raise DemoError("--kafka is for the outbox scenario, which is not among those named")
        scenarios[scenarios.index(SCENARIOS["outbox"])] = Outbox(options.kafka)
    for scenario in scenarios:
        await scenario.check()
    results = []
    print(terminal.introduction(scenarios), flush=True)
    with Chain("CRITICAL") as chain:  # the trouble is planned, so warnings of it are noise
        for number, scenario in enumerate(scenarios, 1):
            print(f"\n[{number}/{len(scenarios)}] {scenario.name}: {scenario.title}", flush=True)
            results.append(result := await compare(chain, scenario, terminal.progress))
            drawn = bool(options.scenarios) or scenario.name == "deadline"
            print(terminal.findings(result, with_waterfalls=drawn), flush=True)
    try:
        options.report.write_text(page.render(results), encoding="utf-8")
    except OSError as error:
        raise DemoError(f"cannot write the report: {error}") from None
    print(f"\n{tally(results)}\nCharts and waterfalls: {options.report.as_uri()}")


def run(arguments: list[str] | None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        for kind in ("TRACES", "METRICS"):
            otlp_protocol(kind)  # a wrong setting is better reported once than by four processes
        if arguments[:1] == ["serve"]:
            work = _serve(_serve_parser().parse_args(arguments[1:]))
        else:
            work = _compare(_parser().parse_intermixed_args(arguments))
        return asyncio.run(_until_signalled(work))
    except DemoError as error:
        print(f"demo-chain: {error}", file=sys.stderr)
        return 1
