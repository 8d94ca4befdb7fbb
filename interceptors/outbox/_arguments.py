"""The command line's grammar."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes a value that it cannot use, which may be a URL or a setting with a password."""
        super().error(re.sub(r"""(['"]).*(://|=).*\1""", "(not shown)", message))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        "python -m interceptors.outbox", description="Runs and inspects an outbox.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument(
            "--database",
            metavar="URL",
            default=os.environ.get("OUTBOX_DATABASE_URL"),
            help="postgresql://... or sqlite:///FILE (default: $OUTBOX_DATABASE_URL)",
        )
        sub.add_argument("--table", default="guard_outbox", help="(default: guard_outbox)")
        sub.add_argument("--schema", help="the table's PostgreSQL schema")
        return sub

    relay = command("relay", "publish events to Kafka until SIGTERM")
    add = relay.add_argument
    add("--kafka", metavar="HOST:PORT", help="brokers (default: $OUTBOX_KAFKA_BOOTSTRAP_SERVERS)")
    add("--kafka-config", metavar="FILE", help="confluent-kafka settings, one name=value a line")
    add(
        "-X",
        dest="settings",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="one such setting; for secrets use the file, or variables like $OUTBOX_KAFKA_SASL_PASSWORD",
    )
    add("--batch-size", type=int, metavar="N", help="events in a batch (default: 1000)")
    add("--poll", type=float, metavar="SECONDS", help="between looks at an empty outbox (default: 0.025)")
    add("--timeout", type=float, metavar="SECONDS", help="for Kafka to acknowledge a batch (default: 10)")
    add("--keep", type=float, metavar="SECONDS", help="before a delivered row is deleted (default: 3600)")
    add("--otlp", action="store_true", help="export metrics by OTLP/HTTP, as the OTEL_* variables say")

    status = command("status", "show the backlog, its age and the dead letters")
    status.add_argument("--json", action="store_true", help="print one JSON object")
    status.add_argument("--limit", type=int, default=20, metavar="N", help="failures to list (default: 20)")

    for name, summary in ("requeue", "send dead letters again"), ("discard", "delete dead letters for good"):
        change = command(name, summary)
        change.add_argument("ids", nargs="*", metavar="ID", help="event ids, as status shows them")
        change.add_argument("--all", action="store_true", help="every dead letter")

    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        flags = re.findall(r"(?<!\S)--[a-z-]+(?![^\s=])", " ".join(unknown))
        parser.error(f"unrecognized arguments: {' '.join(flags)} (values are not shown)")
    if not options.database:
        parser.error("give --database URL, or set OUTBOX_DATABASE_URL")
    return options
