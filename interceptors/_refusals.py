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
    return Refusal(failure.refused, False, False) if failure and failure.refused else None


def note(error: BaseException, refused: Refusal | None) -> None:
    setattr(error, _NOTE, refused)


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

    def trailers(self, method: str) -> tuple[tuple[str, str], ...]:
        named = method if method.isascii() and method.isprintable() else ascii(method)[1:-1]
        refused = (_wire.REFUSED, f"{self.reason} {named}")
        return (
            (refused,) if self.wait is None else (refused, (_wire.PUSHBACK, f"{math.ceil(self.wait * 1e3)}"))
        )


class Failure(NamedTuple):
    """What a failed attempt's status and trailers say."""

    code: str
    refused: str | None
    downstream: str | None
    pushback: float | None
    trailers: dict[str, Any]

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
        return cls(
            code.name,
            _wire.parse_refused(trailers.get(_wire.REFUSED), method),
            _wire.parse_reason(trailers.get(_wire.REFUSED_DOWNSTREAM)),
            _wire.parse_pushback(trailers[_wire.PUSHBACK]) if _wire.PUSHBACK in trailers else None,
            trailers,
        )

    @property
    def outage(self) -> bool:
        """An outage, a timeout or a refusal, here or further down, as opposed to an answer."""
        if self.refused or self.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return True
        passed_up = self.downstream is not None or self.pushback == _wire.NEVER
        return passed_up and self.code in ("UNKNOWN", "INTERNAL", "RESOURCE_EXHAUSTED")
