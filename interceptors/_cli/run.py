"""The command that runs a program under guards. It becomes the program, so signals reach it."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys

from .._checks import PolicyError
from .._config import durations
from .._server.drain import GRACE, NOTICE
from ..launcher._notices import why_skipped
from ..launcher._prepare import prepare


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    command = commands.add_parser(
        "run",
        help="run a program with guards on all its gRPC servers and channels",
        usage="%(prog)s --policies FILE [OPTION ...] -- COMMAND [ARGUMENT ...]",
    )
    add = command.add_argument
    files = "a policy file, whose edits apply while running; may be repeated, and later ones win"
    add("--policies", action="append", required=True, metavar="FILE", help=files)
    add("--observe", action="store_true", help="enforce nothing and only report, whatever the file says")
    for name, text in (
        ("--include", "guard only channels to these targets"),
        ("--exclude", "leave these alone"),
        ("--replicas", "spread calls to these targets over their replicas"),
    ):
        add(name, action="append", default=[], metavar="PATTERN", help=f"{text}; may be repeated")
    add("--connections", type=int, default=1, metavar="N", help="for --replicas, the most to each address")
    add("--metrics", metavar="HOST:PORT", help="serve the metrics of all workers to Prometheus")
    add("--drain", action="store_true", help="drain servers on SIGTERM, before the program gets it")
    add("--drain-notice", type=_seconds, metavar="TIME", help=f"to go on serving; {NOTICE:g}s by default")
    add("--drain-grace", type=_seconds, metavar="TIME", help=f"for calls to end; {GRACE:g}s by default")
    inherits = "work that a handler gives to a ThreadPoolExecutor inherits its deadline and cancellation"
    add("--executor-deadlines", action="store_true", help=inherits)
    add(
        "--status", metavar="HOST:PORT", help="serve status; each process takes the first free port from this"
    )
    add("--status-cert", metavar="FILE", help="the listener's certificate, for mutual TLS")
    add("--status-key", metavar="FILE", help="its private key")
    add("--status-ca", metavar="FILE", help="the authorities whose clients may read the status")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command.set_defaults(run=_run)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        return float(text)
    if (seconds := durations.parse(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a duration such as 5s or 500ms, not {text!r}")
    return seconds


def _run(given: argparse.Namespace) -> int:
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command or not command[0]:
        raise PolicyError("give the command to run, as in: run --policies policies.toml -- python app.py")
    settings, warnings = prepare(given)
    if reason := why_skipped(command):
        warnings.append(f"the program will NOT be guarded: {reason}")
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the program would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, **settings.begun().environment(os.environ)})
    except OSError as error:
        print(f"error: {_why_not(command[0], error)}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does


def _why_not(program: str, error: OSError) -> str:
    name, equals, _ = program.partition("=")
    if equals and name.isidentifier():  # its value is left out, as it may be a secret
        return f"{name}=... is not a command. Set the variable before the launcher, or write: env {name}=..."
    problem = f"{program} cannot be run: {error.strerror}"
    if program.endswith(".toml"):  # `check` takes its files in a row
        return f"{problem}. Give each policy file a --policies of its own"
    if " " in program and isinstance(error, FileNotFoundError):
        return f"{problem}. Give the command and its arguments with no quotes around them"
    return f"{problem}. Did you mean: python {program}" if program.endswith(".py") else problem
