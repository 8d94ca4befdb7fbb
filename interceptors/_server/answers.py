"""What an inbound call tells its caller: the status for an error that left the handler, and the trailers."""

from __future__ import annotations

import logging
from time import monotonic

import grpc

from .. import _log as log
from .. import _sdks, _wire
from .._refusals import Failure
from ..deadline import Exceeded
from .call import ServerCall
from .deadlines import set_by_policy
from .intake import MARK


def status_for(call: ServerCall, error: BaseException) -> tuple[grpc.StatusCode, str] | None:
    """None leaves the error to gRPC."""
    plan = call.plan
    error = _sdks.first_of_group(error)
    if isinstance(error, Exceeded):
        return _out_of_time(call, "")
    error = _sdks.unwrapped(error)
    failure = Failure.of(error, None) if plan.enforce else None
    if failure is None or not failure.outage:
        return None
    call.blame_downstream(failure.refused or failure.downstream)
    topic, details = (plan.telemetry.log_owner, plan.name, failure.code), getattr(error, "details", str)()
    log.sparingly(topic, logging.WARNING, "A call by %r failed with %s: %r", plan.name, failure.code, details)
    if failure.code == "DEADLINE_EXCEEDED":
        return _out_of_time(call, " in a call of its own")
    # Proxies retry UNAVAILABLE, and this handler may have had an effect.
    code = grpc.StatusCode.UNAVAILABLE if plan.idempotent else grpc.StatusCode.UNKNOWN
    return code, f"{call.method} failed because a service that it calls is not available"


def _out_of_time(call: ServerCall, where: str) -> tuple[grpc.StatusCode, str]:
    """With over half of the policy's time left, it was a shorter timeout of the handler's that passed."""
    if call.capped and call.at is not None and monotonic() > (call.arrived + call.at) / 2:
        where += set_by_policy(call.plan, streams=call.streams)
    return grpc.StatusCode.DEADLINE_EXCEEDED, f"{call.method} ran out of time{where}"


def trailers(
    call: ServerCall, own: _wire.Pairs | None, *, failed: bool
) -> tuple[tuple[str, str | bytes], ...]:
    """The handler's trailers, less any that only a guard may set, plus ours."""
    mark = (MARK,) if call.intake.draining else ()
    if not call.plan.enforce:  # the handler has run, so a refusal that it copied does not answer this call
        return (*((k, "-" if k == _wire.REFUSED_FOR else v) for k, v in own or ()), *mark)
    pairs = [pair for pair in own if pair[0] not in _wire.OF_ONE_ATTEMPT] if own else []
    if call.started is None and call.refused is not None:
        pairs += call.refused.trailers(call.method, call.metadata)
    elif failed and call.blamed:
        if call.downstream is not None:
            pairs.append((_wire.REFUSED_DOWNSTREAM, call.downstream))
        if all(key != _wire.PUSHBACK for key, _ in pairs):
            pairs.append((_wire.PUSHBACK, "-1"))
    if call.server_time is not None:
        pairs.append((_wire.SERVER_TIME, _wire.format_time(call.server_time)))
    return (*pairs, *mark)
