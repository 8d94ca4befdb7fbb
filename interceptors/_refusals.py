"""Refusals: as the guards make them, and as a failed call reports them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from . import _wire

_NOTE = "_guard_refusal"


@dataclass(frozen=True)
class Refusal:
    """Why a call's last attempt never reached its handler."""

    reason: str
    local: bool
    """The client's guard refused, so this attempt was not sent."""
    may_have_run: bool
    """An earlier attempt of the same call may have had an effect."""


def refusal(error: BaseException) -> Refusal | None:
    """The refusal behind an error, or None if the handler may have run."""
    if hasattr(error, _NOTE):
        noted: Refusal | None = getattr(error, _NOTE)
        return noted
    failure = Failure.of(error, None)
    return Refusal(failure.refused, False, failure.may_have_run) if failure and failure.refused else None


def note(error: BaseException, refused: Refusal | None) -> None:
    setattr(error, _NOTE, refused)


class Metadatum(NamedTuple):
    """One entry of metadata, with the field names of those on a sync grpcio call."""

    key: str
    value: str


class Refused(NamedTuple):
    """A guard's decision not to run or send a call."""

    reason: str
    why: str
    wait: float | None = None

    @property
    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode[_wire.STATUS_OF[self.reason]]

    def details(self, method: str) -> str:
        return f"{method} refused ({self.reason}): {self.why}"

    def trailers(self, method: str, metadata: _wire.Pairs = ()) -> tuple[Metadatum, ...]:
        """`metadata` is the refused call's, on a server. It tells whether an earlier attempt may have run."""
        named = method if method.isascii() and method.isprintable() else ascii(method)[1:-1]
        if _wire.follows_an_attempt(metadata):
            # A client that does not know the first key takes the second for a refusal that is not safe.
            pairs = [(_wire.REFUSED_RETRY, f"{self.reason} {named}"), (_wire.REFUSED_DOWNSTREAM, self.reason)]
        else:
            pairs = [(_wire.REFUSED, f"{self.reason} {named}")]
        if self.wait is not None:
            pairs.append((_wire.PUSHBACK, f"{math.ceil(self.wait * 1e3)}"))
        return tuple(map(Metadatum._make, pairs))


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
    def of(cls, error: Any, method: str | None) -> Failure | None:
        """None for an error that carries no status."""
        if not isinstance(error, grpc.RpcError) or not hasattr(error, "code"):
            return None
        code = error.code()
        if not isinstance(code, grpc.StatusCode):
            return None
        pairs: Any = error.trailing_metadata() if hasattr(error, "trailing_metadata") else None
        trailers: dict[str, Any] = dict(iter(pairs or ()))
        refused = _wire.parse_refused(trailers.get(_wire.REFUSED), method)
        return cls(
            code.name,
            refused or _wire.parse_refused(trailers.get(_wire.REFUSED_RETRY), method),
            _wire.parse_reason(trailers.get(_wire.REFUSED_DOWNSTREAM)),
            _wire.parse_pushback(trailers[_wire.PUSHBACK]) if _wire.PUSHBACK in trailers else None,
            trailers,
            refused is None,
        )

    @property
    def outage(self) -> bool:
        """An outage, a timeout or a refusal, here or further down, as opposed to an answer."""
        if self.refused or self.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return True
        passed_up = self.downstream is not None or self.pushback == _wire.NEVER
        return passed_up and self.code in ("UNKNOWN", "INTERNAL", "RESOURCE_EXHAUSTED")
