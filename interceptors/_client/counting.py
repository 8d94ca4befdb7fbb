"""Tells live status of an outgoing call that has ended, and of the inbound call that it was made for."""

from __future__ import annotations

from typing import Any

from .._policies.traffic import Traffic
from .._refusals import Failure
from .._scope import Scope


def count(traffic: Traffic, call: Any, made_in: Scope, failure: Failure | None, *, ran: bool) -> None:
    """`made_in` is the scope around the call's start, whether or not it inherited from that."""
    took = call.clock() - call.began if ran else None
    had = None if call.at is None else call.at - call.began
    traffic.ended(call.status, took, had, streams=bool(call.shape))
