"""The command that asks a running process for its status."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from .. import _checks as checks
from .._config import durations
from ..status import _tls
from ..status._service import METHOD
from . import status_table, suggest
from .text import printable

_LARGEST_ANSWER = 256 * 2**20
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_ADVICE = {
    "UNIMPLEMENTED": "The server has no status service. Add it with interceptors.status.add_to_server",
    "UNAVAILABLE": "Check the address, and that --tls, --ca, --cert and --key suit the server",
    "UNAUTHENTICATED": "Give the server's credentials with --header, or --cert and --key",
}


class _NoStatus(Exception):
    pass


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    command = commands.add_parser("status", help="show what a running process's guards are doing")
    add = command.add_argument
    add("address", metavar="ADDRESS", help="HOST:PORT, or any other gRPC target")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one line of JSON, for scripts")
    form.add_argument("--suggest", action="store_true", help="print a policy file from the traffic seen")
    add("--watch", action="store_true", help="refresh until Ctrl-C")
    add("--interval", type=_seconds, default=2.0, metavar="SECONDS", help="between refreshes (default: 2)")
    add("--timeout", type=_seconds, default=10.0, metavar="SECONDS", help="for an answer (default: 10)")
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


def _channel(arguments: argparse.Namespace) -> grpc.Channel:
    options: list[tuple[str, Any]] = [
        ("grpc.max_receive_message_length", _LARGEST_ANSWER),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if arguments.address.lower().startswith(("http://", "https://")) or arguments.address.isdigit():
        raise checks.wrong("ADDRESS", arguments.address, "HOST:PORT, such as 127.0.0.1:9000")
    if not (arguments.tls or arguments.ca or arguments.cert or arguments.key or arguments.server_name):
        return grpc.insecure_channel(arguments.address, options)
    if bool(arguments.cert) != bool(arguments.key):
        raise checks.PolicyError("--cert and --key must be given together")
    if arguments.server_name:
        options.append(("grpc.ssl_target_name_override", arguments.server_name))
    roots = _tls.authorities("--ca", arguments.ca) if arguments.ca else None
    key, chain = _tls.identity("--", arguments.cert, arguments.key) if arguments.cert else (None, None)
    return grpc.secure_channel(arguments.address, grpc.ssl_channel_credentials(roots, key, chain), options)


def _ask(channel: grpc.Channel, arguments: argparse.Namespace, show: Callable[[Any], str]) -> str:
    get: Any = channel.unary_unary(f"/{METHOD}", None, StringValue.FromString)
    try:
        answer = get(b"", timeout=arguments.timeout, metadata=arguments.header)
    except grpc.RpcError as error:
        code = error.code().name
        advice = f"\n{_ADVICE[code]}." if code in _ADVICE else ""
        raise _NoStatus(f"{code}: {printable(error.details())}{advice}") from None
    try:
        return show(json.loads(answer.value))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise _NoStatus("the answer is not a status that this version can read") from None


def _status(arguments: argparse.Namespace) -> int:
    if arguments.watch and arguments.suggest:
        raise checks.PolicyError("--suggest prints one file, so it cannot go with --watch")
    show: Callable[[Any], str] = status_table.render
    if arguments.json or arguments.suggest:
        show = json.dumps if arguments.json else suggest.policy_file
    redraw = arguments.watch and not arguments.json
    with _channel(arguments) as channel, contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        while True:
            try:
                text, stream = _ask(channel, arguments, show), sys.stdout
            except _NoStatus as error:
                text, stream = f"error: no status from {printable(arguments.address)}: {error}", sys.stderr
            if redraw:
                text = _CLEAR_SCREEN + text if stream.isatty() else text + "\n"
            print(text, file=stream, flush=True)
            if not arguments.watch:
                return 0 if stream is sys.stdout else 1
            time.sleep(arguments.interval)
    return 0
