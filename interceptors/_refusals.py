"""Refusals: as the guards make them, and as a failed call reports them."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import grpc
from google.protobuf import any_pb2, duration_pb2, empty_pb2
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from . import _sdks, _wire

_NOTE = "_guard_refusal"
_RICH_STATUS = "grpc-status-details-bin"
_DETAILS, _RETRY_DELAY = 3, 1  # field numbers in Status and in RetryInfo


@dataclass(frozen=True)
class Refusal:
    """Why a call's last attempt never reached its handler."""

    reason: str
    local: bool
    """The client's guard refused, so this attempt was not sent."""
    may_have_run: bool
    """An earlier attempt of the same call may have had an effect."""


def refusal(error: BaseException) -> Refusal | None:
    """The refusal behind an error, also one that an SDK has wrapped. None if the handler may have run."""
    *wrappers, inner = _sdks.layers(error)
    found = _own_refusal(inner)
    if found is not None and any(type(wrapper).__name__ == "RetryError" for wrapper in wrappers):
        return replace(found, may_have_run=True)  # of the attempts before its last, nothing is known
    return found


def _own_refusal(error: BaseException) -> Refusal | None:
    if hasattr(error, _NOTE):
        noted: Refusal | None = getattr(error, _NOTE)
        return noted
    return by_trailers(error)


def by_trailers(error: BaseException) -> Refusal | None:
    """All that is known of an error that no guard has seen."""
    failure = Failure.of(error, None)
    return Refusal(failure.refused, False, failure.may_have_run) if failure and failure.refused else None


def note(error: BaseException, refused: Refusal | None) -> None:
    setattr(error, _NOTE, refused)


class Metadatum(NamedTuple):
    """One entry of metadata, with the field names of those on a sync grpcio call."""

    key: str
    value: str


_CODE_OF = {reason: grpc.StatusCode[name] for reason, name in _wire.STATUS_OF.items()}
FOR_LOAD = _wire.BULKHEAD_FULL, _wire.RATE_LIMITED, _wire.SHED  # the reasons that `refusal_code` covers


@functools.cache
def server_codes(overloaded: str) -> dict[str, grpc.StatusCode]:
    """The status of a server's refusal for each reason, where `overloaded` replaces RESOURCE_EXHAUSTED."""
    return _CODE_OF | dict.fromkeys(FOR_LOAD, grpc.StatusCode[overloaded])


class Refused(NamedTuple):
    """A guard's decision not to run or send a call."""

    reason: str
    why: str
    wait: float | None = None

    @property
    def code(self) -> grpc.StatusCode:
        return _CODE_OF[self.reason]

    def details(self, method: str) -> str:
        return f"{method} refused ({self.reason}): {self.why}"

    def trailers(self, method: str, metadata: _wire.Pairs = ()) -> tuple[Metadatum, ...]:
        """`metadata` is the refused call's, on a server. It tells which attempt this is."""
        marks = _marks(self.reason, method, _wire.follows_an_attempt(metadata))
        marks += (Metadatum(_wire.REFUSED_FOR, _wire.attempt_name(metadata)),)
        if self.wait is None:
            return marks
        return (*marks, Metadatum(_wire.PUSHBACK, f"{math.ceil(self.wait * 1e3)}"))


@functools.lru_cache(maxsize=128)
def _marks(reason: str, method: str, follows_an_attempt: bool) -> tuple[Metadatum, ...]:
    named = method if method.isascii() and method.isprintable() else ascii(method)[1:-1]
    if follows_an_attempt:
        # A client that does not know the first key takes the second for a refusal that is not safe.
        return Metadatum(_wire.REFUSED_RETRY, f"{reason} {named}"), Metadatum(
            _wire.REFUSED_DOWNSTREAM, reason
        )
    return (Metadatum(_wire.REFUSED, f"{reason} {named}"),)


def _pushback(trailers: dict[str, Any]) -> float | None:
    if _wire.PUSHBACK in trailers:
        return _wire.parse_pushback(trailers[_wire.PUSHBACK])
    return _retry_info(trailers[_RICH_STATUS]) if _RICH_STATUS in trailers else None


def _retry_info(status: object) -> float | None:
    """The delay of a `google.rpc.RetryInfo` in a `google.rpc.Status`. Their protos are no dependency."""
    with contextlib.suppress(DecodeError):
        for detail in map(any_pb2.Any.FromString, _fields(status, _DETAILS)):
            if detail.TypeName() == "google.rpc.RetryInfo":
                for delay in map(duration_pb2.Duration.FromString, _fields(detail.value, _RETRY_DELAY)):
                    seconds = delay.seconds + delay.nanos / 1e9
                    return seconds if seconds > 0 else None
    return None


def _fields(message: object, number: int) -> list[bytes]:
    """The serialized values of one field of a serialized message."""
    fields: Any = UnknownFieldSet(empty_pb2.Empty.FromString(message)) if isinstance(message, bytes) else ()
    return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]


class Failure(NamedTuple):
    """What a failed attempt's status and trailers say."""

    code: str
    refused: str | None
    downstream: str | None
    pushback: float | None
    trailers: dict[str, Any]
    may_have_run: bool
    """False only for a refusal that no attempt by gRPC itself or by a proxy came before."""

    @classmethod
    def of(cls, error: Any, method: str | None, sent: _wire.Pairs | None = None) -> Failure | None:
        """None for an error that carries no status. `sent` is the attempt's metadata, where that is known."""
        if not isinstance(error, grpc.RpcError) or not hasattr(error, "code"):
            return None
        code = error.code()
        if not isinstance(code, grpc.StatusCode):
            return None
        pairs: Any = error.trailing_metadata() if hasattr(error, "trailing_metadata") else None
        trailers = _wire.first_values(pairs or ())
        first = _wire.parse_refused(trailers.get(_wire.REFUSED), method)
        refused = first or _wire.parse_refused(trailers.get(_wire.REFUSED_RETRY), method)
        downstream = _wire.parse_reason(trailers.get(_wire.REFUSED_DOWNSTREAM))
        if refused and sent is not None and not _wire.answers(trailers, sent):  # a handler ran, and copied it
            first, refused, downstream = None, None, refused
        return cls(code.name, refused, downstream, _pushback(trailers), trailers, first is None)

    @property
    def unavailable(self) -> bool:
        """By its status, unless a server only chose that status for its refusals under load."""
        return self.code == "UNAVAILABLE" and self.refused not in FOR_LOAD

    @property
    def outage(self) -> bool:
        """An outage, a timeout or a refusal, here or further down, as opposed to an answer."""
        if self.refused or self.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return True
        passed_up = self.downstream is not None or self.pushback == _wire.NEVER
        return passed_up and self.code in ("UNKNOWN", "INTERNAL", "RESOURCE_EXHAUSTED")


def forget_frames(error: BaseException) -> None:
    """For an attempt's error that the call keeps while it goes on.

    Its traceback, and an error that the caller was handling, lead to the caller's variables. A stream in one
    of them would then never be dropped, and so never cancelled.
    """
    if isinstance(error, grpc.RpcError):
        error.__traceback__ = error.__context__ = None
