"""python -m interceptors.outbox: relay, status, requeue and discard."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa
from opentelemetry import metrics

from .._checks import PolicyError
from .._log import LOGGER
from ._arguments import parse
from ._database import open_engine
from ._outbox import Outbox
from ._relay import Relay
from ._schema import SchemaError
from ._secrets import Secrets
from ._status import OutboxStatus


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    secrets = Secrets()
    try:
        outbox = Outbox(metadata=sa.MetaData(schema=options.schema), table=options.table)
        engine = open_engine(options.database)
        secrets.learn_url(engine.url)
        try:
            return {"relay": _relay, "status": _status}.get(options.command, _change)(options, outbox, engine)
        finally:
            engine.dispose()
    except (PolicyError, SchemaError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, PolicyError) else 1
    except sa.exc.SQLAlchemyError as error:
        print(f"error: the database failed: {secrets.describe(error)}", file=sys.stderr)
        return 1


def _relay(options: argparse.Namespace, outbox: Outbox, engine: sa.Engine) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings = _kafka_settings(options)
    if "debug" in settings:
        LOGGER.setLevel(logging.DEBUG)
    names = ("batch_size", "poll", "timeout", "keep")
    tuning = {name: value for name in names if (value := getattr(options, name)) is not None}
    relay = Relay(engine, settings, outbox=outbox, meter_provider=_otlp() if options.otlp else None, **tuning)

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
        threading.Thread(target=relay.stop).start()  # this thread may be holding a lock that stop needs

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    LOGGER.info("The outbox relay has started")
    relay.run()
    LOGGER.info("The outbox relay has stopped")
    return 0


def _kafka_settings(options: argparse.Namespace) -> dict[str, str]:
    """The file, then the environment, then the command line. No error quotes a line: it may be a secret."""
    lines = []
    if options.kafka_config:
        try:
            text = Path(options.kafka_config).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            problem = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
            raise PolicyError(f"cannot read {options.kafka_config}: {problem}") from None
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                lines.append((f"line {number} of {options.kafka_config}", line))
    for variable, value in sorted(os.environ.items()):
        if (name := variable.removeprefix("OUTBOX_KAFKA_")) != variable:
            lines.append((variable, f"{name.lower().replace('_', '.')}={value}"))
    lines += [("each -X", line) for line in options.settings]
    settings = {}
    for place, line in lines:
        name, equals, value = (part.strip() for part in line.partition("="))
        if not equals or not name.replace(".", "_").replace("-", "_").isidentifier():
            raise PolicyError(f"{place} must look like name=value")
        settings[name] = value
    if options.kafka:
        settings["bootstrap.servers"] = options.kafka
    if not settings.keys() & {"bootstrap.servers", "metadata.broker.list"}:
        raise PolicyError("give --kafka HOST:PORT, or set OUTBOX_KAFKA_BOOTSTRAP_SERVERS")
    return settings


def _otlp() -> metrics.MeterProvider:
    try:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    except ImportError:
        raise PolicyError(
            "--otlp needs: pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
        ) from None
    return MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())])


def _status(options: argparse.Namespace, outbox: Outbox, engine: sa.Engine) -> int:
    status = outbox.status(engine, limit=options.limit)
    print(json.dumps(dataclasses.asdict(status), default=_key_text) if options.json else _table(status))
    return 0


def _key_text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _table(status: OutboxStatus) -> str:
    lines = [
        f"backlog       {status.backlog}",
        f"age           {status.age:.1f} s",
        f"dead letters  {status.dead_letters}",
    ]
    for title, failures in ("Being retried", status.oldest_retrying), ("Dead letters", status.oldest_dead):
        if failures:
            lines += ["", f"{title}, oldest first:"]
        for failure in failures:
            key = "no key" if failure.key is None else f"key {_key_text(failure.key)!r}"
            lines.append(f"  {failure.id}  {failure.topic}  {key}  {failure.age:.0f} s  {failure.reason}")
    if status.oldest_dead and (more := status.dead_letters - len(status.oldest_dead)) > 0:
        lines.append(f"  and {more} more (see --limit)")
    return "\n".join(lines)


def _change(options: argparse.Namespace, outbox: Outbox, engine: sa.Engine) -> int:
    if bool(options.ids) == options.all:
        raise PolicyError(f"{options.command} takes either event ids or --all")
    ids = None if options.all else {event_id.strip().lower() for event_id in options.ids}
    change, done = (
        (outbox.requeue, "requeued") if options.command == "requeue" else (outbox.discard, "discarded")
    )
    count = change(engine, ids)
    print(f"{done} {count}")
    if ids and count < len(ids):
        print(f"error: {len(ids) - count} of the ids named no dead letter", file=sys.stderr)
        return 1
    return 0
