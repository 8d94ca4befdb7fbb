"""Tells the log and the metrics when `Shed` starts or ends a method's limit, and on what evidence."""

from __future__ import annotations

import logging
from collections.abc import Hashable

from .. import _threads
from .._log import due, harmless, sparingly
from .._policies.shed.rule import THREADS_BUSY, Change
from .metrics import Attributes, method_label
from .providers import Telemetry

_REPORTER = _threads.Workers("guard-limits", most=1, daemon=True)  # one thread keeps them in order


def changed(telemetry: Telemetry, compartment: str, change: Change) -> None:
    """Called under the compartment's lock, so it only hands the change on."""
    _threads.later(0, lambda: _REPORTER.run(lambda: _report(telemetry, compartment, change)))


def warn(topic: Hashable, message: str, *values: object) -> None:
    """For the serving thread and the timers' thread, which a log handler must not block."""
    if due(topic, logging.WARNING):
        _REPORTER.run(lambda: sparingly(topic, logging.WARNING, message, *values))


@harmless
def _report(telemetry: Telemetry, compartment: str, change: Change) -> None:
    method, limit, evidence, figures = change
    kind = "ended" if limit is None else "started"
    if telemetry.instruments is not None:
        labels: Attributes = {"guard.compartment": compartment, "rpc.method": method_label(method)}
        labels |= {"rpc.system.name": "grpc", "guard.change": kind, "guard.evidence": evidence}
        telemetry.instruments.limit_changes.add(1, labels | telemetry.labels)
    topic = (telemetry.log_owner, method, evidence)
    if limit is None:
        sparingly(topic, logging.INFO, "Shed lifts the limit on %r (%s): %s", method, evidence, figures)
    else:
        message = "Shed limits %r to %d calls at once (%s): %s"
        level = logging.INFO if evidence == THREADS_BUSY else logging.WARNING  # any burst can do that
        sparingly(topic, level, message, method, limit, evidence, figures)
