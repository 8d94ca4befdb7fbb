"""Refuses a call at first sight, when its queue is known to be full or its rate limit used up.

Under a large overload nearly every call is such a one, and what it costs decides the goodput. So it gets no
`ServerCall`, no ticket and no report. Whatever needs one of those takes the ordinary way, to the same answer.
"""

from __future__ import annotations

from time import time

from .. import _wire
from .._plans.server import ServerPlan
from .._refusals import Refused
from .._wire import DEADLINE, NORMAL, PRIORITY


def refusal(plan: ServerPlan, metadata: _wire.Pairs) -> Refused | None:
    """A refusal that this returns has been counted."""
    gate, buckets = plan.gate, plan.buckets
    if (buckets is None and not (gate and gate.full_for)) or not plan.enforce or plan.telemetry.on:
        return None
    priority = NORMAL
    for key, value in metadata:
        if key == PRIORITY and plan.trust_priority:
            rank = _wire.parse_priority(value)
            priority = NORMAL if rank is None else rank
        elif key == DEADLINE and (_wire.parse_time(value) or 0) <= time():
            return None  # it is to hear that it expired, and the server's time
    refused = None
    if buckets is not None and (per := buckets.policy.per) != "peer":  # noqa: SIM102
        if wait := buckets.wait(per and _wire.value_of(metadata, per)):
            refused = plan.over_rate(buckets, wait)
    if refused is None and gate is not None and (last := gate.last_to_fit(plan.name, priority)):
        refused = plan.full(gate, last)
    if refused is None or plan.reports(refused):
        return None
    plan.count(refused, None)
    if plan.traffic is not None:
        plan.traffic.turned_away(_wire.STATUS_OF[refused.reason])
    return refused
