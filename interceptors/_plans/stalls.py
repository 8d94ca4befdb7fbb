"""The status details, log line and telemetry for a stream that reached its idle timeout, on either side."""

from __future__ import annotations

import logging

from .. import _log as log
from .. import _threads
from .._telemetry.reports import Report
from .plans import Plan

# Ending a stream logs, which may block, so it is not done on the timers' thread. Two threads are the limit,
# since thousands of streams can stall together.
EXPIRIES = _threads.Workers("guard-idle", most=2, daemon=True)


def record(plan: Plan, report: Report | None, awaited: str) -> str:
    """Returns the details for the stream's status."""
    why = f"idle for {plan.idle_timeout:g} s, waiting for the {awaited}"
    plan.counts["idle_timeouts"] += 1
    if report is not None:
        report.idle(awaited)
    side, verb = plan.telemetry.side, "ended" if plan.enforce else "would have ended"
    topic = (plan.telemetry.log_owner, plan.name, "idle")
    log.sparingly(topic, logging.INFO, "The %s %s a stream of %r: %s", side, verb, plan.name, why)
    return f"/{plan.name} was {why} (the {side} guard's idle_timeout)"
