"""One call with a key: whether it runs, waits or is answered from the record. Adapters do the waiting.

An exception that nothing turned into a status is replayed without its text, as UNKNOWN or DEADLINE_EXCEEDED.
A replayed failure says `grpc-retry-pushback-ms: -1`, unless it is UNKNOWN, INTERNAL or RESOURCE_EXHAUSTED. It
has no trailer that reports a refusal, here or further down, so is never taken for a call that did not run.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import grpc
from opentelemetry import trace

from .. import _log as log
from .. import _wire, deadline
from .._private import grpcio
from .._scope import CURRENT
from .._server.call import ServerCall
from . import _format
from ._answer import Answer, Seen
from ._claims import ClaimQueue
from ._format import Outcome
from ._leases import Renewal, UnsureClaims
from ._run import Run
from ._store import VERSION, Claim, OutcomeDropped, Store, StoreFull
from ._writer import Writer

REPLAYED = "x-idempotency-replayed"
LONGEST_KEY = 255

_Code = grpc.StatusCode
_ANSWER_TIME = 0.01  # seconds for a refusal to reach the caller before its deadline
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_FINAL_WAIT = 1.0  # the longest that a repeat waits for what gRPC sent to replace the handler's outcome
_LEAST_WRITE_WAIT = 0.05
# In place of a success, these tell the caller to ask again, so the success is what a repeat must get.
_ANSWER_LOST = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED)
# With these codes, "do not retry" would tell a guarded caller of an outage further down.
_NO_PUSHBACK = (_Code.OK, _Code.UNKNOWN, _Code.INTERNAL, _Code.RESOURCE_EXHAUSTED)
_DO_NOT_RETRY = (_wire.PUSHBACK, "-1")


class Settings(NamedTuple):
    store: Store
    scope: Callable[[Any], Any]
    ttl: float
    lease: float
    require_key: bool
    unsure: UnsureClaims
    claims: ClaimQueue
    log_owner: object


class _Reversed:
    """A servicer context whose metadata comes in the opposite order."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def invocation_metadata(self) -> Any:
        return tuple(self._context.invocation_metadata())[::-1]


def views(context: Any) -> list[Any]:
    """The contexts in which `scope` must find the same caller.

    Of a key that is sent twice, authentication may have checked one value while `scope` reads the other.
    """
    pairs = {(key, value) for key, value in context.invocation_metadata() or ()}
    return [context] if len(dict(pairs)) == len(pairs) else [context, _Reversed(context)]


class KeyedCall:
    claim: Claim
    behavior: Any
    inner_guards: list[ServerCall]  # those that `behavior` leads to, through other interceptors
    received = b""
    _pause = _FIRST_PAUSE
    _final_by = math.inf

    def __init__(
        self,
        settings: Settings,
        method: str,
        keys: set[Any],
        handler: Any,
        task: asyncio.Task[Any] | None,
        seen: Seen,
    ) -> None:
        """`task` is the call's task on an aio server."""
        self.settings = settings
        self.method = method
        self._log = partial(_log, settings.log_owner, method)
        self._keys = keys
        self._streams = handler.request_streaming or handler.response_streaming
        self._deserializer = handler.request_deserializer
        self.answer = Answer(handler.response_serializer, task, seen)

    def deserialize(self, data: bytes) -> Any:
        self.received = data
        return self._deserializer(data) if self._deserializer else data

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

    def identify(self, identities: list[object], request: Any, context: Any) -> Outcome | None:
        """`identities` is what `scope` made of each of `views`."""
        identity = identities[0]
        if len(identities) > 1 and identities[1] != identity:
            why = "its metadata repeats a key, and so names more than one caller"
            return self.refuse("invalid", _Code.INVALID_ARGUMENT, why)
        if _format.is_nobody(identity):
            return self.refuse("invalid", _Code.UNAUTHENTICATED, "an idempotency key needs a known caller")
        key = _format.stored_key(identity, self.method, self._key)
        fingerprint = _format.fingerprint(request, self.received)
        self._digest = _format.canonical_digest(request)
        owner = _format.new_owner(self._digest)
        caller = _format.caller_hash(identity)
        self.claim = Claim(key, fingerprint, owner, self.settings.lease, self.settings.ttl, caller)
        limits = [each for each in (context.time_remaining(), deadline.remaining()) if each is not None]
        remaining = min(limits, default=math.inf)
        self._deadline_at = math.inf if remaining > grpcio.NO_DEADLINE else monotonic() + remaining
        self._writer = Writer(self.settings.store, self.claim, self._log)
        self._kept: Outcome | None = None  # the outcome in the store, while the answer sent is not yet known
        self._inbound = CURRENT.get().inbound
        return None

    def _caller_left(self) -> bool:
        return self.answer.caller_left() or (self._inbound is not None and self._inbound.caller_left())

    def ask(self) -> Outcome | float | None:
        """Blocks on the store. Gives an answer, or seconds to wait before asking again, or None to run."""
        try:
            record = self.settings.store._claim(self.claim)
            if record is not None and record.version == VERSION and self._is_same_request(record.fingerprint):
                self.claim = self._writer.claim = self.claim._replace(fingerprint=record.fingerprint)
        except deadline.Exceeded:  # from an engine whose waits are capped
            return self.refuse("expired", _Code.DEADLINE_EXCEEDED, "no time was left")
        except OutcomeDropped:
            why = f"an earlier call with its {_wire.IDEMPOTENCY_KEY} ran, and its outcome is no longer stored"
            refusal = self.refuse("outcome_dropped", _Code.FAILED_PRECONDITION, why)
            return refusal._replace(trailers=(_DO_NOT_RETRY,))
        except StoreFull as error:
            self._log("full", logging.ERROR, "The idempotency store is full, so %s is refused: %s", error)
            return self.refuse("store_full", _Code.RESOURCE_EXHAUSTED, "the idempotency store is full")
        except Exception as error:
            self._log("claim", logging.ERROR, "The idempotency store failed, so %s is refused: %r", error)
            self.settings.unsure.add(self.claim)
            return self.refuse("store_down", _Code.UNAVAILABLE, "the idempotency store is not available")
        remaining = 0.0 if self._caller_left() else self._deadline_at - monotonic()
        if record is None:
            if remaining > 0:
                _note("ran")
                return None
            self._writer.write(None)
            return self.refuse("expired", _Code.DEADLINE_EXCEEDED, "no time was left")
        if record.version != VERSION:
            return self._unreadable(f"has format {record.version}, and this release reads {VERSION}")
        if record.fingerprint != self.claim.fingerprint:
            why = f"its {_wire.IDEMPOTENCY_KEY} was used with a different request"
            return self.refuse("mismatch", _Code.INVALID_ARGUMENT, why)
        if record.outcome is not None:
            try:
                outcome = Outcome.decode(record.outcome)
            except (ValueError, KeyError, TypeError):
                return self._unreadable("is damaged")
            self._final_by = min(self._final_by, monotonic() + min(_FINAL_WAIT, remaining / 2))
            if outcome.final is not False or monotonic() >= self._final_by or remaining <= _ANSWER_TIME:
                return self._replay(outcome)
        elif remaining <= _ANSWER_TIME:
            why = f"an earlier call with its {_wire.IDEMPOTENCY_KEY} is still running; send it again later"
            return self.refuse("still_running", _Code.DEADLINE_EXCEEDED, why)
        pause, self._pause = self._pause, min(1.5 * self._pause, _LONGEST_PAUSE)
        return min(pause, remaining - _ANSWER_TIME)

    def _is_same_request(self, fingerprint: str) -> bool:
        """Whether a record with another fingerprint was made for an equal request."""
        if self._digest is None or fingerprint == self.claim.fingerprint:
            return False
        return (self.settings.store._owner(self.claim.key) or "").startswith(self._digest)

    def remaining(self) -> float | None:
        return None if self._deadline_at == math.inf else self._deadline_at - monotonic()

    def give_up(self, asked: Future[Any]) -> Outcome:
        """Stops waiting for `ask`. If that still wins the key, the key is freed."""

        def free_the_key(_: object) -> None:
            if asked.result() is None:
                self._writer.write(None)

        if not asked.cancel():
            asked.add_done_callback(free_the_key)
        return self.refuse("expired", _Code.DEADLINE_EXCEEDED, "the idempotency store did not answer in time")

    def _unreadable(self, why: str) -> Outcome:
        self._log("format", logging.ERROR, "A call to %s is refused, as its idempotency record %s", why)
        return self.refuse("unreadable", _Code.UNAVAILABLE, f"its idempotency record {why}")

    def _replay(self, outcome: Outcome) -> Outcome:
        _note("replayed")
        ours = {REPLAYED: "true"}
        if outcome.code not in _NO_PUSHBACK:
            ours[_wire.PUSHBACK] = "-1"  # a retry would get the same again
        kept = [
            pair
            for pair in outcome.trailers
            if pair[0] not in (*ours, *_wire.OF_ONE_ATTEMPT) and pair != _DO_NOT_RETRY
        ]
        return outcome._replace(trailers=(*kept, *ours.items()))

    def renewing(self) -> Renewal:
        return Renewal(self.settings.store, self.claim, self.method)

    def keep(self, run: Run, *, ended: bool = True) -> Future[None]:
        """Stores the handler's outcome, or frees the key. The caller is answered once the future is done."""
        outcome = run.outcome(self.answer.serializer)
        # No trailer is believed, since a handler may have copied it from a call of its own.
        refused = any(each.started is None and each.refused is not None for each in self.inner_guards)
        if outcome.code is not _Code.OK and (refused or not run.committed):
            if ended:
                return self._writer.write(None)
            (nothing := Future[None]()).set_result(None)  # the key is held until the handler has ended
            return nothing
        if outcome.code is _Code.OK and (not self.answer.wrapped or self._is_late()):
            self._kept = None
            return self._writer.write(outcome)
        self._kept = outcome
        return self._writer.write(outcome._replace(final=False))

    def write_wait(self) -> float | None:
        """How long to hold the answer back for `keep`. A slow store must not make the caller miss it."""
        remaining = self.remaining()
        return None if remaining is None else max(remaining - _ANSWER_TIME, _LEAST_WRITE_WAIT)

    def returning(self, run: Run) -> None:
        """The outer interceptors come next. What they make of the outcome is stored in its place."""
        outcome, writer = self._kept, self._writer
        if outcome is None or not (run.committed or outcome.code is _Code.OK):
            return
        if outcome.code is _Code.OK and self._is_late():
            self._writer.write(outcome)
            return

        def keep(known: Outcome) -> None:
            lost = outcome.code is _Code.OK and known.code in _ANSWER_LOST
            writer.write(outcome if lost else known, threaded=True)

        self.answer.when_known(outcome, keep, self.claim.lease)

    def _is_late(self) -> bool:
        """A success that the first caller does not get is kept as it is, for the next one."""
        return self._caller_left() or monotonic() >= self._deadline_at


def _log(owner: object, method: str, topic: str, level: int, message: str, value: object) -> None:
    log.sparingly((owner, topic), level, message, method, value)


@log.harmless
def _note(result: str) -> None:
    trace.get_current_span().set_attribute("guard.idempotency", result)
