"""The command that asks running processes for their status."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from .. import _checks as checks
from .._config import durations
from ..status import _tls
from . import asking, status_table, suggest, totals
from .asking import Answers
from .chain import findings, page
from .chain.graph import Graph
from .text import printable

_LARGEST_ANSWER = 256 * 2**20
_MOST_CONNECTIONS = 1024
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_ADVICE = {
    "UNIMPLEMENTED": "The server has no status service. Add it with interceptors.status.add_to_server",
    "UNAVAILABLE": "Check the address, and that --tls, --ca, --cert and --key suit the server",
    "UNAUTHENTICATED": "Give the server's credentials with --header, or --cert and --key",
}


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    command = commands.add_parser("status", help="show what the guards of running processes are doing")
    add = command.add_argument
    add("addresses", nargs="+", metavar="ADDRESS", help="HOST:PORT; each address of a name is asked")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one line of JSON, for scripts")
    form.add_argument("--suggest", action="store_true", help="print a policy file from the traffic seen")
    add("--html", metavar="FILE", help="also write a page with the call graph")
    add("--watch", action="store_true", help="refresh until Ctrl-C")
    add("--interval", type=_seconds, default=2.0, metavar="SECONDS", help="between refreshes (default: 2)")
    add("--timeout", type=_seconds, default=10.0, metavar="SECONDS", help="for an answer (default: 10)")
    add("--workers", action="store_true", help="also ask the other processes of each one's launch")
    add("--connections", type=int, default=1, metavar="N", help="to each address, if workers share its port")
    add("--tls", action="store_true", help="use TLS, which --ca, --cert and --server-name imply")
    add("--ca", metavar="FILE", help="the authorities to trust, in PEM (default: the public ones)")
    add("--cert", metavar="FILE", help="the client's certificate for mutual TLS, in PEM")
    add("--key", metavar="FILE", help="its private key, in PEM")
    add("--server-name", metavar="NAME", help="the name in the server's certificate, if not the address's")
    add(
        "--header",
        action="append",
        type=_header,
        default=[],
        metavar="'NAME: VALUE'",
        help="metadata for the server's authentication; ${VARIABLE} is expanded; may be repeated",
    )
    command.set_defaults(run=_status)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        return checks.seconds("", durations.parse(text) or float(text))
    raise argparse.ArgumentTypeError(f"{checks.shown(text)} must be seconds above 0, such as 2 or 500ms")


def _header(text: str) -> tuple[str, str]:
    """The message leaves out the text, which may be a secret."""
    name, colon, value = os.path.expandvars(text).partition(":")
    with contextlib.suppress(checks.PolicyError):
        key = checks.metadata_key("", name.strip(), "")
        if colon and value.isascii() and value.strip().isprintable() and not key.endswith("-bin"):
            return key, value.strip()
    raise argparse.ArgumentTypeError(
        "must be 'name: value' in printable ASCII, with a name not ending in -bin"
    )


def _credentials(arguments: argparse.Namespace) -> grpc.ChannelCredentials | None:
    if not (arguments.tls or arguments.ca or arguments.cert or arguments.key or arguments.server_name):
        return None
    if bool(arguments.cert) != bool(arguments.key):
        raise checks.PolicyError("--cert and --key must be given together")
    roots = _tls.authorities("--ca", arguments.ca) if arguments.ca else None
    key, chain = _tls.identity("--", arguments.cert, arguments.key) if arguments.cert else (None, None)
    return grpc.ssl_channel_credentials(roots, key, chain)


def _channel(
    credentials: grpc.ChannelCredentials | None, server_name: str | None, place: asking.Place
) -> grpc.Channel:
    options: list[tuple[str, Any]] = [
        ("grpc.max_receive_message_length", _LARGEST_ANSWER),
        ("grpc.use_local_subchannel_pool", 1),  # a connection of its own, which another worker may take
    ]
    if server_name:
        options.append(("grpc.ssl_target_name_override", server_name))
    elif place.name:
        options.append(("grpc.default_authority", place.name))
    if credentials is None:
        return grpc.insecure_channel(place.address, options)
    return grpc.secure_channel(place.address, credentials, options)


def _json(answers: Answers) -> str:
    processes = answers.processes
    report = processes[0] if len(processes) == 1 else {"guards": totals.guards(processes)}
    found = findings.find(Graph(processes))
    return json.dumps(
        {
            **report,
            "processes": processes,
            "unanswered": answers.unanswered,
            "differences": totals.differences(processes),
            "findings": [{"kind": each.kind, "text": each.text, "advice": each.advice} for each in found],
        }
    )


def _show(arguments: argparse.Namespace, answers: Answers) -> tuple[str, str]:
    """What to print, and the page."""
    if arguments.json:
        text = _json(answers)
    else:
        text = (suggest.policy_file if arguments.suggest else status_table.render)(answers.processes)
    return text, page.render(answers.processes, answers.unanswered) if arguments.html else ""


def _readable(show: Callable[[Answers], tuple[str, str]], answers: Answers) -> tuple[str, str] | None:
    """A process whose answer cannot be shown, alone or beside the others, is moved to the unanswered."""

    def attempt(processes: list[totals.Data]) -> tuple[str, str] | None:
        with contextlib.suppress(*asking.MALFORMED):
            return show(Answers(processes, answers.unanswered)) if processes else None
        return None

    if (shown := attempt(answers.processes)) is not None:
        return shown
    good = [each for each in answers.processes if attempt([each])]
    if attempt(good) is None:
        alone, good = good, []
        for each in alone:
            good += [each] if attempt([*good, each]) else []
    kept = {each["address"] for each in good}
    for each in answers.processes:
        if each["address"] not in kept:
            answers.unanswered[each["address"]] = asking.UNREADABLE
    return attempt(good)


def _complaints(answers: Answers, level: str) -> str:
    lines = [f"{level}: no status from {printable(at)}: {why}" for at, why in answers.unanswered.items()]
    codes = {why.partition(":")[0] for why in answers.unanswered.values()}
    return "\n".join([*lines, *(f"{advice}." for code, advice in _ADVICE.items() if code in codes)])


def _write(path: str, html: str) -> None:
    try:
        Path(path).write_text(html, encoding="utf-8")
    except OSError as error:
        raise checks.PolicyError(f"--html: {path} cannot be written: {error.strerror}") from None


def _status(arguments: argparse.Namespace) -> int:
    if arguments.watch and arguments.suggest:
        raise checks.PolicyError("--suggest prints one file, so it cannot go with --watch")
    for address in arguments.addresses:
        asking.check(address)
    checks.whole("--connections", arguments.connections, 1, _MOST_CONNECTIONS)
    dial = partial(_channel, _credentials(arguments), arguments.server_name)
    asker = asking.Asker(dial, arguments.timeout, arguments.header, arguments.connections, arguments.workers)
    redraw = arguments.watch and not arguments.json
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            answers = asker.ask(arguments.addresses)
            shown = _readable(partial(_show, arguments), answers)
            if redraw and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="", flush=True)
            if shown is not None:
                text, html = shown
                if html:
                    _write(arguments.html, html)
                print(text + "\n" * redraw, flush=True)
            if answers.unanswered:
                print(_complaints(answers, "warning" if shown else "error"), file=sys.stderr, flush=True)
            if not arguments.watch:
                return 0 if shown else 1
            time.sleep(arguments.interval)
    return 0
