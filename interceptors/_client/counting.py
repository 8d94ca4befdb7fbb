"""Tells live status of an outgoing call that has ended, and of the inbound call that it was made for.

The events are what the call graph is drawn from and checked by. A healthy call has only the first.

| Event | The call |
| --- | --- |
| `calls` | ended |
| `retries` | made a further attempt, or a hedge |
| `raised` | had a priority above normal |
| `lost` | did not have its inbound call's deadline |
| `no_deadline` | had none |
| `stray` | had none, and was made by no handler but while one ran, as by a thread that it started |
| `failed`, `late` | got no good answer, whether or not a fallback hid that; the second, for lack of time |
| `refused REASON` | was refused, by this guard or by the server's |
| `repeated` | failed, as had an earlier one with an equal request, for the same inbound call |
| `unmarked` | failed after retries, and its inbound call could not answer "do not retry" |
"""

from __future__ import annotations

import contextlib
from typing import Any

from .. import _wire
from .._policies.traffic import HANDLERS, Traffic
from .._refusals import Failure
from .._scope import Scope
from .attempt import REQUEST_STREAM

NO_HANDLER, HTTP = "", "HTTP"  # in place of an inbound method


def count(traffic: Traffic, call: Any, made_in: Scope, failure: Failure | None, *, ran: bool) -> None:
    """`made_in` is the scope around the call's start, whether or not it inherited from that.

    A call that is OK has a `failure` only if a fallback answered it.
    """
    now, at = call.clock(), call.at
    request: Any = made_in.request
    inbound = getattr(request, "plan", None)  # only a gRPC server's call has one
    caller = inbound.name if inbound is not None else NO_HANDLER if request is None else HTTP
    events = ["calls"]
    if call.attempts > 1:
        events += ["retries"] * call.repeats
    if call.priority < _wire.NORMAL:
        events.append("raised")
    if at is None:
        events.append("no_deadline")
        if request is None and HANDLERS.running > 0:
            events.append("stray")
    if request is not None and _lost_deadline(call, made_in):
        events.append("lost")
    if failure is not None and call.status in (failure.code, "OK"):
        events.append("failed")
        if failure.code == "DEADLINE_EXCEEDED":
            events.append("late")
        if failure.refused:
            events.append(f"refused {failure.refused if failure.refused in _wire.STATUS_OF else 'other'}")
        if inbound is not None:
            sent = _fingerprint(call) if call.repeats or (failure.outage and ran) else None
            if sent is not None and traffic.failed_again(
                (id(request), request.arrived, sent), call.began, now
            ):
                events.append("repeated")
            if call.repeats and not (request.blamed or request.finished):
                events.append("unmarked")
    traffic.ended(
        call.status,
        now - call.began if ran else None,
        None if at is None else at - call.began,
        call.first_message_after,
        streams=bool(call.shape),
        caller=caller,
        events=events,
    )


def _fingerprint(call: Any) -> int | None:
    """Tells a loop that tries one request again from a loop over several."""
    if call.shape != REQUEST_STREAM:
        with contextlib.suppress(Exception):  # with a serializer of the caller's own, it may be any object
            sent = call.request
            if hasattr(sent, "SerializeToString"):
                return hash(sent.SerializeToString(deterministic=True))
            return hash(sent if isinstance(sent, bytes) else repr(sent))
    return None


def _lost_deadline(call: Any, made_in: Scope) -> bool:
    request: Any = made_in.request
    due, owner = made_in.at, made_in.owner
    # A keyed handler, which is freed from its deadline on purpose, has an owner of its own.
    if due is None and hasattr(request, "plan") and request.plan.enforce and owner in (None, request):
        due, owner = request.at, request
    if due is None or (call.at is not None and call.at <= due):
        return False
    # A watch, or a call with a timeout of its own, may be meant to outlive the handler.
    return (owner is not None and not owner.finished) or (call.at is None and not call.shape)
