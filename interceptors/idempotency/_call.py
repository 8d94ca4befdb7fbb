"""One call with a key: whether it runs, waits or is answered from the record. Adapters do the waiting."""

from __future__ import annotations

import logging
import math
import uuid
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

import grpc
from opentelemetry import trace

from .. import _log as log
from .. import _threads, _wire, deadline
from .._scope import CURRENT
from . import _format
from ._format import Outcome, Serialized
from ._leases import STORE_THREADS, Doubts, Renewal
from ._run import Run
from ._store import VERSION, Claim, Store, StoreFull

REPLAYED = "x-idempotency-replayed"
LONGEST_KEY = 255

_Code = grpc.StatusCode
_ANSWER_TIME = 0.01  # for a refusal to reach the caller before its deadline
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
# With these codes, "do not retry" would tell a guarded caller of an outage further down.
_NO_PUSHBACK = (_Code.OK, _Code.UNKNOWN, _Code.INTERNAL, _Code.RESOURCE_EXHAUSTED)


class Settings(NamedTuple):
    store: Store
    scope: Callable[[Any], Any]
    ttl: float
    lease: float
    require_key: bool
    doubts: Doubts
    log_owner: object


class KeyedCall:
    claim: Claim
    behavior: Any
    received = b""
    _pause = _FIRST_PAUSE

    def __init__(self, settings: Settings, method: str, keys: set[Any], handler: Any) -> None:
        self.settings = settings
        self.method = method
        self._keys = keys
        self._streams = handler.request_streaming or handler.response_streaming
        self._deserializer = handler.request_deserializer
        self._serializer = handler.response_serializer

    def deserialize(self, data: bytes) -> Any:
        self.received = data
        return self._deserializer(data) if self._deserializer else data

    def serialize(self, response: Any) -> Any:
        if isinstance(response, Serialized):
            return bytes(response)
        return self._serializer(response) if self._serializer else response

    def refuse(self, result: str, code: grpc.StatusCode, why: str) -> Outcome:
        _note(result)
        return Outcome(code, f"{self.method} was not run: {why}")

    def check_key(self) -> Outcome | None:
        if self._streams:
            return self.refuse("invalid", _Code.UNIMPLEMENTED, "a stream cannot be deduplicated")
        if len(self._keys) != 1:
            why = f"it needs one {_wire.IDEMPOTENCY_KEY}, not {len(self._keys)}"
            return self.refuse("invalid", _Code.INVALID_ARGUMENT, why)
        (self._key,) = self._keys
        if not 0 < (size := len(self._key.encode())) <= LONGEST_KEY:
            why = f"{_wire.IDEMPOTENCY_KEY} must be 1 to {LONGEST_KEY} bytes, not {size}"
            return self.refuse("invalid", _Code.INVALID_ARGUMENT, why)
        return None

    def identify(self, identity: object, request: Any, context: Any) -> Outcome | None:
        if _format.is_nobody(identity):
            return self.refuse("invalid", _Code.UNAUTHENTICATED, "an idempotency key needs a known caller")
        key = _format.stored_key(identity, self.method, self._key)
        fingerprint = _format.fingerprint(request, self.received)
        self.claim = Claim(key, fingerprint, uuid.uuid4().hex, self.settings.lease, self.settings.ttl)
        limits = [left for left in (context.time_remaining(), deadline.remaining()) if left is not None]
        self.at = monotonic() + min(limits, default=math.inf)
        self._inbound = CURRENT.get().inbound
        self._active = getattr(context, "is_active", None)
        return None

    def _caller_left(self) -> bool:
        if self._active is not None:
            return not self._active()
        return self._inbound is not None and self._inbound.caller_left()

    def ask(self) -> Outcome | float | None:
        """Blocks on the store. Gives an answer, or seconds to wait before asking again, or None to run."""
        try:
            record = self.settings.store._claim(self.claim)
        except deadline.Exceeded:  # from an engine whose waits are capped
            return self.refuse("expired", _Code.DEADLINE_EXCEEDED, "no time was left")
        except Exception as error:
            self._log("claim", logging.ERROR, "The idempotency store failed, so %s is refused: %r", error)
            if isinstance(error, StoreFull):
                return self.refuse("store_full", _Code.RESOURCE_EXHAUSTED, "the idempotency store is full")
            self.settings.doubts.add(self.claim)
            return self.refuse("store_down", _Code.UNAVAILABLE, "the idempotency store is not available")
        left = 0.0 if self._caller_left() else self.at - monotonic()
        if record is None:
            if left > 0:
                _note("ran")
                return None
            self.write(None)
            return self.refuse("expired", _Code.DEADLINE_EXCEEDED, "no time was left")
        if record.version != VERSION:
            return self._unreadable(f"has format {record.version}, and this release reads {VERSION}")
        if record.fingerprint != self.claim.fingerprint:
            why = f"its {_wire.IDEMPOTENCY_KEY} was used with a different request"
            return self.refuse("mismatch", _Code.INVALID_ARGUMENT, why)
        if record.outcome is not None:
            return self._replay(record.outcome)
        if left <= _ANSWER_TIME:
            why = f"an earlier call with its {_wire.IDEMPOTENCY_KEY} is still running; send it again later"
            return self.refuse("still_running", _Code.DEADLINE_EXCEEDED, why)
        pause, self._pause = self._pause, min(1.5 * self._pause, _LONGEST_PAUSE)
        return min(pause, left - _ANSWER_TIME)

    def _unreadable(self, why: str) -> Outcome:
        self._log("format", logging.ERROR, "A call to %s is refused, as its idempotency record %s", why)
        return self.refuse("unreadable", _Code.UNAVAILABLE, f"its idempotency record {why}")

    def _replay(self, stored: bytes) -> Outcome:
        try:
            outcome = Outcome.decode(stored)
        except (ValueError, KeyError, TypeError):
            return self._unreadable("is damaged")
        _note("replayed")
        ours = {REPLAYED: "true"}
        if outcome.code not in _NO_PUSHBACK:
            ours[_wire.PUSHBACK] = "-1"  # a retry would get the same again
        kept = [pair for pair in outcome.trailers if pair[0] not in (*ours, _wire.SERVER_TIME, _wire.REFUSED)]
        return outcome._replace(trailers=(*kept, *ours.items()))

    def renewing(self) -> Renewal:
        return Renewal(self.settings.store, self.claim, self.method)

    def to_keep(self, run: Run) -> bytes | None:
        """What to store for a run that has ended, or None to free its key."""
        outcome = run.outcome(self._serializer)
        # Within a guard, x-refused can only be the handler's own words. Outside one, it is the guard's.
        trailer = dict(outcome.trailers).get(_wire.REFUSED)
        refused = self._inbound is None and _wire.parse_refused(trailer, self.method)
        return None if outcome.code is not _Code.OK and (refused or not run.committed) else outcome.encode()

    def write(self, outcome: bytes | None, waited: float = 0.0) -> None:
        """Blocks on the store. Should that fail, the caller is still answered and this goes on trying."""
        try:
            if outcome is None:
                self.settings.store._release(self.claim)
            elif not self.settings.store._save(self.claim, outcome):
                message = "A handler of %s lost its lease of %g s, and may have run twice"
                self._log("lease", logging.WARNING, message, self.claim.lease)
        except Exception as error:
            self._log(
                "write", logging.ERROR, "The idempotency store did not take an outcome of %s: %r", error
            )
            if waited < self.claim.lease:
                pause = min(max(waited, 0.05), 2.0)
                _threads.later(pause, lambda: STORE_THREADS.run(lambda: self.write(outcome, waited + pause)))

    def _log(self, topic: str, level: int, message: str, value: object) -> None:
        log.sparingly((self.settings.log_owner, topic), level, message, self.method, value)


@log.harmless
def _note(result: str) -> None:
    trace.get_current_span().set_attribute("guard.idempotency", result)
